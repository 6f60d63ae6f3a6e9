"""Driving vLLM's own profiler over a few requests."""

import json
import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ...client.session import Session
from ...errors import InputError, ServerError
from ...importers.profiles.traces import read_profile, workers_traces
from ...presets.known_flags import Release, predates
from ...presets.schema import Preset
from ...records.profile import Profile
from ...records.raw import Request

MOST_STEPS = 48
MOST_TOKENS = 16  # of each answer
WRITING_LIMIT = 20.0  # seconds after the profiler has said that it stopped
FIRST_WITH_THE_FLAG = (0, 13)


def profiler_settings(preset: Preset, release: Release | None, folder: Path) -> list[str]:
    """Gives the settings with which a server writes its traces into a folder of this host."""
    config = {
        "profiler": "torch",
        "torch_profiler_dir": str(folder),
        "ignore_frontend": True,
        "torch_profiler_with_stack": False,
        "torch_profiler_dump_cuda_time_total": False,
        "max_iterations": MOST_STEPS,
    }
    settings = [f"server.profiler-config={json.dumps(config)}"]
    if predates(release, FIRST_WITH_THE_FLAG):
        settings = [f"env.VLLM_TORCH_PROFILER_DIR={folder}"]
    if preset.launch.image:
        settings.append(f"launch.volumes={json.dumps([*preset.launch.volumes, f'{folder}:{folder}'])}")
    return settings


def why_not_profiled(preset: Preset) -> str:
    if preset.launch.url:
        return "stopping a profiler can end a server, so an attached one is never profiled"
    if preset.engine not in (None, "vllm"):
        return "only vLLM has this profiler"
    return (
        "" if preset.launch.pass_flags else "launch.pass_flags is false, so its profiler cannot be turned on"
    )


def make_trace_folder(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0o1777)  # a container's user may be anyone
    return folder


def _brief(request: Request, run: str) -> Request:
    body: dict[str, Any] = request.body | {
        "max_tokens": min(MOST_TOKENS, request.body.get("max_tokens") or MOST_TOKENS)
    }
    if "cache_salt" in body:
        body["cache_salt"] += run
    return replace(request, body=body)


def _read_when_written(folder: Path, old: Sequence[Path], name: str) -> Profile:
    """Moves the new traces into a folder of their own. A 200 from the server proves nothing."""
    deadline = time.monotonic() + WRITING_LIMIT
    own = folder / name
    problem = "the profiler wrote no trace; see the server's log"
    while True:
        for trace in set(workers_traces(folder)) - set(old):
            own.mkdir(exist_ok=True)
            trace.rename(own / trace.name)
        try:
            if own.exists():
                return read_profile(own)
        except InputError as error:
            problem = str(error)
        if time.monotonic() > deadline:
            raise ServerError(problem)
        time.sleep(0.5)


def profile(session: Session, waves: Sequence[Sequence[Request]], folder: Path) -> Profile:
    """Profiles the first waves of requests. The requests of one wave are sent at once."""
    control, limit = session.control, session.endpoint.stall
    old = workers_traces(folder)
    run = secrets.token_hex(4)
    control.fetch(f"{control.root}/start_profile", {}, limit)
    for wave in waves[: MOST_STEPS // MOST_TOKENS]:
        session.ask([_brief(request, run) for request in wave], len(wave))
    problem = None
    try:
        control.fetch(f"{control.root}/stop_profile", {}, limit)
    except ServerError as error:  # it may have written its trace before it hung
        problem = error
    try:
        return _read_when_written(folder, old, run)
    except ServerError as error:
        raise ServerError(f"the profiler did not stop ({problem})" if problem else str(error)) from None
