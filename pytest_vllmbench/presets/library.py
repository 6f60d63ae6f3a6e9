"""A folder of presets: finding one by name, and stacking its layers."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import InputError, suggest
from ..redact import remember_named
from .changes import require_delivery, stack, with_overrides
from .flags import flatten
from .layer import read_layer, validate
from .schema import Host, Preset
from .secrets import remember_secrets
from .variables import map_strings, substitute
from .yamlfile import read_mapping

SUFFIXES = (".yaml", ".yml")
_NOT_INHERITED = ("aliases", "tier", "notes")
Layers = list[tuple[str, dict[str, Any]]]


class Library:
    """The presets and layers in one folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _names(self, pattern: str) -> list[str]:
        """Only names that `_file` finds: `find` loads each of them in its search for an alias."""
        paths = [path for path in self.folder.glob(pattern) if path.suffix.lower() in SUFFIXES]
        stems = {path.relative_to(self.folder).with_suffix("").as_posix() for path in paths}
        return sorted(name for name in stems - {"hosts"} if self._file(name, self.folder))

    def names(self) -> list[str]:
        """Presets stand at the top of the folder; what is in subfolders is a layer."""
        return self._names("*")

    def _file(self, name: str, *folders: Path) -> Path | None:
        endings = ("",) if name.lower().endswith(SUFFIXES) else (*SUFFIXES, *map(str.upper, SUFFIXES))
        paths = (folder / (name + ending) for folder in folders for ending in endings)
        return next((path for path in paths if os.path.isfile(path)), None)

    def find(self, name: str) -> Path:
        folders = [self.folder, Path()] if name.lower().endswith(SUFFIXES) else [self.folder]
        if path := self._file(name, *folders):
            return path
        aliases: dict[str, list[str]] = {}
        for other in self.names():
            with suppress(InputError):  # a broken preset must not hide the others
                for alias in self.load(other).aliases:
                    aliases.setdefault(alias, []).append(other)
        owners = aliases.get(name, [])
        if len(owners) == 1:
            return self.find(owners[0])
        if owners:
            raise InputError(f"{self.folder}: '{name}' is an alias of {' and '.join(owners)}; keep it in one")
        fix = suggest(name, [*self.names(), *aliases]) if self.names() else "run `vllmbench init` to get some"
        raise InputError(f"unknown preset '{name}' in {self.folder}; {fix}")

    def name_of(self, path: Path) -> str:
        with suppress(ValueError):
            return (
                Path(os.path.abspath(path))
                .relative_to(os.path.abspath(self.folder))
                .with_suffix("")
                .as_posix()
            )
        return path.resolve().parent.name if path.stem == "config" else path.stem

    def layers(self, name: str, overrides: Sequence[str] = ()) -> Layers:
        """From the lowest layer to the highest. One that is reached twice counts once, the first time."""
        found: dict[Path, dict[str, Any]] = {}

        def visit(path: Path, trail: list[Path]) -> None:
            if path.resolve() in [step.resolve() for step in trail] or len(trail) > 50:
                cycle = " -> ".join(self.name_of(step) for step in [*trail, path])
                raise InputError(f"{trail[-1]}: extends: goes in a cycle ({cycle}); remove one link")
            if path in found:
                return
            layer = read_layer(path)
            parents = layer.pop("extends", None) or []
            for parent in [parents] if isinstance(parents, str) else parents:
                if not (parent_path := self._file(parent, self.folder, path.parent)):
                    raise InputError(
                        f"{path}: extends: unknown layer '{parent}'; {suggest(parent, self._names('**/*'))}"
                    )
                visit(parent_path, [*trail, path])
            found[path] = {
                key: value for key, value in layer.items() if not trail or key not in _NOT_INHERITED
            }

        visit(self.find(name), [])
        layers = [(self.name_of(path), layer) for path, layer in found.items()]
        layers += [("--set", layer) for layer in with_overrides(found.values(), overrides)[len(found) :]]
        if host := self.hosts().get(stack(layer for _, layer in layers).get("host", "")):
            # How many GPUs a host has is not how many a preset needs.
            facts = host.hardware.model_dump(exclude_none=True, exclude={"gpus"})
            layers.insert(0, ("hosts", {"hardware": facts}))
        return layers

    def load(self, name: str, overrides: Sequence[str] = ()) -> Preset:
        preset = self._load(name, overrides)
        # For an attached server, a setting only declares what it should have.
        for at in range(len(overrides)) if not preset.launch.url else ():
            if overrides[at].startswith(("server.", "server=", "model=", "launch.")):
                require_delivery(self._load(name, [*overrides[:at], *overrides[at + 1 :]]), preset)
        return preset

    def _load(self, name: str, overrides: Sequence[str]) -> Preset:
        path, layers = self.find(name), (layer for _, layer in self.layers(name, overrides))
        preset = validate(Preset, stack(layers) | {"name": self.name_of(path)}, str(path))
        named = [("host", preset.host), *(("launch.nodes", node) for node in preset.launch.nodes)]
        for key, host in named:
            if host is not None and host not in self.hosts():
                raise InputError(
                    f"{path}: {key}: '{host}' is not in hosts.yaml; {suggest(host, self.hosts())}"
                )
        remember_secrets(preset)
        return preset

    def explain(self, name: str, overrides: Sequence[str] = ()) -> dict[str, tuple[Any, str]]:
        """Each dotted key's value, with the layer that set it."""
        layers = self.layers(name, overrides)
        origins = {key: origin for origin, layer in layers for key in flatten(layer)}
        return {
            key: (value, origins[key])
            for key, value in flatten(stack(layer for _, layer in layers)).items()
            if key in origins
        }

    def hosts(self) -> dict[str, Host]:
        path = self._file("hosts", self.folder)
        listed = read_mapping(path) if path else {}
        hosts = {name: validate(Host, host or {}, f"{path}: {name}") for name, host in listed.items()}
        for host in hosts.values():
            remember_named(host.env)
        return hosts


def require_model(preset: Preset) -> None:
    if not preset.model and not preset.launch.url and preset.launch.pass_flags:
        raise InputError(
            f"preset {preset.name}: model: is not set; add a line such as `model: Qwen/Qwen3-8B`"
        )


def with_variables(preset: Preset, variables: Mapping[str, str]) -> Preset:
    """The preset with each ${NAME} filled in. An env entry that comes out empty is left unset."""

    def unset(name: str) -> str:
        raise InputError(
            f"preset {preset.name}: needs the variable {name}; export it, or write ${{{name}:-default}}"
        )

    def fill(text: str) -> str:
        return substitute(text, variables, unset, bare=False)

    data = preset.stated
    for key in ("model", "server", "env", "client", "launch"):
        if key in data:
            data[key] = map_strings(data[key], fill)
    data["env"] = {
        name: value for name, value in data.get("env", {}).items() if value or not preset.env[name]
    }
    if preset.launch.entrypoint:  # its variables are the container's
        data["launch"]["entrypoint"] = preset.launch.entrypoint
    filled = validate(Preset, data, f"preset {preset.name}")
    remember_secrets(filled)
    return filled
