"""From a failed run to the settings that cause it.

A boot is still slow if the gate would fail it and it keeps over 15% of the loss. A switch is no cure if the
engine's log shows that it was ignored. If a fault needs two features, each cure is given.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from math import ceil, log1p, log2
from pathlib import Path
from statistics import median

from msgspec.structs import replace

from ..bench.inquiry.profiling import make_trace_folder, profiler_settings, why_not_profiled
from ..errors import InputError
from ..gate.reference import Reference
from ..gate.restoring import Differences, differences
from ..presets.known_flags import release_of
from ..presets.lint import pinned_release
from ..records.identity import is_a_setting
from ..records.inquiry import Errand, Inquiry, Reproducer
from ..records.results import PresetResult
from ..servers.identity import settings_identity
from ..stats.thresholds import ODD_BOOT
from . import suspects
from .bisect import LIKE_BAD
from .failure import Failure
from .project import Arm
from .search import CLEAN_BOOTS, Answer, Keys, NotAmongThese, NotFound, Search
from .suspects import Suspect
from .trials import Trials

MOST_OF_THE_MACHINE = 0.5  # shares of the run's loss
NEGLIGIBLE = 0.15


@dataclass(frozen=True)
class Tried:
    """One boot: the failed setup with some settings on top."""

    settings: tuple[str, ...]
    result: PresetResult
    is_bad: Answer

    @property
    def has_skipped_its_test(self) -> bool:
        return bool(self.result.identity) and all(case.outcome == "skipped" for case in self.result.cases)

    @property
    def inquiry(self) -> Inquiry:
        return next((case.inquiry for case in self.result.cases if case.inquiry), Inquiry())


@dataclass(frozen=True)
class Cure:
    """Settings with which the fault has stayed away on a fresh boot."""

    name: str
    boot: Tried


@dataclass
class Finding:
    """What the search has found. With no `cause`, `why_not` says why."""

    cause: str = ""
    cures: list[Cure] = field(default_factory=list)
    why_not: str = ""
    comes_and_goes: bool = False
    was_in_the_baseline: bool = False  # so something else has made it go wrong


def usual_boots(candidates: int) -> int:
    """For one culprit: all turned back, the search, the culprit alone, and its cure."""
    return 3 + ceil(log2(max(1, candidates))) + (candidates < 3)


class Inquest:
    """Boots variations of a failed setup, each with only the failing test."""

    def __init__(self, trials: Trials, arm: Arm, failure: Failure, log: str) -> None:
        self._trials = trials
        self._arm = arm
        self._failure = failure
        self._preset = preset = arm.preset(trials.project)
        self._identity = failure.run.identity_of(failure.case) or settings_identity(
            preset, preset.server, preset.env
        )
        self._reference = trials.project.reference(preset.gate.reference or preset.name, failure.run.machine)
        self._machines_share: float | None = None
        self.differences = self._differences(self._reference)
        can_be_set = not preset.launch.url and preset.launch.pass_flags and preset.engine in (None, "vllm")
        self.switches = self._free(suspects.switches(self._identity)) if can_be_set else []
        self._replacements = self._free(suspects.replacements(self._identity, log)) if can_be_set else []
        self.not_profiled = why_not_profiled(preset) if failure.is_slowdown else "it is no slowdown"
        self.tried: list[Tried] = []

    @property
    def pinned(self) -> list[str]:
        """Gives the settings that the test's own `vllm_set` has given its server."""
        pairs = self._identity.items()
        return [
            f"{key}={value}" for key, value in pairs if is_a_setting(key) and self._failure.is_pinned(key)
        ]

    def _can_take(self, settings: Sequence[str]) -> bool:
        return not any(self._failure.is_pinned(setting.partition("=")[0]) for setting in settings)

    def _free(self, usual: Sequence[Suspect]) -> list[Suspect]:
        """Leaves out what the test pins, and speculation where that would only hide a dead drafter."""
        failure = self._failure
        return [
            suspect
            for suspect in ([] if failure.did_not_boot else usual)
            if self._can_take(suspect.settings)
            if not (failure.is_of_the_drafter and suspect.name == suspects.SPECULATION)
        ]

    def _differences(self, reference: Reference | None) -> Differences:
        entries = (
            reference.by_test.get(self._failure.case.key, reference.baseline.entries) if reference else {}
        )
        if not (reference and entries):
            return Differences({}, [])
        recorded = reference.setup_of(entries.get(self._failure.ruling.key) or next(iter(entries.values())))
        if self._failure.did_not_boot:  # so only its settings are known
            recorded = {key: value for key, value in recorded.items() if is_a_setting(key)}
        undoing, fixed = differences(recorded, self._identity, self._preset)
        return Differences({name: back for name, back in undoing.items() if self._can_take(back)}, fixed)

    @property
    def reproducer(self) -> Reproducer | None:
        made = [
            boot.inquiry.reproducer for boot in self.tried if boot.is_bad and boot.inquiry.status in (1, None)
        ]
        return next(filter(None, made), None)

    def _errand(self, is_timed: bool) -> Errand:
        failure = self._failure
        healthy = [
            boot.inquiry.seconds for boot in self.tried if boot.is_bad is False and boot.inquiry.seconds
        ]
        return Errand(
            failure.case.key,
            failure.ruling.key,
            failure.ruling.metric,
            failure.fault,
            [(change.prompt, change.old, change.new) for change in failure.ruling.changes],
            self.reproducer,
            median(healthy) if healthy else None,
            times_decoding=is_timed and not failure.is_slowdown,
            trace_folder="" if self.not_profiled else str(self._trials.folder / "traces"),
        )

    def _run(self, settings: Sequence[str], errand: Errand) -> PresetResult:
        arm = self._arm.plus(*settings)
        plain = arm.preset(self._trials.project)
        if errand.trace_folder:
            release = pinned_release(plain) or release_of(self._identity.get("version", ""))
            arm = arm.plus(*profiler_settings(plain, release, make_trace_folder(Path(errand.trace_folder))))
        label = " ".join(settings) or "as it failed"
        result = self._trials.boot(arm, against_stored=True, errand=errand, label=label)
        if errand.trace_folder and not result.identity:
            result = self._run(settings, replace(errand, trace_folder=""))
            self.not_profiled = "the server does not boot with its profiler on" if result.identity else ""
        return result

    def _is_slow(self, settings: Sequence[str], errand: Errand, first: PresetResult) -> Answer:
        """Tells whether a boot keeps a part of the loss that the gate would fail.

        The first boot of a search has none of its settings, and so shows what is the machine's part.
        """
        failure = self._failure
        result = first
        for is_repeat in (False, True):
            if not (ruling := failure.same_number_in(result, self._preset, self._reference)):
                return None
            share = failure.share_of_loss(ruling)
            if self._machines_share is None and share < MOST_OF_THE_MACHINE:
                self._machines_share = max(0.0, share)
            if share < (self._machines_share or 0.0) + NEGLIGIBLE or not (
                ruling.is_suspect or share > LIKE_BAD[0]
            ):
                return False
            if is_repeat or log1p(ruling.size) > ODD_BOOT:  # or else one bad boot could have made it
                break
            result = self._run(settings, replace(errand, fault=None, reproducer=None, trace_folder=""))
        return True

    def _try(self, settings: Sequence[str], is_timed: bool, switches: Sequence[Suspect] = ()) -> Answer:
        errand = self._errand(is_timed)
        try:
            self._arm.plus(*settings).preset(self._trials.project)
        except InputError as error:  # such as half of two settings that belong together
            self._trials.say(f"{' '.join(settings)} cannot be tried: {error}")
            return None
        result = self._run(settings, errand)
        if self._failure.ruling.comparison and self._failure.ruling.is_suspect:
            answer = self._is_slow(settings, errand, result)
        else:
            answer = self._failure.shows_in(result, self._preset, self._reference)
        boot = Tried(tuple(settings), result, answer)
        if answer is None and boot.has_skipped_its_test and errand.fault not in (None, "slow"):
            # A switch has taken away what the test needs, such as the prefix cache. The script can still tell.
            if errand.reproducer:
                answer = {0: False, 1: True, None: None}.get(boot.inquiry.status)
            elif settings and not any(earlier.is_bad for earlier in self.tried):
                self._trials.say("  its test was skipped, so a script has to tell")
                if self._try((), is_timed=True) and self.reproducer:
                    return self._try(settings, is_timed, switches)
        said = {True: "the fault shows", False: "the fault stays away", None: "it cannot tell"}[answer]
        for ignored in (switch for switch in switches if switch.is_ignored_in(result.identity)):
            said += f"; but its log shows that {ignored.name} is still on"
            answer = answer or None
        self._trials.say(f"  {said}")
        self.tried.append(Tried(tuple(settings), result, answer))
        return answer

    def _last_with(self, settings: Sequence[str]) -> Tried | None:
        return next((boot for boot in reversed(self.tried) if set(boot.settings) == set(settings)), None)

    def _search(self, undoing: Mapping[str, Sequence[str]], switches: Sequence[Suspect] = ()) -> Finding:
        """Searches among things that the failed setup has, each given with the settings that take it away."""

        def without(names: Keys | set[str]) -> list[str]:
            return [setting for name in undoing if name in names for setting in undoing[name]]

        def boot(kept: Keys) -> Answer:
            gone = undoing.keys() - kept
            return self._try(
                without(gone), len(gone) <= 1, [switch for switch in switches if switch.name in gone]
            )

        self._trials.planned = self._trials.boots + usual_boots(len(undoing))
        self._machines_share = None
        search = Search(list(undoing), boot)
        causes = search.causes()
        cures = []
        for name in causes[-1]:
            names = [*(cause[0] for cause in causes[:-1]), name]
            if (cured := self._last_with(without(set(names)))) is None or cured.is_bad is not False:
                boot(frozenset(undoing) - set(names))
                cured = self._last_with(without(set(names)))
            if cured and cured.is_bad is False:
                cures.append(Cure(" and ".join(names), cured))
        cause = "; and apart from that ".join(" together with ".join(cause) for cause in causes)
        if not cures:
            raise NotFound(f"the fault shows with {cause}, and taking that away did not cure the whole setup")
        return Finding(cause, cures, comes_and_goes=search.comes_and_goes)

    def _with_milder_cures(self, finding: Finding) -> Finding:
        for switch in self.switches:
            milder = switch.milder
            if milder and any(cure.name == switch.name for cure in finding.cures):
                tries = (self._try(milder.settings, True, [milder]) for _ in range(CLEAN_BOOTS))
                if all(answer is False for answer in tries):
                    finding.cures.append(Cure(milder.name, self.tried[-1]))
        return finding

    def _among_the_usual_suspects(self) -> Finding:
        groups = [self.switches]
        if self._failure.is_slowdown:  # with all of them off, any server is slow
            groups = [[switch] for switch in self.switches]
        for group in filter(None, [*groups, *([suspect] for suspect in self._replacements)]):
            with suppress(NotAmongThese):
                return self._with_milder_cures(self._search({s.name: s.settings for s in group}, group))
        if not any(boot.is_bad for boot in self.tried):
            Search([], lambda _: self._try([], is_timed=False)).require_fault()
        tried = [*self.differences.undoing, *(s.name for s in [*self.switches, *self._replacements])]
        if not tried:
            raise NotFound("this server has no setting that could be tried")
        raise NotFound(f"the fault shows without {', '.join(tried)}")

    def find(self) -> Finding:
        self.tried.clear()
        try:
            with suppress(NotAmongThese):
                if self.differences.undoing:
                    return self._search(self.differences.undoing)
            finding = self._among_the_usual_suspects()
            finding.was_in_the_baseline = self._reference is not None
            return finding
        except NotFound as why:
            return Finding(why_not=str(why))

    def complete(self, finding: Finding) -> None:
        """Takes the boots that the report still lacks: one to run a script that ends the server, or to time it."""
        bad = self.smallest_bad()
        is_unproven = bool(self.reproducer and bad and bad.inquiry.status != 1)
        needs_speed = bool(finding.cures) and not self._failure.is_slowdown and not self._failure.did_not_boot
        if not bad or not (is_unproven or (needs_speed and self.decode_tps_as_it_failed() is None)):
            return
        self._trials.planned = self._trials.boots + 1
        if self._failure.fault != "error":
            self._try((), needs_speed)
            return
        for is_timed in dict.fromkeys([needs_speed, False]):  # the timing itself may end the server
            result = self._run((), replace(self._errand(is_timed), only_reproduces=True))
            shown = Tried((), result, None).inquiry.status == 1
            self.tried.append(Tried((), result, shown or None))
            if shown or not self.reproducer:
                return

    def smallest_bad(self) -> Tried | None:
        """Gives the boot that a report should describe: one on which the script has shown the fault, if any."""
        bad = [boot for boot in self.tried if boot.is_bad]
        return max(bad, key=lambda boot: (boot.inquiry.status == 1, len(boot.settings)), default=None)

    def decode_tps_as_it_failed(self) -> float | None:
        return next(
            (boot.inquiry.decode_tps for boot in self.tried if not boot.settings and boot.inquiry.decode_tps),
            None,
        )
