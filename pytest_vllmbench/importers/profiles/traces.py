"""From a trace file, or a folder with one for each rank, to a profile."""

from pathlib import Path

from msgspec.structs import replace

from ...errors import InputError
from ...records.profile import IDLE, Profile
from .events import read_events
from .marks import marks_in
from .steps import ON_THE_DEVICE, by_kind, cpu_steps, gpu_steps

_FRONT_END = ".async_llm."
_OF_A_WORKER = "give a worker's trace, whose name has its rank"


def _read_one(path: Path) -> Profile:
    events = read_events(path)
    on_gpu = any(event.cat in ON_THE_DEVICE for event in events)
    marks = marks_in(events)
    if not (marks or on_gpu) and (_FRONT_END in path.name or not any(e.cat == "cpu_op" for e in events)):
        raise InputError(f"{path}: has no kernels, and so is the front end's trace; {_OF_A_WORKER}")
    if not marks:
        raise InputError(f"{path}: has no mark of a step; profile a vLLM worker while it serves a request")
    steps = by_kind(gpu_steps(events, marks) if on_gpu else cpu_steps(events, marks))
    if not steps:
        raise InputError(f"{path}: none of its steps ran a kernel; profile while the server has a request")
    return Profile(steps, "GPU" if on_gpu else "CPU", path.name)


def workers_traces(folder: Path) -> list[Path]:
    traces = (path for ending in ("*.json", "*.json.gz") for path in folder.glob(ending))
    return sorted(path for path in traces if _FRONT_END not in path.name)


def _own_work(profile: Profile) -> float:
    """A rank that waits for another does so in a collective, or idle."""
    waiting = (IDLE, "communication")
    return sum(s.count * ms for s in profile.steps for name, ms in s.classes.items() if name not in waiting)


def read_profile(path: Path) -> Profile:
    """Of several ranks, it gives the one that the others wait for."""
    if not path.is_dir():
        return _read_one(path)
    if not (traces := workers_traces(path)):
        raise InputError(f"{path}: has no trace but perhaps the front end's; {_OF_A_WORKER}")
    return replace(max(map(_read_one, traces), key=_own_work), ranks=len(traces))
