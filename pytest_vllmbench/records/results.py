"""What a run found. This is the result JSON; `vllmbench schema result` prints its schema."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct, field

from ..redact import scrub
from .catalog import STATISTICS, definition, lower_is_better
from .findings import Code, Finding, Level
from .identity import Identity, identity_changes
from .inquiry import Inquiry
from .verdicts import Cause, Check, Grade, Status, Verdict

FORMAT = 2
NEED_NO_BASELINE = ("audit", "features", "thinking")  # kinds of measurement that are checked in themselves
OWN = "own"  # the kind of a measurement that a test recorded itself

Mode = Literal["gate", "update", "extend", "measure", "import"]


class Summary(Struct, frozen=True, omit_defaults=True):
    """One metric. The percentiles and sd are over requests, the rounds over whole passes."""

    value: float
    rounds: list[float] = []
    sd: float | None = None
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None
    error: float = 0.0  # the standard error of a value that comes from a sample of items
    percentile_errors: list[float] = []  # the same for p50, p95 and p99
    count: int = 0  # the items behind `error`

    @classmethod
    def of(cls, value: float) -> "Summary":
        return cls(value, [value])


class Comparison(Struct, frozen=True, omit_defaults=True):
    """A metric against its baseline. Changes are fractions of the baseline's value."""

    verdict: Verdict
    baseline: float
    change: float
    low: float
    high: float
    detectable: float
    note: str = ""
    settled: bool = True  # more rounds on this boot would hardly change the verdict
    gain: bool = False  # it is better by as much as would be a regression the other way
    of_limit: float = 0.0  # the loss that was judged, as a share of the one that a pass must rule out
    decided_by: Literal["", "history", "luck"] = ""  # without which the verdict would be another
    erratic: bool = False  # its rounds differ far more than the baseline's


class Drafted(Struct, frozen=True):
    """How well the answer to one prompt was drafted."""

    tokens_per_step: float
    text: str  # a digest of the answer; empty if that was not always the same

    def with_others(self, others: "Drafted", count: int) -> "Drafted":
        """Joined to the mean of `count` others."""
        mean = (self.tokens_per_step + count * others.tokens_per_step) / (count + 1)
        return Drafted(round(mean, 4), self.text if self.text == others.text else "")


class Cost(Struct, frozen=True, omit_defaults=True):
    """What a test takes in a gate run that finds nothing."""

    seconds: float = 0.0
    prompt_tokens: int = 0
    output_tokens: int = 0
    more_seconds: float = 0.0  # of the rounds that a recording or a suspect gets besides

    @property
    def shows_work(self) -> bool:
        """Tells a test that did something from one that only found that it does not apply."""
        return bool(self.prompt_tokens or self.output_tokens or self.seconds >= 1)


class Output(Struct, frozen=True, omit_defaults=True):
    """The answer to one prompt, and whether it was the same each time."""

    prompt: str
    text: str
    hash: str
    token_ids: list[int] = []
    unstable: Literal["", "within a boot", "across boots"] = ""
    other_hashes: list[str] = []
    rendered: str = ""  # a digest of the prompt's token ids, chat template included


class OutputChange(Struct, frozen=True, omit_defaults=True):
    """An answer that is not the recorded one."""

    prompt: str
    old: str
    new: str
    where: str


class ScoredText(Struct, frozen=True):
    """Generated tokens with how the model rated each, kept to score on a later server."""

    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]
    top_ids: list[int]


class RatedText(Struct, frozen=True):
    """The five likeliest tokens at places of a fixed text. The lists are flat, to stay short in a file."""

    name: str  # texts of one name are priced together
    digest: str  # of its token ids
    places: list[int]
    ids: list[int]
    logprobs: list[float]

    @property
    def ratings(self) -> dict[int, dict[int, float]]:
        pairs, width = (
            list(zip(self.ids, self.logprobs, strict=True)),
            len(self.ids) // max(1, len(self.places)),
        )
        return {place: dict(pairs[at * width : (at + 1) * width]) for at, place in enumerate(self.places)}


