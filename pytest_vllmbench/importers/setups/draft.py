"""A preset in the making, with a list of what could not be known."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...presets.flags import flatten, merge, nest
from ...presets.layer import canonical
from ...presets.variables import substitute
from ...presets.yamlfile import dump_yaml
from ...redact import is_secret_name

_ORDER = ("model", "engine", "server", "env", "launch")


@dataclass
class Draft:
    """A preset in the making, with what could not be known."""

    folder: Path
    variables: Mapping[str, str]
    data: dict[str, Any] = field(default_factory=dict)
    unknown: list[str] = field(default_factory=list)

    def section(self, name: str) -> dict[str, Any]:
        found: dict[str, Any] = self.data.setdefault(name, {})
        return found

    def cannot_know(self, what: str) -> None:
        if what not in self.unknown:
            self.unknown.append(what)

    def expand(self, text: str, more: Mapping[str, str] | None = None) -> str:
        """A secret, or a variable with no value, stays a reference to be filled in at launch."""

        def unset(name: str) -> str:
            self.cannot_know(
                f"the variable {name} is not set; export it and import again, or before each run"
            )
            return f"${{{name}}}"

        def keep_secret(name: str, default: str | None) -> str | None:
            return f"${{{name}{':-' if default == '' else ''}}}" if is_secret_name(name) else None

        return substitute(text, {**self.variables, **(more or {})}, unset, override=keep_secret)

    def finished(self, where: str) -> dict[str, Any]:
        data = canonical(self.data, where)
        for key, value in flatten(data).items():
            if "$(" in str(value) and key != "launch.entrypoint":
                self.cannot_know(f"{key} comes from a command, and was left out")
                path = key.split(".", 1 if key.startswith("env.") else -1)
                data = merge(data, nest(path, None))
        for name, value in data.get("env", {}).items():
            if is_secret_name(name) and value and len(str(value)) > 1 and "${" not in str(value):
                data["env"][name] = f"${{{name}}}"
                self.cannot_know(
                    f"env.{name} held a secret, and is now a reference; export {name} before a run"
                )
        if not data.get("model") and not data.get("launch", {}).get("url"):
            self.cannot_know("no model is named; add `model:`")
        return {key: data[key] for key in (*_ORDER, *data) if data.get(key)}

    def text(self, where: str) -> str:
        body = dump_yaml(self.finished(where))
        return "".join(f"# Not known: {' '.join(what.split())}\n" for what in self.unknown) + body
