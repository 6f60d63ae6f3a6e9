"""The docs' examples run, and their tables match the code."""

import argparse
import json
import re
import shlex
from importlib.metadata import version

import pytest
import yaml
from support import DATA, ROOT, SPECULATION, run_line, said, write_files

from pytest_vllmbench import Bench, plugin
from pytest_vllmbench.cli import parser
from pytest_vllmbench.experiments.ab import EXIT_CODES
from pytest_vllmbench.presets.flags import flatten
from pytest_vllmbench.presets.schema import Preset
from pytest_vllmbench.records.catalog import METRICS
from pytest_vllmbench.records.findings import Code
from pytest_vllmbench.records.verdicts import Verdict
from pytest_vllmbench.stats.effect import Effect
from pytest_vllmbench.stats.estimate import Estimate
from pytest_vllmbench.stats.rule import Call, judge, race
from pytest_vllmbench.stats.thresholds import MARGIN, Limits

PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
MANUAL = "\n".join(PAGES.values())
ARROWS = {"higher": "↑", "lower": "↓", "": ""}

LM_EVAL_ROW = {
    "doc_id": 0,
    "target": "18",
    "filter": "strict-match",
    "metrics": ["exact_match"],
    "exact_match": 1.0,
}


def blocks(language):
    return [
        block for page in PAGES.values() for block in re.findall(rf"(?ms)^```{language}\n(.*?)^```", page)
    ]


def commands_of(found):
    """Gives each command of a parser, such as `record` and `preset list`."""
    for action in found._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                yield name
                yield from (f"{name} {rest}" for rest in commands_of(inner))


def test_the_manual_has_at_most_20_000_words():
    words = {name: len(page.split()) for name, page in PAGES.items()}
    assert sum(words.values()) <= 20_000, words


def test_the_manual_names_each_command_option_call_marker_and_hook(pytester):
    usage = pytester.runpytest("--help").stdout.str()
    markers = pytester.runpytest("--markers").stdout.str()
    names = {
        *(f"vllmbench {command}" for command in commands_of(parser())),
        *re.findall(r"(?m)^  (--vllmbench-[\w-]+|vllmbench_\w+)", usage),
        *re.findall(r"mark\.(vllm_\w+)", markers),
        *(f"{name}(" for name in vars(Bench) if not name.startswith("_")),
        *(name for name in vars(plugin.Hooks) if name.startswith("pytest_")),
    }
    assert names >= {"vllmbench preset list", "--vllmbench-strict", "vllmbench_results", "vllm_set"}
    assert {name for name in names if name not in MANUAL} == set()


@pytest.mark.parametrize(
    "claim", ["the same decision", "functions of the raw", "recomputed", "only gathers evidence"]
)
def test_the_manual_makes_no_claim_that_proved_false(claim):
    assert claim not in " ".join(MANUAL.split())


def test_an_experiment_can_disagree_with_the_gate_as_the_manual_says():
    effect = Effect(Estimate(loss=0.025, boot_error=0.001))
    of_the_gate = judge(effect, Limits.of(0.03, 0.01, first_token=False)).call
    assert (of_the_gate, race(effect, MARGIN)) == (Call.SAME, Call.WORSE)
    assert "its verdict can differ from the gate's" in PAGES["experiments.md"]


def test_a_stored_run_keeps_its_metrics_without_its_requests_as_the_manual_says(project, cli):
    project.preset()
    project.suite("def test_speed(vllm_bench):\n    vllm_bench.throughput(32, 8)\n")
    project.run()
    before = cli("export", "--format=csv")
    (requests,) = project.path.glob(".vllmbench/runs/*/*/requests.jsonl.gz")
    requests.unlink()
    assert "decode_tps" in before[1]
    assert cli("export", "--format=csv") == before
    assert "Metrics are computed once" in PAGES["ci.md"]


def test_cell_occurs_only_in_the_names_of_the_interface():
    assert re.findall(r"(?i).*\bcells?\b.*", re.sub(r"`[^`\n]*`", "", MANUAL)) == []


def test_the_python_examples_pass(project):
    project.preset(server=SPECULATION | {"max-model-len": 16384})
    project.suite("\n".join(blocks("python")))
    write_files(
        project.path, {"checks.jsonl": blocks("jsonl")[0], "samples_gsm8k.jsonl": json.dumps(LM_EVAL_ROW)}
    )
    project.suite(next(block for block in blocks("python") if "pytest_vllmbench_" in block), "conftest.py")
    result = project.run()
    assert result.parseoutcomes().keys() == {"passed"}, said(result)


