"""Runs `python -m` in a fork of a process that has done the imports, which are half of a short run's time."""

import atexit
import ctypes
import multiprocessing
import os
import runpy
import sys
import tempfile
import time
from pathlib import Path

import pytest

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["pytest", "xdist.plugin", "httpcore", "bs4", "pytest_vllmbench.plugin.activation"]
)


def _child(module, args, folder, env, outputs):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    if library := env.get("STAND_IN_LIBRARY"):  # LD_LIBRARY_PATH counts only for a new program
        ctypes.CDLL(library)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY), number)
    sys.argv[1:] = args
    sys.path.insert(0, folder)
    try:
        runpy.run_module(module, run_name="__main__", alter_sys=True)
    finally:
        atexit._run_exitfuncs()


def run_module(module, *args, timeout):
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