class Price(Struct, frozen=True):
    """How differently another server rates a fixed text."""

    where: str
    kl: float
    tail: float
    agreement: float
    logprob_change: float  # of the token that the reference thought best

    def __str__(self) -> str:
        return f"a KL of {self.kl:.2g} ({self.where}; 99th percentile {self.tail:.2g}; top-1 agreement {self.agreement:.1%})"


class BadToken(Struct, frozen=True):
    """A token that the audit objects to, in its context."""

    place: int  # from 1, in the answer
    before: str
    token: str
    after: str
    wanted: str  # what the reference thought best


class BadRow(Struct, frozen=True):
    """The row of a batch whose KL is the highest."""

    number: int  # from 1, in the order of sending
    kl: float
    others: float


class PathTry(Struct, frozen=True, omit_defaults=True):
    """What the audit found on one way through the server, in one try."""

    label: str
    tokens: int
    kl: float | None = None
    tail: float = 0.0
    floor: float = 0.0  # the KL between two scorings of the same text
    forbidden: int = 0  # tokens that the server's own logprobs rule out
    surprise: float = 0.0  # in deviations; see Draws.surprise
    temperature: tuple[float, float] | None = None  # as asked, and as it seems to be
    bad_token: BadToken | None = None
    marked: list[tuple[str, bool]] = []  # the answer with that token, in pieces, each with whether it is bad
    worst_row: BadRow | None = None
    agreement: float = 1.0  # the share of tokens that the prefill finds best too
    float32: bool = False
    lossy_cache: str = ""  # its type, if the KV cache is compressed by design
    cache_gap: float | None = None  # the KL between a fresh prefill and one that reads that cache
    known_cause: str = ""  # which would explain a token that breaks the rules


class FeatureTry(Struct, frozen=True, omit_defaults=True):
    """What became of one feature that a request can ask for."""

    state: Literal["works", "broken", "not offered", "not told"]
    story: str = ""  # why; or, if it works, the combination that was not seen


class Parting(Struct, frozen=True):
    """Where two greedy texts part: how far the two tokens are from the best one, and what counts as a tie."""

    gap: float
    near: float

    @property
    def is_tie(self) -> bool:
        return self.gap <= self.near

    def __str__(self) -> str:
        return f"{'a near tie' if self.is_tie else 'a real change'}: the tokens are {self.gap:.2f} nat apart"


class Measurement(Struct, frozen=True, omit_defaults=True):
    """One call of `vllm_bench`."""

    key: str
    kind: str
    quality: bool = False
    synthetic: bool = False
    params: dict[str, Any] = {}
    workload: dict[str, Any] = {}  # all that must be equal for two measurements to compare
    metrics: dict[str, Summary] = {}
    findings: list[Finding] = []
    drafted: dict[str, Drafted] = {}  # by prompt, where the server speculates
    grades: dict[str, Grade] = field(default_factory=dict, name="cells")
    details: dict[str, str] = {}  # what was asked and said, for each item that went wrong
    outputs: dict[str, Output] = {}
    partings: dict[str, Parting] = {}  # by the hashes of the old and the new text
    scored: list[ScoredText] = []
    rated: list[RatedText] = []
    rated_again: list[RatedText] = []  # by the same server, which shows its own noise
    vectors: list[list[float]] = []  # a pooling server's, one for each text
    paths: dict[str, list[PathTry]] = {}  # of the audit; a suspect is tried twice
    not_covered: dict[str, str] = {}  # paths that could not be tried, and why
    features: dict[str, FeatureTry] = {}
    # The rest is a copy of what the decision found, for programs that read the result JSON.
    comparisons: dict[str, Comparison] = {}
    output_changes: list[OutputChange] = []
    compared_cases: int = 0
    uncompared: str = ""
    directions: dict[str, str] = {}  # what `gate.directions` said of its metrics

    @property
    def void(self) -> bool:
        return any(finding.level is not Level.MARK for finding in self.findings)

    def has(self, code: Code) -> bool:
        return any(finding.code is code for finding in self.findings)

    def note(self, code: Code, message: str, level: Level | None = None) -> None:
        self.findings.append(Finding(code, level or code.level, scrub(message)))

    def summary(self, metric: str) -> Summary | None:
        """A metric, or a percentile such as ttft_ms.p95 as a metric of one round."""
        name, _, statistic = metric.rpartition(".")
        if metric in self.metrics or statistic not in STATISTICS or name not in self.metrics:
            return self.metrics.get(metric)
        whole = self.metrics[name]
        value, errors = (
            getattr(whole, statistic),
            dict(zip(STATISTICS, whole.percentile_errors, strict=False)),
        )
        return None if value is None else Summary(value, [value], error=errors.get(statistic, 0.0))

    def lower_is_better(self, metric: str) -> bool:
        stated = self.directions.get(metric) or (self.workload["better"] if self.kind == OWN else None)
        return lower_is_better(metric, stated)

    def unit(self, metric: str) -> str:
        return str(self.workload["unit"] if self.kind == OWN else getattr(definition(metric), "unit", ""))


