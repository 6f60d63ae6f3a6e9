"""What a test gets back from `vllm_bench`."""

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

from ..errors import NotMeasured, suggest
from ..records.catalog import METRICS, definition
from ..records.findings import Code, Finding
from ..records.raw import Reply
from ..records.results import Measurement, Output, Summary

_WHY_ABSENT = {
    "acceptance": "the server drafted no tokens, or its /metrics has no speculation counters",
    "decode_tps": "no reply had tokens in two chunks or more, or they came in a burst",
    "step_ms": "its streams hardly ever decoded all at once, or no counter tells steps from tokens",
    "tokens_per_step": "no reply had tokens in two chunks or more, or no counter tells steps from tokens",
    "goodput": "no latency limits were given",
    "tokens_per_joule": "no GPU here reports energy or power, or the server is remote",
    "top1_agreement": "there is no baseline text to score",
    "price_": "the baseline has no ratings of the fixed texts",
    "vector_change": "the baseline has no vectors",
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
    """One measurement. Each metric is an attribute, or `run["decode_tps.code"]`; an absent one fails the test."""

    decode_tps: Metric
    step_ms: Metric
    tokens_per_step: Metric
    output_tps: Metric
    total_tps: Metric
    input_tps: Metric
    e2e_tps: Metric
    prefill_tps: Metric
    first100_tps: Metric
    request_rps: Metric
    ttft_ms: Metric
    first_answer_ms: Metric
    tpot_ms: Metric
    chunk_gap_ms: Metric
    e2e_ms: Metric
    queue_ms: Metric
    server_queue_ms: Metric
    server_prefill_ms: Metric
    server_decode_ms: Metric
    front_end_ms: Metric
    server_preemptions: Metric
    output_tokens: Metric
    tokens_per_chunk: Metric
    pp_tps: Metric
    pp_req_tps: Metric
    tg_tps: Metric
    tg_req_tps: Metric
    peak_tps: Metric
    peak_req_tps: Metric
    ttfr_ms: Metric
    est_ppt_ms: Metric
    ctx_pp_tps: Metric
    ctx_tg_tps: Metric
    goodput_rps: Metric
    goodput_share: Metric
    max_rate_rps: Metric
    cache_hit_rate: Metric
    speed_retention: Metric
    vram_growth_mib: Metric
    rss_growth_mib: Metric
    acceptance_rate: Metric
    acceptance_length: Metric
    recall: Metric
    canary_pass_rate: Metric
    tool_pass_rate: Metric
    structured_pass_rate: Metric
    check_pass_rate: Metric
    consistency_rate: Metric
    stable_share: Metric
    top1_agreement: Metric
    logprob_change: Metric
    price_kl: Metric
    price_kl_tail: Metric
    price_agreement: Metric
    vector_change: Metric
    audit_kl: Metric
    audit_floor: Metric
    agent_pass_rate: Metric
    boot_s: Metric
    load_s: Metric
    compile_s: Metric
    capture_s: Metric
    init_s: Metric
    kv_tokens: Metric
    energy_j: Metric
    power_w: Metric
    peak_power_w: Metric
    tokens_per_joule: Metric
    vram_peak_mib: Metric
    ram_peak_mib: Metric
    rss_peak_mib: Metric
    temperature_c: Metric
    clock_mhz: Metric
    power_capped_share: Metric
    throttled_share: Metric
    oom_kills: Metric
    bandwidth_share: Metric
    client_cpu_share: Metric
    client_lag_ms: Metric

    def __init__(self, measurement: Measurement, replies: Iterable[Reply] = ()) -> None:
        self._measurement = measurement
        self._replies = replies

    @cached_property
    def replies(self) -> list[Reply]:
        """Those of a soak are read from disk, only if a test asks for them."""
        return [reply.expanded() for reply in self._replies]

    def __getitem__(self, name: str) -> Metric:
        metrics = self._measurement.metrics
        if found := self._measurement.summary(name):
            return Metric.of(name, found)
        if definition(name) is None:
            raise NotMeasured(f"unknown metric '{name}'; {suggest(name, [*METRICS, *metrics])}")
        reason = next((why for start, why in _WHY_ABSENT.items() if name.startswith(start)), None)
        if self._measurement.has(Code.OUT_OF_BUDGET):
            reason = "every answer ran out of tokens; raise sampling.max_tokens"
        raise NotMeasured(f"{name} was not measured: {reason or 'this run has only ' + ', '.join(metrics)}")

    if not TYPE_CHECKING:  # so that an editor knows the names above, and marks any other

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(name)
            return self._measurement if name == "measurement" else self[name]  # 0.1.0 had this attribute

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *filter(str.isidentifier, self._measurement.metrics)]

    def __contains__(self, name: str) -> bool:
        return self._measurement.summary(name) is not None

    @property
    def metrics(self) -> dict[str, Metric]:
        """All that was measured, by name."""
        return {name: self[name] for name in self._measurement.metrics}

    @property
    def cells(self) -> dict[str, str]:
        """For each question or needle, "ok" or how it went wrong."""
        return {item: grade.value for item, grade in self._measurement.grades.items()}

    @property
    def outputs(self) -> list[Output]:
        return list(self._measurement.outputs.values())

    @property
    def findings(self) -> list[Finding]:
        return list(self._measurement.findings)

    @property
    def misses(self) -> str:
        """What went wrong, with what was asked, wanted and said, as a message for `assert`."""
        details, wrong = self._measurement.details, (item for item in self.cells.items() if item[1] != "ok")
        return "\n".join(f"{name}: {grade}: {details.get(name, '')}" for name, grade in wrong)

    def __repr__(self) -> str:
        return f"<{self._measurement.kind} run>"
