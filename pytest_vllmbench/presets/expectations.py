"""The `expect` section: thresholds on metrics."""

import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ..records.catalog import check_metric, definition

_OPERATORS = {">=": operator.ge, "<=": operator.le, "==": operator.eq, ">": operator.gt, "<": operator.lt}
_CONDITION = re.compile(r"\s*(>=|<=|==|>|<)\s*(-?(?:\d+\.?\d*|\.\d+)(?:e-?\d+)?)\s*(%?)\s*")


@dataclass(frozen=True)
class Expectation:
    """One condition on one metric."""

    name: str  # as written: METRIC, or METRIC @ PATTERN to name some of the tests
    metric: str
    tests: str
    operator: str
    number: float
    percent: bool

    def covers(self, key: str) -> bool:
        return self.tests in key or fnmatchcase(key, f"*{self.tests}*")

    def limit(self, unit: str = "") -> float:
        """80% is 0.8, unless the metric itself runs to 100."""
        return self.number / 100 if self.percent and unit != "%" else self.number

    def holds(self, value: float, unit: str) -> bool:
        return bool(_OPERATORS[self.operator](value, self.limit(unit)))


def parse_expectations(section: Mapping[str, object]) -> list[Expectation]:
    expectations = []
    for name, conditions in section.items():
        metric, _, tests = (part.strip() for part in name.partition("@"))
        if not definition(metric):  # an own number may be named pass@1
            metric, _, tests = (part.strip() for part in name.partition(" @"))
        for condition in str(conditions).replace("≥", ">=").replace("≤", "<=").split(","):
            if not (match := _CONDITION.fullmatch(condition)):
                raise ValueError(
                    f"{name}: '{conditions}' is not a threshold; write it as \">= 50\", in quotes"
                )
            expectations.append(
                Expectation(name, check_metric(metric), tests, match[1], float(match[2]), bool(match[3]))
            )
    return expectations