def owner_of(key: str) -> str:
    """The test of a measurement: its second one has `#2` added to the test's key, and an own number `#NAME`."""
    test, _, suffix = key.rpartition("#")
    return test if test and "]" not in suffix and "::" not in suffix else key


class Skip(Struct, frozen=True, omit_defaults=True):
    """A call of `vllm_bench` that this server could not serve."""

    key: str
    reason: str
    nothing_cached: bool = False


class Case(Struct, frozen=True, omit_defaults=True):
    """One test on one preset."""

    key: str
    outcome: Literal["passed", "failed", "skipped"]
    nodeid: str = ""
    cause: Cause = Cause.NONE
    message: str = ""
    measurements: list[Measurement] = []
    by_gate: bool = False  # it was failed for what it measured, and its own code passed
    skips: list[Skip] = []
    variant: str = ""  # the server settings that `vllm_set` gave it
    rules: dict[str, Any] = {}  # how its gate, thresholds and log rules differ from the preset's file
    earlier: "list[Case]" = []  # its earlier attempts in this run
    confirming: bool = False  # it ran again on a fresh boot, for `gate.confirm`
    cost: Cost | None = None
    over_budget: bool = False  # it was skipped for lack of time
    unused: bool = False  # it was skipped since the preset has no use for it
    changes: list[str] = []  # how its server differs from the one that its entries were recorded on
    rested: bool = False  # its confirming boot had not served all that the first boot had
    inquiry: Inquiry | None = None  # on a boot of `vllmbench why`

    @property
    def skip_reason(self) -> str:
        """Gives the first line of why it was skipped, unless the preset has no use for it."""
        if self.outcome != "skipped" or self.unused:
            return ""
        return self.message.partition("\n")[0] or "no reason was given"


class Boot(Struct, frozen=True, omit_defaults=True):
    """One life of a server."""

    variant: str = ""
    identity: Identity = {}  # empty if it never became ready
    lost: str = ""  # why it did not start, or how it died
    log: dict[str, str | None] = {}  # for each pattern that was looked for, the first line that has it
    seconds: float = 0.0  # until it was ready
    kept: bool = False  # `vllmbench up` had started it, so it was not fresh
    idle_patches: list[str] = []  # the keys of those of which it never loaded a module
    settings: Identity = {}  # what the preset asked for, if it never became ready


