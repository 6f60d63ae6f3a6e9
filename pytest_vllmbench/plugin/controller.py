"""The half of the plugin that decides on the whole run. It alone writes baselines, history and reports."""

import os
import time
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import pytest
from msgspec.structs import replace

from ..errors import InputError, VllmbenchError
from ..files import append_whole
from ..gate import recording
from ..gate.advice import Recording
from ..gate.baseline import Baseline, of_machine
from ..gate.conclusion import concluded, decision_on
from ..gate.trail import image_trail
from ..host.machine import slug
from ..presets.schema import Host, Preset
from ..presets.shipped import missing_tests
from ..records.raw import digest
from ..records.results import FORMAT, Case, Decision, Invocation, PresetResult, RunResult
from ..records.store import RAW_FILE, Store, now, preset_folder
from ..records.verdicts import Cause
from ..redact import pastable, scrub
from ..servers.finding import machine_of
from . import COLLECTOR, collection, placement, publishing
from .attempt import failure_text
from .gathering import Gathered
from .messages import Census, WorkerInput, WorkerUpdate
from .pull_request import PullRequest

SAVING_SHARE = 0.05  # of the run's time, past the first second
_FINISHED = (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED)


@dataclass(frozen=True)
class Selected:
    """A preset that the user named."""

    preset: Preset
    written: Preset  # before a hook changed it, as the `vllmbench` command sees it
    lint: list[str]
    commands: Recording
    invocation: Invocation


