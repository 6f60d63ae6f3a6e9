"""What `vllmbench why` asks of one boot beside its test, and what comes back."""

from typing import Literal

from msgspec import Struct

from .profile import Profile

Fault = Literal["audit", "error", "text", "changed", "slow"]


class Reproducer(Struct, frozen=True):
    """A script that exits with 1 while a server has the fault."""

    source: str
    requests: int
    shrunk_from: int
    has_own_prompts: bool


class Errand(Struct, frozen=True, omit_defaults=True):
    """The orders for one boot."""

    test: str  # the only one that runs
    key: str = ""  # the measurement that failed
    metric: str = ""
    fault: Fault | None = None  # what a reproducer has to show, if one can
    changes: list[tuple[str, str, str]] = []  # the start of a prompt, its old answer and its new one
    reproducer: Reproducer | None = None  # of an earlier boot
    healthy_seconds: float | None = None  # that the slow requests took on a healthy boot
    only_reproduces: bool = False  # the test would end the server first
    times_decoding: bool = False
    trace_folder: str = ""  # where its profiler writes, if it has one


class Inquiry(Struct, omit_defaults=True):
    """What one boot has found."""

    decode_tps: float | None = None
    seconds: float | None = None  # that the slow requests took
    reproducer: Reproducer | None = None  # if it has made one
    status: int | None = None  # with which that, or else the errand's, has ended
    output: str = ""
    profile: Profile | None = None
    problems: list[str] = []
    has_ended_it: bool = False  # the test had left the server alive, so its loss does not count
    log_end: str = ""  # the traceback of a server that died
