"""The variables, arguments and files of one shell."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from tree_sitter import Node

from ...errors import InputError
from ...files import MIB, read_text
from ...redact import is_secret_name
from .. import marks

Value = str | list[str]
_OF_EACH_LAUNCH = ("HOME", "USER", "PATH", "LD_LIBRARY_PATH", "PYTHONPATH")
_OF_BASH = (
    "RANDOM",
    "SECONDS",
    "BASHPID",
    "PPID",
    "UID",
    "EUID",
    "HOSTNAME",
    "OSTYPE",
    "OLDPWD",
    "LINENO",
    "BASH_VERSION",
)


@dataclass
class Scope:
    """A subshell has a copy, which shares only the files."""

    outer: Mapping[str, str]  # the variables of the shell that would start the script
    folder: str
    script: str = "script"
    arguments: list[str] = field(default_factory=list)
    variables: dict[str, Value | None] = field(default_factory=dict)  # None once it is unset
    exported: set[str] = field(default_factory=set)
    functions: dict[str, Node] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)  # what the script has written
    home: str | None = None  # the folder whose files are the script's own; None if its files are not here
    exports_all: bool = False
    doubts_unset: bool = False  # a variable that is not set here may be set at launch
    clouded_by: str = ""  # something that may have set any variable

    def copy(self) -> "Scope":
        return replace(
            self, variables=dict(self.variables), exported=set(self.exported), functions=dict(self.functions)
        )

    def get(self, name: str) -> Value | None:
        if name.isdigit():
            return [self.script, *self.arguments, None][min(int(name), len(self.arguments) + 1)]
        special: dict[str, Value] = {
            "@": self.arguments,
            "*": self.arguments,
            "#": str(len(self.arguments)),
            "PWD": self.folder,
        }
        if name in special:
            return special[name]
        if name in self.variables:
            return self.variables[name]
        if name == "BASH_SOURCE":
            return self.script
        if name in _OF_BASH or not name.isidentifier():
            return marks.unknown(f"${name}")
        if name in self.outer:
            is_kept = name in _OF_EACH_LAUNCH or is_secret_name(name)
            return (
                marks.reference(name, optional=name.endswith("_PATH") or name == "PYTHONPATH")
                if is_kept
                else self.outer[name]
            )
        return marks.unknown(f"${name}, which {self.clouded_by} may set") if self.clouded_by else None

    def set(self, name: str, value: Value) -> None:
        if self.exports_all or (name in self.outer and name not in self.variables):
            self.exported.add(name)
        self.variables[name] = value

    def known(self, text: str) -> str | None:
        """What a test of the script would see."""
        return marks.resolved(text, self.outer, None if self.doubts_unset else "")

    @property
    def environment(self) -> dict[str, str]:
        """What the script adds to that of its commands."""
        return {name: v for name, v in self.variables.items() if name in self.exported and isinstance(v, str)}

    def path(self, given: str) -> str:
        return os.path.normpath(
            given if given.startswith(("/", marks.reference("HOME"))) else f"{self.folder}/{given}"
        )

    def read(self, given: str) -> str | None:
        if (path := self.path(given)) in self.files:
            return self.files[path]
        with suppress(InputError, ValueError):
            if self.home and (here := marks.resolved(path, self.outer, None)) and os.path.isfile(here):
                return read_text(Path(here), MIB)
        return None
