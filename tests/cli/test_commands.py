import json
import re
import sys

import pytest
from support import QUIET, ROOT, write_files

from pytest_vllmbench.cli import parser
from pytest_vllmbench.reports import charts


def test_init_writes_our_own_files_and_replaces_nothing(pytester, cli):
    write_files(pytester.path, {"conftest.py": "# mine\n"})
    output = cli("init")[1]
    assert "kept your conftest.py" in output
    assert "Next: pytest suites/ --vllmbench-preset smollm2-cpu" in output
    ours = [path.relative_to(ROOT) for path in (ROOT / "suites").rglob("*.*") if path.suffix != ".pyc"]
    assert all((pytester.path / name).read_bytes() == (ROOT / name).read_bytes() for name in ours)
    assert cli("preset", "validate")[0] == 0
    assert [line.split()[0] for line in cli("preset", "list", "--family", "qwen3")[1].splitlines()] == [
        "name",
        "qwen3-32b-tp2",
        "qwen3-8b",
    ]


def test_text_that_the_terminal_cannot_show_is_escaped(pytester, monkeypatch):
    write_files(pytester.path, {"suites/presets/p.yaml": "model: m\nnotes: 速い"})
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    result = pytester.run(sys.executable, "-m", "pytest_vllmbench.cli", "preset", "show", "p")
    assert (result.ret, "\\u901f" in result.stdout.str()) == (0, True)


def test_show_new_explain_and_diff(project, cli):
    assert (
        cli(
            "preset",
            "new",
            "q",
            "--from",
            "p",
            "--set",
            "server.enable_prefix_caching=false",
            "--set",
            "env.HF_TOKEN=abcdefg",
        )[0]
        == 0
    )
    shown = json.loads(cli("preset", "show", "q", "--json")[1])
    assert (shown["server"], shown["argv"][1:]) == (
        {"enable-prefix-caching": False},
        ["serve", "tiny", "--no-enable-prefix-caching"],
    )
    assert {"model", "server", "env", "launch", "argv"} <= shown.keys()
    explained, diff = cli("preset", "explain", "q")[1], cli("preset", "diff", "p", "q")[1]
    assert ["server.enable-prefix-caching", "q", "false"] in map(str.split, explained.splitlines())
    assert ["server.enable-prefix-caching", "unset", "false"] in map(str.split, diff.splitlines())
    assert "abcdefg" not in f"{shown}{explained}{diff}"
    assert cli("preset", "new", "q", "--from", "p")[0] == 2


def test_a_pasted_command_gets_to_a_first_verdict(project, cli):
    (project.path / "run.sh").write_text(
        f"SCRIPT_EXACT=true {project.vllm} serve tiny \\\n  --max-model-len 2K --port 8000\n"
    )
    assert cli("preset", "import", "run.sh", "--name", "mine")[0] == 0
    project.run(presets=["mine"]).assert_outcomes(passed=3)
    assert project.latest.identity["context_limit"] == "2048"


def test_preflight_finds_what_would_stop_a_boot(project, cli, serve):
    project.preset(
        model="/no/model", launch={"command": ["no-such-vllm"]}, server={"tensor-parallel-size": 64}
    )
    status, output = cli("preflight", "p")
    assert (status, [line.split()[1] for line in output.splitlines() if line.startswith("FAIL")]) == (
        1,
        ["GPUs", "launcher", "model"],
    )
    project.preset(launch={"url": serve(env={"VLLM_API_KEY": "open-sesame"})}, env=None)
    assert "HTTP 401" in cli("preflight", "p")[1]
    assert cli("preflight", "p", "--set", "client.api_key=open-sesame")[0] == 0
    assert project.boots == []


def test_recommend_ranks_what_fits_by_what_was_recorded(project, cli):
    for name, tpot in (("p", 0.002), ("fast", 0.001), ("new", 0.001)):
        project.preset(name, {"tpot": tpot, **QUIET}, hardware={"gpus": 0}, workloads=["chat"])
    project.preset("huge", hardware={"gpus": 64}, workloads=["chat"])
    project.record("-k", "speed", presets=["p", "fast"])
    lines = [
        " ".join(line.split()) for line in cli("preset", "recommend", "--workload", "chat")[1].splitlines()
    ]
    assert lines[1:3] == ["1 fast experimental 1,000", "2 p experimental 500"]
    assert ("does not fit" in lines[3], "no decode_tps is recorded" in lines[4]) == (True, True)
    turned = {"hardware": {"gpus": 0}, "gate": {"directions": {"decode_tps": "lower"}}}
    project.preset("p", **turned)
    assert "p says that lower is better for decode_tps, and fast says higher" in cli("preset", "recommend")[1]
    project.preset("fast", **turned)
    assert [line.split()[1] for line in cli("preset", "recommend")[1].splitlines()[1:3]] == ["p", "fast"]


def test_the_presets_directions_hold_in_the_chart_the_history_and_the_exports(project, cli):
    project.record("-k", "speed")
    project.preset(gate={"directions": {"ttft_ms": "higher"}})
    project.run("-k", "speed")
    (chart,) = charts.changes(project.latest)
    assert [row["worse"] for row in chart["rows"] if row["name"].endswith(" ttft_ms")] == ["left"]
    assert re.search(r"ttft_ms .* higher ", cli("history", "--metric", "ttft_ms")[1])
    bigger, smaller = (cli("export", f"--format=action-{which}")[1] for which in ("bigger", "smaller"))
    assert (' ttft_ms"' in bigger, ' ttft_ms"' in smaller) == (True, False)


@pytest.mark.parametrize(
    "args",
    [
        "preset show pp",
        "preset import absent.yaml",
        "preset import conftest.py",
        "report",
        "compare a b",
        "ab p",
        "ab p p --metric speed",
        "ab p p --max-boots 5",
        "sweep p --vary K",
        "bisect p p",
        "record p --boots 0",
    ],
)
def test_bad_input_is_one_line_with_status_2(project, cli, args):
    status, output = cli(*args.split())
    assert (status, output[:7], output.count("\n")) == (2, "error: ", 1)


def test_the_commands_are_pinned():
    assert " ".join(parser()._subparsers._group_actions[0].choices) == (
        "init pytest preset preflight up down record ab sweep bisect plan why profile accept log promote report export comment compare history import labeller schema table clean"
    )