class Ruling(Struct, frozen=True, omit_defaults=True):
    """What became of one obligation, and why."""

    check: Check
    status: Status
    key: str = ""  # a measurement or a test; empty for the run as a whole
    metric: str = ""
    reason: str = ""
    cause: Cause = Cause.NONE
    fails: bool = False  # under the policy of this run
    compared: int = 0  # how many numbers, items or texts were compared
    comparison: Comparison | None = None
    changes: list[OutputChange] = []
    price: Price | None = None
    came_right: int = 0  # items that are right now, and that the baseline does not guard

    @property
    def test(self) -> str:
        return owner_of(self.key)

    @property
    def is_slowdown(self) -> bool:
        """Whether it is a regression in a number, which another boot might not show."""
        return self.check is Check.METRIC and self.status is Status.BROKEN

    @property
    def is_uncleared(self) -> bool:
        """Whether it measured a loss too large to pass, and noise leaves a doubt about that loss."""
        return self.status is Status.UNSURE and self.comparison is not None and self.comparison.of_limit > 1

    @property
    def is_suspect(self) -> bool:
        """Whether it is a loss that only more evidence could clear."""
        return self.is_slowdown or self.is_uncleared

    @property
    def is_fault(self) -> bool:
        """Whether it is a failure that a server's setup could explain."""
        if self.cause is Cause.OTHER and not self.key:  # such as a full disk, or a misspelt name
            return False
        is_broken = self.status is Status.BROKEN and self.cause not in (Cause.BASELINE, Cause.NONE)
        return is_broken or self.is_uncleared

    @property
    def is_erratic(self) -> bool:
        return bool(self.comparison and self.comparison.erratic)

    @property
    def is_gain(self) -> bool:
        return self.status is Status.HELD and self.comparison is not None and self.comparison.gain

    @property
    def size(self) -> float:
        """Of its change, so that twice the time and half the rate are alike."""
        change = self.comparison.change if self.comparison else 0.0
        return change if change >= 0 else -change / max(1 + change, 1e-9)

    def __str__(self) -> str:
        """Where and why, in one line."""
        line = self.reason.partition("\n")[0][:400]
        return f"{self.key}: {line}" if self.key else line


class Decision(Struct, frozen=True):
    """The verdict on one preset's run, and the rulings that it follows from."""

    verdict: Verdict
    rulings: list[Ruling]

    @property
    def exit_code(self) -> int:
        return int(self.verdict.fails)

    @property
    def failures(self) -> list[Ruling]:
        """The rulings that fail the run, worst first."""
        failing = [ruling for ruling in self.rulings if ruling.fails]
        return sorted(failing, key=lambda r: (r.status is not Status.BROKEN, r.cause.rank, -r.size))

    @property
    def doubts(self) -> list[Ruling]:
        """The rulings that noise leaves open, with the largest loss first."""
        unsure = self.that_are(Status.UNSURE)
        return sorted(unsure, key=lambda ruling: -ruling.comparison.of_limit if ruling.comparison else 0.0)

    @property
    def gains(self) -> list[Ruling]:
        """The numbers that are clearly better, with the largest gain first."""
        return sorted((ruling for ruling in self.rulings if ruling.is_gain), key=lambda ruling: -ruling.size)

    @property
    def wrong_answers(self) -> bool:
        return any(r.status is Status.BROKEN and r.cause is Cause.QUALITY for r in self.rulings)

    @property
    def price(self) -> Price | None:
        return max((r.price for r in self.rulings if r.price), key=lambda price: price.kl, default=None)

    def that_are(self, status: Status) -> list[Ruling]:
        return [ruling for ruling in self.rulings if ruling.status is status]


class Machine(Struct, frozen=True, omit_defaults=True):
    """Where a number was measured. Numbers compare only where the facts are equal."""

    name: str
    facts: dict[str, str] = {}
    former: "Machine | None" = None  # as release 0.1.0 saw it, so that baselines of that time still gate

    @property
    def names(self) -> list[str]:
        return [self.name, *(self.former.names if self.former else ())]

    def changes_since(self, recorded: "Machine") -> list[str]:
        if self.former and not self.former.changes_since(recorded):
            return []
        if (
            self.facts.get("client") == "remote" and "gpu" not in self.facts
        ):  # ssh failed, and the run says so
            return identity_changes({name: recorded.facts.get(name, "") for name in self.facts}, self.facts)
        return identity_changes(recorded.facts, self.facts)


class Invocation(Struct, frozen=True, omit_defaults=True):
    """What would run a preset's tests again, with no secret or home path in it."""

    preset: str  # as the user named it
    settings: list[str] = []
    pytest_args: list[str] = []