def test_the_yaml_examples_load_and_every_command_parses_and_the_offline_ones_run(pytester, cli):
    cli("init")
    named = [(found[1], block) for block in blocks("yaml") if (found := re.match(r"# (suites/\S+)", block))]
    write_files(pytester.path, dict(named))
    assert all(yaml.safe_load(block) for block in blocks("yaml"))
    assert (len(named) > 3, cli("preset", "validate")[0]) == (True, 0)
    lines = [shlex.split(line, comments=True) for block in blocks("sh") for line in block.splitlines()]
    for words in (line[1:] for line in lines if line[:1] == ["vllmbench"]):
        words = words[: words.index("--")] if "--" in words else words
        parsed = parser().parse_args(words)
        if (hasattr(parsed, "fresh") and words[0] != "why") or words[1:2] in (
            ["list"],
            ["show"],
            ["explain"],
            ["diff"],
            ["new"],
            ["render"],
        ):
            result = run_line(shlex.join(["vllmbench", *words, *["--dry-run"] * hasattr(parsed, "dry_run")]))
            assert result.ret == 0, (words, said(result))


def test_the_tables_match_the_code():
    for name, found in METRICS.items():
        peers = f" ({found.peers})" if found.peers else ""
        assert f"\n`{name}`{ARROWS[found.better]} | {found.formula}{peers}\n" in PAGES["metrics.md"]
    for code in set(Code) - {Code.NOT_MEASURED}:
        assert f"| `{code}` | {code.level} |" in PAGES["verdicts.md"]
    for verdict in set(Verdict) - {*EXIT_CODES, Verdict.IMPORTED, Verdict.REPORTED, Verdict.UNDECIDED}:
        assert f"| `{verdict}` |" in PAGES["verdicts.md"]
    for verdict, code in EXIT_CODES.items():
        assert f"`{verdict}` | {code} |" in PAGES["experiments.md"]


def test_every_preset_key_has_a_row_of_its_own_and_a_sentence_in_the_schema(cli):
    assert cli("schema", "keys")[1] == PAGES["keys.md"]
    rows = re.findall(r"(?m)^`([\w.]+)(?:: .*?)?` \| (.*)$", PAGES["keys.md"])
    keys = [key for key, _ in rows]
    assert (set(flatten(Preset().model_dump())) - set(keys), len(keys)) == (set(), len(set(keys)))
    assert all(meaning.endswith(".") for _, meaning in rows)
    schema = json.loads(cli("schema", "preset")[1])
    assert schema["$defs"]["Gate"]["properties"]["tolerance"]["description"] in PAGES["keys.md"]


def test_the_upgrade_notes_name_this_version_and_each_default_that_changed():
    notes = PAGES["limits.md"].partition(f"## Upgrading to {version('pytest-vllmbench')}\n")[2]
    today = flatten(Preset().model_dump(mode="json"))
    changed = {
        key
        for path in DATA.glob("format-*/defaults.json")
        for key, default in json.loads(path.read_text()).items()
        if today[key] != default
    }
    assert changed >= {"gate.outputs", "gate.confirm"}
    assert {key for key in changed if f"`{key}`" not in notes} == set()


def test_a_page_that_names_another_tool_says_what_it_is():
    names = re.compile("chat-c1|mjolnir|kbench|llama-benchy|guidellm|aiperf|sparkrun|Genesis")
    for name, page in PAGES.items():
        if names.search(page) and name not in ("metrics.md", "keys.md"):
            assert "metrics.md#other-tools" in page, name


def test_the_architecture_page_names_each_part_of_the_package():
    parts = {
        p.name + "/" * p.is_dir()
        for p in (ROOT / "pytest_vllmbench").glob("[a-z]*")
        if p.suffix in ("", ".py")
    }
    assert {part for part in parts if f"`{part}`" not in PAGES["architecture.md"]} == set()


@pytest.mark.parametrize("kind", ["preset", "result"])
def test_the_published_schemas_are_current(cli, kind):
    assert cli("schema", kind)[1] == (ROOT / "docs" / f"{kind}.schema.json").read_text()


def test_links_lead_somewhere():
    for name, page in PAGES.items():
        for target, part in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page):
            path = (ROOT if name == "README.md" else ROOT / "docs") / (target or name)
            assert path.exists(), f"{name}: {target}"
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text().lower()) if part else []
            assert part in ["", *(re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings)], (
                name,
                part,
            )
