"""The manual's walk-through runs as it is printed."""

import json
import re

from support import ROOT, SUITE, run_line, said, write_files

PAGE = (ROOT / "docs" / "walk-through.md").read_text()


def verdict_in(output):
    return re.search(r"(?m)^mine: [\w-]+", output)[0]


def test_the_walk_through_goes_as_it_is_printed(project, monkeypatch):
    """On the scripted server, with a suite of three tests."""
    monkeypatch.setenv("HF_HUB_CACHE", str(hub := project.path / "hub"))
    write_files(hub, {"models--HuggingFaceTB--SmolLM2-135M-Instruct/snapshots/a/config.json": "{}"})
    write_files(project.path, {"start.sh": re.search(r"(?ms)^```bash\n(.*?)^```", PAGE)[1]})
    rules = json.dumps([[{"max-num-batched-tokens": "8"}, {"ttft": 0.04}]])
    project.preset("smollm2-cpu", script={"rules": rules}, hardware={"gpus": 0})
    sessions = "".join(re.findall(r"(?ms)^```console\n(.*?)^```", PAGE))
    verdicts = []
    for command, printed in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", sessions):
        result = run_line(command)
        if " init " in command:
            for path in (project.path / "suites").glob("test_*.py"):
                path.unlink()
            project.suite(SUITE)
        if command.startswith("cat "):
            assert result.outlines == printed.splitlines()
        if command.startswith("pytest "):
            verdicts.append(verdict := verdict_in(printed))
            assert verdict_in(result.stdout.str()) == verdict, said(result)
        else:
            assert result.ret == 0, (command, said(result))
    assert verdicts == ["mine: pass", "mine: regression"]
    assert run_line("pytest suites/ --preset mine").outlines[-2].startswith("Nothing to do.")
