"""What of this host a container needs to see: the caches, and each file that its flags name."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from ..errors import InputError
from ..files import cache_folder, require_writable
from ..presets.flags import PATH_FLAGS, flatten, merge, nest
from ..presets.schema import Launch, Preset

ROOTS_HOME = "/root"
OTHERS_HOME = "/vllmbench"  # /root is closed to any other user
# Where each keeps what it has compiled, in a home.
_VOLUMES = {
    ".cache/vllm": "vllmbench-compile-cache",
    ".cache/flashinfer": "vllmbench-flashinfer-cache",
    ".triton": "vllmbench-triton-cache",
}


def hf_home() -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("HF_HOME") or cache / "huggingface").expanduser()


def hub_cache() -> Path:
    return Path(os.environ.get("HF_HUB_CACHE") or hf_home() / "hub").expanduser()


def runs_as_root(launch: Launch) -> bool:
    return (launch.user or "0").partition(":")[0] in ("0", "root")


def _link_targets(path: Path) -> Iterator[tuple[str, str]]:
    """Where the links in a folder lead as a container follows them, each with its true place on this host."""
    links = (Path(folder, name) for folder, inner, names in os.walk(path) for name in (*inner, *names))
    for link in (link for link in links if link.is_symlink() and link.exists()):
        seen = Path(os.path.normpath(link.parent / link.readlink()))
        if not seen.is_relative_to(path):
            is_blob = seen.parent.name == "blobs"  # of the hub's cache, where each shard is one
            yield (str(seen.parent), str(link.resolve().parent)) if is_blob else (str(seen), str(link))


class Mounts:
    """A container's volumes, and the preset with its paths as the container sees them."""

    def __init__(self, preset: Preset, folder: Path) -> None:
        self._folder = folder
        self._binds: dict[str, str] = {}  # by target
        self.caches: dict[str, Path] = {}  # those that are made if they are missing
        self.env: dict[str, str] = {}  # that leads the container to them
        is_root = runs_as_root(preset.launch)
        self._hub_home = f"{ROOTS_HOME if is_root else OTHERS_HOME}/.cache/huggingface"
        self._kernels: Path | None = None
        if preset.launch.mount_caches and is_root:
            self._add_hub()
            for inside, volume in _VOLUMES.items():
                self._binds[f"{ROOTS_HOME}/{inside}"] = f"{volume}:{ROOTS_HOME}/{inside}"
        elif preset.launch.mount_caches:
            self._add_caches_of_user(preset)
        for volume in preset.launch.volumes:
            self._add_volume(volume, preset.name)
        server = preset.server
        for flag, value in flatten(server).items():
            if flag in PATH_FLAGS:
                server = merge(server, nest(flag.split("."), self._shown_value(value)))
        self.preset = preset.model_copy(
            update={"server": server, "model": preset.model and self._shown(preset.model)}
        )

    def _add_hub(self) -> None:
        self.caches[self._hub_home] = hf_home()
        if hub_cache().resolve() != hf_home().resolve() / "hub":
            self.caches[f"{self._hub_home}/hub"] = hub_cache()
        self._binds |= {target: f"{source}:{target}" for target, source in self.caches.items()}

    def _add_caches_of_user(self, preset: Preset) -> None:
        """A new named volume is root's, so this user gets a folder of the host."""
        if not any("huggingface" in volume.split(":", 1)[-1] for volume in preset.launch.volumes):
            self._add_hub()
            self.env["HF_HOME"] = self._hub_home
        inside = f"{OTHERS_HOME}/kernels"
        self._kernels = cache_folder() / "containers" / quote(preset.launch.user or "", safe="")
        self._binds[inside] = f"{self._kernels}:{inside}"
        self.env |= {
            "VLLM_CACHE_ROOT": f"{inside}/vllm",
            "TRITON_CACHE_DIR": f"{inside}/triton",
            "FLASHINFER_WORKSPACE_BASE": inside,
        }

    def make_caches(self) -> None:
        for cache in (cache for cache in self.caches.values() if not cache.exists()):
            require_writable(cache).mkdir(parents=True, exist_ok=True)
        if self._kernels and not self._kernels.exists():
            require_writable(self._kernels).mkdir(parents=True, exist_ok=True)
            # The container's user may be anyone. The folder above keeps this host's other users out.
            self._kernels.parent.chmod(0o700)
            self._kernels.chmod(0o777)

    @property
    def volumes(self) -> list[str]:
        return list(self._binds.values())

    def _add_volume(self, volume: str, name: str) -> None:
        source, _, rest = volume.partition(":")
        target = rest.partition(":")[0]
        if not target.startswith("/"):
            raise InputError(f"preset {name}: launch.volumes: write '{volume}' as SOURCE:/target[:ro]")
        if "/" in source or source.startswith((".", "~")):
            source = os.path.abspath(self._folder / os.path.expanduser(source))
            if not os.path.exists(source):  # the engine would mount an empty folder
                raise InputError(
                    f"preset {name}: launch.volumes: {source} does not exist; create it or correct it"
                )
        for covered in [
            inside
            for inside in self.caches
            if Path(inside).is_relative_to(target) and target.startswith(self._hub_home)
        ]:
            del self.caches[covered], self._binds[covered]
        self._binds[target] = f"{source}:{rest}"

    def on_host(self, path: str) -> Path | None:
        """Where a path of the container is on this host, if a folder that is mounted holds it."""
        for target in sorted(self._binds, key=len, reverse=True):
            source = self._binds[target].partition(":")[0]
            if Path(path).is_relative_to(target):
                return Path(source) / Path(path).relative_to(target) if source.startswith("/") else None
        return None

    def is_mounted(self, path: str) -> bool:
        return any(Path(path).is_relative_to(target) for target in self._binds)

    def _shown_value(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._shown_value(item) for item in value]
        if isinstance(value, dict):  # a LoRA module
            return value | {"path": self._shown(value["path"])} if "path" in value else value
        name, equals, path = str(value).rpartition("=")
        return name + equals + self._shown(path) if isinstance(value, str) else value

    def _shown(self, given: str) -> str:
        """Mounts what is a path of this host, under its own name. Anything else is left to the container."""
        path = os.path.abspath(self._folder / os.path.expanduser(given))
        if not given or given in ("auto", "vllm") or self.is_mounted(given) or not os.path.exists(path):
            return given
        for target, source in [(path, path), *_link_targets(Path(path))]:
            if not self.is_mounted(target):
                self._binds[target] = f"{os.path.realpath(source)}:{target}:ro"
        return path
