"""The folders that boots keep for later ones: environments, patched copies and compile caches."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..errors import VllmbenchError
from ..files import cache_folder
from .environment import ENVIRONMENTS
from .overlay import PATCHED

COMPILED = "compiled"
_DIGEST = "[0-9a-f]" * 12  # anything else there is the user's
STAMP = "used"
VOLUME = "volume"  # a file with the name of the engine's volume that has the folder's content


@contextmanager
def in_use(folder: Path) -> Iterator[None]:
    """Notes that a folder is used now, and keeps `vllmbench clean` away from it meanwhile."""
    with ExitStack() as held:
        with suppress(OSError):  # whoever writes there first says what is wrong
            folder.mkdir(parents=True, exist_ok=True)
            stamp = held.enter_context((folder / STAMP).open("a"))
            fcntl.flock(stamp, fcntl.LOCK_SH)
            os.utime(stamp.fileno())
        yield


def unused_for(seconds: float) -> list[Path]:
    def last_use(folder: Path) -> float:
        return (folder / STAMP if (folder / STAMP).exists() else folder).stat().st_mtime

    folders = (
        path
        for kind in (ENVIRONMENTS, PATCHED, COMPILED)
        for path in cache_folder().glob(f"{kind}/{_DIGEST}")
    )
    return sorted(path for path in folders if path.is_dir() and time.time() - last_use(path) >= seconds)


def remove(folder: Path) -> str:
    """Removes one of these folders, and gives the reason if it stays."""
    try:
        with (folder / STAMP).open("a") as stamp:
            fcntl.flock(stamp, fcntl.LOCK_EX | fcntl.LOCK_NB)
            (folder / "ready").unlink(missing_ok=True)  # first, so that half a folder is never used
            if (folder / VOLUME).exists():
                from .container_engine import remove_volume

                remove_volume((folder / VOLUME).read_text("utf-8"))
            shutil.rmtree(folder)
    except BlockingIOError:
        return "a server uses it"
    except (OSError, VllmbenchError) as error:
        return str(error)
    return ""
