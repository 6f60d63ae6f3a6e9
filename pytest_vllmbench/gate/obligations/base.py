"""What every obligation has."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from ...records.results import Ruling
from ...records.verdicts import Cause, Check, Status
from ..evidence import Evidence

MISSED_BEFORE = "; the baseline misses that too"
NOT_GATED = "are not gated"  # said of items and answers that the baseline cannot guard


class Obligation(ABC):
    """Something that a run must show."""

    check: ClassVar[Check]

    @abstractmethod
    def rule(self, evidence: Evidence) -> Iterator[Ruling]:
        """A ruling for each place where it applies."""

    def held(self, key: str = "", metric: str = "", reason: str = "", **more: Any) -> Ruling:
        return Ruling(self.check, Status.HELD, key, metric, reason, **more)

    def broken(self, cause: Cause, reason: str, key: str = "", metric: str = "", **more: Any) -> Ruling:
        return Ruling(self.check, Status.BROKEN, key, metric, reason, cause, **more)

    def unsure(
        self, reason: str, key: str = "", metric: str = "", cause: Cause = Cause.INVALID, **more: Any
    ) -> Ruling:
        return Ruling(self.check, Status.UNSURE, key, metric, reason, cause, **more)

    def unchecked(
        self, reason: str, key: str = "", metric: str = "", cause: Cause = Cause.BASELINE
    ) -> Ruling:
        return Ruling(self.check, Status.UNCHECKED, key, metric, reason, cause)
