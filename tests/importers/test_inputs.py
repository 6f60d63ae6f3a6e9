"""Each small input of tests/data/inputs gives the value that expected.json has for it."""

import json

import pytest
from support import DATA

from pytest_vllmbench.records.store import Store

INPUTS = DATA / "inputs"
EXPECTED = json.loads((INPUTS / "expected.json").read_text())
REFUSED = {"helm-values.yaml": "a Helm chart's values", "swap-proxy.yaml": "a llama-swap config"}


def named(command):
    return [name for name, case in EXPECTED.items() if case["command"] == command]


@pytest.mark.parametrize("name", named("preset-import"))
def test_a_setup(pytester, cli, name):
    status, output = cli("preset", "import", INPUTS / name, "--name", "p")
    if name in REFUSED:
        assert (status, f"is {REFUSED[name]}, which is not read" in output) == (2, True)
        return
    assert (status, "not known" in output, cli("preset", "validate")[0]) == (0, False, 0), output
    wanted, preset = EXPECTED[name]["expect"], json.loads(cli("preset", "show", "p", "--json")[1])
    assert (preset["model"], preset["server"]) == (wanted["model"], wanted["flags"])
    assert wanted.get("env", {}).items() <= preset["env"].items()
    for key, ours in (("image", "image"), ("launch_command", "command")):
        assert key not in wanted or preset["launch"][ours] == wanted[key]


@pytest.mark.parametrize("name", named("trace"))
def test_a_trace(bench, monkeypatch, name):
    ready, wanted, batches = bench(), EXPECTED[name]["expect"], []
    keep = ready._call.session.on_batch
    ready._call.session.on_batch = lambda batch: (keep(batch), batches.append(batch))
    run = ready.trace(INPUTS / name, speed=100)
    prompts = [request.prompt for request in batches[-1].requests]
    assert [100 * prompt.at for prompt in prompts] == pytest.approx(wanted["at_seconds"])
    if "prompt_tokens" in wanted:
        assert [reply.prompt_tokens for reply in run.replies[:2]] == wanted["prompt_tokens"]
        assert [reply.output_tokens for reply in run.replies[:2]] == wanted["output_tokens"]
        columns = zip(*(ready._call.session.tokenize(prompt.messages) for prompt in prompts), strict=False)
        shared = next(at for at, tokens in enumerate(columns) if len(set(tokens)) > 1)
        assert 0 <= shared - wanted.get("shared_prefix_tokens", 0) < 32
        salts = {request.body["cache_salt"] for request in batches[-1].requests}
        assert len(salts) == (1 if "shared_prefix_tokens" in wanted else 2)


@pytest.mark.parametrize("name", named("results-import"))
def test_results(pytester, cli, name):
    assert cli("import", INPUTS / name)[0] == 0
    wanted, entries = EXPECTED[name]["expect"], Store(pytester.path / ".vllmbench").history([])
    assert len(entries) == wanted["runs"]
    assert entries[0].time.startswith(wanted.get("date", "2026-03-01"))
    for entry, values in zip(entries, wanted.get("identity_values", ()), strict=False):
        assert set(values) <= set(entry.identity.values())


def test_the_console_text_of_vllm_bench(pytester, cli):
    text = """Namespace(model='acme/tern-7b', num_prompts=10, tokenizer=None)
============ Serving Benchmark Result ============
Successful requests:                     10
Maximum request concurrency:             2
Total input tokens:                      5000
Output token throughput (tok/s):         111.11
Peak output token throughput (tok/s):    130.00
---------------Time to First Token----------------
Mean TTFT (ms):                          41.50
P99 TTFT (ms):                           60.00
==================================================
"""
    (pytester.path / "run.log").write_text(text)
    assert cli("import", "run.log")[0] == 0
    (entry,) = Store(pytester.path / ".vllmbench").history([])
    figures = {
        "vllm-bench:output_throughput": 111.11,
        "vllm-bench:mean_ttft_ms": 41.5,
        "vllm-bench:p99_ttft_ms": 60,
    }
    assert (entry.preset, entry.metrics) == ("tern-7b", {"vllm-bench::c=2,rate=inf,in=500": figures})
    (pytester.path / "run.log").write_text(text.replace("num_prompts=10", "num_prompts=12"))
    assert "2 of its requests failed" in cli("import", "run.log")[1]
