"""How many rounds a timed test gets: as many as its verdict needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import sqrt

from ..presets.expectations import parse_expectations
from ..presets.schema import Preset
from ..records.catalog import STATISTICS, kind_of
from ..records.results import Measurement, Ruling
from ..records.verdicts import Check, Status
from ..stats.noise import assumed_drift
from ..stats.sample import costs, jitter

LONG_ROUND = 15.0  # seconds; such a round is an average already
ENOUGH_TIME = 25.0  # after this, rounds are not added only to make a number more exact
TO_OUTVOTE = 3  # rounds, so that one that stalled is trimmed away
EXACT = 0.5  # of the drift; a smaller error from the rounds would go unnoticed


def _is_exact(measurement: Measurement, drift: float) -> bool:
    metrics = measurement.metrics
    names: list[str] = [name for name in ("step_ms", "ttft_ms") if name in metrics]
    names += [name for name in ("output_tps", "input_tps") if name in metrics and "step_ms" not in metrics]
    return all(
        jitter(costs(metrics[name].rounds, True)) / sqrt(len(metrics[name].rounds))
        <= EXACT * assumed_drift(kind_of(name), drift)
        for name in names
    )


def _judges_a_percentile(preset: Preset) -> bool:
    expected = (wanted.metric for wanted in parse_expectations(preset.expect))
    names = [*expected, *(preset.gate.metrics or ()), *preset.gate.tolerances]
    return any(name.rpartition(".")[2] in STATISTICS for name in names)


@dataclass(frozen=True)
class Pace:
    """The rules for one call."""

    preset: Preset
    recording: bool
    stated: int | None = None  # the call's own `rounds`
    brief: bool = False  # one long round may do
    again: int = 0  # the rounds of the call that this one repeats, to confirm it

    @property
    def _usual(self) -> int:
        return self.stated or self.preset.workload.rounds

    @property
    def _most(self) -> int:
        return self._usual * self.preset.workload.full_rounds // self.preset.workload.rounds

    @property
    def _is_fixed(self) -> bool:
        workload = self.preset.workload
        stated = self.stated or workload.states("rounds") or (self.recording and workload.record_rounds)
        return bool(stated) or _judges_a_percentile(self.preset)

    def least(self, round_seconds: float) -> int:
        """The rounds of a gate run that finds nothing."""
        if self._is_fixed:
            return self._usual
        return 1 if self.brief and round_seconds >= LONG_ROUND else 2

    def wants_more(
        self, measurement: Measurement, rulings: Sequence[Ruling], played: int, seconds: float
    ) -> bool:
        """Asked after each round from the `least` on. The rulings are those of the rounds so far."""
        compared = [ruling for ruling in rulings if ruling.check is Check.METRIC and ruling.comparison]
        doubted = [ruling for ruling in compared if ruling.status is not Status.HELD]
        if played >= self._most:
            return False
        if played < self.again:
            return True
        if self._is_fixed:
            return self.recording or bool(doubted) or played > self._usual
        unsettled = [ruling for ruling in compared if ruling.comparison and not ruling.comparison.settled]
        if doubted:
            return played < TO_OUTVOTE or any(ruling in unsettled for ruling in doubted)
        if measurement.void or any(r.check is Check.THRESHOLD and r.status is Status.BROKEN for r in rulings):
            return played < self._usual
        if played < TO_OUTVOTE and seconds < ENOUGH_TIME and any(ruling.is_gain for ruling in compared):
            return True
        if compared:
            return bool(unsettled) and played < self._usual and seconds < ENOUGH_TIME
        if played < TO_OUTVOTE:
            return seconds / played < LONG_ROUND
        wanted = self._most if self.recording else self._usual
        return (
            played < wanted and seconds < ENOUGH_TIME and not _is_exact(measurement, self.preset.gate.drift)
        )
