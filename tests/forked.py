"""Runs `python -m` in a fork of a process that has done the imports, which are half of a short run's time."""

import atexit
import ctypes
import functools
import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing import forkserver
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from pytest_vllmbench import redact
from pytest_vllmbench.experiments import trials
from pytest_vllmbench.host import sampler
from pytest_vllmbench.servers import watchdog

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["warm"])


def _run(module, args):
    sys.argv[1:] = args
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    finally:
        atexit._run_exitfuncs()


class _ForkedBoot:
    """Stands in for the Popen with which an experiment starts pytest. `Project.start` leaves the real one."""

    def __init__(self, command, env=None, preexec_fn=lambda: None, **_):
        reader, writer = os.pipe()
        self._pid = os.fork()
        if not self._pid:
            try:
                atexit._clear()  # or it would remove its parent's temporary folders
                preexec_fn()
                os.environ.update(env or {})
                for number in (1, 2):
                    os.dup2(writer, number)
                os.close(reader)
                os.close(writer)
                _run("pytest", command[3:])
            except SystemExit as ending:
                sys.stdout.flush()
                os._exit(ending.code)
            finally:
                os._exit(1)
        os.close(writer)
        self.stdout = os.fdopen(reader, errors="replace")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stdout.close()
        self.returncode = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])


def _run_forked(command, **_):
    with _ForkedBoot(command) as boot:
        output = boot.stdout.read()
    return subprocess.CompletedProcess(command, boot.returncode, output, "")


class _ForkedHelper:
    """Stands in for the Popen of the watchdog or the sampler. `Project.start` and `attach` leave the real one."""

    def __init__(self, command, stdin, stdout, pass_fds=(), **_):
        reader, writer = os.pipe() if stdin == subprocess.PIPE else (os.dup(stdin), None)
        answers, answerer = (
            os.pipe() if stdout == subprocess.PIPE else (None, os.open(os.devnull, os.O_WRONLY))
        )
        self.pid, self._ended = os.fork(), False
        if not self.pid:
            try:
                _become_a_new_process(reader, answerer, pass_fds)
                _run(command[2], command[3:])
            finally:
                os._exit(0)
        os.close(reader)
        os.close(answerer)
        self.stdin, self.stdout = writer and os.fdopen(writer, "w"), answers and os.fdopen(answers)

    def poll(self, options=os.WNOHANG):
        self._ended = self._ended or bool(os.waitpid(self.pid, options)[0])
        return 0 if self._ended else None

    def wait(self):
        self.poll(0)

    def kill(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)

    def communicate(self, timeout):
        self.wait()
        self.stdout.close()
        self.stdin.close()


def _become_a_new_process(stdin, stdout, kept):
    """Drops what an exec would have: a lock or a secret from the parent would hide a fault."""
    os.setsid()
    atexit._clear()
    gc.freeze()  # or the parent's dead files would close numbers that are in use again
    redact._secrets.clear()
    for number, source in enumerate([stdin, stdout, os.open(os.devnull, os.O_WRONLY)]):
        os.dup2(source, number)
    for number in {int(name) for name in os.listdir("/proc/self/fd")} - {0, 1, 2, *kept}:
        with suppress(OSError):
            os.close(number)
    sys.stdin, sys.stdout, sys.stderr = os.fdopen(0), os.fdopen(1, "w"), os.fdopen(2, "w")


def _child(module, args, folder, env, outputs):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    if library := env.get("STAND_IN_LIBRARY"):  # LD_LIBRARY_PATH counts only for a new program
        ctypes.CDLL(library)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY), number)
    sys.path.insert(0, folder)
    gc.disable()  # a short run has no need of it, and saves a tenth
    trials.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": _ForkedBoot, "run": _run_forked})
    if not library:  # NVML's state would be shared with the fork
        sampler.subprocess = watchdog.subprocess = SimpleNamespace(
            **vars(subprocess) | {"Popen": _ForkedHelper}
        )
    _run(module, args)


@functools.cache
def _start_the_fork_server():
    """It takes no sys.path from us, and would go on without what it cannot find."""
    with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join([str(Path(__file__).parent), *sys.path])):
        forkserver.ensure_running()


def run_module(module, *args, timeout):
    _start_the_fork_server()
    started = time.monotonic()
    with tempfile.NamedTemporaryFile() as out, tempfile.NamedTemporaryFile() as err:
        given = (module, [str(arg) for arg in args], os.getcwd(), dict(os.environ), [out.name, err.name])
        child = _CONTEXT.Process(target=_child, args=given)
        child.start()
        child.join(timeout)
        if child.is_alive():
            child.kill()
            pytest.fail(f"{module} did not end within {timeout} s")
        outlines, errlines = (Path(file.name).read_text().splitlines() for file in (out, err))
    print(*outlines, *errlines, sep="\n")
    return pytest.RunResult(child.exitcode, outlines, errlines, time.monotonic() - started)
