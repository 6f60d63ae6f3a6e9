"""Is B better than A? Boots in ABBA order until the answer is clear or the budget is spent.

The bound is sequential (the normal mixture), so that looking several times raises no more false alarms. One
boot of B can be oddly fast or slow, so a win or a regression needs at least two. A small loss in just one
test must last for eight boots, since two of A say little about that test's drift. From eight boots on, a
single boot that is far slower than the rest of its arm is set aside.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from math import log

from msgspec.structs import replace

from ..errors import InputError
from ..gate.evidence import Scope
from ..gate.price import price_in_words
from ..presets.schema import Preset
from ..records.catalog import PARTS, about_drafts
from ..records.results import PresetResult
from ..records.verdicts import Verdict
from ..stats.estimate import BLOCK, FIRST_LOOK, is_b
from ..stats.rule import rests_on_its_sample
from ..stats.thresholds import AB_ALPHA, INTERVAL_TAIL, MARGIN, PLAIN_LOSS, SUSPECT_ALPHA, USUAL_BOOT
from .contrast import Contrast, arm
from .control import Control
from .outcome import Boots, Outcome
from .project import Arm
from .scores import scores
from .stored import Stored
from .trials import OutOfTime, Trials

GUARDS = ("decode_tps", "output_tps", "ttft_ms", "goodput_rps", "input_tps")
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
    margin: float = MARGIN
    max_boots: int = 16

    def __post_init__(self) -> None:
        if self.max_boots < BLOCK or self.max_boots % BLOCK:
            raise InputError(f"--max-boots: must be a multiple of {BLOCK}, for whole ABBA blocks")


@dataclass(frozen=True)
class Guard:
    """A metric that must not get worse while the goal gets better."""

    contrast: Contrast
    tolerance: float

    @property
    def is_suspect(self) -> bool:
        firm = self.contrast.effect.firm
        return firm.loss > max(log(1 + self.tolerance), firm.reach(SUSPECT_ALPHA))


def _broken_guard(guards: list[Guard]) -> Outcome | None:
    for guard in guards:
        if guard.contrast.verdict(guard.tolerance, AB_ALPHA / len(guards)) is Verdict.REGRESSION:
            prompts = "synthetic" if guard.contrast.scores.synthetic else "real"
            return Outcome(Verdict.REGRESSION, f"a guard got worse on {prompts} prompts: {guard.contrast}")
    return None


def _is_a_look(boots: int) -> bool:
    return boots == 2 or boots % BLOCK == 0


@dataclass
class Duel:
    """Says what the boots of an A/B have shown so far. It boots nothing itself."""

    goal: Goal
    a: Preset
    b: Preset
    stored: Stored | None = None  # A's baseline
    stored_of_b: Stored | None = None  # where B is another preset
    scores_stored_text: bool = False  # A's boots were given its baseline's answers to compare with
    _controls: dict[int, Control] = field(default_factory=dict)

    def _control(self, boots: Boots) -> Control:
        """Gives A's boots as a reference, which keeps its decisions until A boots again."""
        of_a = arm(boots, False)
        if len(of_a) not in self._controls:
            self._controls[len(of_a)] = Control(of_a, self.a)
        return self._controls[len(of_a)]

    def _guards(self, boots: Boots) -> list[Guard]:
        """Over all the tests that share a gate, a smaller loss shows than in any one of them."""
        gates = {test: own.gate for test, own in Scope.of(boots[1], self.b).presets.items()}
        guards = []
        for gate in {gate.model_dump_json(): gate for gate in gates.values()}.values():
            shared = [
                replace(boot, cases=[c for c in boot.cases if gates.get(c.key) == gate]) for boot in boots
            ]
            for name in GUARDS if gate.metrics is None else gate.metrics:
                if about_drafts(name) or name in PARTS:  # slower steps may make more tokens
                    continue
                tolerance = gate.tolerances.get(name, max(gate.tolerance, self.goal.margin))
                for synthetic in (False, True):
                    if found := scores(shared, name, gate=gate, synthetic=synthetic):
                        guards.append(Guard(Contrast(shared, found, self.stored), tolerance))
        return guards

    def _may_end_early(self, verdict: Verdict, boots: Boots, contrast: Contrast, guards: list[Guard]) -> bool:
        """Tells whether a verdict stands before the drift can be told from these boots themselves."""
        lag = contrast.control_lag
        if lag is None:
            return False
        if len(boots) == 2:
            # The baseline shows that A's one boot is no odd one. B's may be, either way.
            net = contrast.effect.net
            return verdict is Verdict.NO_WIN and net.loss < net.reach(INTERVAL_TAIL) and abs(lag) < USUAL_BOOT
        if verdict is Verdict.WIN:
            return lag < USUAL_BOOT and not any(guard.is_suspect for guard in guards)
        return lag > -USUAL_BOOT

    def _against_a_win(self, boots: Boots, control: Control, contrast: Contrast) -> str:
        """Says why a clear gain is no win, if it is none."""
        if contrast.scores.synthetic:
            return ", on synthetic prompts alone, which is no win; add vllm_bench.decode()"
        if loss := control.uncleared(arm(boots, True), self.b):
            return f"; but nothing cleared a loss in {loss}"
        for stored in filter(None, (self.stored, self.stored_of_b)):
            if loss := stored.loss_of_winner(arm(boots, True), self.b):
                name = stored.reference.baseline.preset
                return f"; but B falls short of the stored baseline of {name}, so mend that or record anew: {loss}"
        return ""

    def look(self, boots: Boots) -> tuple[Outcome, bool]:
        """Gives the outcome of two boots or of whole ABBA blocks, and whether more boots could change it."""
        goal = self.goal
        found = scores(boots, goal.metric, goal.tests, self.a.gate)
        if found is None:
            reason = f"no test has a valid {goal.metric} for one workload in every boot"
            return Outcome(Verdict.INCONCLUSIVE, reason), False
        control = self._control(boots)
        of_b = arm(boots, True)
        contrast = Contrast(boots, found, self.stored, goal.tests)
        guards = self._guards(boots)
        outcome = Outcome(contrast.verdict(goal.margin), str(contrast), contrast.numbers)
        if price := control.price(of_b, self.b):
            outcome.reason += f", {price_in_words(price)}"
            outcome.numbers |= {"kl": price.kl, "kl_tail": price.tail, "agreement": price.agreement}
        elif outcome.verdict is Verdict.WIN:
            outcome.reason += f", {price_in_words(None)}"
        unsure = outcome.verdict is Verdict.INCONCLUSIVE
        is_ahead = outcome.verdict is Verdict.WIN
        changed = control.changed_outputs(of_b, self.b)
        if outcome.verdict is Verdict.REGRESSION:
            pass
        elif loss := (broken := _broken_guard(guards)) or control.lasting(of_b, self.b):
            is_plain = broken or control.lasting(of_b, self.b, PLAIN_LOSS)
            outcome.verdict, unsure = loss.verdict, len(boots) < FIRST_LOOK and not is_plain
            outcome.reason += f"; {loss.reason}"
        elif changed and changed.verdict is Verdict.DIAGNOSTIC_ONLY:
            outcome.verdict, unsure = Verdict.DIAGNOSTIC_ONLY, False
        elif unsure and rests_on_its_sample(contrast.effect, goal.margin):
            unsure = False
            outcome.reason += "; only more prompts or items could tell, and no more boots"
        elif outcome.verdict is Verdict.WIN and (obstacle := self._against_a_win(boots, control, contrast)):
            outcome.verdict = Verdict.INCONCLUSIVE
            outcome.reason += obstacle
        if len(boots) < FIRST_LOOK:
            unsure |= not self._may_end_early(outcome.verdict, boots, contrast, guards)
            may_still_win = is_ahead and outcome.verdict in (Verdict.WIN, Verdict.INCONCLUSIVE)
            unsure |= may_still_win and control.doubts_a_test(of_b, self.b)
        if changed:
            outcome.reason += f"; {changed.reason}"
        return outcome, unsure

    def fault_of_control(self, boot: PresetResult) -> str:
        """Says what is wrong with a boot of A, by itself or against its stored baseline."""
        if fault := Control([], self.a).fault(boot, self.a):
            return fault.reason
        lost = self.stored.fault_of_control(boot, self.scores_stored_text) if self.stored else None
        return f"against its stored baseline, {lost}" if lost else ""

    def outcome_so_far(self, boots: Boots) -> Outcome | None:
        """Gives the outcome after these boots, or None while another is needed."""
        goal = self.goal
        if is_b(len(boots) - 1):
            if fault := self._control(boots).fault(boots[-1], self.b):
                return fault
        elif why := self.fault_of_control(boots[-1]):
            return Outcome(Verdict.INCONCLUSIVE, f"the control, A, is broken: {why}")
        if len(boots) == 1 and scores(boots, goal.metric, goal.tests) is None:
            reason = f"no test gives a valid {goal.metric}; check --metric and the suites"
            return Outcome(Verdict.INCONCLUSIVE, reason)
        if not _is_a_look(len(boots)) or (not self.stored and len(boots) < min(FIRST_LOOK, goal.max_boots)):
            return None
        outcome, unsure = self.look(boots)
        return None if unsure and len(boots) < goal.max_boots else outcome

    def out_of_time(self, boots: Boots, why: OutOfTime) -> Outcome:
        whole = next((count for count in range(len(boots), 1, -1) if _is_a_look(count)), 0)
        if not whole:
            return Outcome(Verdict.INCONCLUSIVE, f"{why}, so nothing was compared")
        seen = self.look(boots[:whole])[0]
        return Outcome(Verdict.INCONCLUSIVE, f"{why}; so far: {seen.reason}", seen.numbers)