class PresetResult(Struct, frozen=True, omit_defaults=True):
    """One preset in one run: the evidence, and the decision on it."""

    name: str
    machine: Machine
    verdict: Verdict = Verdict.UNDECIDED
    advice: str = ""
    settings: str = ""  # a digest of the preset
    identity: Identity = {}
    changes: list[str] = []  # how the identity differs from the baseline's
    unseen: list[str] = []  # the parts of the identity that could not be compared
    usual: list[str] = []  # the skipped tests, and the notes as `KEY: GIST`, that the baseline had too
    baseline_boots: int = 0
    unmatched: int = 0  # baseline entries that this run should have measured
    boots: int = 0
    telemetry: dict[str, dict[str, float]] = {}  # by phase
    notes: list[str] = []
    errors: list[str] = []
    cases: list[Case] = []
    servers: list[Boot] = []
    selection: str = ""  # the user's own arguments that left tests out
    sharded: bool = False
    missing: dict[str, str] = {}  # the tests within that selection that did not run, and why
    interrupted: bool = False
    rulings: list[Ruling] = []
    invocation: Invocation | None = None
    judged_by: list[str] = []  # on a pull request: whose baseline gave the verdict, and what the other says
    given_up: list[str] = []  # and which rules and bars of the base branch it lowers
    attached_to: str = ""  # a host and port; unlike the machine, that is known of a dead server too

    @property
    def decision(self) -> Decision:
        return Decision(self.verdict, self.rulings)

    @property
    def kept(self) -> bool:
        return any(boot.kept for boot in self.servers)

    @property
    def costs(self) -> dict[str, Cost]:
        return {case.key: case.cost for case in self.cases if case.cost}

    def measurements(self) -> Iterator[Measurement]:
        for case in self.cases:
            yield from case.measurements

    def trusted(self) -> list[Measurement]:
        """Wrong answers void every number of the run."""
        return [] if self.decision.wrong_answers else [m for m in self.measurements() if not m.void]

    def identity_of(self, case: Case) -> Identity:
        own = (boot.identity for boot in reversed(self.servers) if boot.variant == case.variant)
        return next(filter(None, own), self.identity)


class RunResult(Struct, frozen=True):
    """One run of pytest."""

    format: int
    id: str
    time: str
    mode: Mode
    command: str
    presets: list[PresetResult]
    interrupted: bool = False
    partial: bool = False  # tests were picked by -k, -m or node id
    whole: bool = False  # no test and no test file was left out


class HistoryEntry(Struct, omit_defaults=True):
    """One preset's line in the history."""

    format: int
    run: str
    time: str
    preset: str
    machine: str
    verdict: Verdict
    metrics: dict[str, dict[str, float]]
    identity: Identity = {}
    settings: str = ""
    workloads: dict[str, str] = {}  # a digest for each key; figures of two workloads never compare
    own: dict[str, str] = {}  # for each number that a test recorded itself, which way is better
    kept: bool = False  # its server was one that `vllmbench up` kept
    busy_host: bool = False
    overridden: bool = False  # it was a gate run with --vllmbench-set
    trial: bool = False  # it was a boot of an experiment, or of `record`
    directions: dict[str, str] = {}  # the preset's `gate.directions`

    @property
    def is_trial(self) -> bool:
        """An older line tells only by its verdict."""
        return self.trial or self.verdict is Verdict.MEASURED

    @property
    def is_gate_run(self) -> bool:
        return not self.is_trial and self.verdict not in (Verdict.RECORDED, Verdict.IMPORTED)


class Experiment(Struct, omit_defaults=True):
    """A line in the log of experiments."""

    format: int
    id: str
    time: str
    kind: str
    preset: str
    change: dict[str, list[str | None]]  # key -> [from, to]
    stack: Identity
    verdict: str  # free text, since people edit this file
    reason: str = ""
    metric: str = ""
    numbers: dict[str, float] = {}
    evidence: str = ""
    note: str = ""
