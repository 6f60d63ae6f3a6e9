"""The docs' examples run, and their tables match the code."""

import json
import re
import shlex

import pytest
import yaml
from support import ROOT, SPECULATION, said, write_files

from pytest_vllmbench.cli import parser
from pytest_vllmbench.experiments.ab import EXIT_CODES
from pytest_vllmbench.presets.flags import flatten
from pytest_vllmbench.presets.schema import Preset
from pytest_vllmbench.records.catalog import METRICS
from pytest_vllmbench.records.findings import Code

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
        if hasattr(parsed, "dry_run") or words[1:2] in (
            ["list"],
            ["show"],
            ["explain"],
            ["diff"],
            ["new"],
            ["render"],
        ):
            status, output = cli(*words, *["--dry-run"] * hasattr(parsed, "dry_run"))
            assert status == 0, (words, output)


def test_the_tables_match_the_code():
    for name, found in METRICS.items():
        assert (
            f"| `{name}` | {found.unit} | {found.better} | {found.formula} | {found.peers} |"
            in PAGES["metrics.md"]
        )
    for code in set(Code) - {Code.NOT_MEASURED}:
        assert f"| `{code}` | {code.level} |" in PAGES["gate.md"]
    for verdict, code in EXIT_CODES.items():
        assert f"| `{verdict}` | {code} |" in PAGES["experiments.md"]


def test_every_preset_key_is_described():
    keys = {part for key in flatten(Preset().model_dump()) for part in key.split(".")}
    assert {key for key in keys if not re.search(rf"`(\w+\.)*{key}[`.:]", PAGES["presets.md"])} == set()


@pytest.mark.parametrize("kind", ["preset", "result"])
def test_the_published_schemas_are_current(cli, kind):
    assert cli("schema", kind)[1] == (ROOT / "docs" / f"{kind}.schema.json").read_text()


def test_links_lead_somewhere():
    for name, page in PAGES.items():
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page):
            assert ((ROOT if name == "README.md" else ROOT / "docs") / target).exists(), f"{name}: {target}"
