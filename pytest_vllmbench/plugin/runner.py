"""The half of the plugin that runs where the tests do: it owns the server, and judges each test."""

import sys
from collections.abc import Generator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import pytest

from ..bench.bench import Bench
from ..bench.ledger import Ledger
from ..bench.referee import Referee
from ..errors import InputError, InvalidMeasurement, NotApplicable, ServerError, ServerLost, VllmbenchError
from ..gate.judge import Judge
from ..presets.flags import merge
from ..presets.layer import validate
from ..presets.library import remember_secrets
from ..presets.schema import Gate, Preset
from ..records.results import Case, Cause, Machine, PresetResult
from ..records.store import preset_folder
from ..redact import printable, scrub, scrub_data
from ..servers.deployment import Deployment, Site
from . import collection
from .briefing import Briefing, Dispatch

LEDGER = pytest.StashKey[Ledger]()
CAUSE = pytest.StashKey[Cause]()
_QUALITY_FINDINGS = ("collapsed", "dead_drafter", "leak")
_WORST_FIRST: tuple[Cause, ...] = ("quality", "regression", "changed", "threshold", "baseline", "invalid")


class Runner:
    def __init__(self, config: pytest.Config, briefing: Briefing) -> None:
        self._config, self._briefing = config, briefing
        self._presets = {name: Preset.model_validate(data) for name, data in briefing.presets.items()}
        for preset in self._presets.values():
            remember_secrets(preset)
        self._site = Site(config.rootpath, self._say, briefing.machine_label, briefing.controller)
        self._folder = Path(briefing.run_folder or config.rootpath / ".vllmbench" / "runs" / briefing.run_id)
        self._deployments: dict[str, Deployment] = {}
        self._judges: dict[str, Judge] = {}
        self._explained: set[str] = set()  # presets whose loss has been quoted in full
        self._changes: dict[str, list[str]] = {}
        self._invalid: set[str] = set()
        self._shipped: dict[Path, int] = {}

    def _say(self, message: str) -> None:
        plugins = self._config.pluginmanager
        capture, terminal = plugins.get_plugin("capturemanager"), plugins.get_plugin("terminalreporter")
        line = printable(scrub(f"vllmbench: {message}"))
        with capture.global_and_fixture_disabled() if capture else nullcontext():
            if terminal and not hasattr(self._config, "workerinput"):
                terminal.write_line(line)
                terminal.flush()
            else:
                print(line, file=sys.stderr, flush=True)

    def preset(self, name: str | None) -> Preset:
        if name not in self._briefing.selected:
            pytest.fail(
                "name a vllm_ fixture among the test's arguments, so that it runs for each preset",
                pytrace=False,
            )
        return self._presets[name]

    def deployment(self, preset: Preset) -> Deployment:
        if preset.name not in self._deployments:
            self._stop_all()
            deployment = Deployment(preset, self._site, self._folder / preset_folder(preset.name))
            self._deployments[preset.name] = deployment
            try:
                deployment.start()
            except VllmbenchError as error:
                deployment.lost = str(error)
        return self._deployments[preset.name]

    def bench(self, item: pytest.Item, deployment: Deployment) -> Bench:
        preset, briefing = deployment.preset, self._briefing
        self._require_server(item, deployment)
        machine = deployment.machine or Machine("unknown")
        here = {
            name: found[machine.name] for name, found in briefing.baselines.items() if machine.name in found
        }
        if preset.name not in self._judges:
            self._judges[preset.name] = Judge(preset, here.get(preset.gate.reference or preset.name), machine)
        key, judge = self._key(item, preset.name), self._judges[preset.name]
        item.stash[LEDGER] = Ledger(
            key, deployment, judge, briefing.mode, briefing.recording, self._presets, here
        )
        return Bench(item.stash[LEDGER])

    def _key(self, item: pytest.Item, preset: str) -> str:
        return collection.key_of(item, preset, (self._config.rootpath / self._briefing.suites).resolve())

    def is_stopping(self) -> bool:
        return any(deployment.stopping for deployment in list(self._deployments.values()))

    def _stop_all(self) -> None:
        for deployment in self._deployments.values():
            deployment.stop()

    @staticmethod
    def _fail(item: pytest.Item, cause: Cause, message: str) -> NoReturn:
        item.stash[CAUSE] = cause
        label = "fast-but-invalid: " if cause == "quality" else ""
        raise pytest.fail.Exception(printable(scrub(label + message)), pytrace=False) from None

    def _require_server(self, item: pytest.Item, deployment: Deployment | None) -> None:
        if deployment and deployment.lost:
            name, cause = deployment.preset.name, deployment.lost
            if name in self._explained and "\n" in cause:
                cause = cause.partition("\n")[0] + " (the rest is under its first failure)"
            self._explained.add(name)
            self._fail(item, "unstable", f"{name} is not running: {cause}")

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "vllm_preset" in metafunc.fixturenames:
            collection.parametrise(metafunc, [self._presets[name] for name in self._briefing.selected])

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None]:
        written = {item: position for position, item in enumerate(items)}
        yield
        collection.order(items, self._briefing.selected, written)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        name = collection.preset_of(item)
        if name in self._invalid and self._briefing.mode == "measure":
            pytest.skip("quality has failed, so no other number would count")
        try:
            yield
        except Exception:  # a user's fixture may have tripped over a server that is not there
            self._require_server(item, self._deployments.get(name or ""))
            raise
        if "vllm_server" in getattr(item, "fixturenames", ()):
            self._require_server(item, self._deployments.get(name or ""))

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        deployment = self._deployments.get(collection.preset_of(item) or "")
        if deployment is None or deployment.lost:
            return (yield)
        try:
            with deployment.sensing(self._key(item, deployment.preset.name)):
                yield
                if LEDGER in item.stash:
                    self._judge(item, item.stash[LEDGER])
        except NotApplicable as reason:
            ledger = item.stash.get(LEDGER, None)
            if ledger and ledger.runs:  # what it measured before the skip is still judged
                ledger.runs[:] = [
                    run
                    for run in ledger.runs
                    if run.measurement.metrics and run.measurement.kind != "acceptance"
                ]
                self._judge(item, ledger)
            raise pytest.skip.Exception(str(reason), _use_item_location=True) from None
        except Exception as error:
            self._explain(item, deployment, error)
            raise

    def _explain(self, item: pytest.Item, deployment: Deployment, error: Exception) -> None:
        """Gives a failure its cause. Our own errors become a message; the test's own go on as they are."""
        if not isinstance(error, (AssertionError, InputError)):
            try:
                deployment.check_alive()
            except ServerLost as lost:
                self._fail(item, "unstable", f"{lost}\nthe test saw: {error}")
        measurements = [run.measurement for run in item.stash[LEDGER].runs] if LEDGER in item.stash else []
        if any(finding.code in _QUALITY_FINDINGS for m in measurements for finding in m.findings):
            item.stash[CAUSE] = "quality"
        elif isinstance(error, AssertionError):
            about_quality = item.get_closest_marker("vllm_quality") or any(
                m.quality for m in measurements[-1:]
            )
            item.stash[CAUSE] = "quality" if about_quality else "threshold"
        elif isinstance(error, (InvalidMeasurement, ServerError)):
            item.stash[CAUSE] = "invalid"
        if isinstance(error, VllmbenchError):
            self._fail(item, item.stash.get(CAUSE, "other"), str(error))

    def _judge(self, item: pytest.Item, ledger: Ledger) -> None:
        settings = ledger.preset.gate.model_dump()
        for marker in reversed(list(item.iter_markers("vllm_gate"))):
            settings = merge(settings, marker.kwargs)
        gate = validate(Gate, settings, f"{item.name}: vllm_gate")
        referee = Referee(
            ledger, gate, strict=self._briefing.strict, needs_baseline=self._briefing.needs_baseline
        )
        problems, differences = referee.problems(), referee.differences()
        name = ledger.preset.name
        self._changes[name] = list(dict.fromkeys([*self._changes.get(name, []), *differences]))
        if problems:
            lines = [message for _, message in problems]
            if differences:
                lines += ["changed since the baseline:", *(f"  {change}" for change in differences)]
            elif ledger.judge.baseline and ledger.mode == "gate":
                lines.append("nothing in the setup differs from the baseline's")
            self._fail(item, min((cause for cause, _ in problems), key=_WORST_FIRST.index), "\n".join(lines))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None]:
        try:
            yield
        finally:
            if collection.preset_of(item) != collection.preset_of(nextitem):
                self._stop_all()  # frees the devices for the next preset, or another worker

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if (name := collection.preset_of(item)) in self._briefing.selected and name:
            dispatch = Dispatch(self._state(name), logs=self._new_log_bytes(name))
            if report.when == "call" or not report.passed:
                dispatch.case = self._case(item, name, report)
            if report.when == "teardown" and LEDGER in item.stash:
                dispatch.raw = b"".join(item.stash[LEDGER].raw)
                del item.stash[LEDGER]  # items live until the session ends; replies need not
            data: dict[str, Any] = msgspec.to_builtins(dispatch)
            data["state"], data["case"] = scrub_data(data["state"]), scrub_data(data["case"])
            report.vllmbench = msgspec.json.encode(data).decode()  # type: ignore[attr-defined]
        return report

    def _state(self, name: str) -> PresetResult:
        deployment, judge = self._deployments.get(name), self._judges.get(name)
        if deployment is None:
            return PresetResult(name, Machine("unknown"))
        return PresetResult(
            name,
            deployment.machine or Machine("unknown"),
            identity=deployment.identity,
            changes=self._changes.get(name, []),
            baseline_boots=judge.baseline.boots if judge and judge.baseline else 0,
            boots=deployment.boots,
            telemetry=deployment.telemetry,
            notes=deployment.notes,
            errors=deployment.errors,
        )

    def _case(self, item: pytest.Item, name: str, report: pytest.TestReport) -> Case:
        case = Case(self._key(item, name), report.outcome, item.nodeid)
        if report.when != "teardown" and LEDGER in item.stash:
            case.measurements = [run.measurement for run in item.stash[LEDGER].runs]
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            case.cause = item.stash.get(CAUSE, "other")
            case.message = (crash.message if crash else report.longreprtext).removeprefix("Failed: ")[:8000]
        elif isinstance(report.longrepr, tuple):
            case.message = report.longrepr[2].removeprefix("Skipped: ")
        if hasattr(report, "wasxfail") and report.skipped:
            case.measurements = []  # an expected failure is nothing to record
        if case.cause == "quality":
            self._invalid.add(name)
        for measurement in (m for m in case.measurements if not m.void):
            prefix = measurement.key.removeprefix(case.key).lstrip("#")
            item.user_properties += [
                (f"{prefix}.{n}".lstrip("."), s.value) for n, s in measurement.metrics.items()
            ]
        return case

    def _new_log_bytes(self, name: str) -> dict[str, bytes]:
        gained = {}
        for path in (
            (self._folder / preset_folder(name)).glob("*.log") if not self._briefing.run_folder else ()
        ):
            with path.open("rb") as log:
                log.seek(self._shipped.get(path, 0))
                gained[path.name] = log.read()
                self._shipped[path] = log.tell()
        return gained

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._stop_all()
