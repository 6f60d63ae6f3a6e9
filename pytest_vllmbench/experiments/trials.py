"""Booting arms through the user's own suites, and keeping each finished boot so that none is repeated."""

import ctypes
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from ..presets.library import Library, require_model
from ..presets.schema import Preset
from ..progress import Say
from ..records.raw import digest
from ..records.results import Identity, PresetResult, RunResult, configured, identity_changes
from ..records.store import Store, new_id

_SET_PARENT_DEATH_SIGNAL = 1


@dataclass(frozen=True)
class Project:
    root: Path
    library: Library
    baselines: Path
    store: Store


@dataclass(frozen=True)
class Arm:
    name: str
    overrides: tuple[str, ...] = ()

    def __str__(self) -> str:
        return " ".join([self.name, *self.overrides])

    def plus(self, *overrides: str) -> "Arm":
        return Arm(self.name, (*self.overrides, *overrides))

    def preset(self, project: Project) -> Preset:
        preset = project.library.load(self.name, self.overrides)
        require_model(preset)
        return preset


def _end_with_parent() -> None:
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM)


class Lab:
    def __init__(
        self, project: Project, pytest_args: Sequence[str], plan: object, say: Say, fresh: bool = False
    ) -> None:
        """The same `plan`, suites and pytest arguments find the same folder, and so resume."""
        self.project, self.say = project, say
        suites = project.library.folder.parent
        names_tests = any(Path(argument.partition("::")[0]).exists() for argument in pytest_args)
        self._args = [*([] if names_tests else [str(suites)]), *pytest_args]
        files = sorted(suites.glob("*.py")) + [
            Path(arg) for arg in pytest_args if arg.endswith(".py") and Path(arg).is_file()
        ]
        self.folder = (
            project.store.folder
            / "experiments"
            / f"unfinished-{digest([plan, self._args, [f.read_bytes() for f in files]])}"
        )
        self.evidence = self.folder.with_name(new_id())
        if fresh:
            shutil.rmtree(self.folder, ignore_errors=True)
        self.planned = 0
        self.boots = 0
        self.last_run: RunResult | None = None
        self._taken: Counter[str] = Counter()
        self._identities: dict[str, Identity] = {}
        self._durations: list[float] = []

    def boot(self, arm: Arm, rounds: str = "rounds") -> PresetResult:
        """The arm's next boot: a new one, unless an interrupted try already finished it."""
        preset = arm.preset(self.project)
        key = digest([preset.name, preset.settings])
        self._taken[key] += 1
        self.boots += 1
        path = self.folder / f"{key}-{self._taken[key]}.json"
        head = f"boot {self.boots} of up to {max(self.planned, self.boots)}: {str(arm)[:120]}"
        if path.exists() and not self.project.store.load(str(path)).interrupted:
            self.say(f"{head} (kept from the earlier try)")
        else:
            self.say(head + self._estimate())
            self._run(arm, rounds, path)
        self.last_run = self.project.store.load(str(path))
        result = self.last_run.presets[0]
        first = self._identities.setdefault(key, configured(result.identity)) if result.identity else {}
        if changes := identity_changes(first, configured(result.identity)):
            raise InputError(
                f"{arm} changed between its boots ({'; '.join(changes)}); start again with --fresh"
            )
        return result

    def _estimate(self) -> str:
        if not self._durations:
            return ""
        left = sum(self._durations) / len(self._durations) * max(1, self.planned - self.boots + 1)
        return (
            f" (at most about {left / 60:.0f} min left)"
            if left > 90
            else f" (at most about {left:.0f} s left)"
        )

    def _run(self, arm: Arm, rounds: str, path: Path) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "pytest", *self._args, f"--rootdir={self.project.root}"]
        command += [
            f"--vllmbench-preset={arm.name}",
            *(f"--vllmbench-set={setting}" for setting in arm.overrides),
        ]
        command += [f"--vllmbench-measure={rounds}", f"--vllmbench-json={path}"]
        started, log = time.monotonic(), path.with_suffix(".log")
        path.unlink(missing_ok=True)
        with (
            log.open("w", encoding="utf-8") as output,
            subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
                text=True, errors="replace", preexec_fn=_end_with_parent,
            ) as process,
        ):  # fmt: skip
            for line in process.stdout or ():
                output.write(line)
                if line.startswith("vllmbench: ") and (
                    "] " in line or "waiting" in line or "installing" in line
                ):
                    self.say("  " + line.removeprefix("vllmbench: ").rstrip())
        self._durations.append(time.monotonic() - started)
        if not path.exists() or self.project.store.load(str(path)).interrupted:
            tail = "\n".join(log.read_text("utf-8").splitlines()[-15:])
            raise InputError(
                f"pytest ended with status {process.returncode}, and no whole result; run again to resume:\n{tail}"
            )

    def finish(self) -> None:
        """From here on the boots are evidence, and the same command starts anew."""
        if self.folder.exists():
            self.folder.rename(self.evidence)
