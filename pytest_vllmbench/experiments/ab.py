"""Is B better than A? Boots in ABBA order until the answer is clear or the budget is spent."""

from collections.abc import Collection
from dataclasses import dataclass
from math import log

from msgspec.structs import replace

from ..errors import InputError
from ..gate import abba
from ..gate.evidence import Scope
from ..presets.schema import Preset
from ..records.catalog import PARTS, about_drafts
from ..records.results import PresetResult
from ..records.verdicts import Verdict
from .effects import Contrast, Known, arm
from .outcome import Boots, Control, Outcome
from .project import Arm, Project
from .scores import scores
from .trials import OutOfTime, Trials

GUARDS = ("decode_tps", "output_tps", "ttft_ms", "goodput_rps", "input_tps")
SUSPECT_GUARD = 0.05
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


def known_of(project: Project, preset: Preset, boot: PresetResult) -> Known | None:
    reference = project.reference(preset.name, boot.machine)
    return Known(reference, preset.gate) if reference else None


def _guards(boots: Boots, goal: Goal, preset: Preset, known: Known | None) -> list[tuple[Contrast, float]]:
    """Each with its tolerance. Over all the tests that share a gate, a smaller loss shows than in any one of them."""
    gates, guards = Scope.of(boots[1], preset).presets, []
    for gate in {own.gate.model_dump_json(): own.gate for own in gates.values()}.values():
        shared = [
            replace(b, cases=[c for c in b.cases if c.key in gates and gates[c.key].gate == gate])
            for b in boots
        ]
        # Slower steps may make more tokens, so they are guarded through decode_tps.
        names = [
            n
            for n in (GUARDS if gate.metrics is None else gate.metrics)
            if not (about_drafts(n) or n in PARTS)
        ]
        guards += [
            (Contrast(shared, found, known), gate.tolerances.get(name, max(gate.tolerance, goal.margin)))
            for name in names
            for kind in (False, True)
            if (found := scores(shared, name, gate=gate, synthetic=kind))
        ]
    return guards


def _broken_guard(guards: list[tuple[Contrast, float]]) -> Outcome | None:
    for guard, tolerance in guards:
        if guard.effect.verdict(tolerance, abba.ALPHA / len(guards)) is Verdict.REGRESSION:
            prompts = "synthetic" if guard.scores.synthetic else "real"
            return Outcome(Verdict.REGRESSION, f"a guard got worse on {prompts} prompts: {guard}")
    return None


def _may_end_early(
    verdict: Verdict, boots: int, contrast: Contrast, guards: list[tuple[Contrast, float]]
) -> bool:
    """Before the drift can be told from these boots themselves."""
    if not contrast.drift_is_known:
        return False
    if verdict is Verdict.WIN and any(
        -guard.effect.gain > max(log(1 + tolerance), guard.effect.reach(SUSPECT_GUARD))
        for guard, tolerance in guards
    ):
        return False
    # A bad boot is a slow one. The baseline clears the only A of that, and nothing clears a slow B.
    is_no_loss = verdict in (Verdict.WIN, Verdict.NO_WIN) and contrast.effect.gain > -contrast.effect.reach(
        0.025
    )
    return boots > 2 or (is_no_loss and contrast.control_is_usual)


