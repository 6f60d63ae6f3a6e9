"""A compile cache for each setup.

vLLM's own key holds its flags and the variables that it declares. It lacks a private switch, a plugin or a patch,
so two setups would run one graph.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..errors import InputError
from ..files import cache_folder, require_writable, write_atomically
from ..presets.schema import Launch
from ..records.raw import digest
from .caches import COMPILED, VOLUME
from .mounts import OTHERS_HOME, runs_as_root

ROOT = "VLLM_CACHE_ROOT"
USUAL_ROOT = "~/.cache/vllm"
_FOREIGN = "the server loaded a graph that another setup compiled"
_SPOILT = "spoilt-"
_PLACE = re.compile(r"Using cache directory: (\S+)|AOT (?:compilation from path|compiled function to) (\S+)")
_LOADED = re.compile(r"Directly load (the compiled graph|AOT compilation)")


class CompileCache:
    """That of one setup, which is given without its flags."""

    def __init__(self, setup: Mapping[str, str]) -> None:
        self.key = digest(sorted(setup.items()))
        self.folder = cache_folder() / COMPILED / self.key
        self._on_this_host: Path | None = None
        # The cache starts anew in another subfolder once it turns out to hold the graph of another setup.
        self._start = len(list(self.folder.glob(f"{_SPOILT}*")))

    def below(self, root: str) -> str:
        """Gives its place inside a cache that the user has chosen."""
        return f"{root.rstrip('/')}/vllmbench/{self.key}/{self._start}"

    def for_process(self, env: Mapping[str, str], folder: Path) -> str:
        root = self.below(env[ROOT]) if env.get(ROOT) else str(self.folder / str(self._start))
        self._on_this_host = folder / os.path.expanduser(root)
        return root

    def for_container(self, env: Mapping[str, str], launch: Launch) -> tuple[str, list[str]]:
        """Gives its place inside the container, and the volumes that keep it."""
        has_own_volume = any(re.search(r":/[^:]*\.cache(/vllm)?/?(:|$)", volume) for volume in launch.volumes)
        if env.get(ROOT) or has_own_volume or not launch.mount_caches:
            return self.below(env.get(ROOT) or USUAL_ROOT), []
        inside = f"{OTHERS_HOME}/compiled/{self.key}"
        if runs_as_root(launch):  # what root writes into a folder of the host, `clean` could not remove
            volume = f"vllmbench-compiled-{self.key}"
            write_atomically(self.folder / VOLUME, volume)
            return f"{inside}/{self._start}", [f"{volume}:{inside}"]
        shared = require_writable(self.folder / f"user-{digest(launch.user)}")
        shared.mkdir(parents=True, exist_ok=True)
        # The container's user may be anyone. The folder above keeps this host's other users out.
        self.folder.chmod(0o700)
        shared.chmod(0o777)
        return f"{inside}/{self._start}", [f"{shared}:{inside}"]

    def _places(self, log: str, flags: str) -> set[str]:
        """Gives the caches that the server has used."""
        if places := {first or second for first, second in _PLACE.findall(log)}:
            return places
        is_unused = self._on_this_host and not any(self._on_this_host.glob("*"))
        return {f"the cache for the flags {flags}" if is_unused else f"{self.key}/{self._start} for {flags}"}

    def foreign_graph(self, log: str, flags: str, live: Mapping[str, str]) -> str:
        """Says so if the server has loaded a graph that another setup built. It notes who built a new one.

        `live` is what only the running server has shown of its setup, such as a switch that its launcher sets.
        """
        has_loaded = bool(_LOADED.search(log))
        if not has_loaded and "Compiling a graph for" not in log:
            return ""
        setup = digest([self.key, live])
        for place in sorted(self._places(log, flags)):
            builder = cache_folder() / COMPILED / f"{digest(place)}.builder"
            with suppress(InputError):
                if not (has_loaded and builder.exists() and builder.read_text("utf-8") != setup):
                    write_atomically(builder, setup)
                    continue
                if self.key in place:
                    write_atomically(self.folder / f"{_SPOILT}{self._start}", "")
                    return f"{_FOREIGN}, since its launcher set other switches then; run again, and it compiles anew"
                return (
                    f"{_FOREIGN}, from {place}; let its launcher pass {ROOT} on and remove any cache_dir, "
                    "or set VLLM_DISABLE_COMPILE_CACHE=1"
                )
        return ""
