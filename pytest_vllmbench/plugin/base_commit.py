"""Reading the presets and the markers of the commit that a pull request is to be merged into."""

import ast
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError
from ..presets.library import SUFFIXES, Library
from ..presets.loosening import RULE_SECTIONS
from ..presets.schema import Preset

_ASSIGNMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign)


def _names_in(node: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {one.id for one in ast.walk(node) if isinstance(one, ast.Name) and isinstance(one.ctx, use)}


def _with_its_constants(node: ast.AST, module: ast.Module) -> str:
    """Gives a node's source, and that of each assignment of the module that it rests on."""
    parts = [node]
    for part in parts:  # it grows meanwhile
        used = _names_in(part, ast.Load)
        assignments = (one for one in module.body if isinstance(one, _ASSIGNMENTS) and one not in parts)
        parts += [one for one in assignments if used & _names_in(one, ast.Store)]
    return ", with ".join(map(ast.unparse, parts))


def _sets_a_rule(source: str) -> bool:
    names_a_section = any(f"'{section}" in source for section in RULE_SECTIONS)
    return "vllm_gate" in source or ("vllm_set" in source and names_a_section)


def _gate_markers(source: bytes) -> set[str]:
    """Lists the markers that set a rule, each with the test or the class that it stands on."""
    if b"vllm_" not in source:
        return set()
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError):
        return set()
    places: list[tuple[ast.AST, str]] = []
    for node in ast.walk(module):
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            places += [(decorator, node.name) for decorator in node.decorator_list]
        elif isinstance(node, (*_ASSIGNMENTS, ast.Expr)) and not isinstance(node.value, ast.Constant):
            places.append((node, "the module"))
    texts = (f"{_with_its_constants(node, module)} on {owner}" for node, owner in places)
    return set(filter(_sets_a_rule, texts))


class BaseCommit:
    """One commit of the repository that the tests lie in."""

    def __init__(self, commit: str, root: Path) -> None:
        self._top = root
        self._top = Path(os.fsdecode(self._git("rev-parse", "--show-toplevel")).strip())
        self._commit = (
            self._git("rev-parse", "--verify", "--end-of-options", f"{commit}^{{commit}}").decode().strip()
        )

    def _git(self, *arguments: str, env: dict[str, str] | None = None, may_fail: bool = False) -> bytes:
        try:
            done = subprocess.run(["git", *arguments], cwd=self._top, env=env, capture_output=True)
        except OSError as error:
            raise InputError(f"--vllmbench-base-commit needs git: {error.strerror}") from None
        if done.returncode and not may_fail:
            why = done.stderr.decode(errors="replace").strip()
            raise InputError(f"--vllmbench-base-commit: {why}; fetch the base branch, or name a commit of it")
        return done.stdout

    def _within(self, path: Path) -> str:
        return os.path.relpath(path.resolve(), self._top.resolve())

    def tracks(self, path: Path) -> bool:
        """Tells whether a file is in the repository, either now or in this commit."""
        name = f":(literal){self._within(path)}"
        return bool(self._git("ls-files", f"--with-tree={self._commit}", "--", name, may_fail=True))

    def preset(self, library: Library, given: str, overrides: Sequence[str]) -> Preset | None:
        """Loads a preset as this commit has it. Gives None if it has none that can be loaded."""
        with tempfile.TemporaryDirectory() as scratch:
            tree = Path(scratch, "tree")
            tree.mkdir()
            env = os.environ | {"GIT_INDEX_FILE": str(Path(scratch, "index"))}
            restore = ["restore", "--overlay", f"--source={self._commit}", "--", ":(glob,icase)**/*.y*ml"]
            self._git(f"--work-tree={tree}", *restore, env=env, may_fail=True)
            if given.lower().endswith(SUFFIXES):
                given = str(tree / self._within(library.find(given)))
            try:
                return Library(tree / self._within(library.folder)).load(given, overrides)
            except InputError:
                return None

    def changed_markers(self) -> list[str]:
        """Says which markers that set a rule were added, changed or removed since."""
        changes = []
        names = self._git("diff", "--name-only", "--no-renames", "-z", self._commit, "--", "*.py")
        for name in map(os.fsdecode, names.split(b"\0")[:-1]):
            path = self._top / name
            old = _gate_markers(self._git("show", f"{self._commit}:{name}", may_fail=True))
            new = _gate_markers(path.read_bytes() if path.is_file() else b"")
            changes += [f"{name}: adds {marker}" for marker in sorted(new - old)]
            changes += [f"{name}: removes {marker}" for marker in sorted(old - new)]
        return changes
