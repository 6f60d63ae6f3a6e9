"""A preset's `before` and `after` commands."""

import os
import signal
import subprocess
import tempfile
from pathlib import Path

from ..errors import ServerError


def run(when: str, command: str, folder: Path, limit: float) -> None:
    # Output goes to a file: a service that the command starts would hold a pipe open.
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            command,
            shell=True,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            status = process.wait(limit)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise ServerError(f"{when}: `{command}` ran past {limit:g} s (timeouts.hook)") from None
        if status:
            output.seek(max(0, output.seek(0, os.SEEK_END) - 500))
            said = output.read().decode(errors="replace").strip()
            raise ServerError(f"{when}: `{command}` ended with status {status}: {said}")
