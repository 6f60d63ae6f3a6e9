"""`preset validate` refuses a flag's value that vLLM's parser would, and no other."""

import pytest
from support import write_files


@pytest.fixture
def validate(pytester, cli, monkeypatch):
    monkeypatch.setenv("TWO", "2")
    monkeypatch.setenv("WORD", "all")
    monkeypatch.delenv("UNSET", raising=False)

    def run(line, engine="vllm"):
        text = f"model: m\nengine: {engine}\nserver:\n  {line}\n"
        write_files(pytester.path, {"suites/presets/p.yaml": text})
        return cli("preset", "validate", "p")

    return run


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tensor-parallel-size: two", "must be a whole number"),
        ("tensor-parallel-size: true", "must be a whole number"),
        ("tensor-parallel-size: false", "must be a whole number"),
        ("tensor-parallel-size: 2.0", "must be a whole number"),
        ("tensor-parallel-size: [1, 2]", "must be a whole number"),
        ("tensor-parallel-size: $TWO", "must be a whole number"),
        ("tensor-parallel-size: ${WORD}", "must be a whole number"),
        ("tensor-parallel-size: ${UNSET}", "export UNSET"),
        ("max-num-seqs: 1k", "must be a whole number"),
        ("max-model-len: 32,768", "must be a whole number"),
        ("gpu-memory-utilization: 90%", "must be a number"),
        ("cudagraph-capture-sizes: [1, x]", "must be a whole number"),
        ("enforce-eager: 1", "must be true or false"),
        ("speculative-config: mtp", "must be a map"),
        ("dtype: true", "must be text"),
    ],
)
def test_a_value_of_the_wrong_type_is_refused(validate, line, message):
    status, output = validate(line)
    assert status == 1
    assert f"server.{line.partition(':')[0]}: " in output
    assert message in output


@pytest.mark.parametrize(
    "line",
    [
        "tensor-parallel-size: '2'",
        "tensor-parallel-size: ${TWO}",
        "tensor-parallel-size: ${UNSET:-2}",
        "max-model-len: Auto",
        "max-model-len: -1",
        "max-model-len: '32_768'",
        "max-num-queued-tokens: 25.6k",
        "max-num-seqs: None",
        "gpu-memory-utilization: 1",
        "cudagraph-capture-sizes: [1, 2]",
        "enforce-eager: false",
        "guided-decoding-disable-fallback: true",
        "served-model-name: ${UNSET}",
        "served-model-name: 7",
        "compilation-config: 3",
        "allowed-origins: '[\"*\"]'",
        "a-forks-flag: anything",
    ],
)
def test_a_value_that_vllm_takes_is_accepted(validate, line):
    status, output = validate(line)
    assert (status, "must be" in output) == (0, False), output


def test_another_engines_flags_are_not_judged(validate):
    assert validate("seed: random", engine="llama.cpp")[0] == 0
