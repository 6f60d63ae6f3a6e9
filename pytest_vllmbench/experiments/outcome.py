"""How an experiment ends."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..records.results import PresetResult
from ..records.verdicts import Verdict

Boots = Sequence[PresetResult]


@dataclass
class Outcome:
    """How an experiment, or one point of it, ended."""

    verdict: Verdict
    reason: str
    numbers: dict[str, float] = field(default_factory=dict)
    version: str | None = None  # what the live server said
    boots: Boots = ()  # of an A/B, in their order
