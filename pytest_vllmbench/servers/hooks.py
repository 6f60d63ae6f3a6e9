"""A preset's `before` and `after` commands."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ..errors import ServerError

# The command waits for a line, so that it never runs before someone knows its pid.
_ON_CUE = 'read -r cue && exec /bin/sh -c "$0" < /dev/null'


def run(when: str, command: str, folder: Path, limit: float, started: Callable[[int], None]) -> None:
    # Output goes to a file: a service that the command starts would hold a pipe open.
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            ["/bin/sh", "-c", _ON_CUE, command],
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        started(process.pid)
        try:
            process.communicate(b"\n", limit)
        except subprocess.TimeoutExpired:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise ServerError(f"{when}: `{command}` ran past {limit:g} s (timeouts.hook)") from None
        if process.returncode:
            output.seek(max(0, output.seek(0, os.SEEK_END) - 500))
            said = output.read().decode(errors="replace").strip()
            raise ServerError(f"{when}: `{command}` ended with status {process.returncode}: {said}")
