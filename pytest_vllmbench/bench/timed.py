"""Playing a plan round after round, and checking each round before its numbers count."""

from collections import defaultdict
from collections.abc import Iterator
from math import sqrt
from statistics import fmean

from ..gate import rule, validity
from ..gate.validity import Flaw
from ..quality.acceptance import acceptance_flaws
from ..quality.cases import collapse_of
from ..records.catalog import METRICS
from ..records.raw import Batch
from ..records.results import Summary
from ..workloads.formulas import Figures, energy_figures, percentile, total_counters
from ..workloads.plans import Plan
from .ledger import Ledger

_NEEDS_TOKEN_TIMES = (
    "decode_tps",
    "tpot_ms",
    "chunk_gap_ms",
    "tg_",
    "ctx_tg",
    "peak_tps",
    "peak_req",
    "first100",
    "bandwidth",
)
SHORTEST_CPU_SAMPLE = 0.25  # in a shorter round, setting up is most of the client's work


def summarise(rounds: list[float], samples: list[float]) -> Summary:
    summary = Summary(rule.typical(rounds), rounds)
    if samples:
        ordered, mean = sorted(samples), fmean(samples)
        summary.p50, summary.p95, summary.p99 = (percentile(ordered, share) for share in (0.5, 0.95, 0.99))
        if len(samples) > 1:
            summary.sd = sqrt(sum((sample - mean) ** 2 for sample in samples) / (len(samples) - 1))
    return summary


class TimedRun:
    def __init__(self, ledger: Ledger, plan: Plan, warmup: int) -> None:
        self._ledger, self._plan, self._warmup = ledger, plan, warmup
        shape = plan.shape
        params = {"output_tokens": shape.output_tokens, **plan.params}
        hidden = {"api": shape.api, "ignore_eos": shape.force, "cohort": dict(shape.sampling) or None}
        self.run = ledger.open(plan.kind, plan.prompts, params, quality=False, **hidden)
        self.run.measurement.synthetic = plan.synthetic
        self.rounds: dict[str, list[float]] = defaultdict(list)
        self._samples: dict[str, list[float]] = defaultdict(list)
        self._batches: list[Batch] = []
        self._played = 0

    def _report(self, flaws: Iterator[Flaw] | list[Flaw]) -> None:
        self._ledger.report(self.run.measurement, flaws)

    def settle(self) -> None:
        timeouts = self._ledger.preset.timeouts
        if not self._ledger.session.wait_until_idle(timeouts.idle, timeouts.idle_poll):
            self._report(
                [("idle_unknown", "the server has no request gauges, so other clients cannot be ruled out")]
            )
        if self._warmup:
            with self._ledger.deployment.sensing(f"warm-up of {self.run.measurement.key}"):
                for _ in range(self._warmup):
                    self._play("warm-up")

    def _play(self, phase: str) -> list[Batch]:
        self._ledger.phase = phase
        batches = self._plan.play(self._ledger.session)
        for batch in batches:
            self._report(validity.fatal_flaws(batch))
        self._report(self._collapses(batches))
        return batches

    def _collapses(self, batches: list[Batch]) -> Iterator[Flaw]:
        settings = self._ledger.preset.quality.collapse
        for batch in batches:
            for request, reply in zip(batch.requests, batch.replies, strict=True):
                if found := collapse_of(request, reply, settings):
                    yield (
                        "collapsed",
                        f"{found}, after a prompt of {reply.prompt_tokens} tokens; speed and acceptance are void",
                    )
                    return

    def play_round(self) -> None:
        self._played += 1
        with self._ledger.deployment.sensing() as sensed:
            batches = self._play(f"round {self._played}")
        for batch in batches:
            self._report(validity.batch_flaws(batch))
        figures = self._plan.figures(batches) | self._resource_figures(batches, sensed)
        self._add_bandwidth_share(figures)
        self._report(self._bursts(batches))
        for name, value in figures.values.items():
            self.rounds[name].append(value)
        for name, samples in figures.samples.items():
            self._samples[name] += samples
        self._batches += batches
        self.run.replies += [reply for batch in batches for reply in batch.replies]

    @staticmethod
    def _resource_figures(batches: list[Batch], sensed: dict[str, float]) -> Figures:
        tokens = sum(reply.output_tokens or 0 for batch in batches for reply in batch.replies)
        client = {"client_lag_ms": max(batch.client.lag_ms for batch in batches)}
        if shares := [batch.client.cpu_share for batch in batches if batch.duration > SHORTEST_CPU_SAMPLE]:
            client["client_cpu_share"] = max(shares)
        return Figures(sensed | client) | energy_figures(tokens, sensed)

    def _add_bandwidth_share(self, figures: Figures) -> None:
        hardware, values = self._ledger.preset.hardware, figures.values
        if (
            hardware.active_weights_gb
            and "decode_tps" in values
            and self._plan.params.get("concurrency") == 1
        ):
            steps = (
                values["decode_tps"] / values.get("tokens_per_chunk", 1)
                if "acceptance_length" in values
                else values["decode_tps"]
            )
            figures.ratio("bandwidth_share", steps * hardware.active_weights_gb, hardware.bandwidth_gbs)

    def _bursts(self, batches: list[Batch]) -> Iterator[Flaw]:
        preset = self._ledger.preset
        positions = sum(name.startswith("accepted_at.") for name in batches[0].counters)
        interval = self._ledger.deployment.identity.get("server.stream-interval", "1")
        per_step = max(preset.draft_length, positions) + (int(interval) if interval.isdigit() else 1)
        if any(validity.is_burst(reply, per_step) for batch in batches for reply in batch.replies):
            yield (
                "burst",
                "tokens came in a burst that speculation does not explain, so decode timings are left out",
            )

    def conclude(self) -> None:
        measurement, preset = self.run.measurement, self._ledger.preset
        measurement.findings = [finding for finding in measurement.findings if finding.code != "noisy"]
        burst = any(finding.code == "burst" for finding in measurement.findings)
        measurement.metrics = {
            name: summarise(rounds, self._samples[name])
            for name, rounds in self.rounds.items()
            if name.partition(".")[0] in METRICS and not (burst and name.startswith(_NEEDS_TOKEN_TIMES))
        }
        self._report(validity.run_flaws(self.rounds))
        method = self._ledger.deployment.draft_method
        self._report(acceptance_flaws(total_counters(self._batches), method, preset.quality.min_acceptance))

    def measure(self, rounds: int, fresh: bool) -> None:
        if fresh:
            for collected in (self.rounds, self._samples, self._batches, self.run.replies, self.run.findings):
                collected.clear()
            self.settle()
        for _ in range(rounds):
            self.play_round()
        self.conclude()
