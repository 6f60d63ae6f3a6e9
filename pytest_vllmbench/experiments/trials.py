"""Booting arms through the user's own suites, and keeping each finished boot so that none is repeated.

A finished boot is used again only if it has no discarded number, is under 24 hours old, and is of this
machine and setup. At least one fresh boot is taken, and the kept ones are dropped if it shows that the
server has changed.
"""

import ctypes
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from itertools import pairwise
from math import inf
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from ..errors import InputError
from ..files import write_atomically
from ..gate.baseline import Baseline
from ..presets.schema import Preset
from ..progress import Say
from ..records.identity import Identity, configured, setup_changes
from ..records.inquiry import Errand
from ..records.raw import digest
from ..records.results import Boot, Case, PresetResult
from ..records.schedule import Schedule, spoken
from ..records.store import new_id, readable_json
from ..redact import scrub
from ..servers.resources import PULLED
from ..servers.stack import stack_of
from .project import Arm, Project

KEPT_FOR = timedelta(hours=24)
_SET_PARENT_DEATH_SIGNAL = 1
_WITH_A_VALUE = [
    "-c",
    "-k",
    "-m",
    "-p",
    "--config-file",
    "--rootdir",
    "--confcutdir",
    "--ignore",
    "--ignore-glob",
    "--deselect",
    "--basetemp",
    "--junitxml",
    "--junit-xml",
]
T = TypeVar("T")


class Unfinished(InputError):
    """pytest gave no whole result. The boots before it are still good."""


class OutOfTime(Unfinished):
    """The budget has no room for the next step."""


class _KeptBootsAreStale(Exception):
    """A fresh boot is not the server that the kept ones measured."""


def _setup_of(result: PresetResult, server: Boot) -> Identity:
    return configured(server.identity) | {"machine": result.machine.name, **result.machine.facts}


def _names_tests(pytest_args: Sequence[str]) -> bool:
    """A path that is the value of an option names none."""
    words = (word for before, word in pairwise(["", *pytest_args]) if before not in _WITH_A_VALUE)
    return any(Path(word.partition("::")[0]).exists() for word in words)


def _end_with_parent() -> None:
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)


def _sources(paths: Sequence[Path]) -> dict[str, str]:
    """A digest of each Python file at or under the paths."""
    files = [path for path in paths if path.suffix == ".py"]
    for folder, inner, names in (step for path in paths for step in os.walk(path)):
        inner[:] = [name for name in inner if name[0] != "." and name != "site-packages"]
        files += [Path(folder, name) for name in names if name.endswith(".py")]
    return {str(file): digest(file.read_bytes()) for file in files if file.is_file()}


def _overridden(old: tuple[Preset, PresetResult], new: tuple[Preset, PresetResult]) -> list[str]:
    """Settings in which two arms differ, while every server of theirs had the same value."""
    if new[0].launch.url or not new[1].identity:
        return []
    keys = {key for side, _ in (old, new) for key in side.settings if key.startswith(("server.", "env."))}
    served = {
        key: [{boot.identity.get(key) for boot in side.servers} for _, side in (old, new)] for key in keys
    }
    return sorted(
        key
        for key, (before, after) in served.items()
        if old[0].settings.get(key) != new[0].settings.get(key)
        and before == after != {None}
        and len(after) == 1
    )


def _with_carried(result: PresetResult, carried: Sequence[Case], first: PresetResult) -> PresetResult:
    if not carried:
        return result
    ran, booted = {case.key for case in result.cases}, {boot.variant for boot in result.servers}
    return replace(
        result,
        cases=[*(case for case in carried if case.key not in ran), *result.cases],
        servers=[*(boot for boot in first.servers if boot.variant not in booted), *result.servers],
        selection=first.selection,
    )


