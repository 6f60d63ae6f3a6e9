"""The commit and local changes of a vLLM that runs from a source checkout."""

import hashlib
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..records.identity import Identity
from .probe import interpreter

# Finds the package without importing it.
_LOCATE = "import importlib.util as u; s = u.find_spec('vllm'); print(s.origin or '' if s else '')"


def _output(*command: str, env: Mapping[str, str] | None = None) -> bytes:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, check=True, timeout=30, env=env, cwd="/").stdout
    return b""


def installed_version(program: Path, env: Mapping[str, str]) -> str:
    """The vLLM version that this program would run, without starting it. Empty if it cannot be told."""
    python = interpreter(str(program))
    ask = "import importlib.metadata as m; print(m.version('vllm'))"
    return _output(python, "-c", ask, env=env).decode().strip() if python else ""


def package_folder(program: Path, env: Mapping[str, str]) -> Path | None:
    """That of the vLLM which this program would run."""
    python = interpreter(str(program))
    origin = _output(python, "-c", _LOCATE, env=env).decode().strip() if python else ""
    return Path(origin).parent if origin else None


def source_identity(package: Path | str | None) -> Identity:
    """Gives nothing unless this folder of vLLM is in a checkout."""
    git = ("git", "-C", str(package))
    # An installed copy may sit inside some other repository, which does not track it.
    if not package or not _output(*git, "ls-files", "__init__.py"):
        return {}
    identity = {"source.commit": _output(*git, "rev-parse", "HEAD").decode().strip()}
    changes = _output(*git, "diff", "HEAD", "--no-ext-diff", "--binary")
    names = _output(*git, "diff", "HEAD", "--name-only").decode(errors="replace").splitlines()
    for new in filter(
        None, _output(*git, "ls-files", "-z", "--others", "--exclude-standard").decode().split("\0")
    ):
        changes += new.encode() + _output(*git, "hash-object", "--", new)
        names.append(new)
    if changes:
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        identity["source.diff"] = f"{hashlib.sha256(changes).hexdigest()[:12]} ({', '.join(names[:3])}{more})"
    return identity
