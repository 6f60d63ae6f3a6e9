"""Files that are easy to misread give their right value, leave it unsettled, or are refused by name."""

import json
import subprocess

import pytest
from support import DATA, write_files

from pytest_vllmbench import InputError
from pytest_vllmbench.importers.prompts import read_prompts
from pytest_vllmbench.importers.results import read_results
from pytest_vllmbench.importers.setups.detect import Given, import_file
from pytest_vllmbench.importers.traces import read_trace

INPUTS = DATA / "more-inputs"
IMAGE = "vllm/vllm-openai:v0.28.0"
COMPOSE = """services:
  db: {image: postgres}
  llm:
    image: vllm/vllm-openai:v0.28.0
    command: m --max-model-len ${LEN:-1}
    environment: [MODE]
"""


def preset_of(path):
    return import_file(path, {}, given=Given(root=path.parent)).finished(path.name)


@pytest.fixture
def imported(tmp_path):
    def run(text, name="start.sh", others=None):
        write_files(tmp_path, {name: text, **(others or {})})
        return preset_of(tmp_path / name)

    return run


@pytest.mark.parametrize(
    ("name", "server"),
    [
        ("unset-arithmetic.sh", {"tensor-parallel-size": "<unknown>", "enforce-eager": True}),
        ("missing-argument.sh", {"pipeline-parallel-size": "<unknown>", "tensor-parallel-size": 4}),
    ],
)
def test_a_size_from_an_unset_variable_or_a_missing_argument_is_unsettled(name, server):
    preset = preset_of(INPUTS / name)
    (reason,) = preset["unsettled"]
    assert preset["model"] == "acme/Heron-90B"
    assert preset["server"] == server
    assert reason.startswith(f"server.{next(iter(server))} ")


@pytest.mark.parametrize(
    "value",
    [
        "$(( $NODES - 1 ))",
        "$(( COPY * 2 ))",
        "$(( FIRST + 1 ))",
        "${#NODES}",
        "${#UNSET[@]}",
        "${#LISTED[@]}",
        '"$1"',
        "${1}k",
        "'{{ size }}'",
        "NUM_GPUS",
        "",
    ],
)
def test_no_number_is_guessed(imported, value):
    preset = imported(f"COPY=$NODES\nFIRST=$1\nLISTED=($NODES)\nvllm serve m --max-num-seqs {value}")
    assert preset["server"] == {"max-num-seqs": "<unknown>"}
    assert len(preset["unsettled"]) == 1


def test_a_sum_of_known_numbers_is_settled(imported):
    preset = imported("A=(x y)\nB=()\nvllm serve m --seed $(( ${N:-3} * ${#A[@]} + ${#B[@]} ))")
    assert preset == {"model": "m", "server": {"seed": 6}}


@pytest.mark.parametrize("words", ["--model $1 --seed 1", "'{{ model }}' --seed 1"])
def test_a_model_that_was_never_filled_in_is_unsettled(imported, words):
    assert imported(f"vllm serve {words}")["model"] == "<unknown>"


def test_a_regular_expression_on_a_known_text_is_answered():
    assert preset_of(INPUTS / "regex.sh") == {"model": "acme/Heron-9B-AWQ", "server": {"dtype": "float16"}}


@pytest.mark.parametrize(
    "test",
    [
        "$N =~ (GPTQ|FP8)",
        "$N =~ ^acme/.*-(AWQ|GPTQ)$ && $N =~ [0-9]+B",
        "! $N =~ [Aa][Ww][Qq]",
        '$N =~ "Heron.9B"',
        r"$N =~ Heron\.9B",
        "$N =~ $PATTERN",
        '$N =~ "$PATTERN"',
        "( $N =~ (x y|9B)-A ) || -z $N",
    ],
)
def test_a_regular_expression_means_what_it_does_to_bash(imported, test):
    start = f"N=acme/Heron-9B-AWQ\nPATTERN='-[0-9]{{1,2}}B'\nif [[ {test} ]]; then S=1; else S=2; fi\n"
    seed = int(subprocess.check_output(["bash", "-c", f"{start}echo $S"]))
    assert imported(f"{start}vllm serve m --seed $S") == {"model": "m", "server": {"seed": seed}}