def boot_control(trials: Trials, a: Arm, duel: Duel, settled: Collection[str] = ()) -> PresetResult:
    """Boots A, and gives the duel the stored baselines of the machine that it ran on."""
    # With settings of its own, A is not sized and scored as its baseline was.
    duel.scores_stored_text = not (a.overrides or duel.a.gate.reference)
    boot = trials.boot(a, settled=settled, against_stored=duel.scores_stored_text)
    duel.stored = Stored.of(trials.project, duel.a, boot)
    if duel.b.name != duel.a.name:
        duel.stored_of_b = Stored.of(trials.project, duel.b, boot)
    return boot


def run_ab(trials: Trials, a: Arm, b: Arm, goal: Goal, settled: Collection[str] = ()) -> Outcome:
    """Boots both arms in turn until there is an outcome. The `settled` quality tests are not run again."""
    duel = Duel(goal, a.preset(trials.project), b.preset(trials.project))
    boots: list[PresetResult] = []
    try:
        boots.append(boot_control(trials, a, duel, settled))
        while (outcome := duel.outcome_so_far(boots)) is None:
            if len(boots) == 2:
                settled = Control(boots[:1], duel.a).settled(boots[1], duel.b, goal.metric)
            trials.afford(next(more for more in range(1, BLOCK + 1) if _is_a_look(len(boots) + more)))
            if is_b(len(boots)):
                boots.append(trials.boot(b, control=boots[0], settled=settled))
            else:
                boots.append(boot_control(trials, a, duel, settled))
    except OutOfTime as why:
        outcome = duel.out_of_time(boots, why)
    outcome.numbers["boots"] = len(boots)
    outcome.version = boots[0].identity.get("version") if boots else None
    outcome.boots = boots
    return outcome
