"""The half of the plugin that gathers results. It alone writes baselines, history and reports."""

import os
import shlex
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import pytest

from ..errors import InputError, VllmbenchError
from ..files import write_atomically
from ..gate import recording
from ..gate.judge import value_of
from ..gate.verdict import conclude
from ..presets.expectations import parse_expectations
from ..presets.lint import dropped_by_vllm, lint
from ..presets.schema import Host, Preset
from ..records.raw import digest
from ..records.results import FORMAT, Case, Machine, PresetResult, RunResult
from ..records.store import Store, now, preset_folder, readable_json
from ..redact import printable, scrub
from ..reports import terminal
from . import collection, placement
from .briefing import Briefing, Dispatch


class Controller:
    def __init__(
        self,
        config: pytest.Config,
        briefing: Briefing,
        presets: Mapping[str, Preset],
        paths: Mapping[str, Path],
        hosts: Mapping[str, Host],
        store: Store,
        baselines: Path,
    ) -> None:
        self.briefing = briefing
        self._config, self._presets, self._hosts = config, presets, hosts
        self._store, self._baselines = store, baselines
        self._lint = {name: lint(preset) + dropped_by_vllm(paths[name]) for name, preset in presets.items()}
        self._states: dict[str, PresetResult] = {}
        self._cases: dict[str, list[Case]] = {name: [] for name in presets}
        self._started = now()
        self._command = shlex.join(["pytest", *map(str, config.invocation_params.args)])
        self._scope = recording.Scope(
            collection.is_partial(config), [config.rootpath / briefing.suites, config.rootpath]
        )
        self._problems: list[str] = []
        self._run: RunResult | None = None
        self._benchmark_json = take_benchmark_json(config)
        self._placement = placement.Placement(config, presets, hosts)

    def pytest_report_header(self) -> list[str]:
        return [f"vllmbench: {', '.join(self._presets)}"]

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        if any(not spec.popen or spec.chdir for spec in specs):
            placement.make_paths_absolute(self._config)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        local = bool(node.gateway.spec.popen)
        there = {"controller": os.getpid()} if local else {"run_folder": None, "machine_label": None}
        node.workerinput["vllmbench"] = msgspec.json.encode(
            msgspec.structs.replace(self.briefing, **there)
        ).decode()

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_make_scheduler(self) -> Any:
        from .scheduler import PresetScheduler

        return PresetScheduler(self._config, self._placement)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (sent := report.__dict__.pop("vllmbench", None)) is None:
            if report.failed and (
                name := collection.preset_in(report.nodeid, self._presets)
            ):  # a worker crashed
                self._cases[name].append(
                    Case(report.nodeid, "failed", report.nodeid, "other", report.longreprtext)
                )
            return
        dispatch = msgspec.json.decode(sent, type=Dispatch)
        name = dispatch.state.name
        if dispatch.state.boots or name not in self._states:
            self._states[name] = dispatch.state
        folder = self._store.run_folder(self.briefing.run_id) / preset_folder(name)
        try:
            for file, data in {**dispatch.logs, "requests.jsonl.gz": dispatch.raw}.items():
                if data:
                    folder.mkdir(parents=True, exist_ok=True)
                    with (folder / Path(file).name).open("ab") as stored:
                        stored.write(data)
        except OSError as error:
            self._problems.append(f"{folder}: the raw record was not written: {error.strerror}")
        if dispatch.case:
            self._cases[name].append(dispatch.case)
            with suppress(InputError):  # so that even SIGKILL keeps what has finished
                self._store.save(self._result(interrupted=True))

    def _result(self, interrupted: bool) -> RunResult:
        results = []
        for name, cases in self._cases.items():
            state = self._states.get(name) or PresetResult(name, Machine("unknown"))
            notes = [*state.notes, *(f"lint: {finding}" for finding in self._lint[name])]
            result = msgspec.structs.replace(state, cases=cases, notes=notes, errors=list(state.errors))
            result.settings = digest(self._presets[name].settings)
            result.verdict, result.advice = conclude(result, self.briefing.mode, interrupted)
            results.append(result)
        partial = self._scope.partial
        whole = not (partial or collection.leaves_files_out(self._config))
        return RunResult(
            FORMAT,
            self.briefing.run_id,
            self._started,
            self.briefing.mode,
            self._command,
            results,
            interrupted,
            partial,
            whole,
        )

    def _check_coverage(self, result: PresetResult, run: RunResult) -> None:
        """Thresholds and baseline entries that no test reached."""
        preset, briefing = self._presets[result.name], self.briefing
        whole = run.whole and not result.failure() and briefing.mode != "measure"
        for wanted in {found.name: found for found in parse_expectations(preset.expect)}.values():
            covered = [m for m in result.measurements() if wanted.covers(m.key)]
            needs_baseline = wanted.metric in ("top1_agreement", "logprob_change") and any(
                m.scored for m in covered
            )
            if not any(value_of(m, wanted.metric) is not None for m in covered):
                message = f"expect: nothing measured {wanted.name}, so it was not checked"
                fix = "; add a test that measures it, or remove it"
                result.errors.append(message + fix) if whole and not needs_baseline else result.notes.append(
                    message
                )
        recorded = briefing.baselines[preset.gate.reference or result.name]
        if briefing.mode != "gate" or not result.identity:
            return
        if result.machine.name not in recorded and recorded:
            result.notes.append(
                f"there are baselines for {', '.join(recorded)}, and this machine is {result.machine.name}"
            )
        elif recorded and (gone := recording.unmatched(recorded[result.machine.name], result, self._scope)):
            result.unmatched = len(gone)
            (result.errors if briefing.strict else result.notes).append(
                f"in the baseline, and not measured: {', '.join(gone)}"
            )

    def _record(self, result: PresetResult) -> None:
        extend, gate = self.briefing.mode == "extend", self._presets[result.name].gate
        try:
            if result.errors:
                raise InputError(f"nothing was recorded for {result.name}, because of the error above")
            result.notes += recording.record(
                self._baselines, [result], gate, extend=extend, scope=self._scope
            )
        except InputError as error:
            result.errors.append(str(error))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> Generator[None]:
        yield
        if self._config.getoption("collectonly") or not self._states:
            return
        stopped = exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        run = self._run = self._result(stopped)
        for result in run.presets:
            cut_short = stopped or bool(session.shouldfail or session.shouldstop)
            if not cut_short:
                self._check_coverage(result, run)
                if run.mode in ("update", "extend"):
                    self._record(result)
            result.verdict, result.advice = conclude(result, run.mode, cut_short)
        for publish in (self._save, self._export):
            try:
                publish(run)
            except VllmbenchError as error:
                self._problems.append(str(error))
        if not exitstatus and (self._problems or any(result.errors for result in run.presets)):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _save(self, run: RunResult) -> None:
        if warning := self._store.add_to_history(run):
            run.presets[0].notes.append(warning)
        self._store.save(run)

    def _export(self, run: RunResult) -> None:
        here = self._config.invocation_params.dir
        if path := self._config.getoption("vllmbench_json"):
            write_atomically(here / path, readable_json(run))
        if self._benchmark_json:
            from ..reports.exports import pytest_benchmark

            write_atomically(here / self._benchmark_json, pytest_benchmark(run))
        if os.environ.get("GITHUB_ACTIONS") == "true" and run.mode != "measure":
            from ..reports.github import write_job_summary

            write_job_summary(run)

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._run and os.environ.get("GITHUB_ACTIONS") == "true" and self._run.mode != "measure":
            from ..reports.github import annotations

            for line in annotations(self._run):
                terminalreporter.write_line(line)

    def pytest_unconfigure(self) -> None:
        """After pytest's own last lines, so that the verdict is what the eye lands on."""
        reporter = self._config.pluginmanager.get_plugin("terminalreporter")
        if not self._run or not reporter:
            return
        verbose = self._config.getoption("verbose") > 0
        folder = os.path.relpath(self._store.run_folder(self._run.id), self._config.invocation_params.dir)
        for result in self._run.presets:
            reporter.write_sep("=", printable(f"vllmbench: {result.name} on {result.machine.name}"))
            for line in terminal.summary(result, verbose):
                reporter.write_line(printable(scrub(line)))
        reporter.write_line(f"\nresults: {folder}")
        for problem in dict.fromkeys(self._problems):
            reporter.write_line(printable(scrub(f"error: {problem}")), red=True)
        for result in self._run.presets:
            colour = terminal.COLOURS.get(result.verdict, "red")
            reporter.write_line(
                printable(f"{result.name}: {result.verdict}. {result.advice}"), bold=True, **{colour: True}
            )


def take_benchmark_json(config: pytest.Config) -> str | None:
    """The path given to pytest-benchmark's --benchmark-json, which writes nothing without its own fixture."""
    given = config.getoption("benchmark_json", None)
    return str(given if isinstance(given, (str, Path)) else given.name) if given else None
