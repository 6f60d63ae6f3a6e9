"""Where the time of an engine's steps went, as a profile shows it."""

from msgspec import Struct

IDLE = "idle"
UNKNOWN = "unknown"


class Step(Struct, frozen=True):
    """The steps of one make-up. Times are those of a median one in ms, and its classes add up to `ms`."""

    kind: str
    count: int
    ms: float
    classes: dict[str, float]
    kernels: dict[str, float]  # the largest, by name
    class_of: dict[str, str] = {}  # for each of those


class Profile(Struct, frozen=True):
    """One rank of one server, with its most frequent kind of step first."""

    steps: list[Step]
    device: str  # "GPU", or "CPU" where operators stand in for kernels
    source: str = ""  # the name of its trace
    ranks: int = 1  # among which this one did the most work
