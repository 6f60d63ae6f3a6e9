"""Reading the files of `launch.patches`, and refusing those that no copy of Python files could carry."""

import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import InputError
from ..files import MIB, read_text
from ..records.identity import PATCH
from ..records.raw import digest
from ..redact import scrub
from .schema import Preset

SIZE_LIMIT = 16 * MIB
_NUMBERS = re.compile(r"^@@ .*? @@")
_HEADER = re.compile(r"(---|\+\+\+) ")
_COMPILED = re.compile(
    r"(csrc|cmake|rust)/|(CMakeLists\.txt|setup\.py)$|vllm/.*\.(cuh?|cc?|cpp|h|hpp|hip|rs|so)$"
)


class PatchRefused(InputError):
    """A patch cannot be tried on this vLLM."""


@dataclass(frozen=True)
class Patch:
    """One patch file."""

    name: str  # as the preset has it
    text: str
    paths: list[str]  # those inside the package, before and after any renaming

    @property
    def key(self) -> str:
        """Gives its key in an identity: a digest of what it changes, without its name, headers and line numbers."""
        body = "\n" + self.text
        lines = body[body.find("\n--- ") :].split("\n")
        # A hunk's header keeps the function that it names.
        changes = [
            _NUMBERS.sub("", line)
            for line in lines
            if line.startswith(("+", "-", " ", "@@")) and line != "-- "
        ]
        return PATCH + digest([self.paths, [line for line in changes if not _HEADER.match(line)]], 10)

    def refused(self, why: str) -> PatchRefused:
        return PatchRefused(f"launch.patches: {self.name}: {why}")


def git_apply(text: str, folder: Path | str, *options: str) -> subprocess.CompletedProcess[str]:
    """Runs `git apply` on a plain folder, whatever repository lies around it."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env |= {"GIT_DIR": os.devnull, "GIT_CONFIG_GLOBAL": os.devnull, "LC_ALL": "C"}
    command = ["git", "apply", "--whitespace=nowarn", *options]
    try:
        return subprocess.run(
            command, input=text, cwd=folder, env=env, capture_output=True, encoding="utf-8", errors="replace"
        )
    except FileNotFoundError:
        raise PatchRefused("launch.patches: needs git, which is not installed") from None


def _touched(patch: Patch) -> list[str]:
    paths = set()
    for direction in ([], ["--reverse"]):
        listed = git_apply(patch.text, tempfile.gettempdir(), "--numstat", "-z", *direction)
        if listed.returncode or not listed.stdout:
            said = listed.stderr.strip().removeprefix("error: ").partition(" (allow")[0]
            raise patch.refused(f"is not a patch ({said}); write it with `git diff --no-color > FILE`")
        paths |= {line.split("\t", 2)[2] for line in listed.stdout.split("\0") if line}
    return sorted(paths)


def read_patch(name: str, root: Path) -> Patch:
    try:
        text = read_text(root / os.path.expanduser(os.path.expandvars(name)), SIZE_LIMIT)
    except InputError as error:
        raise PatchRefused(f"launch.patches: {error}") from None
    patch = Patch(name, text if text.endswith("\n") else text + "\n", [])
    touched = _touched(patch)
    if compiled := next(filter(_COMPILED.match, touched), None):
        raise patch.refused(
            f"touches {compiled}, which must be compiled; build a wheel with it, and name that in launch.requirements"
        )
    inside = [path for path in touched if path.startswith("vllm/") and ".." not in path.split("/")]
    if not inside:
        raise patch.refused(
            f"changes {touched[0]}, and nothing under vllm/; write it with `git diff` at the top of vLLM's repository"
        )
    return Patch(name, patch.text, inside)


def read_patches(preset: Preset, root: Path) -> list[Patch]:
    launch = preset.launch
    if launch.patches and (launch.url or (launch.nodes and preset.uses_ray)):
        raise PatchRefused("launch.patches: would never reach a server that others start; remove this key")
    return [read_patch(name, root) for name in launch.patches]


def patch_identity(patches: Sequence[Patch]) -> dict[str, str]:
    return {patch.key: scrub(patch.name) for patch in patches}
