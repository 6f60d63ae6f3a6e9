"""Formats that can start a server, and are not read. Taken for a shell script, they would import wrongly."""

import re
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError

_OF_PROCESS = "start its server, and run `vllmbench preset snapshot PID`"
_OF_CONTAINER = "start its container, and run `vllmbench preset snapshot CONTAINER`"


class Format(NamedTuple):
    """A format, with patterns for the name of its files and for how their text starts."""

    name: str
    way_round: str
    file_name: str
    start: str = "(?!)"


_FORMATS = (
    Format("a template", "render it first, and import the result", r".*\.(j2|jinja2?|tpl|tmpl|tftpl|erb)"),
    Format(
        "a Dockerfile",
        f"import the `docker run` that starts it, or {_OF_CONTAINER}",
        r"(Docker|Container)file([.-](?!.*\.(sh|ya?ml)$).*)?|.*\.dockerfile",
        r"(FROM|ARG) \S",
    ),
    Format(
        "a Makefile",
        "import what `make -n TARGET` prints",
        r"(GNU)?Makefile|.*\.mk",
        r"(\w+ *[:?+]?=.*\n)*(\.PHONY *:|[\w.-]+:.*\n\t(?!\s*[\w.-]+:(\s|$)|\s*- ))",
    ),
    Format("a justfile", "import what `just --dry-run RECIPE` prints", r"\.?justfile|.*\.just"),
    Format("Python", _OF_PROCESS, r".*\.py", r'#!.*python|import \w|from [\w.]+ import |"""'),
    Format("a Jupyter notebook", "import the command alone, from a file of its own", r".*\.ipynb"),
    Format(
        "a Windows script", "import the command alone, written as for bash", r".*\.(ps1|bat)", r"(?i)@echo "
    ),
    Format("a Podman Quadlet", _OF_CONTAINER, r".*\.container", r"(\[\w+\]\n(\w+=.*\n)*)*\[Container\]"),
    Format("a supervisord config", _OF_PROCESS, r"supervisord\.conf", r"\[(program:|supervisord\])"),
    Format("a Terraform or Nomad file", _OF_CONTAINER, r".*\.(tf|hcl|nomad)"),
    Format("an Apptainer definition", _OF_PROCESS, r".*\.def", r"Bootstrap: "),
    Format("a Procfile", _OF_PROCESS, r"Procfile"),
    Format("JavaScript", _OF_PROCESS, r".*\.[cm]?[jt]s"),
    Format("Nix", _OF_PROCESS, r".*\.nix"),
    Format("TOML", _OF_PROCESS, r".*\.toml"),
)


def refuse_unread(path: Path, text: str) -> None:
    """Raises for a format that is not read, and says how else to get a preset from it."""
    code = re.sub(r"(?m)^[ \t]*(#(?!!).*)?\n", "", text)
    for known in _FORMATS:
        has_its_name = re.fullmatch(known.file_name, path.name, re.IGNORECASE)
        if has_its_name or re.match(known.start, code):
            raise InputError(f"{path}: is {known.name}, which is not read; {known.way_round}")
    if other := re.match(r"#!.*[ /](fish|t?csh|perl|ruby|node|pwsh|make|uv)\s", text):
        raise InputError(f"{path}: is a program for {other[1]}, which is not read; {_OF_PROCESS}")