@pytest.mark.parametrize(
    "start", [r"P='\d'; [[ 1 =~ $P ]]", "[[ 1 =~ [[:digit:]] ]]", "shopt -s nocasematch; [[ a =~ A ]]"]
)
def test_a_match_that_python_would_answer_otherwise_is_unsettled(imported, start):
    assert "unsettled" in imported(f"S=1\n{start} && S=2\nvllm serve m --seed $S")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("dockerfile/Dockerfile", "is a Dockerfile, which is not read.*preset snapshot"),
        ("makefile/Makefile", "is a Makefile, which is not read.*`make -n TARGET`"),
        ("python.py", "is Python, which is not read.*preset snapshot PID"),
    ],
)
def test_a_format_that_is_not_read_is_named_also_when_it_is_piped_in(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        preset_of(INPUTS / name)
    with pytest.raises(InputError, match=message):
        import_file(tmp_path / "-", {}, text=(INPUTS / name).read_text())


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        ("Dockerfile.gpu", "CMD vllm serve m", "a Dockerfile"),
        ("justfile", "up:\n  vllm serve m", "a justfile"),
        ("serve", "#!/usr/bin/env python3\nrun('vllm serve m')", "Python"),
        ("serve", "#!/usr/bin/fish\nvllm serve m", "a program for fish"),
        ("run.ipynb", '{"cells": []}', "a Jupyter notebook"),
        ("vllm.service.j2", "[Service]\nExecStart=vllm serve {{ model }}", "a template"),
        ("run.ps1", "docker run vllm/vllm-openai m `\n --seed 1", "a Windows script"),
        ("llm.container", "[Container]\nExec=vllm serve m\n[Service]\nRestart=always", "a Podman Quadlet"),
        ("llm.conf", "[program:llm]\ncommand=/opt/env/bin/vllm serve m", "a supervisord config"),
        ("main.tf", 'command = "vllm serve m"', "a Terraform or Nomad file"),
    ],
)
def test_other_formats_are_refused_by_name(imported, name, text, kind):
    with pytest.raises(InputError, match=f"is {kind}, which is not read; "):
        imported(text, name)


def test_a_script_that_only_writes_such_a_format_is_read(imported):
    text = "cat > Dockerfile <<E\nFROM x\nE\npython - <<E\nimport os\nE\nvllm serve m"
    assert imported(text)["model"] == "m"


def test_a_mounted_wrapper_stays_and_gets_the_flags():
    preset = preset_of(INPUTS / "mounted-wrapper/compose.yaml")
    assert preset["model"] == "acme/Heron-9B"
    assert preset["server"] == {"max-model-len": 8192}
    assert preset["launch"]["entrypoint"] == ["/bin/bash", "/tools/wrap.sh"]
    assert "pass_flags" not in preset["launch"]


@pytest.mark.parametrize(
    ("line", "server"),
    [
        ('vllm serve "$@" --enforce-eager', {"seed": 1, "enforce-eager": True}),
        ("vllm serve other --seed 2", None),
        ('vllm serve other "${@:2}"', None),
    ],
)
def test_a_wrapper_gets_the_flags_only_if_it_hands_them_on(imported, line, server):
    command = "docker run -v ./w.sh:/w.sh --entrypoint /w.sh image m --seed 1"
    preset = imported(command, others={"w.sh": f"#!/bin/sh\n{line}\n"})
    assert preset.get("server") == server
    assert preset["launch"].get("pass_flags", True) == bool(server)
    assert preset["launch"]["entrypoint"] == ["/w.sh"]


def test_compose_run_is_the_service_with_that_command():
    assert preset_of(INPUTS / "compose-run/start.sh") == {
        "model": "acme/Heron-9B",
        "server": {"max-model-len": 8192},
        "env": {"VLLM_LOGGING_LEVEL": "WARNING"},
        "launch": {"image": IMAGE},
    }


@pytest.mark.parametrize(
    "command",
    [
        "docker compose -f deploy/c.yml up -d --wait",
        "docker-compose --file=deploy/c.yml -p lab up db llm",
        "COMPOSE_FILE=deploy/c.yml podman compose run -T --service-ports --name x llm",
    ],
)
def test_compose_sees_the_variables_of_its_script(imported, command):
    preset = imported(f"export LEN=7 MODE=fast\n{command}", others={"deploy/c.yml": COMPOSE})
    assert preset == {
        "model": "m",
        "server": {"max-model-len": 7},
        "env": {"MODE": "fast"},
        "launch": {"image": IMAGE},
    }


def test_what_compose_would_read_elsewhere_is_named(imported):
    with pytest.raises(InputError, match="runs compose, and no compose file"):
        imported("docker compose run llm vllm serve m")
    preset = imported("docker compose --env-file prod.env up", others={"compose.yaml": COMPOSE})
    assert "--env-file" in preset["unsettled"][0]


def test_a_trace_in_seconds_with_small_blocks(bench):
    path = INPUTS / "trace-seconds.jsonl"
    assert [row.at for row in read_trace(path)] == [0, 1.25, 2.5, 4.0]
    ready = bench()
    batches = []
    session = ready._call.session
    keep = session.on_batch
    session.on_batch = lambda batch: (keep(batch), batches.append(batch))
    ready.trace(path, speed=100)
    requests = batches[-1].requests
    columns = zip(*(session.tokenize(request.prompt.messages) for request in requests), strict=False)
    shared = next(at for at, tokens in enumerate(columns) if len(set(tokens)) > 1)
    assert 128 <= shared < 128 + 32
    assert len({request.body["cache_salt"] for request in requests}) == 1


