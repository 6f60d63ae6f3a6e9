"""The half of the plugin that runs where the tests do: it owns the servers, and gathers each test's evidence."""

import os
import socket
import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import pytest

from ..bench.bench import Bench
from ..bench.call import References
from ..bench.inquiry import Inquirer
from ..bench.notebook import Notebook
from ..bench.server import Server
from ..errors import TOLD_BEFORE, InputError, NotApplicable, NoTime, ServerLost, Unused, VllmbenchError
from ..files import append_whole, write_atomically
from ..gate.baseline import of_machine
from ..gate.reference import Reference
from ..presets.changes import boot_settings
from ..presets.schema import Host, Preset
from ..presets.secrets import remember_secrets
from ..records.raw import digest
from ..records.results import Case
from ..records.store import RAW_FILE, preset_folder, readable_json
from ..records.verdicts import Cause
from ..redact import printable, scrub
from ..reports.plan import forecast
from ..servers.deployment import Deployment
from ..servers.resources import PULLED, Site
from . import collection
from .attempt import Attempt, Failed
from .budget import Budget
from .collector import Collector
from .confirming import Confirmer
from .display import Display
from .enforcement import Enforcer
from .messages import WorkerInput, WorkerUpdate
from .planning import Planner
from .pool import ServerPool
from .variants import with_gate_markers