class Trials:
    """The boots of one experiment. The same `plan`, suites and pytest arguments resume them."""

    def __init__(
        self,
        project: Project,
        pytest_args: Sequence[str],
        plan: object,
        say: Say,
        fresh: bool = False,
        budget: float = inf,
    ) -> None:
        self.project, self.say = project, say
        self._budget, self._end = budget, time.monotonic() + budget
        suites = project.library.folder.parent
        self._args = [*([] if _names_tests(pytest_args) else [str(suites)]), *pytest_args]
        sources = _sources([project.root / "conftest.py", *(Path(a.partition("::")[0]) for a in self._args)])
        name = digest([plan, self._args, sources, socket.gethostname()])
        self.folder = project.store.folder / "experiments" / f"unfinished-{name}"
        self.evidence = self.folder.with_name(new_id())
        self.planned = 0
        self._durations: list[float] = []
        self._begin(fresh)

    def _begin(self, fresh: bool) -> None:
        if fresh:
            shutil.rmtree(self.folder, ignore_errors=True)
        self.boots = 0
        self._taken: Counter[str] = Counter()
        # The first of each arm and variant, and whether that boot was kept.
        self._setups: dict[tuple[str, str], tuple[Identity, bool]] = {}
        self._unvouched: tuple[Arm, str, Errand | None] | None = None
        self._vouched = False
        self._whole: dict[str, PresetResult] = {}  # each arm's first boot, in which every test ran
        self._timed_by: dict[Arm, Path] = {}  # and the file of that boot
        self._arms: list[tuple[Preset, PresetResult]] = []

    def run(self, experiment: Callable[[], T]) -> T:
        """Kept boots count only once a fresh boot has shown that the server is still the same."""
        try:
            outcome = experiment()
            if self._unvouched and not self._vouched:
                self.say(
                    "no fresh boot has met the kept ones, so one more checks that the server is the same"
                )
                arm, rounds, errand = self._unvouched
                if not self.boot(arm, rounds, reuse=False, errand=errand).identity:
                    raise _KeptBootsAreStale("it no longer boots")
            return outcome
        except _KeptBootsAreStale as change:
            self.say(f"the kept boots are of another server ({change}), so this starts anew")
            self._begin(fresh=True)
            return self.run(experiment)
        except InputError as error:
            if not isinstance(error, Unfinished):  # or the same boots would give the same error for ever
                self.finish()
            raise

    def _kept(self, path: Path) -> PresetResult | None:
        with suppress(InputError):
            run = self.project.store.load(str(path)) if path.exists() else None
            if (
                run
                and not run.interrupted
                and datetime.now(timezone.utc) - datetime.fromisoformat(run.time) < KEPT_FOR
            ):
                result = run.presets[0]
                flawed = any(m.void for m in result.measurements()) or any(
                    c.over_budget for c in result.cases
                )
                # A void number may be the very fault that `why` follows.
                is_inquiry = any(case.inquiry for case in result.cases)
                return None if flawed and not is_inquiry else result
        return None

    def boot(
        self,
        arm: Arm,
        rounds: str = "rounds",
        control: PresetResult | None = None,
        reuse: bool = True,
        settled: Collection[str] = (),
        against_stored: bool = False,
        errand: Errand | None = None,
        label: str = "",
    ) -> PresetResult:
        """The arm's next boot, unless an interrupted try finished it. It scores the text of the `control`.

        If it is to be held `against_stored`, it scores that of its baseline.
        For the `settled` tests, the results of the arm's first boot stand in.
        With an `errand`, it runs only that one's test. `label` names it in place of the arm.
        """
        preset = arm.preset(self.project)
        key = digest([preset.name, preset.settings])
        self._taken[key] += 1
        carried = (
            [case for case in self._whole[key].cases if case.key in settled] if key in self._whole else []
        )
        texts = (
            [text.token_ids for found in control.measurements() for text in found.scored] if control else []
        )
        path = (
            self.folder
            / f"{key}-{self._taken[key]}-{digest([stack_of(preset, self.project.root), texts, [case.key for case in carried]], 6)}.json"
        )
        of = "about" if errand else "up to"
        head = (
            f"boot {self.boots + 1} of {of} {max(self.planned, self.boots + 1)}: {(label or str(arm))[:120]}"
        )
        kept = self._kept(path) if reuse else None
        if not kept:
            self.afford(1)
        self.boots += 1
        self.say(f"{head} (kept from the earlier try)" if kept else head + self._estimate())
        options = [f"--vllmbench-measure={rounds}", *(f"--deselect={case.nodeid}" for case in carried)]
        if against_stored:
            options.append("--vllmbench-against=stored")
        if errand:
            write_atomically(orders := self.folder / "errand.json", msgspec.json.encode(errand))
            options.append(f"--vllmbench-errand={orders}")
        own = kept or self._run(arm, control, path, options)
        self._timed_by.setdefault(arm, path)
        result = _with_carried(own, carried, self._whole.setdefault(key, own))
        self._arms.append((preset, result))
        for side in (side for side in self._arms if side[1] is control):
            if same := _overridden(side, (preset, result)):
                raise InputError(
                    f"{arm}: both arms served the same {', '.join(same)}; a hook, a fixture or vllm_set overrides it"
                )
        for server in (server for server in own.servers if server.identity):
            setup = _setup_of(own, server)
            first, first_was_kept = self._setups.setdefault((key, server.variant), (setup, bool(kept)))
            if changes := "; ".join(setup_changes(first, setup)):
                if kept or first_was_kept:
                    raise _KeptBootsAreStale(changes)
                raise InputError(f"{arm} changed between its boots ({changes}); run the command again")
            self._unvouched = self._unvouched or ((arm, rounds, errand) if kept else None)
            self._vouched |= first_was_kept and not kept
        return result

    def _estimate(self) -> str:
        if not self._durations:
            return ""
        left = self._durations[-1] * max(1, self.planned - self.boots + 1)
        return f" (at most about {spoken(left)} left)"

    def afford(self, boots: int) -> None:
        """Raises unless so many more boots fit, if each takes as long as the last."""
        if time.monotonic() + boots * (self._durations[-1] if self._durations else 0.0) > self._end:
            raise self._out_of_time()

    def _out_of_time(self) -> OutOfTime:
        return OutOfTime(
            f"the budget of {spoken(self._budget)} had no room for more than {self.boots} boot(s)"
        )

    def _pytest(self, arm: Arm) -> list[str]:
        command = [sys.executable, "-m", "pytest", *self._args, f"--rootdir={self.project.root}"]
        return [*command, f"--vllmbench-preset={arm.name}", *(f"--vllmbench-set={s}" for s in arm.overrides)]

    def schedule(self, arm: Arm) -> Schedule:
        """pytest only collects the tests for it."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "plan.json")
            command = [*self._pytest(arm), "--collect-only", "-q", f"--vllmbench-plan={path}"]
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
            )
            if done.returncode or not path.exists():
                tail = "\n".join(scrub(done.stdout + done.stderr).strip().splitlines()[-15:])
                raise InputError(f"pytest could not collect the tests of {arm.name}:\n{tail}")
            return next(iter(msgspec.json.decode(path.read_bytes(), type=dict[str, Schedule]).values()))

    def _run(
        self, arm: Arm, control: PresetResult | None, path: Path, options: Sequence[str]
    ) -> PresetResult:
        self.folder.mkdir(parents=True, exist_ok=True)
        command = [*self._pytest(arm), *options, f"--vllmbench-json={path}"]
        if arm in self._timed_by:
            command.append(f"--vllmbench-times={self._timed_by[arm]}")
        if self._end < inf:
            command.append(f"--vllmbench-budget={max(1.0, self._end - time.monotonic()):.0f}s")
        if control:
            write_atomically(
                against := self.folder / "control.baseline", readable_json(Baseline.of([control]))
            )
            command.append(f"--vllmbench-against={against}")
        started, log = time.monotonic(), path.with_suffix(".log")
        path.unlink(missing_ok=True)
        pulled = {result.identity["image"] for _, result in self._arms if "image" in result.identity}
        with (
            log.open("w", encoding="utf-8") as output,
            subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
                text=True, errors="replace", preexec_fn=_end_with_parent, env=os.environ | {PULLED: " ".join(pulled)},
            ) as process,
        ):  # fmt: skip
            for line in process.stdout or ():
                output.write(scrub(line))
                if line.startswith("vllmbench: ") and ": " in line.removeprefix("vllmbench: "):
                    self.say("  " + line.removeprefix("vllmbench: ").rstrip())
        self._durations.append(time.monotonic() - started)
        if not path.exists() or (run := self.project.store.load(str(path))).interrupted:
            tail = "\n".join(log.read_text("utf-8").splitlines()[-15:])
            raise Unfinished(
                f"pytest ended with status {process.returncode}, and no whole result; run again to resume:\n{tail}"
            )
        if any(case.over_budget for case in run.presets[0].cases):
            self.boots -= 1
            raise self._out_of_time()
        return run.presets[0]

    def finish(self) -> None:
        """From here on the boots are evidence, and the same command starts anew."""
        if self.folder.exists():
            self.folder.rename(self.evidence)
