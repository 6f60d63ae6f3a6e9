"""The code that one boot runs: what is installed, its patches, and the compile cache that belongs to them."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ..errors import ServerError
from ..presets.patches import Patch, patch_identity
from ..presets.schema import Preset
from ..records.identity import BUILD, PACKAGE, Identity
from .caches import in_use
from .compile_cache import CompileCache
from .live import switches
from .named_files import file_identity
from .overlay import ENTRY, LOADED, Overlay
from .resources import Resources
from .survey import Survey, survey_here


def wanted_by(patches: Sequence[Patch]) -> list[str]:
    """Gives the files that a survey must bring for these patches."""
    return [path for patch in patches for path in patch.paths]


def survey_launcher(
    argv: Sequence[str], env: Mapping[str, str], root: Path, patches: Sequence[Patch]
) -> Survey | None:
    """Surveys a launcher on this host. A shell script that is to be patched is taken to run the `vllm` on its PATH."""
    survey = survey_here(argv, env, root, wanted_by(patches))
    if patches and not (survey and survey.package):
        return survey_here(["vllm"], env, root, wanted_by(patches))
    return survey


def survey_identity(survey: Survey | None, is_checkout: bool) -> Identity:
    """Gives each package's version. The commit and the diff of a checkout say more than its digest would."""
    if survey is None:
        return {}
    identity = {PACKAGE + name: version for name, version in survey.versions.items()}
    identity |= {BUILD + name: build for name, build in survey.builds.items()}
    if is_checkout:
        identity.pop(f"{BUILD}vllm", None)
    return identity


class Installation:
    """Sets up the patched copy and the compile cache of one boot, and tells which patches the server has loaded."""

    def __init__(
        self,
        preset: Preset,
        env: Mapping[str, str],
        resources: Resources,
        overlay: Overlay | None,
        code: Identity,
    ) -> None:
        """`code` tells this vLLM and its packages from any other."""
        self.overlay = overlay
        self.patches = patch_identity(overlay.patches if overlay else ())
        self.files = file_identity(preset, env, resources.site.root)
        setup = (
            code
            | self.files
            | switches(env, preset.env)
            | {"patches": overlay.folder.name if overlay else ""}
        )
        self.compile_cache = CompileCache(setup)
        resources.cleanup.enter_context(in_use(self.compile_cache.folder))
        self.loaded_list = loaded_list_of(resources.log)
        self.env: dict[str, str] = {}  # what the server gets besides its preset's own
        if overlay:
            resources.cleanup.enter_context(in_use(overlay.folder))
            overlay.build()
            self.loaded_list.write_bytes(b"")
            if preset.launch.image:
                self.loaded_list.chmod(0o666)  # its user may be anyone
            self.env = overlay.env | {LOADED: str(self.loaded_list)}

    def require_patched(self, running: Survey | None) -> None:
        """Raises if the server has booted from anything but the patched copy of its own vLLM."""
        if self.overlay is None:
            return
        if ENTRY not in loaded_in(self.loaded_list):
            raise ServerError(
                "launch.patches: the server did not import the patched copy of vLLM; "
                f"let its launcher pass PYTHONPATH and {LOADED} on"
            )
        copied = self.overlay.survey.package
        if running and running.package and os.path.realpath(running.package) != os.path.realpath(copied):
            raise ServerError(
                f"launch.patches: {copied} was patched, and the launcher's own vLLM is {running.package}; "
                "put its environment on env.PATH"
            )

    def unpatched(self, live: Mapping[str, str], given: Mapping[str, str]) -> dict[str, str]:
        """Gives the server's variables without what was added here to those that it was `given`."""
        env = dict(live)
        for name in (name for name, value in self.env.items() if live.get(name) == value):
            del env[name]
            env |= {name: given[name]} if name in given else {}
        if self.overlay and "PYTHONPATH" in env:
            places = env["PYTHONPATH"].split(os.pathsep)
            env["PYTHONPATH"] = os.pathsep.join(place for place in places if place != str(self.overlay.path))
        return env

    @property
    def patched_files(self) -> dict[str, list[str]]:
        """Gives the files that each patch leaves changed, by its key in the identity."""
        overlay = self.overlay
        return {patch.key: overlay.files_of(patch) for patch in overlay.patches} if overlay else {}


def loaded_in(path: Path) -> set[str]:
    with suppress(OSError):
        return set(path.read_text("utf-8").splitlines())
    return set()


def loaded_list_of(log: Path) -> Path:
    return log.with_suffix(".loaded").absolute()


def unloaded(patched_files: Mapping[str, Sequence[str]], log: Path) -> dict[str, list[str]]:
    """Gives the modules of each patch that the server with this log has not imported so far."""
    loaded = loaded_in(loaded_list_of(log)) if patched_files else set()
    return {
        key: [path for path in paths if path.endswith(".py") and path not in loaded]
        for key, paths in patched_files.items()
    }
