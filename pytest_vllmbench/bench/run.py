"""What a test gets back from `vllm_bench`."""

from collections.abc import Callable

from ..errors import NotMeasured, suggest
from ..records.catalog import METRICS, definition
from ..records.raw import Reply
from ..records.results import Finding, Measurement, Output, Summary

_WHY_ABSENT = {
    "acceptance": "the server drafted no tokens, or its /metrics has no speculation counters",
    "decode_tps": "no reply had tokens in two chunks or more, or they came in a burst",
    "goodput": "no latency limits were given",
    "tokens_per_joule": "no GPU here reports energy or power, or the server is remote",
    "top1_agreement": "there is no baseline text to score",
    "max_rate_rps": "the limits held at every rate tried, or at none",
}


class Metric(float):
    """Compares and converts like a float. A latency also has `p50`, `p95`, `p99` and `sd`."""

    name: str
    summary: Summary

    @classmethod
    def of(cls, name: str, summary: Summary) -> "Metric":
        metric = cls(summary.value)
        metric.name, metric.summary = name, summary
        return metric

    def _statistic(self, name: str) -> float:
        if (value := getattr(self.summary, name)) is None:
            raise NotMeasured(f"{self.name} has no {name}: there are too few per-request samples of it")
        return float(value)

    @property
    def p50(self) -> float:
        return self._statistic("p50")

    @property
    def p95(self) -> float:
        return self._statistic("p95")

    @property
    def p99(self) -> float:
        return self._statistic("p99")

    @property
    def sd(self) -> float:
        return self._statistic("sd")

    @property
    def rounds(self) -> list[float]:
        return self.summary.rounds


class Run:
    """Each metric is an attribute, or `run["decode_tps.code"]`. Reading an absent one fails the test."""

    def __init__(self, measurement: Measurement) -> None:
        self.measurement = measurement
        self.replies: list[Reply] = []
        # Given a number of rounds and whether to drop the earlier ones; set where more can be run.
        self.measure_again: Callable[[int, bool], None] | None = None

    def __getitem__(self, name: str) -> Metric:
        metrics = self.measurement.metrics
        if name in metrics:
            return Metric.of(name, metrics[name])
        if definition(name) is None:
            raise NotMeasured(f"unknown metric '{name}'; {suggest(name, METRICS)}")
        reason = next((why for start, why in _WHY_ABSENT.items() if name.startswith(start)), None)
        raise NotMeasured(f"{name} was not measured: {reason or 'this run has only ' + ', '.join(metrics)}")

    def __getattr__(self, name: str) -> Metric:
        if name.startswith("_") or name == "measurement":
            raise AttributeError(name)
        return self[name]

    def __contains__(self, name: str) -> bool:
        return name in self.measurement.metrics

    @property
    def cells(self) -> dict[str, str]:
        return self.measurement.cells

    @property
    def outputs(self) -> list[Output]:
        return list(self.measurement.outputs.values())

    @property
    def findings(self) -> list[Finding]:
        return self.measurement.findings

    @property
    def misses(self) -> str:
        """The cases that went wrong with what the model said, as a message for `assert`."""
        details = self.measurement.details
        return "\n".join(
            f"{name}: {status}: {details.get(name, '')}"
            for name, status in self.cells.items()
            if status != "ok"
        )

    def __repr__(self) -> str:
        return f"<{self.measurement.kind} run>"
