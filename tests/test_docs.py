"""The docs' examples run, and their tables match the code."""

import json
import re
import shlex
from importlib.metadata import version

import pytest
import yaml
from support import DATA, ROOT, SPECULATION, run_line, said, write_files

from pytest_vllmbench.cli import parser
from pytest_vllmbench.experiments.ab import EXIT_CODES
from pytest_vllmbench.presets.flags import flatten
from pytest_vllmbench.presets.schema import Preset
from pytest_vllmbench.records.catalog import METRICS
from pytest_vllmbench.records.findings import Code
from pytest_vllmbench.records.verdicts import Verdict

PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}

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
        assert (
            f"| `{name}` | {found.unit} | {found.better} | {found.formula} | {found.peers} |"
            in PAGES["metrics.md"]
        )
    for code in set(Code) - {Code.NOT_MEASURED}:
        assert f"| `{code}` | {code.level} |" in PAGES["verdicts.md"]
    for verdict in set(Verdict) - {*EXIT_CODES, Verdict.IMPORTED, Verdict.REPORTED, Verdict.UNDECIDED}:
        assert f"| `{verdict}` |" in PAGES["verdicts.md"]
    for verdict, code in EXIT_CODES.items():
        assert f"| `{verdict}` | {code} |" in PAGES["experiments.md"]


def test_every_preset_key_has_a_row_of_its_own_and_a_sentence_in_the_schema(cli):
    assert cli("schema", "keys")[1] == PAGES["keys.md"]
    rows = re.findall(r"(?m)^\| `([\w.]+)` \|.*\| (.*) \|$", PAGES["keys.md"])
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
        if names.search(page) and name not in ("glossary.md", "keys.md"):
            assert "glossary.md#other-tools" in page, name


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
