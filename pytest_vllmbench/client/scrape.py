"""The server's own counters and gauges, under short names. A series that is absent stays absent."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

_COUNTERS = {
    "vllm:request_success_total": "finished",
    "vllm:prompt_tokens_total": "prompt_tokens",
    "vllm:generation_tokens_total": "generation_tokens",
    "vllm:inter_token_latency_seconds_count": "steps",  # it has a sample for each step of each request
    "vllm:request_queue_time_seconds_sum": "queue_s",
    "vllm:request_prefill_time_seconds_sum": "prefill_s",
    "vllm:request_decode_time_seconds_sum": "decode_s",
    "vllm:request_decode_time_seconds_count": "timed",
    "vllm:num_preemptions_total": "preemptions",
    "vllm:prefix_cache_queries_total": "cache_queries",
    "vllm:prefix_cache_hits_total": "cache_hits",
    "vllm:external_prefix_cache_hits_total": "external_cache_hits",
    "vllm:gpu_prefix_cache_queries_total": "cache_queries",
    "vllm:gpu_prefix_cache_hits_total": "cache_hits",
    "vllm:spec_decode_num_drafts_total": "drafts",
    "vllm:spec_decode_num_draft_tokens_total": "draft_tokens",
    "vllm:spec_decode_num_accepted_tokens_total": "accepted",
    "vllm:spec_decode_num_accepted_tokens_per_pos_total": "accepted_at",
}
_GAUGES = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:kv_cache_usage_perc": "kv_usage",
    "vllm:gpu_cache_usage_perc": "kv_usage",
    "llamacpp:requests_processing": "running",
    "llamacpp:requests_deferred": "waiting",
    "sglang:num_running_reqs": "running",
    "sglang:num_queue_reqs": "waiting",
    "vllm:lora_requests_info": "lora",
    "process_start_time_seconds": "started",
}
_CACHE_CONFIG = "vllm:cache_config_info"
_WANTED = (*_COUNTERS, *_GAUGES, _CACHE_CONFIG)


@dataclass(frozen=True)
class Scrape:
    """One reading of /metrics."""

    counters: dict[str, float] = field(default_factory=dict)
    gauges: dict[str, float] = field(default_factory=dict)
    cache_config: dict[str, str] = field(default_factory=dict)
    engines: int = 0
    parts: Sequence["Scrape"] = ()  # if it is the sum over several servers

    @classmethod
    def sum_of(cls, parts: Sequence["Scrape"]) -> "Scrape":
        counters, gauges = defaultdict[str, float](float), defaultdict[str, float](float)
        for part in parts:
            for name, value in part.counters.items():
                counters[name] += value
            for name, value in part.gauges.items():
                gauges[name] = max(gauges[name], value) if name == "kv_usage" else gauges[name] + value
        return cls(dict(counters), dict(gauges), parts[-1].cache_config, parts[-1].engines, parts)

    @property
    def in_flight(self) -> float | None:
        if "running" in self.gauges and "waiting" in self.gauges:
            return self.gauges["running"] + self.gauges["waiting"]
        return None

    def since(self, earlier: "Scrape") -> dict[str, float]:
        return {
            name: now - earlier.counters[name]
            for name, now in self.counters.items()
            if name in earlier.counters
        }

    def restarted_since(self, earlier: "Scrape") -> bool:
        if self.parts:  # the others' gains may hide that one has started anew
            return any(map(Scrape.restarted_since, self.parts, earlier.parts))
        starts = self.gauges.get("started"), earlier.gauges.get("started")
        new_process = None not in starts and starts[0] != starts[1]
        return new_process or any(change < 0 for change in self.since(earlier).values())


def parse_scrape(text: str) -> Scrape:
    series: dict[tuple[str, str], list[float]] = defaultdict(list)
    cache_config: dict[str, str] = {}
    # Most of a scrape is histograms, and the parser is slow: give it only our lines.
    for line in text.split("\n"):
        if not line.startswith(_WANTED):
            continue
        try:
            samples = [s for family in text_string_to_metric_families(line) for s in family.samples]
        except (ValueError, IndexError):
            continue
        for sample in samples:
            if sample.name == _CACHE_CONFIG:
                cache_config = dict(sample.labels)
            elif math.isfinite(sample.value):
                series[sample.name, sample.labels.get("position", "")].append(sample.value)
    counters: dict[str, float] = {}
    gauges: dict[str, float] = {}
    for (name, position), values in series.items():
        # Engines add up. An old alias beside its new name must not count twice.
        if name in _COUNTERS:
            counters.setdefault(_COUNTERS[name] + (f".{position}" if position else ""), sum(values))
        elif name in _GAUGES:
            gauges.setdefault(_GAUGES[name], max(values) if _GAUGES[name] == "kv_usage" else sum(values))
    return Scrape(counters, gauges, cache_config, len(series.get(("vllm:num_requests_running", ""), ())))
