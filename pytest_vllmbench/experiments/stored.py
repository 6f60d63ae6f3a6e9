"""What a preset's stored baseline says of an experiment: how the machine drifts, and what no arm may lose."""

from collections import Counter
from dataclasses import dataclass
from math import sqrt
from statistics import fmean

from ..gate.conclusion import against_entries
from ..gate.metrics import Scale
from ..gate.reference import Reference
from ..presets.schema import Preset
from ..records.catalog import about_drafts
from ..records.identity import is_alike
from ..records.results import PresetResult, Ruling
from ..records.verdicts import Cause, Check, Status
from ..stats.sample import TRIM_VARIANCE
from .outcome import Boots
from .project import Project
from .scores import Scores


@dataclass(frozen=True)
class Level:
    """The mean cost of some tests in a baseline, and its deviation from boot to boot."""

    cost: float
    deviation: float


def _is_wrong_answer(ruling: Ruling) -> bool:
    return ruling.status is Status.BROKEN and (ruling.check is Check.ITEMS or ruling.cause is Cause.QUALITY)


@dataclass(frozen=True)
class Stored:
    """The baseline of one preset on this machine."""

    reference: Reference
    preset: Preset

    @classmethod
    def of(cls, project: Project, preset: Preset, boot: PresetResult) -> "Stored | None":
        reference = project.reference(preset.gate.reference or preset.name, boot.machine)
        return cls(reference, preset) if reference else None

    def level(self, found: Scores) -> Level | None:
        """Gives the level of these tests, if the baseline and the history are enough to show their drift."""
        metric, gate, reference = found.metric, self.preset.gate, self.reference
        centres, drifts, withins = [], [], []
        for now in found.by_boot[0]:
            entry = reference.entry_for(now)
            if not (entry and metric in entry.metrics and reference.knows_drift(entry, metric, gate)):
                return None
            scale = Scale.of(metric, entry, gate)
            if scale.unit:
                return None
            recorded = scale.sample(metric, entry)
            centres.append(recorded.centre)
            drifts.append(reference.noise(entry, metric, gate).drift(recorded))
            withins.append(TRIM_VARIANCE * recorded.jitter**2 / len(now.metrics[metric].rounds))
        # A slow boot is slow in all its tests, while the noise of their rounds averages out.
        return Level(fmean(centres), sqrt(fmean(drifts) + fmean(withins) / len(withins)))

    def _has_its_setup(self, boot: PresetResult) -> bool:
        return all(
            is_alike(self.reference.setup_of(entry), boot.identity_of(case))
            for case in boot.cases
            for entry in self.reference.by_test.get(case.key, {}).values()
        )

    def fault_of_control(self, boot: PresetResult, scored_its_text: bool) -> Ruling | None:
        """Finds an answer that a control has lost. Another setup may have another text, and a price."""
        broken = against_entries(boot, self.preset, self.reference).that_are(Status.BROKEN)
        if scored_its_text and self._has_its_setup(boot):
            return next((r for r in broken if _is_wrong_answer(r) or not r.is_slowdown), None)
        return next((ruling for ruling in broken if ruling.check is Check.ITEMS), None)

    def loss_of_winner(self, boots: Boots, preset: Preset) -> Ruling | None:
        """Finds a wrong answer, or a loss in most boots that is too large to put down to the machine."""
        rulings = [
            ruling for boot in boots for ruling in against_entries(boot, preset, self.reference).rulings
        ]
        large = [
            ruling
            for ruling in rulings
            if ruling.comparison and ruling.comparison.of_limit > 1 and not about_drafts(ruling.metric)
        ]
        seen = Counter((ruling.key, ruling.metric) for ruling in large)
        lasting = [ruling for ruling in large if 2 * seen[ruling.key, ruling.metric] > len(boots)]
        return next(iter([*filter(_is_wrong_answer, rulings), *lasting]), None)
