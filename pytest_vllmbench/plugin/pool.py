"""The servers of one worker. It runs one at a time, and remembers each that it ran."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from ..errors import VllmbenchError
from ..presets.changes import boot_settings
from ..presets.schema import Preset
from ..records.results import Machine, PresetResult
from ..records.store import preset_folder
from ..redact import scrub
from ..servers.deployment import Deployment
from ..servers.resources import Site


class ServerPool:
    """Boots a server when a test needs one that is not running."""

    def __init__(self, site: Site, folder: Path, fresh: bool) -> None:
        """If its boots must be `fresh`, it takes none that `vllmbench up` keeps."""
        self._site, self._folder, self._fresh = site, folder, fresh
        self._deployments: dict[str, list[Deployment]] = defaultdict(list)
        self._shipped: dict[Path, int] = {}
        self._retired = False
        self.current: Deployment | None = None
        self.generation = 0  # rises when fixtures that hold the current server must be made anew

    def get(self, preset: Preset, variant: str, machine_gpus: int | None) -> Deployment:
        """A server that did not start is returned too, so that it is tried only once."""
        own, settings = self._deployments[preset.name], boot_settings(preset)
        last = next((found for found in reversed(own) if boot_settings(found.preset) == settings), None)
        if last is None or not (
            last.lost or (last is self.current and not last.stopped and not self._retired)
        ):
            if self.current:
                self.current.stop()
            log = (
                self._folder
                / preset_folder(preset.name)
                / (f"server-{len(own) + 1}.log" if own else "server.log")
            )
            own.append(last := Deployment(preset, self._site, log, variant))
            self.current, self._retired = last, False
            with suppress(VllmbenchError):
                last.start(machine_gpus, self._fresh)
        return last

    def retire(self) -> None:
        """The next test gets a fresh boot. This one lives until the fixtures that hold it are torn down."""
        self._retired = self._fresh = True
        self.generation += 1

    def stop(self) -> None:
        if self.current and not self.current.stopped:
            self.current.stop()
            self.generation += 1

    def is_stopping(self) -> bool:
        return bool(self.current and self.current.stopping)

    def machine(self, name: str) -> Machine | None:
        return next(filter(None, (found.resources.machine for found in self._deployments[name])), None)

    def state(self, name: str) -> PresetResult:
        """Each phase's telemetry is given out once."""
        own, telemetry = self._deployments[name], {}
        for number, found in enumerate(own, 1):
            for phase, figures in found.resources.telemetry.items():
                telemetry[f"boot {number}" if phase == "boot" and number > 1 else phase] = figures
            found.resources.telemetry.clear()
        return PresetResult(
            name,
            self.machine(name) or Machine("unknown"),
            servers=[found.boot for found in own],
            telemetry=telemetry,
            attached_to=own[0].resources.attached_to if own else "",
            notes=[scrub(note) for found in own for note in found.notes],
            errors=[scrub(error) for found in own for error in found.resources.errors],
        )

    def new_log_bytes(self, name: str) -> dict[str, bytes]:
        gained = {}
        for path in (self._folder / preset_folder(name)).glob("*.log"):
            with path.open("rb") as log:
                log.seek(self._shipped.get(path, 0))
                gained[path.name] = log.read()
                self._shipped[path] = log.tell()
        return gained