class Runner:
    """Serves the fixtures, and follows each test through its phases."""

    def __init__(self, config: pytest.Config, orders: WorkerInput, collector: Collector) -> None:
        self._config, self._orders, self._collector = config, orders, collector
        self._planner = Planner(orders, collector)
        self.display = Display(config, self._planner, orders.full_rounds)
        site = Site(
            config.rootpath,
            self.display.say,
            orders.machine_label,
            orders.controller,
            Path(orders.kept_folder) if orders.kept_folder else None,
            {name: Host.model_validate(host) for name, host in orders.hosts.items()},
            set(os.environ.get(PULLED, "").split()),
        )
        self.pool = ServerPool(
            site,
            Path(orders.run_folder or config.rootpath / ".vllmbench" / "runs" / orders.run_id),
            orders.mode != "gate",
        )
        self._budget = Budget(orders.budget, self._planner, orders.selected)
        self.confirmer = Confirmer(orders, collector, self.pool, self.display.say, self._budget.has_spare)
        self._attempt: Attempt | None = None
        self._attempts: dict[tuple[str, str], list[Case]] = {}
        self._gates: dict[str, tuple[Enforcer, Reference | None]] = {}
        self._outbox: list[bytes] = []
        self._explained: set[str] = set()  # losses that have been quoted in full
        self._wrong: set[str] = set()  # presets whose answers were wrong
        self._gave_up = False  # an experiment has no use for a boot that left a test out
        self._served: Deployment | None = None  # the one that the vllm_server fixture holds

    @property
    def _running(self) -> Attempt:
        if self._attempt is None:
            raise Failed(
                Cause.OTHER,
                "name a vllm_ fixture among the test's arguments, so that it runs for each preset",
            )
        return self._attempt

    def preset(self) -> Preset:
        return self._running.variant.preset

    def server(self, preset: Preset) -> Server:
        """`preset` may be a conftest's own version, under any name. Its results are the selected preset's."""
        attempt = self._running
        remember_secrets(preset)
        machine_gpus = self._collector.presets[attempt.name].gpus_needed if attempt.variant.label else None
        self._served = self.pool.get(
            preset.model_copy(update={"name": attempt.name}), attempt.variant.label, machine_gpus
        )
        return Server(self._served)

    def bench(self, preset: Preset) -> Bench:
        attempt = self._running
        deployment = self._join_server(attempt, preset)
        gate, reference = self._gate(attempt.name)
        machine = self.pool.machine(attempt.name)
        others = {
            name: found
            for name, recorded in self._orders.baselines.items()
            if (found := of_machine(recorded, machine))
        }
        references = References(
            reference,
            partial(gate.rulings_on, attempt),
            self._collector.presets,
            others,
            self._orders.full_rounds,
            self._budget.has_spare,
            others.get(attempt.name) if self._orders.keeps_sizes else None,
            rounds=attempt.repeats.rounds if attempt.repeats else {},
            only_loads=self.confirmer.is_loading,
            seconds_left=self._budget.seconds_left,
        )
        quality = attempt.item.get_closest_marker("vllm_quality") is not None
        attempt.notebook = Notebook(
            attempt.key,
            attempt.preset.gate.validity,
            attempt.check_reply,
            quality,
            partial(self._store_raw, attempt.name),
            self.display.step,
        )
        return Bench(deployment, attempt.preset, attempt.notebook, references)

    def _store_raw(self, name: str, packed: bytes) -> bool:
        """Where the controller's folder is on this host. If this fails, the controller tries, and tells why."""
        if self.confirmer.is_loading:  # the record has these requests once already
            return True
        with suppress(InputError):
            if self._orders.run_folder:
                append_whole(Path(self._orders.run_folder, preset_folder(name), RAW_FILE), packed)
                return True
        return False

    def _gate(self, name: str) -> tuple[Enforcer, Reference | None]:
        if name not in self._gates:
            orders, machine = self._orders, self.pool.machine(name)
            uses_own = orders.mode == "gate" or orders.against_stored
            baseline = of_machine(orders.baselines_of(name), machine) if uses_own else None
            reference = (
                orders.reference(name, baseline, machine)
                if baseline
                else Reference(orders.against)
                if orders.against
                else None
            )
            self._gates[name] = Enforcer(orders, reference, self._budget.has_spare), reference
        return self._gates[name]

    def _enforce(self, attempt: Attempt, ended: bool = False) -> None:
        self._gate(attempt.name)[0].enforce(attempt, ended=ended, judges_speed=not self.confirmer.is_loading)

    def _join_server(self, attempt: Attempt, preset: Preset) -> Deployment:
        """Fails the test at once if the server that its fixture holds is not running, or is not its preset's."""
        deployment = attempt.deployment = self._served
        if deployment is None:
            raise Failed(Cause.OTHER, "an override of vllm_server must itself ask for vllm_server")
        attempt.preset = with_gate_markers(attempt.item, preset)
        if cause := deployment.lost:
            if cause in self._explained and "\n" in cause:
                cause = cause.partition("\n")[0] + TOLD_BEFORE
            self._explained.add(deployment.lost)
            raise Failed(Cause.UNSTABLE, scrub(f"{attempt.name} cannot be used: {cause}")) from None
        if boot_settings(preset) != boot_settings(deployment.preset):
            raise Failed(
                Cause.OTHER,
                "vllm_preset is overridden for only some tests, which share one server; use vllm_set",
            )
        return deployment

    @contextmanager
    def _explaining(self, attempt: Attempt) -> Iterator[None]:
        """Our own errors become a message. A lost server is the cause of whatever followed it."""
        try:
            yield
        except NoTime:
            self._leave_out(attempt)
        except NotApplicable as reason:
            attempt.unused = isinstance(reason, Unused)
            raise pytest.skip.Exception(str(reason), _use_item_location=True) from None
        except Exception as error:
            self._check_server(attempt, not isinstance(error, (AssertionError, InputError)), error)
            if attempt.notebook and error is attempt.notebook.failure:
                self._enforce(attempt)
            if isinstance(error, VllmbenchError):
                raise Failed(attempt.cause_of(error, "call")[0], scrub(str(error))) from None
            raise

    @contextmanager
    def _inquiring(self, attempt: Attempt, deployment: Deployment) -> Iterator[None]:
        """Goes around the body of a test, on a boot of `vllmbench why`."""
        errand = self._orders.errand
        if errand is None or attempt.notebook is None:
            yield
            return
        inquirer = Inquirer(errand, deployment, attempt.notebook, self._gate(attempt.name)[1])
        attempt.inquiry = inquirer.inquiry
        try:
            if errand.only_reproduces:
                pytest.skip("this boot is for the reproducer")
            yield
        finally:
            if not isinstance(sys.exc_info()[1], KeyboardInterrupt):
                inquirer.after_the_test()

    def _check_server(self, attempt: Attempt, suspected: bool, error: Exception | None = None) -> None:
        if attempt.inquiry and attempt.inquiry.has_ended_it:
            return
        try:
            if attempt.deployment and attempt.cause is not Cause.UNSTABLE:
                attempt.deployment.check_alive(
                    suspected or bool(attempt.notebook and attempt.notebook.failure)
                )
        except ServerLost as lost:
            raise Failed(
                Cause.UNSTABLE, scrub(f"{lost}\nthe test saw: {error}" if error else str(lost))
            ) from None

    def _begin(self, item: pytest.Item) -> Attempt | None:
        if (name := collection.preset_of(item)) is None or name not in self._orders.selected:
            return None
        key, variant = self._collector.key(item), self._collector.variant(item)
        earlier = self._attempts.setdefault((name, key), [])
        confirming = self.confirmer.begin(item, f"{name}: {key}")
        own = variant.preset is not self._collector.presets[name]
        stamp = f"{digest(variant.preset.settings) if own else ''} {self.pool.generation or ''}"
        collection.renew_fixtures_on_change(item, stamp)
        return Attempt(
            item,
            name,
            key,
            variant,
            variant.preset,
            self._orders.written_rules[name],
            list(earlier),
            confirming,
            rested=confirming and self.confirmer.is_rested,
            repeats=self.confirmer.repeats,
            unused=collection.has_no_cell(item),
        )

    def _leave_out(self, attempt: Attempt) -> NoReturn:
        attempt.over_budget = True
        self._gave_up = self._orders.mode == "measure"
        raise pytest.skip.Exception(self._budget.excuse, _use_item_location=True)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        plans = {name: self._planner.schedule(name, session.items) for name in self._orders.selected}
        if path := self._config.getoption("vllmbench_plan"):
            write_atomically(Path(path), readable_json(plans))
        worker = getattr(self._config, "workerinput", {}).get("workerid", "gw0")
        if worker == "gw0" and self._orders.mode != "measure" and not self._config.getoption("collectonly"):
            for name, plan in ((name, plan) for name, plan in plans.items() if plan.tests):
                self.display.say(f"{name}: {forecast(plan, self._orders.full_rounds)}")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        attempt = self._attempt = self._begin(item)
        if attempt is None:
            return (yield)
        if attempt.confirming or self.confirmer.is_loading:  # pytest had made ready for another test
            item.session._setupstate.teardown_exact(item)
        if attempt.variant.error:
            raise Failed(Cause.OTHER, scrub(attempt.variant.error))
        if attempt.variant.impossible:
            pytest.skip(attempt.variant.impossible)
        if attempt.name in self._wrong and self._orders.mode == "measure":
            pytest.skip("quality has failed, so no other number would count")
        is_up = self.pool.current and not self.pool.current.stopped
        if (
            self._gave_up or (self._budget.seconds_left() <= 0 and not is_up)
        ) and not item.get_closest_marker("skip"):
            self._leave_out(attempt)
        fixtures: dict[str, Any] = getattr(item, "funcargs", {})
        with self._explaining(attempt):
            try:
                yield
            except Exception:  # a user's fixture may have tripped over a server that is not there
                if "vllm_server" in getattr(item, "fixturenames", ()) and self._served and self._served.lost:
                    self._join_server(attempt, self._served.preset)
                raise
            if "vllm_server" in fixtures:
                self._join_server(attempt, fixtures["vllm_preset"])

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        attempt = self._attempt
        if attempt is None or attempt.deployment is None:
            return (yield)
        attempt.calling = True
        try:
            if not (attempt.confirming or self.confirmer.is_loading) and not self._budget.admits(
                item,
                attempt.deployment.session,
                attempt.preset.workload,
                not hasattr(self._config, "workerinput"),
            ):
                self._leave_out(attempt)
            with (
                self._inquiring(attempt, attempt.deployment),
                attempt.deployment.resources.sensing(attempt.key),
                self._explaining(attempt),
                attempt.timing(),
            ):
                yield
                if attempt.notebook and attempt.notebook.lacked_time:  # the test caught that
                    raise NoTime
        except pytest.skip.Exception as skip:
            self._check_server(attempt, False)
            attempt.skip_reason = scrub(str(skip))
            self._enforce(attempt)
            raise
        finally:
            attempt.calling = False
        self._check_server(attempt, False)
        self._enforce(attempt)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None]:
        attempt = self._attempt
        if attempt is None:
            return (yield)
        try:
            with self._explaining(attempt):
                yield
            if attempt.notebook:  # a fixture may have measured on its way out
                self._check_server(attempt, False)
                if attempt.outcome == "passed":
                    self._enforce(attempt, ended=True)
        finally:
            if attempt.notebook:
                attempt.notebook.closed = True
                item.user_properties += _properties(attempt.case())
            if collection.preset_of(nextitem) != attempt.name and not attempt.wants_load:
                self.pool.stop()  # frees the devices for the next preset, or another worker

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if (attempt := self._attempt) is None or attempt.item is not item:
            return report
        if attempt.calling and call.excinfo and isinstance(call.excinfo.value, NotApplicable):  # in a subtest
            report.outcome = "skipped"
            report.longrepr = (str(item.path), item.location[1] or 0, f"Skipped: {call.excinfo.value}")
        attempt.absorb(report, call.excinfo.value if call.excinfo else None)
        if call.excinfo and isinstance(call.excinfo.value, Failed):
            report.vllmbench_cause = str(call.excinfo.value.cause)  # type: ignore[attr-defined]
        if attempt.unused and report.skipped:
            report.vllmbench_unused = True  # type: ignore[attr-defined]
        if attempt.cause is Cause.QUALITY:
            self._wrong.add(attempt.name)
        if report.when == "teardown":
            self.confirmer.end(attempt)
        if self.confirmer.is_loading:
            return report
        # After the call too, since the teardown may be where a kill lands.
        if report.when == "teardown" or (report.when == "call" and not attempt.calling):
            self._outbox.append(self._update(attempt))
        if report.when == "teardown":
            self._attempts[attempt.name, attempt.key].append(
                msgspec.structs.replace(attempt.case(), earlier=[])
            )
        return report

    def _update(self, attempt: Attempt) -> bytes:
        raw = attempt.notebook.raw if attempt.notebook else []
        logs = {} if self._orders.run_folder else self.pool.new_log_bytes(attempt.name)
        worker = f"{socket.gethostname()} {os.getpid()}"
        update = WorkerUpdate(worker, self.pool.state(attempt.name), attempt.case(), b"".join(raw), logs)
        raw.clear()
        return msgspec.json.encode(update)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Updates ride on whichever report is sent next: a plugin that reruns a test sends only some."""
        if self._outbox:
            report.vllmbench = [update.decode() for update in self._outbox]  # type: ignore[attr-defined]
            self._outbox.clear()

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self.pool.stop()


def _properties(case: Case) -> list[tuple[str, object]]:
    """For JUnit XML."""
    properties: list[tuple[str, object]] = []
    for measurement in (found for found in case.measurements if not found.void):
        number = measurement.key.removeprefix(case.key).lstrip("#")
        prefix = f"{number}." if number.isdigit() else ""
        properties += [
            (printable(prefix + name), summary.value) for name, summary in measurement.metrics.items()
        ]
    return properties
