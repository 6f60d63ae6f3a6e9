"""A preset in the making, with a list of what could not be known."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...errors import InputError
from ...files import read_text
from ...presets.flags import as_text, flatten, merge, nest
from ...presets.layer import canonical
from ...presets.schema import UNKNOWN
from ...presets.variables import map_strings, substitute
from ...presets.yamlfile import FILE_LIMIT, dump_yaml
from ...redact import is_secret_name, scrub
from .. import marks

_ORDER = ("unsettled", "model", "engine", "server", "env", "launch")


def path_of(key: str) -> list[str]:
    return key.split(".", 1 if key.startswith("env.") else -1)


@dataclass
class Draft:
    """Its notes are all in `unknown`. Those that are also `unsettled` keep the preset from booting."""

    folder: Path  # where the server would start
    variables: Mapping[str, str]
    root: Path = field(
        default_factory=Path.cwd
    )  # of the repository, which the preset's paths are relative to
    data: dict[str, Any] = field(default_factory=dict)
    unknown: list[str] = field(default_factory=list)
    unsettled: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)  # that the setup itself writes, by their paths
    mounts: dict[str, str] | None = None  # for a container, the source of each target

    def copy(self) -> "Draft":
        return replace(
            self,
            data=deepcopy(self.data),
            unknown=[*self.unknown],
            unsettled=[*self.unsettled],
            files={**self.files},
        )

    def section(self, name: str) -> dict[str, Any]:
        found: dict[str, Any] = self.data.setdefault(name, {})
        return found

    def note(self, what: str) -> str:
        if (line := " ".join(scrub(marks.shown(what), homes=False).split())) not in self.unknown:
            self.unknown.append(line)
        return line

    def cannot_know(self, what: str) -> None:
        """For what would make this another server."""
        if (line := self.note(what)) not in self.unsettled:
            self.unsettled.append(line)

    def expand(self, text: str) -> str:
        """As compose does. A secret, or a variable with no value, stays a reference to be filled in at launch."""

        def unset(name: str) -> str:
            return marks.reference(name) if name.isidentifier() else marks.unknown(f"${{{name}}}")

        def keep(name: str, default: str | None) -> str | None:
            is_kept = is_secret_name(name) or (name == "HOME" and name in self.variables)
            return marks.reference(name, optional=default == "") if is_kept else None

        return substitute(text, {"PWD": os.path.abspath(self.folder), **self.variables}, unset, override=keep)

    def anchored(self, path: str) -> str:
        """A path as the preset needs it: relative if it is inside the repository."""
        if marks.ANY.match(path) or path.startswith(("~", "$")):
            return path
        whole = Path(os.path.abspath(self.folder / path))
        return (
            f"./{whole.relative_to(self.root)}"
            if whole.is_relative_to(self.root) and self.root.name
            else str(whole)
        )

    def read(self, given: str) -> str | None:
        """A file as the server would see it."""
        path = os.path.normpath(given if self.mounts is not None else os.path.abspath(self.folder / given))
        if path in self.files:
            return self.files[path]
        if self.mounts is not None:
            inside = [target for target in self.mounts if Path(path).is_relative_to(target)]
            if not inside:
                return None
            given = os.path.join(self.mounts[target := max(inside, key=len)], os.path.relpath(path, target))
            if (path := os.path.abspath(self.folder / given)) in self.files:
                return self.files[path]
        with suppress(InputError, ValueError):
            if here := marks.resolved(given, self.variables, None):
                return read_text(Path(os.path.abspath(self.folder / os.path.expanduser(here))), FILE_LIMIT)
        return None

    def _without_marks(self) -> dict[str, Any]:
        data = map_strings(self.data, marks.written)
        for flag in ("host", "port"):  # we choose these
            if isinstance(data.get("server"), dict):
                data["server"].pop(flag, None)
        for key, value in flatten(data).items():
            if reasons := marks.reasons(f"{key} {as_text(value)}"):
                self.cannot_know(f"{key} depends on {' and '.join(reasons[:3])}")
                kept = (
                    [UNKNOWN if marks.reasons(as_text(item)) else item for item in value]
                    if isinstance(value, list)
                    else UNKNOWN
                )
                data = merge(data, nest(path_of(key), None if marks.reasons(key) else kept))
        return dict(data)

    def finished(self, where: str) -> dict[str, Any]:
        data = canonical(self._without_marks(), where)
        for name, value in data.get("env", {}).items():
            if is_secret_name(name) and len(str(value)) > 1 and "${" not in str(value) and value != UNKNOWN:
                data["env"][name] = f"${{{name}}}"
                self.note(f"env.{name} held a secret, and is now a reference; export {name} before a run")
        launch = data.get("launch", {})
        filled = as_text(
            [data.get("model"), data.get("server"), data.get("env"), launch | {"entrypoint": None}]
        )
        for name in dict.fromkeys(re.findall(r"(?<!\$)\$\{(\w+)\}", filled)):
            if name not in self.variables and name not in ("HOME", "PATH") and not is_secret_name(name):
                self.note(
                    f"the variable {name} is not set; export it before each run, or import again with --env"
                )
        if not data.get("model") and not launch.get("url") and launch.get("pass_flags", True):
            self.note("no model is named; add `model:`")
        data["unsettled"] = [*data.get("unsettled", ()), *self.unsettled]
        return {key: data[key] for key in (*_ORDER, *data) if data.get(key)}

    def text(self, where: str) -> str:
        body = dump_yaml(self.finished(where))
        notes = [f"# Not known: {what}\n" for what in self.unknown if what not in self.unsettled]
        advice = "# Not known: what `unsettled` lists. Settle each in this file, and then delete its line.\n"
        return "".join([*notes, advice * bool(self.unsettled), body])
