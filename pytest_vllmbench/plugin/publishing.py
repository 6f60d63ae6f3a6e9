"""Where a decided run goes: hooks, files, GitHub and the terminal."""

import copy
import os
from pathlib import Path
from typing import Any

import pytest

from ..errors import InputError
from ..files import write_atomically
from ..records.results import PresetResult, RunResult
from ..records.store import Store, readable_json
from ..records.verdicts import Verdict
from ..redact import printable, scrub
from ..reports import overview, terminal
from .commands import project_places

LEAST_WIDTH = 60


def _on_github(run: RunResult) -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true" and run.mode != "measure"


def call_hooks(run: RunResult, config: pytest.Config, store: Store) -> None:
    for result in run.presets:
        try:
            config.hook.pytest_vllmbench_decision(
                name=result.name, decision=copy.deepcopy(result.decision), config=config
            )
        except (Exception, pytest.fail.Exception) as error:  # the results must be kept all the same
            raise InputError(f"pytest_vllmbench_decision raised {error!r}") from None


def export(run: RunResult, config: pytest.Config, store: Store) -> None:
    here = config.invocation_params.dir
    # pytest-benchmark owns this option, and writes nothing without its own fixture.
    if given := config.getoption("benchmark_json", None):
        from ..reports.exports import pytest_benchmark

        write_atomically(
            here / (given if isinstance(given, (str, Path)) else given.name), pytest_benchmark(run)
        )
    if _on_github(run):
        from ..reports.github import write_job_summary

        write_job_summary(run)
    if path := config.getoption("vllmbench_json"):
        write_atomically(here / path, readable_json(run))


def save(run: RunResult, config: pytest.Config, store: Store) -> None:
    if warning := store.add_to_history(run):
        run.presets[0].notes.append(scrub(warning))
    store.save(run)


def annotate(run: RunResult, reporter: Any) -> None:
    if _on_github(run):
        from ..reports.github import annotations

        for line in annotations(run):
            reporter.write_line(line)


def hide_pytests_failures(config: pytest.Config) -> None:
    """Turns off pytest's two lists of failures, unless the user has asked for them."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    options = config.option
    if reporter and options.verbose <= 0 and (options.tbstyle, options.reportchars) == ("auto", "fE"):
        options.tbstyle = "no"
        reporter.reportchars = reporter.reportchars.replace("f", "").replace("E", "")


def _weight(result: PresetResult) -> tuple[bool, ...]:
    verdict = result.verdict
    return verdict.fails and verdict is not Verdict.INTERRUPTED, verdict.fails, verdict.warns


def summarise(run: RunResult, config: pytest.Config, store: Store, reporter: Any) -> None:
    """Prints each preset's summary. Failures come last, where the eye lands."""
    folder = os.path.relpath(store.run_folder(run.id), config.invocation_params.dir)
    width = max(LEAST_WIDTH, config.get_terminal_writer().fullwidth)
    several = len(run.presets) > 1
    for result in sorted(run.presets, key=_weight):
        reporter.write_sep("=", printable(f"vllmbench: {result.name} on {result.machine.name}"))
        step = overview.next_step(result, folder, several, project_places(config))
        for text, tone in terminal.summary(result, config.getoption("verbose") > 0, width, step):
            reporter.write_line(printable(text), **({tone: True} if tone else {}))
