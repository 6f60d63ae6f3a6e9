"""What can be wrong with a measurement. docs/verdicts.md has the table of what each finding does."""

from msgspec import Struct

from ..errors import InvalidMeasurement, NotApplicable
from .verdicts import Word


class Level(Word):
    """A finding fails its test, voids its numbers, or only marks them."""

    FAIL = "fail"
    VOID = "void"
    MARK = "mark"


class Code(Word):
    """The kinds of finding."""

    FAILED_REQUEST = "failed_request"
    RESTART = "restart"
    BUSY_SERVER = "busy_server"
    COLLAPSED = "collapsed"
    DEAD_DRAFTER = "dead_drafter"
    DRAFTER_DIED = "drafter_died"
    LEAK = "leak"
    LEAKED_REASONING = "leaked_reasoning"
    WARM_CACHE = "warm_cache"
    TOOL_PARSER = "tool_parser"
    BAD_VECTOR = "bad_vector"
    REJECTED_REPLY = "rejected_reply"
    LOG = "log"
    CANNOT_MEASURE = "cannot_measure"
    CACHE_HIT = "cache_hit"
    SHORT_OUTPUT = "short_output"
    PROMPT_LENGTH = "prompt_length"
    FOREIGN_TRAFFIC = "foreign_traffic"
    COUNTS_DISAGREE = "counts_disagree"
    OTHER_RANK = "other_rank"
    MISSED_CONCURRENCY = "missed_concurrency"
    CLIENT_BEHIND = "client_behind"
    THROTTLED = "throttled"
    GPU_SHARED = "gpu_shared"
    FOREIGN_GRAPH = "foreign_graph"
    PROTOCOL = "protocol"
    UNFINISHED = "unfinished"
    BURST = "burst"
    PREEMPTION = "preemption"
    QUEUED = "queued"
    NOISY = "noisy"
    BUSY_HOST = "busy_host"
    GPU_NEIGHBOUR = "gpu_neighbour"
    CACHE_MISS = "cache_miss"
    CACHE_UNKNOWN = "cache_unknown"
    IDLE_UNKNOWN = "idle_unknown"
    STEPS_UNKNOWN = "steps_unknown"
    LOW_ACCEPTANCE = "low_acceptance"
    DEAD_POSITIONS = "dead_positions"
    NOT_COVERED = "not_covered"
    KNOWN_BUG = "known_bug"
    MISSES = "misses"
    OUT_OF_BUDGET = "out_of_budget"
    NOT_SENT = "not_sent"
    FALLBACK = "fallback"
    MODEL_JUDGED = "model_judged"
    UNCONFIRMED = "unconfirmed"
    NOT_MEASURED = "not_measured"  # only in results of format 1

    @property
    def level(self) -> Level:
        """Unless `gate.validity` sets another. The codes above are in the order of their levels."""
        place = list(Code).index
        if place(self) < place(Code.FOREIGN_TRAFFIC):
            return Level.FAIL
        return Level.VOID if place(self) < place(Code.BURST) else Level.MARK

    @property
    def means_wrong_answers(self) -> bool:
        return self in (
            Code.COLLAPSED,
            Code.DEAD_DRAFTER,
            Code.LEAK,
            Code.LEAKED_REASONING,
            Code.WARM_CACHE,
            Code.TOOL_PARSER,
            Code.BAD_VECTOR,
            Code.REJECTED_REPLY,
        )


Flaw = tuple[Code, str]  # a finding before the preset has given it a level


class Finding(Struct, frozen=True):
    """One thing that was wrong with a measurement."""

    code: Code
    level: Level
    message: str

    @property
    def gist(self) -> str:
        """What two findings share if they are the same one. Most messages hold figures that vary."""
        is_quote = self.code in (Code.FALLBACK, Code.NOT_COVERED, Code.KNOWN_BUG, Code.NOT_SENT, Code.MISSES)
        return str(self) if is_quote else str(self.code)

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class Flawed(InvalidMeasurement):
    """A flaw that ends a measurement at once."""

    def __init__(self, code: Code, detail: str, timed_out: bool = False, status: int | None = None) -> None:
        super().__init__(f"{code}: {detail}")
        self.code, self.detail, self.timed_out, self.status = code, detail, timed_out, status


class NothingCached(NotApplicable):
    """A check of the prefix cache got no hit. That is a skip, unless the baseline's cache did hit."""
