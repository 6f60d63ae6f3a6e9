"""Where a decided run goes: hooks, files, GitHub and the terminal."""

import copy
import os
from pathlib import Path
from typing import Any

import pytest

from ..errors import InputError
from ..files import write_atomically
from ..records.results import RunResult
from ..records.store import Store, readable_json
from ..records.verdicts import Verdict
from ..redact import pastable, printable, scrub
from ..reports import terminal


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


def summarise(run: RunResult, config: pytest.Config, store: Store, reporter: Any) -> None:
    for result in run.presets:
        reporter.write_sep("=", printable(f"vllmbench: {result.name} on {result.machine.name}"))
        for text, tone in terminal.summary(result, config.getoption("verbose") > 0):
            reporter.write_line(printable(text), **({tone: True} if tone else {}))
    folder = os.path.relpath(store.run_folder(run.id), config.invocation_params.dir)
    reporter.write_line(f"results: {folder}")
    for result in run.presets:
        line = f"{result.name}: {result.verdict}. {result.advice}"
        if result.verdict.fails and result.verdict is not Verdict.INTERRUPTED:
            if "`" not in line:
                line += f" `{pastable(['vllmbench', 'report', folder])}` shows more."
            which = ["--preset", result.name] if run.presets[1:] else []
            line += f" `{pastable(['vllmbench', 'why', folder, *which])}` looks for the cause."
        reporter.write_line(printable(line), bold=True, **{terminal.colour(result.verdict): True})
