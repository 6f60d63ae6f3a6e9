"""Is B better than A? Boots in ABBA order until the answer is clear or the budget is spent."""

from dataclasses import dataclass
from math import expm1

from msgspec.structs import replace

from ..errors import InputError
from ..gate import abba
from ..gate.evidence import Scope
from ..presets.schema import Preset
from ..records.catalog import about_drafts
from ..records.results import PresetResult
from ..records.verdicts import Verdict
from .outcome import Boots, Control, Outcome
from .project import Arm
from .scores import Scores, scores
from .trials import Trials

GUARDS = ("decode_tps", "output_tps", "ttft_ms", "goodput_rps")
EXIT_CODES = {
    Verdict.WIN: 0,
    Verdict.NO_WIN: 10,
    Verdict.INCONCLUSIVE: 11,
    Verdict.REGRESSION: 12,
    Verdict.DIAGNOSTIC_ONLY: 13,
    Verdict.FAST_BUT_INVALID: 14,
    Verdict.UNSTABLE: 15,
}


@dataclass(frozen=True)
class Goal:
    """What an experiment is to improve, by how much at least, and at what cost."""

    metric: str = "decode_tps"
    tests: str = ""  # only keys with this in them
    margin: float = abba.MARGIN
    max_boots: int = 16

    def __post_init__(self) -> None:
        if self.max_boots < abba.BLOCK or self.max_boots % abba.BLOCK:
            raise InputError(f"--max-boots: must be a multiple of {abba.BLOCK}, for whole ABBA blocks")


def _arm(boots: Boots, b: bool) -> list[PresetResult]:
    return [result for boot, result in enumerate(boots) if abba.is_b(boot) == b]


def _effect(found: Scores) -> abba.Effect:
    return abba.effect(found.costs, found.sampling)


def _numbers(found: Scores) -> dict[str, float]:
    boots, effect = range(len(found.costs)), _effect(found)
    shift, reach = -effect.gain if found.lower_is_better else effect.gain, effect.reach(0.025)
    return {
        "a": found.value([boot for boot in boots if not abba.is_b(boot)]),
        "b": found.value([boot for boot in boots if abba.is_b(boot)]),
        "change": expm1(shift),
        "low": expm1(shift - reach),
        "high": expm1(shift + reach),
    }


def _describe(found: Scores) -> str:
    n = _numbers(found)
    return f"{found.metric} {n['a']:.4g} -> {n['b']:.4g}, {n['change']:+.1%} (95% interval {n['low']:+.1%} to {n['high']:+.1%})"


def _broken_guard(boots: Boots, goal: Goal, preset: Preset) -> Outcome | None:
    """Over all the tests that share a gate, a smaller loss shows than in any one of them."""
    gates, guards = Scope.of(boots[1], preset).presets, []
    for gate in {own.gate.model_dump_json(): own.gate for own in gates.values()}.values():
        shared = [
            replace(b, cases=[c for c in b.cases if c.key in gates and gates[c.key].gate == gate])
            for b in boots
        ]
        names = [
            name for name in (GUARDS if gate.metrics is None else gate.metrics) if not about_drafts(name)
        ]
        guards += [
            (found, gate)
            for name in names
            for kind in (False, True)
            if (found := scores(shared, name, synthetic=kind))
        ]
    for guard, gate in guards:
        tolerance = gate.tolerances.get(guard.metric, max(gate.tolerance, goal.margin))
        if _effect(guard).verdict(tolerance, abba.ALPHA / len(guards)) is Verdict.REGRESSION:
            prompts = "synthetic" if guard.synthetic else "real"
            return Outcome(Verdict.REGRESSION, f"a guard got worse on {prompts} prompts: {_describe(guard)}")
    return None


def _look(boots: Boots, goal: Goal, a: Preset, b: Preset) -> tuple[Outcome, bool]:
    """The outcome of whole ABBA blocks, and whether more boots could change it."""
    if (found := scores(boots, goal.metric, goal.tests)) is None:
        return Outcome(
            Verdict.INCONCLUSIVE, f"no test has a valid {goal.metric} for one workload in every boot"
        ), False
    control, others = Control(_arm(boots, False), a), _arm(boots, True)
    verdict, reason = _effect(found).verdict(goal.margin), _describe(found)
    numbers = _numbers(found)
    if price := control.price(others, b):
        reason, numbers = (
            f"{reason} for {price}",
            numbers | {"kl": price.kl, "kl_tail": price.tail, "agreement": price.agreement},
        )
    elif verdict is Verdict.WIN:
        reason += " at a price that no drift() measured"
    unsure, changed = verdict is Verdict.INCONCLUSIVE, control.changed_outputs(others, b)
    if verdict is Verdict.REGRESSION:
        pass
    elif loss := _broken_guard(boots, goal, b) or control.lasting(others, b):
        verdict, reason, unsure = loss.verdict, f"{reason}; {loss.reason}", False
    elif changed and changed.verdict is Verdict.DIAGNOSTIC_ONLY:
        verdict = Verdict.DIAGNOSTIC_ONLY
    elif verdict is Verdict.WIN and found.synthetic:
        verdict = Verdict.INCONCLUSIVE
        reason += ", on synthetic prompts alone, which is no win; add vllm_bench.realistic()"
    return Outcome(verdict, f"{reason}; {changed.reason}" if changed else reason, numbers), unsure


def outcome_so_far(boots: Boots, goal: Goal, a: Preset, b: Preset) -> Outcome | None:
    """The outcome after these boots, or None while another is needed."""
    if abba.is_b(len(boots) - 1):
        if fault := Control(_arm(boots, False), a).fault(boots[-1], b):
            return fault
    elif fault := Control([], a).fault(boots[-1], a):
        return Outcome(Verdict.INCONCLUSIVE, f"the control, A, is broken: {fault.reason}")
    if len(boots) == 1 and scores(boots, goal.metric, goal.tests) is None:
        return Outcome(
            Verdict.INCONCLUSIVE, f"no test gives a valid {goal.metric}; check --metric and the suites"
        )
    if len(boots) % abba.BLOCK or len(boots) < min(abba.FIRST_LOOK, goal.max_boots):
        return None
    outcome, unsure = _look(boots, goal, a, b)
    return None if unsure and len(boots) < goal.max_boots else outcome


def run_ab(trials: Trials, a: Arm, b: Arm, goal: Goal) -> Outcome:
    presets, boots = (a.preset(trials.project), b.preset(trials.project)), [trials.boot(a)]
    while (outcome := outcome_so_far(boots, goal, *presets)) is None:
        boots.append(trials.boot(b, control=boots[0]) if abba.is_b(len(boots)) else trials.boot(a))
    outcome.numbers["boots"], outcome.version = len(boots), boots[0].identity.get("version")
    return outcome
