"""Is B better than A? Boots in ABBA order until the answer is clear or the budget is spent."""

from dataclasses import dataclass, field
from math import expm1

from ..errors import InputError
from ..gate import abba
from ..presets.schema import Gate
from ..records.catalog import lower_is_better
from ..records.results import PresetResult
from .evidence import Boots, Scores, changed_outputs, fault, scores
from .trials import Arm, Lab

GUARDS = ("decode_tps", "output_tps", "ttft_ms", "goodput_rps")
EXIT_CODES = {
    "win": 0,
    "no-win": 10,
    "inconclusive": 11,
    "regression": 12,
    "diagnostic-only": 13,
    "fast-but-invalid": 14,
    "unstable": 15,
}


@dataclass(frozen=True)
class Question:
    metric: str = "decode_tps"
    tests: str = ""  # only keys with this in them
    margin: float = abba.MARGIN
    max_boots: int = 16

    def __post_init__(self) -> None:
        if self.max_boots < abba.BLOCK or self.max_boots % abba.BLOCK:
            raise InputError(f"--max-boots: must be a multiple of {abba.BLOCK}, for whole ABBA blocks")


@dataclass
class Outcome:
    verdict: str
    reason: str
    numbers: dict[str, float] = field(default_factory=dict)
    version: str | None = None  # what the live server said


def _numbers(found: Scores, effect: abba.Effect) -> dict[str, float]:
    boots = range(len(found.costs))
    shift, reach = -effect.gain if lower_is_better(found.metric) else effect.gain, effect.reach(0.025)
    return {
        "a": found.value([boot for boot in boots if not abba.is_b(boot)]),
        "b": found.value([boot for boot in boots if abba.is_b(boot)]),
        "change": expm1(shift),
        "low": expm1(shift - reach),
        "high": expm1(shift + reach),
    }


def _describe(found: Scores) -> str:
    n = _numbers(found, abba.effect(found.costs))
    return f"{found.metric} {n['a']:.4g} -> {n['b']:.4g}, {n['change']:+.1%} (95% interval {n['low']:+.1%} to {n['high']:+.1%})"


def _broken_guard(boots: Boots, question: Question, gate: Gate) -> str:
    guards = [
        scores(boots, name, synthetic=kind) for name in gate.metrics or GUARDS for kind in (False, True)
    ]
    present = [guard for guard in guards if guard and not guard.metric.startswith("acceptance")]
    for guard in present:
        tolerance = gate.tolerances.get(guard.metric, max(gate.tolerance, question.margin))
        if abba.effect(guard.costs).verdict(tolerance, abba.ALPHA / len(present)) == "regression":
            return f"a guard got worse on {'synthetic' if guard.synthetic else 'real'} prompts: {_describe(guard)}"
    return ""


def decide(boots: Boots, question: Question, gate: Gate) -> tuple[Outcome, bool]:
    """The outcome of whole ABBA blocks, and whether more boots could change it."""
    if (found := scores(boots, question.metric, question.tests)) is None:
        return Outcome(
            "inconclusive", f"no test has a valid {question.metric} for one workload in every boot"
        ), False
    effect = abba.effect(found.costs)
    verdict, reason = effect.verdict(question.margin), _describe(found)
    unsure = verdict == "inconclusive"
    arms = [[result for boot, result in enumerate(boots) if abba.is_b(boot) == arm] for arm in (False, True)]
    changed = changed_outputs(*arms) if gate.outputs != "off" else ""
    if verdict != "regression" and (guard := _broken_guard(boots, question, gate)):
        verdict, reason, unsure = "regression", f"{reason}; {guard}", False
    elif verdict != "regression" and changed and gate.outputs == "fail":
        verdict = "diagnostic-only"
    elif verdict == "win" and found.synthetic:
        verdict, reason = (
            "inconclusive",
            f"{reason}, on synthetic prompts alone, which is no win; add vllm_bench.realistic()",
        )
    return Outcome(verdict, f"{reason}; {changed}" if changed else reason, _numbers(found, effect)), unsure


def run_ab(lab: Lab, a: Arm, b: Arm, question: Question) -> Outcome:
    gate = b.preset(lab.project).gate
    boots: list[PresetResult] = []
    while True:
        testing_b = abba.is_b(len(boots))
        controls = [result for boot, result in enumerate(boots) if testing_b and not abba.is_b(boot)]
        boots.append(lab.boot(b if testing_b else a))
        outcome, unsure = None, False
        if broken := fault(boots[-1], controls):
            outcome = (
                Outcome(*broken)
                if testing_b
                else Outcome("inconclusive", f"the control, A, is broken: {broken[1]}")
            )
        elif len(boots) == 1 and scores(boots, question.metric, question.tests) is None:
            outcome = Outcome(
                "inconclusive", f"no test gives a valid {question.metric}; check --metric and the suites"
            )
        elif len(boots) % abba.BLOCK == 0 and len(boots) >= min(abba.FIRST_LOOK, question.max_boots):
            outcome, unsure = decide(boots, question, gate)
        if outcome and not (unsure and len(boots) < question.max_boots):
            outcome.numbers["boots"], outcome.version = len(boots), boots[0].identity.get("version")
            return outcome
