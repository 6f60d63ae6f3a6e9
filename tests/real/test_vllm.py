"""The README's command, on a real vLLM."""

import json
import os
import subprocess

import pytest
from browser import opened
from huggingface_hub import snapshot_download
from standins.engines import IMAGE
from support import ROOT, SHARED, USERS_ENV, said, shared, write_files

from pytest_vllmbench.importers.setups.detect import import_file
from pytest_vllmbench.presets.flags import flatten
from pytest_vllmbench.presets.library import Library
from pytest_vllmbench.presets.schema import UNKNOWN
from pytest_vllmbench.records.store import Store
from pytest_vllmbench.servers.environment import ensure_environment

pytestmark = pytest.mark.real

# Runs in vLLM's environment. Each flag is parsed alone, so that one which this release lacks hides no other.
PARSE = """
import contextlib, dataclasses, json, sys
from vllm.entrypoints.launchers.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser, found = make_arg_parser(FlexibleArgumentParser()), []
for flag, argv in json.load(sys.stdin):
    found.append("refused")
    with contextlib.suppress(SystemExit):
        found[-1] = getattr(parser.parse_args(["m", *argv]), flag.replace("-", "_"))
plain = lambda value: dataclasses.asdict(value) if dataclasses.is_dataclass(value) else getattr(value, "name", str(value))
print(json.dumps(found, default=plain))
"""


def test_the_shipped_suites_pass_and_their_report_opens(pytester, monkeypatch, cli):
    monkeypatch.setenv("HOME", USERS_ENV["HOME"])  # the caches of the environment and the model
    assert cli("init")[0] == 0
    result = pytester.runpytest_subprocess("suites/", "--preset", "smollm2-cpu", timeout=1200)
    assert result.ret == 0, said(result)
    store = Store(pytester.path / ".vllmbench")
    run = store.load("latest")
    assert run.presets[0].identity["version"].startswith("0.32.0")
    assert {"audit", "outputs", "needle", "realistic", "acceptance", "throughput"} <= {
        m.kind for m in run.presets[0].trusted()
    }

    batches = []
    for line in store.requests(run.id, "smollm2-cpu"):
        batches.append((line["counters"], [])) if "key" in line else batches[-1][1].append(line["reply"])
    counted = [(counters, replies) for counters, replies in batches if counters]
    assert len(counted) > 20
    for counters, replies in counted:
        assert counters["generation_tokens"] == sum(reply["output_tokens"] for reply in replies)
        assert counters["prompt_tokens"] == sum(reply["prompt_tokens"] for reply in replies)

    assert cli("report")[0] == 0
    with opened(store.folder / "report.html") as page:
        assert page.locator(".js-plotly-plot").count() >= 7
        assert "tokens in" in page.locator("[data-picker=timelines] pre").inner_text()


def in_docker(pytester):
    """Settings that put its environment into an empty image. The model can only come from the hub's cache."""
    preset = Library(ROOT / "suites" / "presets").load("smollm2-cpu")
    environment = ensure_environment(preset.launch, print)
    snapshot_download(
        preset.model,
        revision=preset.server["revision"],
        allow_patterns=["*.json", "*.txt", "*.safetensors"],
        ignore_patterns=["*/*"],
    )
    python = (environment / "bin" / "python").resolve().parent.parent
    shown = {"/usr", "/etc", str(python), str(environment), str(ROOT / "benchmarks"), str(pytester.path)}
    return [
        f"launch.image={IMAGE}",
        f"launch.entrypoint=[{environment}/bin/vllm, serve]",
        f"launch.volumes={json.dumps([f'{folder}:{folder}:ro' for folder in shown])}",
        "launch.network=host",
        "env.HF_HUB_OFFLINE=1",
    ]


def test_in_a_container_a_fault_planted_in_its_decode_path_is_caught_with_no_baseline(
    pytester, monkeypatch, cli, use_engine
):
    monkeypatch.setenv("HOME", USERS_ENV["HOME"])
    if os.geteuid() == 0:  # only root can start a dockerd
        use_engine("docker")
    cli("init")
    for name in ("examples/lenient-drafts.yaml", "examples/lenient-drafts.txt"):  # as the README runs it
        write_files(pytester.path, {name: (ROOT / name).read_text()})
    settings = [
        *(in_docker(pytester) if os.geteuid() == 0 else ()),
        f"env.PYTHONPATH={ROOT / 'benchmarks' / 'planted'}",
        f"env.PLANTED_FAULT={pytester.path / 'examples' / 'lenient-drafts.txt'}",
    ]
    changes = [f"--vllmbench-set={setting}" for setting in settings]
    result = pytester.runpytest_subprocess(
        "suites/", "--preset=examples/lenient-drafts.yaml", "-k", "test_audit", *changes, timeout=900
    )
    result.stdout.fnmatch_lines(
        [
            "lenient-drafts: fast-but-invalid. *",
            "Failed: audit: *",
            "  the answer's token *, in place of *",
            "*>>>*<<<*",
        ]
    )
    assert result.ret == 1


@pytest.mark.nightly
def test_vllms_own_parser_reads_our_arguments_as_the_files_meant(tmp_path):
    from pytest_vllmbench.presets.flags import to_argv

    files = [
        *shared("labs").glob("*.yaml"),
        *(p for d in ("native", "compose", "commands") for p in SHARED.glob(f"corpus/{d}/*")),
    ]
    services = {"two-vllm-services": "vllm-small", "anchors-opaque-launcher": "single"}
    write_files(
        tmp_path,
        {f"p/{path.stem}.yaml": import_file(path, {}, services.get(path.stem)).text("") for path in files},
    )
    library = Library(tmp_path / "p")
    flags = [pair for name in library.names() for pair in library.load(name).server.items()]
    flags = [(flag, value) for flag, value in flags if value != UNKNOWN]
    environment = ensure_environment(Library(ROOT / "suites" / "presets").load("smollm2-cpu").launch, print)
    done = subprocess.run(
        [environment / "bin" / "python", "-c", PARSE],
        input=json.dumps([(flag, to_argv({flag: value})) for flag, value in flags]),
        capture_output=True,
        text=True,
        env=os.environ | {"VLLM_NO_USAGE_STATS": "1"},
    )
    assert done.returncode == 0, done.stderr[-3000:]
    refused = set()
    for (flag, meant), parsed in zip(flags, json.loads(done.stdout.splitlines()[-1]), strict=True):
        if parsed == "refused":
            refused.add(f"{flag}={meant}")
        elif isinstance(meant, dict):
            assert flatten(meant).items() <= flatten(parsed).items(), flag
        else:
            assert str(parsed) in (str(meant), str([meant])), flag
    assert len(flags) > 150
    assert refused == {"kv-cache-dtype=fp6_e2m3"}  # a fork's own value