def _look(boots: Boots, goal: Goal, a: Preset, b: Preset, known: Known | None) -> tuple[Outcome, bool]:
    """The outcome of two boots or of whole ABBA blocks, and whether more boots could change it."""
    if (found := scores(boots, goal.metric, goal.tests, a.gate)) is None:
        reason = f"no test has a valid {goal.metric} for one workload in every boot"
        return Outcome(Verdict.INCONCLUSIVE, reason), False
    control, others = Control(arm(boots, False), a), arm(boots, True)
    contrast, guards = Contrast(boots, found, known, goal.tests), _guards(boots, goal, b, known)
    verdict, reason, numbers = contrast.effect.verdict(goal.margin), str(contrast), contrast.numbers
    if price := control.price(others, b):
        reason += f" for {price}"
        numbers |= {"kl": price.kl, "kl_tail": price.tail, "agreement": price.agreement}
    elif verdict is Verdict.WIN:
        reason += " at a price that no drift() measured"
    unsure, changed = verdict is Verdict.INCONCLUSIVE, control.changed_outputs(others, b)
    if verdict is Verdict.REGRESSION:
        pass
    elif loss := _broken_guard(guards) or control.lasting(others, b):
        verdict, reason, unsure = loss.verdict, f"{reason}; {loss.reason}", False
    elif changed and changed.verdict is Verdict.DIAGNOSTIC_ONLY:
        verdict, unsure = Verdict.DIAGNOSTIC_ONLY, False
    elif unsure and contrast.effect.rests_on_its_sample(goal.margin):
        unsure, reason = False, f"{reason}; only more prompts or items could tell, and no more boots"
    elif verdict is Verdict.WIN and found.synthetic:
        verdict = Verdict.INCONCLUSIVE
        reason += ", on synthetic prompts alone, which is no win; add vllm_bench.decode()"
    unsure |= len(boots) < abba.FIRST_LOOK and not _may_end_early(verdict, len(boots), contrast, guards)
    unsure |= len(boots) < abba.FIRST_LOOK and verdict is Verdict.WIN and control.doubts_a_test(others, b)
    return Outcome(verdict, f"{reason}; {changed.reason}" if changed else reason, numbers), unsure


def _is_a_look(boots: int) -> bool:
    return boots == 2 or boots % abba.BLOCK == 0


def outcome_so_far(
    boots: Boots, goal: Goal, a: Preset, b: Preset, known: Known | None = None
) -> Outcome | None:
    """The outcome after these boots, or None while another is needed."""
    if abba.is_b(len(boots) - 1):
        if fault := Control(arm(boots, False), a).fault(boots[-1], b):
            return fault
    elif fault := Control([], a).fault(boots[-1], a):
        return Outcome(Verdict.INCONCLUSIVE, f"the control, A, is broken: {fault.reason}")
    if len(boots) == 1 and scores(boots, goal.metric, goal.tests) is None:
        return Outcome(
            Verdict.INCONCLUSIVE, f"no test gives a valid {goal.metric}; check --metric and the suites"
        )
    if not _is_a_look(len(boots)) or (known is None and len(boots) < min(abba.FIRST_LOOK, goal.max_boots)):
        return None
    outcome, unsure = _look(boots, goal, a, b, known)
    return None if unsure and len(boots) < goal.max_boots else outcome


def _out_of_time(
    boots: Boots, goal: Goal, a: Preset, b: Preset, known: Known | None, why: OutOfTime
) -> Outcome:
    whole = next((count for count in range(len(boots), 1, -1) if _is_a_look(count)), 0)
    if not whole:
        return Outcome(Verdict.INCONCLUSIVE, f"{why}, so nothing was compared")
    seen = _look(boots[:whole], goal, a, b, known)[0]
    return Outcome(Verdict.INCONCLUSIVE, f"{why}; so far: {seen.reason}", seen.numbers)


def run_ab(trials: Trials, a: Arm, b: Arm, goal: Goal, settled: Collection[str] = ()) -> Outcome:
    """The `settled` quality tests are not run again."""
    presets, boots, known = (a.preset(trials.project), b.preset(trials.project)), list[PresetResult](), None
    try:
        boots.append(trials.boot(a, settled=settled))
        known = known_of(trials.project, presets[0], boots[0])
        while (outcome := outcome_so_far(boots, goal, *presets, known)) is None:
            if len(boots) == 2:
                settled = Control(boots[:1], presets[0]).settled(boots[1], presets[1], goal.metric)
            trials.afford(next(more for more in range(1, abba.BLOCK + 1) if _is_a_look(len(boots) + more)))
            is_b = abba.is_b(len(boots))
            boots.append(trials.boot(b if is_b else a, control=boots[0] if is_b else None, settled=settled))
    except OutOfTime as why:
        outcome = _out_of_time(boots, goal, *presets, known, why)
    outcome.numbers["boots"], outcome.version = (
        len(boots),
        boots[0].identity.get("version") if boots else None,
    )
    outcome.boots = boots
    return outcome
