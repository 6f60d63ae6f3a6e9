import csv
import io
import json
import os
import signal
import socket
import subprocess
import sys
import time

import httpx
import pytest
from msgspec.structs import force_setattr, replace
from prometheus_client.parser import text_string_to_metric_families
from support import eventually, program, shared

from pytest_vllmbench.records.results import Ruling
from pytest_vllmbench.records.store import Store
from pytest_vllmbench.records.verdicts import Check, Status
from pytest_vllmbench.reports import markdown
from pytest_vllmbench.reports.exports import push


def first_speed(run):
    return next(m for m in run.presets[0].trusted() if "decode_tps" in m.metrics)


def test_pytest_benchmark_compare_reads_our_export(store, cli):
    for name in ("a.json", "b.json"):
        cli("export", "--format=pytest-benchmark", "-o", name)
    command = [
        sys.executable,
        "-m",
        "pytest_benchmark",
        "compare",
        "a.json",
        "b.json",
        "--columns=ops",
        "--csv=out.csv",
    ]
    assert "benchmark 'decode_tps'" in subprocess.check_output(command, text=True)
    speed = first_speed(store.load("latest"))
    rows = csv.DictReader((store.folder.parent / "out.csv").read_text().splitlines())
    ops = next(float(row["ops"]) for row in rows if row["name"] == f"{speed.key} smollm2-cpu decode_tps")
    assert ops == pytest.approx(speed.metrics["decode_tps"].value, rel=0.1)


@pytest.fixture
def gateway(background, free_port):
    port = free_port()
    background(
        program("prometheus-pushgateway"), f"--web.listen-address=127.0.0.1:{port}", "--persistence.file="
    )

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    eventually(listening)
    return f"http://127.0.0.1:{port}"


def pushed(gateway, name):
    families = text_string_to_metric_families(httpx.get(f"{gateway}/metrics", trust_env=False).text)
    return sorted(sample.value for family in families for sample in family.samples if sample.name == name)


def test_a_dead_server_replaces_its_last_good_push(project, cli, gateway, serve, monkeypatch):
    monkeypatch.delenv("VLLMBENCH_MACHINE")
    url = serve(exact=True, journal=str(project.journal))
    project.preset(launch={"url": url}, env=None, timeouts={"boot": 1})
    project.run("-k", "speed")
    run = Store(project.path / ".vllmbench").load("latest")
    push(replace(run, presets=[replace(run.presets[0], attached_to="")]), gateway)  # as earlier releases did
    assert (cli("export", "--push", gateway), pushed(gateway, "vllmbench_passed")) == ((0, ""), [1])
    os.kill(project.boots[0]["pid"], signal.SIGKILL)
    project.run("-k", "speed")
    assert project.latest.machine.name != run.presets[0].machine.name
    assert (cli("export", "--push", gateway), pushed(gateway, "vllmbench_passed")) == ((0, ""), [0])
    assert pushed(gateway, "vllmbench_decode_tps") == []
    assert pushed(gateway, "vllmbench_run_time_seconds") == [pytest.approx(time.time(), abs=120)]


def test_one_machines_pass_does_not_replace_anothers_failure(project, cli, gateway, monkeypatch):
    for machine, script in [("a100", {"boot": "crash"}), ("h100", {})]:
        monkeypatch.setenv("VLLMBENCH_MACHINE", machine)
        project.run("-k", "speed", **script)
        monkeypatch.delenv("VLLMBENCH_MACHINE")
        cli("export", "--push", gateway)
    assert pushed(gateway, "vllmbench_passed") == [0, 1]


def test_a_real_pushgateway_accepts_our_push(store, cli, gateway):
    assert cli("export", "--push", gateway) == (0, "")
    speed = first_speed(store.load("latest"))
    for text in (
        httpx.get(f"{gateway}/metrics", trust_env=False).text,
        cli("export", "--format=prometheus")[1],
    ):
        samples = {
            (s.name, s.labels.get("test")): s.value
            for f in text_string_to_metric_families(text)
            for s in f.samples
            if not s.labels.get("part")
        }
        assert samples["vllmbench_decode_tps", speed.key] == speed.metrics["decode_tps"].value
        assert samples["vllmbench_passed", None] == 0


def test_the_other_formats(store, cli):
    bigger, smaller = (
        json.loads(cli("export", f"--format=action-{way}")[1]) for way in ("bigger", "smaller")
    )
    assert any(row["name"].endswith("decode_tps") and row["unit"] == "tok/s" for row in bigger)
    assert any(row["name"].endswith("ttft_ms") for row in smaller)
    assert not any(row["name"].endswith("ttft_ms") for row in bigger)
    assert "| tg12 @ d128 (c2) |" in cli("export", "--format=llama-benchy")[1]


def test_text_stays_text_in_csv_and_markdown(store, cli):
    run = store.load("latest")
    force_setattr(first_speed(run), "key", "=cmd|' /C calc'!A0")
    reason = "it broke\n```\n# title\n::error::x"
    run.presets[0].rulings.append(Ruling(Check.TEST, Status.BROKEN, "<b>@all", reason=reason, fails=True))
    store.save(run)
    assert "'=cmd|' /C calc'!A0" in {
        row["test"] for row in csv.DictReader(io.StringIO(cli("export", "--format=csv")[1]))
    }
    summary = cli("export", "--format=markdown")[1]
    assert "&lt;b&gt;@\u200ball" in summary
    assert "````text\n```\n# title\n: :error::x\n````" in summary
    cut = markdown.summary(run, 600)
    assert (len(cut.encode()) <= 600, cut.startswith("## ❌ smollm2-cpu: regression"), "left out" in cut) == (
        True,
    ) * 3


def test_compare_works_on_stored_runs(project, cli):
    for tpot in (0.002, 0.002, 0.003):
        project.run("-k", "speed", tpot=tpot)
    first, second, third = (entry.run for entry in project.store.history([]))
    assert cli("compare", first, second)[0] == 0
    status, output = cli("compare", "previous", third)
    assert (
        status,
        "1 of 1 test got worse" in output,
        "SCRIPT_TPOT: 0.002 -> 0.003" in output,
    ) == (1, True, True)


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        ("corpus/results/vllm-bench-0.25.1-sweep.json", "vllm-bench:output_throughput"),
        ("corpus/results/vllm-bench-spec-summary.json", "vllm-bench:spec_decode_acceptance_rate"),
        ("corpus/results/llama-benchy-0.2.2.json", "llama-benchy:tg_throughput"),
        ("corpus/results/llama-benchy-table.md", "llama-benchy:ttfr_ms"),
        ("corpus/results/guidellm-0.8-report.json", "guidellm:time_to_first_token_ms"),
        ("corpus/results/guidellm-2025-stripped.json", "guidellm:output_tokens_per_second"),
        ("corpus/results/mjolnir-history.jsonl", "mjolnir:tg_tps"),
        ("labs/chat-c1-v1.run.json", "chat-c1-v1:spec_accept_len"),
    ],
)
def test_old_results_are_imported_once_under_their_own_names(store, cli, name, metric):
    assert "imported" in cli("import", shared(name))[1]
    assert "already in the history" in cli("import", shared(name))[1]
    assert metric in cli("history")[1]


def test_a_run_whose_requests_all_failed_is_no_result(store, cli):
    before = store.history([])
    status, output = cli("import", shared("corpus/results/vllm-bench-0.25.1-all-failed.json"))
    assert (status, "all its requests failed" in output, store.history([])) == (1, True, before)
