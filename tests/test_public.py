"""The names that users write against, and what their editors show."""

import ast
import subprocess
import sys

from support import ROOT

import pytest_vllmbench
from pytest_vllmbench import Bench, Metric, Run, Server
from pytest_vllmbench.records.catalog import METRICS

RELEASED = "Bench InputError InvalidMeasurement Metric NotMeasured Preset Run ServerError VllmbenchError"


def shown(kind):
    return " ".join(sorted({name for name in dir(kind) if not name.startswith("_")} - set(dir(float))))


def test_the_public_names():
    names = {name: getattr(pytest_vllmbench, name) for name in pytest_vllmbench.__all__}
    assert (
        " ".join(sorted(names.keys() - RELEASED.split()))
        == "Decision Finding Prompt Reply Ruling Server Status Verdict"
    )
    assert names.keys() >= set(RELEASED.split())
    assert shown(Bench) == (
        "acceptance agent audit boot_log canaries chat_c1 checks consistency conversations cover decode drift features max_rate needle open_loop "
        "outputs pooling realistic record shared_prefix soak structured_output thinking throughput tool_calls trace vectors"
    )
    assert shown(Metric) == "of p50 p95 p99 rounds sd"
    assert shown(Server) == "api_key client context_limit identity log model url"


def test_a_run_shows_its_metrics_and_no_internals(bench):
    run = bench().canaries()
    assert shown(run) == "canary_pass_rate cells findings metrics misses outputs replies"
    assert Run.__annotations__.keys() == METRICS.keys() - {"acceptance_at", "audit_surprise"}
    assert run.measurement.kind == "canaries"  # as the first release had it


def test_a_type_checker_knows_the_metrics_and_finds_a_slip(tmp_path):
    (tmp_path / "user.py").write_text(
        "from pytest_vllmbench import Bench, Server\n\n"
        "def test(vllm_bench: Bench, vllm_server: Server) -> None:\n"
        "    run = vllm_bench.throughput(concurrency=len(vllm_server.model))\n"
        "    assert run.ttft_ms.p95 < 3\n    assert run.decode_tpz\n    vllm_bench.needle(lenght=1)\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "user.py"]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert {line.split(":")[1] for line in output.splitlines() if "user.py" in line and "error" in line} == {
        "6",
        "7",
    }
    assert 'maybe "decode_tps"' in output


def test_each_class_says_its_job():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "pytest_vllmbench").rglob("*.py"))
    classes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    assert [node.name for node in classes if not ast.get_docstring(node)] == []
