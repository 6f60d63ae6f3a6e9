"""A patched vLLM that stands before the real one on PYTHONPATH, so that the real one is never written to.

Only the folders that lead to a patched file are copied. All else is a link to the real package.
"""

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from pathlib import Path

from ..files import cache_folder, locked, require_writable
from ..presets.patches import Patch, PatchRefused, git_apply
from ..records.raw import digest
from .survey import Survey

PATCHED = "patched"
LOADED = "VLLMBENCH_LOADED"  # names the file to which each patched module adds its path
_NEVER_READ = (".md", ".rst", ".pyi")
ENTRY = "vllm/__init__.py"
_REPORT = """
with __import__("builtins").open(__import__("os").environ.get({variable!r}, "/dev/null"), "a") as _vllmbench:
    _vllmbench.write({line!r})
del _vllmbench
"""
_MAIN = re.compile(rb"""(?m)^if __name__ == ["']__main__["']:(?=.*(\n([ \t#].*)?)*\Z)|\Z""")


@dataclass(frozen=True)
class Overlay:
    """The patched copy of one vLLM."""

    patches: Sequence[Patch]
    survey: Survey

    @property
    def folder(self) -> Path:
        """It stays the same from boot to boot, since vLLM's compile cache holds the paths of its sources."""
        key = digest([self.survey.package, sorted(self.survey.tree.items()), [p.text for p in self.patches]])
        return cache_folder() / PATCHED / key

    @property
    def path(self) -> Path:
        """The folder for PYTHONPATH."""
        return self.folder / "path"

    @property
    def env(self) -> dict[str, str]:
        if not self.survey.comes_first:
            return {"PYTHONPATH": os.pathsep.join(filter(None, [str(self.path), self.survey.python_path]))}
        places = [str(self.path), os.path.dirname(self.survey.package), self.survey.python_path]
        return {"PYTHONPATH": os.pathsep.join(filter(None, places)), "PYTHONSAFEPATH": "1"}

    def build(self) -> None:
        """Raises unless each patch applies. A kill leaves a copy that is never used."""
        with locked(require_writable(self.folder)):
            if (self.folder / "ready").exists():
                return
            shutil.rmtree(self.path, ignore_errors=True)
            self._copy()
            for patch in self.patches:
                self._apply(patch)
            for path in {ENTRY, *(path for patch in self.patches for path in patch.paths)}:
                self._make_it_report(path)
            for made in [self.path, *self.path.rglob("*")]:  # a container's user may be anyone
                if not made.is_symlink():
                    made.chmod(0o755 if made.is_dir() else 0o644)
            (self.folder / "ready").touch()

    def _copy(self) -> None:
        for name, content in self.survey.tree.items():
            copy = self.path / name
            copy.parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                copy.symlink_to(Path(self.survey.package).parent / name)
            else:
                copy.write_bytes(content.encode("latin-1"))

    def _distance(self, patch: Patch, *direction: str) -> float:
        """Gives how many lines from their stated places its hunks fit, which is infinite if one does not."""
        tried = git_apply(patch.text, self.path, "--include=vllm/*", "--check", "--verbose", *direction)
        return inf if tried.returncode else sum(map(int, re.findall(r"\(offset -?(\d+) line", tried.stderr)))

    def _apply(self, patch: Patch) -> None:
        vllm = f"vLLM {self.survey.versions.get('vllm', '')}".strip()
        # Git would apply it a second time, to any other place that looks the same.
        if self._distance(patch, "--reverse") < self._distance(patch):
            raise patch.refused(f"is already in {vllm}; remove it")
        tried = git_apply(patch.text, self.path, "--include=vllm/*")
        if not tried.returncode:
            return
        said = tried.stderr.strip().partition("\n")[0].removeprefix("error: ")
        fix = "write it anew for this version"
        if re.search(r"(?m)\xa0|^@@ .* @@ +$", patch.text):
            fix = "it has no-break or trailing spaces, as from a web page, so save the raw file"
        raise patch.refused(f"does not apply to {vllm} ({said}); {fix}")

    def _make_it_report(self, path: str) -> None:
        """Adds the report at the module's end, so that a traceback keeps its line numbers."""
        module = self.path / path
        if path.endswith(".py") and module.is_file() and not module.is_symlink():
            report = _REPORT.format(variable=LOADED, line=path + "\n").encode()
            module.write_bytes(_MAIN.sub(lambda end: report + end[0], module.read_bytes(), count=1))

    def files_of(self, patch: Patch) -> list[str]:
        """Gives the files that the patch changes or adds, and that a server could read."""
        return [
            path for path in patch.paths if (self.path / path).exists() and not path.endswith(_NEVER_READ)
        ]


def overlay_of(patches: Sequence[Patch], survey: Survey | None, launcher: str) -> Overlay:
    if not (survey and survey.package):
        raise PatchRefused(
            f"launch.patches: no vLLM was found in the Python of {launcher}; "
            "start it with its environment's own `vllm` or `python`"
        )
    return Overlay(patches, survey)