class Controller:
    """Gathers the evidence from the workers, and ends the run with the decision's exit code."""

    def __init__(
        self,
        config: pytest.Config,
        orders: WorkerInput,
        selected: Mapping[str, Selected],
        hosts: Mapping[str, Host],
        store: Store,
        baselines: Path,
        request: PullRequest | None,
    ) -> None:
        self._request = request
        self.orders, self._config, self._selected = orders, config, selected
        self._store, self._baselines = store, baselines
        self._gathered = {name: Gathered(name, orders, config.rootpath) for name in selected}
        self._placement = placement.Placement(config, {name: s.preset for name, s in selected.items()}, hosts)
        self._command = pastable(["pytest", *map(str, config.invocation_params.args)])
        self._started, self._began, self._saving = now(), time.monotonic(), 0.0
        self._census: Census = {}
        self._errors: list[str] = []  # of the run as a whole
        self._ran = False
        self._tells_every_failure = True
        self._run: RunResult | None = None

    def pytest_report_header(self) -> list[str]:
        return [f"vllmbench: {', '.join(self._selected)}"]

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        if any(not spec.popen or spec.chdir for spec in specs):
            placement.make_paths_absolute(self._config)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        spec = node.gateway.spec
        there: dict[str, Any] = {"controller": os.getpid()}
        if not spec.popen:
            there = dict.fromkeys(["run_folder", "kept_folder", "machine_label"])
            hosts = self.orders.hosts.items()
            own = machine_of(spec.ssh) if spec.ssh else None
            there["hosts"] = {name: host for name, host in hosts if machine_of(host["ssh"]) != own}
        node.workerinput["vllmbench"] = msgspec.json.encode(replace(self.orders, **there)).decode()

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_make_scheduler(self) -> Any:
        from .scheduler import PresetScheduler

        return PresetScheduler(self._config, self._placement)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._census = getattr(node, "workeroutput", {}).get("vllmbench") or self._census

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self) -> Generator[None, object, object]:
        collector: Any = self._config.pluginmanager.get_plugin(COLLECTOR)
        self._ran, self._census = not self._config.getoption("collectonly"), collector.census
        return (yield)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._tells_every_failure = False
            self._errors.append(scrub(f"{report.nodeid} could not be collected"))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        updates = [
            msgspec.json.decode(sent, type=WorkerUpdate) for sent in report.__dict__.pop("vllmbench", ())
        ]
        if report.failed and (report.sections or not hasattr(report, "vllmbench_cause")):
            self._tells_every_failure = False
        is_news = False
        for update in updates:
            gathered = self._gathered[update.state.name]
            is_news |= not update.case.unused and gathered.cases.get(update.case.key) != update.case
            gathered.take(update)
            self._keep_files(update)
        name, nodeid = collection.preset_in(report.nodeid, self._selected), scrub(report.nodeid)
        if report.failed and name is None:
            message = failure_text(report).partition("\n")[0]
            self._errors.append(f"{nodeid} failed; it uses no server\n  {message}")
        elif (
            report.failed and name and report.when not in ("setup", "call", "teardown")
        ):  # its worker crashed
            self._gathered[name].cases[nodeid] = Case(
                nodeid, "failed", nodeid, Cause.OTHER, scrub(report.longreprtext)
            )
        if is_news and self._saving < 1 + SAVING_SHARE * (time.monotonic() - self._began):
            began = time.monotonic()
            with suppress(InputError):  # so that even SIGKILL keeps what has finished
                self._store.save(
                    self._whole([self._decided(self._evidence(n, True)) for n in self._selected], True)
                )
            self._saving += time.monotonic() - began

    def _keep_files(self, update: WorkerUpdate) -> None:
        folder = self._store.run_folder(self.orders.run_id) / preset_folder(update.state.name)
        for file, data in {**update.logs, RAW_FILE: update.raw}.items():
            try:
                if data:
                    append_whole(folder / Path(file).name, data)
            except InputError as error:
                self._errors.append(scrub(str(error)))

    def _baseline(self, name: str) -> Baseline | None:
        """Where no server came up to show the machine, its label or a lone baseline tells what was missed."""
        recorded, machine = self.orders.baselines_of(name), self._gathered[name].machine
        if machine:
            return of_machine(recorded, machine)
        if self.orders.machine_label:
            return recorded.get(slug(self.orders.machine_label))
        return next(iter(recorded.values())) if len(recorded) == 1 else None

    def _evidence(self, name: str, stopped: bool) -> PresetResult:
        selected, baseline, recorded = (
            self._selected[name],
            self._baseline(name),
            self.orders.baselines_of(name),
        )
        result = self._gathered[name].result(
            self._census, [*baseline.entries, *baseline.passed] if baseline else (), stopped
        )
        notes = [*result.notes, *(scrub(f"lint: {finding}") for finding in selected.lint)]
        if missing := self._missing_tests:
            notes.append(
                f"the shipped suites have {', '.join(missing)}, which yours lack; `vllmbench init --add-tests` "
                "adds them, and a comment that names one turns this note off"
            )
        if recorded and result.identity and not baseline and self.orders.mode == "gate":
            notes.append(
                f"there are baselines for {', '.join(recorded)}, and this machine is {result.machine.name}"
            )
        return replace(
            result, notes=notes, settings=digest(selected.written.settings), invocation=selected.invocation
        )

    @cached_property
    def _missing_tests(self) -> list[str]:
        return list(missing_tests(self._config.rootpath / "suites"))

    def _decided(self, evidence: PresetResult) -> PresetResult:
        name, orders = evidence.name, self.orders
        selected, baseline = self._selected[name], self._baseline(name) if orders.mode == "gate" else None
        reference = orders.reference(name, baseline, self._gathered[name].machine) if baseline else None
        result = replace(evidence, errors=list(dict.fromkeys([*evidence.errors, *self._errors])))
        decision = decision_on(result, selected.preset, reference, orders.policy, orders.applies)
        return concluded(result, decision, selected.preset, reference, selected.commands)

    def _in_context(self, evidence: PresetResult) -> PresetResult:
        """With what the history and the other side of a pull request say of the run."""
        result, preset, orders = self._decided(evidence), self._selected[evidence.name].preset, self.orders

        def against(baseline: Baseline) -> Decision:
            return decision_on(
                result, preset, orders.reference(result.name, baseline, result.machine), orders.policy
            )

        if orders.mode == "gate" and result.verdict.fails and "image.digest" in result.identity:
            evidence = replace(
                evidence,
                notes=[
                    *evidence.notes,
                    *image_trail(self._store.recent_history(), result, self._baseline(result.name)),
                ],
            )
        name = preset.gate.reference or preset.name
        return self._request.accounted(evidence, result.verdict, name, against) if self._request else evidence

    def _whole(self, results: list[PresetResult], stopped: bool) -> RunResult:
        whole = not any(result.selection or result.missing for result in results)
        run_id, mode, picked = self.orders.run_id, self.orders.mode, self.orders.selection.picks_tests
        return RunResult(FORMAT, run_id, self._started, mode, self._command, results, stopped, picked, whole)

    def _recorded(self, evidence: PresetResult) -> PresetResult:
        result, prune = self._decided(evidence), self._config.getoption("vllmbench_prune")
        if result.verdict.fails:
            return replace(evidence, notes=[*evidence.notes, "nothing was recorded"])
        try:
            preset, extend = self._selected[result.name].preset, self.orders.mode == "extend"
            _, notes = recording.record(self._baselines, [result], preset, extend=extend, prune=prune)
        except InputError as error:
            return replace(evidence, errors=[*evidence.errors, scrub(str(error))])
        return replace(evidence, notes=[*evidence.notes, *notes[:-1], scrub(notes[-1])])

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> Generator[None]:
        try:
            yield
        except OSError as error:  # such as JUnit XML on a full disk
            self._errors.append(
                scrub(f"another plugin could not write {error.filename or 'its file'}: {error.strerror}")
            )
        stopped = exitstatus not in _FINISHED
        if not self._ran or (stopped and not any(found.cases for found in self._gathered.values())):
            return
        evidence = [self._evidence(name, stopped) for name in self._selected]
        if exitstatus == pytest.ExitCode.TESTS_FAILED and not any(
            self._decided(e).verdict.fails for e in evidence
        ):
            self._errors.append("pytest or another plugin failed the run")
        if self.orders.mode in ("update", "extend"):
            evidence = [self._recorded(found) for found in evidence]
        evidence = [self._in_context(found) for found in evidence]
        run = self._whole([self._decided(found) for found in evidence], stopped)
        # What fails here is an error of the run, so each step gets the decision as it then stands.
        for publish in (publishing.call_hooks, publishing.export, publishing.save):
            try:
                publish(run, self._config, self._store)
            except VllmbenchError as error:
                self._errors.append(scrub(str(error)))
                run = self._whole([self._decided(found) for found in evidence], stopped)
        self._run = run
        if self._tells_every_failure:
            publishing.hide_pytests_failures(self._config)
        if session.exitstatus == pytest.ExitCode.OK and any(result.verdict.fails for result in run.presets):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._run:
            publishing.annotate(self._run, terminalreporter)

    def pytest_unconfigure(self) -> None:
        """After pytest's own last lines, so that the verdict is what the eye lands on."""
        if self._run and (reporter := self._config.pluginmanager.get_plugin("terminalreporter")):
            publishing.summarise(self._run, self._config, self._store, reporter)
