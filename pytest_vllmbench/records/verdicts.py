"""The words of a decision. Each is stored as its text, and compares equal to it."""

from enum import Enum


class Word(str, Enum):
    """An enum that prints as its text on every Python."""

    def __str__(self) -> str:
        return str(self.value)

    def __repr__(self) -> str:
        return repr(self.value)


class Status(Word):
    """What became of one obligation, from best to worst."""

    HELD = "held"
    UNSURE = "unsure"
    UNCHECKED = "unchecked"
    BROKEN = "broken"


class Check(Word):
    """The kinds of obligation."""

    RUN = "run"  # something ran, the server lived, and its commands and files worked
    TEST = "test"  # the test's own code passed
    VALIDITY = "validity"  # a measurement can be trusted
    THRESHOLD = "threshold"
    LOG = "log"
    GATED_NAME = "gated name"  # a name in `gate` matches a metric
    BASELINE = "baseline"  # a measurement has an entry that it can be compared with
    ENTRY = "entry"  # an entry was measured again
    BUDGET = "budget"  # there was time for the test
    METRIC = "metric"
    CACHE = "cache"
    ITEMS = "items"
    GUARD = "guard"  # an entry has something that could get worse
    OUTPUTS = "outputs"
    RESCORING = "rescoring"
    PRICE = "price"
    AUDIT = "audit"
    FEATURE = "feature"
    CAPACITY = "capacity"
    VECTORS = "vectors"


class Cause(Word):
    """Why something failed, from worst to least bad."""

    UNSTABLE = "unstable"
    QUALITY = "quality"
    REGRESSION = "regression"
    CHANGED = "changed"
    THRESHOLD = "threshold"
    INVALID = "invalid"
    BASELINE = "baseline"
    OTHER = "other"
    NONE = ""

    @property
    def rank(self) -> int:
        return list(Cause).index(self)


class Verdict(Word):
    """The one word for a run, an experiment or a compared metric."""

    PASS = "pass"
    INCONCLUSIVE = "inconclusive"
    UNCHECKED = "unchecked"
    UNCOMPARED = "uncompared"
    SKIPPED = "skipped"
    MEASURED = "measured"
    RECORDED = "recorded"
    IMPORTED = "imported"
    REGRESSION = "regression"
    CHANGED_OUTPUT = "changed-output"
    FAST_BUT_INVALID = "fast-but-invalid"
    UNSTABLE = "unstable"
    FAILED = "failed"
    INTERRUPTED = "interrupted"
    WIN = "win"
    NO_WIN = "no-win"
    DIAGNOSTIC_ONLY = "diagnostic-only"
    REPORTED = "reported"  # of a metric that is compared, and not gated
    UNDECIDED = ""

    @property
    def clean(self) -> bool:
        return self in (Verdict.PASS, Verdict.MEASURED, Verdict.RECORDED)

    @property
    def warns(self) -> bool:
        doubts = (Verdict.INCONCLUSIVE, Verdict.UNCHECKED, Verdict.UNCOMPARED, Verdict.SKIPPED)
        return self in (*doubts, Verdict.IMPORTED)

    @property
    def fails(self) -> bool:
        """Whether a run with this verdict exits with an error. A new verdict does until it is listed above."""
        return not (self.clean or self.warns)


class Grade(Word):
    """How one question, needle or item went."""

    OK = "ok"
    MISSED = "missed"
    DIFFERS = "differs"
    COLLAPSED = "collapsed"
    OUT_OF_BUDGET = "out of budget"
    UNSTABLE = "unstable"  # in a baseline: it differed between the boots