def trace_of(folder, times, ids=(), **options):
    rows = [{"timestamp": time, "input_length": 100, "hash_ids": list(ids)} for time in times]
    (folder / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return read_trace(folder / "t.jsonl", **options)


@pytest.mark.parametrize(("times", "ids"), [([0, 12.5], []), ([0, 1, 3], []), ([0, 500], range(7))])
def test_lengths_alone_do_not_show_milliseconds(tmp_path, times, ids):
    with pytest.raises(InputError, match="may be in seconds or in milliseconds"):
        trace_of(tmp_path, times, ids)


def test_a_block_size_that_the_rows_do_not_show_is_asked_for(tmp_path):
    with pytest.raises(InputError, match="pass block_tokens="):
        trace_of(tmp_path, [0], range(10))
    assert trace_of(tmp_path, [0], range(10), block_tokens=10)[0].block_tokens == 10


@pytest.mark.parametrize(
    "header",
    [
        "TIMESTAMP,ContextTokens,GeneratedTokens",
        "timestamp,contexttokens,generatedtokens",
        "TimeStamp,CONTEXTTOKENS,GENERATEDTOKENS",
    ],
)
def test_a_trace_that_a_spreadsheet_saved(tmp_path, header):
    (tmp_path / "t.csv").write_text(f"{header}\n45246.5,9,1\n45246.500025,8,2\n")
    rows = read_trace(tmp_path / "t.csv")
    assert [row.at for row in rows] == pytest.approx([0, 2.16])
    assert [(row.tokens, row.output_tokens) for row in rows] == [(9, 1), (8, 2)]


def test_what_may_be_serial_dates_is_asked_about(tmp_path):
    (tmp_path / "t.csv").write_text("timestamp,prompt\n45246.5,a\n45246.500025,b\n")
    with pytest.raises(InputError, match=r'serial dates.*unit="days"'):
        read_trace(tmp_path / "t.csv")
    assert read_trace(tmp_path / "t.csv", unit="days")[1].at == pytest.approx(2.16)


def figures_of(path):
    cases = [run.presets[0].cases[0] for run in read_results(path)]
    return {case.key: case.measurements[0].metrics for case in cases}


def test_sglangs_runs_keep_their_rates_and_their_tools_name():
    figures = figures_of(INPUTS / "sglang-console.txt")
    assert {key: metrics["sglang-bench:mean_ttft_ms"].value for key, metrics in figures.items()} == {
        "sglang-bench::c=None,rate=1.0,in=500": 80,
        "sglang-bench::c=None,rate=6.0,in=500": 410,
    }


def test_a_load_that_is_printed_above_the_result_tells_runs_apart(tmp_path):
    result = """
============ Serving Benchmark Result ============
Successful requests:     10
Total input tokens:      5000
Mean TTFT (ms):          41.50
==================================================
"""
    loads = ["Traffic request rate: 2.0", "Traffic request rate: inf\nMaximum request concurrency: 8"]
    (tmp_path / "run.log").write_text("".join(load + result for load in loads))
    assert list(figures_of(tmp_path / "run.log")) == [
        "vllm-bench::c=None,rate=2.0,in=500",
        "vllm-bench::c=8,rate=inf,in=500",
    ]


@pytest.mark.parametrize("spell", [float, str])
def test_a_result_is_the_same_test_however_its_counts_are_spelled(tmp_path, spell):
    row = json.loads((DATA / "inputs/bench-two-setups.json").read_text().splitlines()[0])
    counts = {key: spell(value) for key, value in row.items() if type(value) is int}
    (tmp_path / "r.json").write_text(json.dumps(row | counts))
    assert list(figures_of(tmp_path / "r.json")) == ["vllm-bench::c=2,rate=inf,in=500"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Our prompts,\n\nprompt,class\nHello,chat", ":3: names the columns; delete the lines above it"),
        ("Exported today\nprompt;class\nHello;chat", ":2: names the columns"),
        ("```csv\nprompt,class\nHello,chat\n```", ":2: names the columns"),
        ("prompt,max_tokens\nHello,4\nTotal,4", ":3: is a row of totals"),
    ],
)
def test_what_a_spreadsheet_has_around_its_rows_is_named(tmp_path, text, message):
    (tmp_path / "p.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_prompts(tmp_path / "p.csv")


def test_a_space_after_a_class_makes_no_second_class(tmp_path):
    (tmp_path / "p.csv").write_text("prompt,class\na,chat \nb,chat")
    assert [prompt.label for prompt in read_prompts(tmp_path / "p.csv")] == ["chat", "chat"]


def test_a_config_is_judged_in_any_spelling(imported):
    preset = imported("model: m\nenforce-eager: 'true'\nmax_num_seqs: lots", "c.yaml")
    assert preset["server"] == {"enforce-eager": True, "max-num-seqs": "<unknown>"}
