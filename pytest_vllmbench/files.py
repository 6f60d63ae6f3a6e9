"""Reading files as people save them, and writing files that are never half there."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import InputError

MIB = 1 << 20
_EMPTY = (b"", "".encode("utf-8-sig"), "".encode("utf-16"))
_ENCODINGS = ("utf-8", "utf-16le", "utf-16be", "windows-1252")  # any other would be a guess


def read_text(path: Path, limit: int) -> str:
    """The file's text with LF line ends, from UTF-8, UTF-16 with a BOM, or Windows-1252."""
    from bs4.dammit import UnicodeDammit  # our helper processes need none of it

    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}; check the path") from None
    if len(data) > limit:
        raise InputError(f"{path}: is over the limit of {limit // MIB} MiB; use a smaller file")
    if data in _EMPTY:  # the library takes an empty text for a failure
        return ""
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    if "\0" in text or decoded.contains_replacement_characters or decoded.original_encoding not in _ENCODINGS:
        raise InputError(f"{path}: is not text; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def pasting_fix(text: str, line: int) -> str | None:
    """The fix for what pasting from a web page left on a line that does not parse."""
    found = "".join(text.split("\n", line)[line - 1 : line])
    if found.lstrip().startswith("```"):
        return "remove the Markdown fence"
    return "replace its no-break spaces with plain ones" if "\xa0" in found else None


def write_atomically(path: Path, content: str | bytes) -> None:
    """A kill or a full disk at any point leaves the old file or the new one."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        handle, scratch = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.", suffix=".tmp")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fchmod(handle, path.stat().st_mode & 0o777 if path.exists() else 0o644)
                os.fsync(handle)
            os.replace(scratch, path)
        finally:
            Path(scratch).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"{path}: was not written, and is unchanged: {error.strerror}") from None


def append_whole(path: Path, data: bytes, durable: bool = False) -> None:
    """All of the data or none, so that a full disk tears nothing."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab", buffering=0) as file:
            size, pending = file.tell(), memoryview(data)
            try:
                while pending:
                    pending = pending[file.write(pending) :]
                if durable:
                    os.fsync(file.fileno())
            except OSError:
                file.truncate(size)
                raise
    except OSError as error:
        raise InputError(f"{path}: was not written, and is unchanged: {error.strerror}") from None


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One writer at a time in a folder. Locking the folder itself leaves no lock file for git."""
    import fcntl

    try:
        folder.mkdir(parents=True, exist_ok=True)
        handle = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"{folder}: cannot be written to: {error.strerror}") from None
    try:
        fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        os.close(handle)


def cache_folder() -> Path:
    if chosen := os.environ.get("VLLMBENCH_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vllmbench"


def require_writable(folder: Path) -> Path:
    """The folder need not exist yet. Finding out takes a write, since a disk may be full."""
    nearest = next(found for found in (folder, *folder.absolute().parents) if os.path.lexists(found))
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"?")
    except OSError as error:
        raise InputError(f"{folder}: cannot be written to: {error.strerror}") from None
    return folder
