"""Playing a plan round after round, and checking each round before its numbers count."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from math import ceil

from ..gate import validity
from ..quality.acceptance import DrafterWatch, acceptance_flaws, looks_up
from ..records.catalog import PARTS, definition
from ..records.description import Task
from ..records.findings import Code, Flaw
from ..records.raw import Batch
from ..records.results import Measurement
from ..stats.sample import typical
from ..workloads.formulas import Figures, energy_figures, summarise, total_counters
from ..workloads.plans import Plan, repeated
from ..workloads.realistic import short_prompts
from ..workloads.steps import drafted_by_prompt, has_uncounted_steps
from .call import Call
from .run import Run
from .spool import Reservoir, Spool

_NEEDS_TOKEN_TIMES = (
    "decode_tps",
    *PARTS,
    "tpot_ms",
    "chunk_gap_ms",
    "tg_",
    "ctx_tg",
    "peak_tps",
    "peak_req",
    "first100",
    "bandwidth",
)
_OF_ALL_ROUNDS = (
    Code.NOISY,
    Code.STEPS_UNKNOWN,
    Code.BUSY_HOST,
    Code.CLIENT_BEHIND,
    Code.THROTTLED,
    Code.GPU_SHARED,
    Code.GPU_NEIGHBOUR,
)  # more rounds may clear these
WARM_UP_TOKENS = 8
SHORTEST_CPU_SAMPLE = 0.25  # in a shorter round, setting up is most of the client's work


class TimedRun:
    """The rounds of one plan, and the measurement that they add up to."""

    def __init__(self, call: Call, plan: Plan, measurement: Measurement) -> None:
        self._deployment, self._preset, self._notebook = call.deployment, call.preset, call.notebook
        self._session, self._collapse = call.session, call.collapse_check()
        self._plan, self.measurement = plan, measurement
        self.rounds: dict[str, list[float]] = defaultdict(list)
        self._samples: dict[str, Reservoir] = defaultdict(Reservoir)
        self._batches: Spool | list[Batch] = Spool() if plan.kind == "soak" else []
        self.seconds = 0.0
        self._neighbours: list[dict[str, float | None]] = []
        self.played = 0

    @property
    def run(self) -> Run:
        return Run(self.measurement, (reply for batch in self._batches for reply in batch.replies))

    @property
    def rounds_to_reach_all(self) -> int:
        """The rounds in which a router that takes its replicas in turn reaches each of them."""
        description = self._session.description
        if description.replicas == 1:
            return 1
        sent = sum(len(batch.replies) for batch in self._batches)
        return ceil(description.replicas * self.played / sent)

    def _report(self, flaws: Iterator[Flaw] | list[Flaw]) -> None:
        self._notebook.report(self.measurement, flaws)

    def settle(self, warmup: int) -> None:
        timeouts = self._preset.timeouts
        if not self._session.wait_until_idle(timeouts.idle, timeouts.idle_poll):
            self._report(
                [
                    (
                        Code.IDLE_UNKNOWN,
                        "the server has no request gauges, so other clients cannot be ruled out",
                    )
                ]
            )
        if warmup:
            with self._deployment.resources.sensing(f"warm-up of {self.measurement.key}"):
                for _ in range(warmup):
                    self._warm_up()

    def _warm_up(self) -> None:
        plan = self._plan
        if not plan.brief:
            self._play("warm-up")
            return
        self._notebook.begin("warm-up")
        streams = plan.params["concurrency"]
        prompts = repeated(short_prompts(), streams)
        self._session.ask(
            replace(plan.shape, output_tokens=WARM_UP_TOKENS).requests(self._session, prompts), streams
        )

    @property
    def _drafts_on_every_step(self) -> bool:
        method = self._deployment.draft_method
        return bool(method) and not looks_up(method)

    def _play(self, phase: str) -> list[Batch]:
        self._notebook.begin(phase)
        batches = self._plan.play(self._session)
        for batch in batches:
            self._report(validity.fatal_flaws(batch))
            if "drafts" in batch.counters and self._drafts_on_every_step:
                batch.counters.setdefault("steps", batch.counters["drafts"])
        pairs = (pair for batch in batches for pair in zip(batch.requests, batch.replies, strict=True))
        if self._session.description.task is not Task.GENERATE:
            self._report(validity.vector_flaws([reply for _, reply in pairs]))
        elif found := self._collapse.first_in(pairs):
            self._report([(Code.COLLAPSED, f"{found}; speed and acceptance were discarded")])
        return batches

    def play_round(self) -> None:
        self.played += 1
        with self._deployment.resources.sensing() as sensed:
            batches = self._play(f"round {self.played}")
        self._neighbours.append(self._deployment.resources.neighbours)
        for batch in batches:
            self._report(validity.batch_flaws(batch))
            self._report(validity.other_rank_flaws(batch, self._session.description))
        self._watch_drafter(batches)
        figures = self._plan.figures(batches) | self._resource_figures(batches, sensed)
        self._add_bandwidth_share(figures)
        self._report(self._bursts(batches))
        for name, value in figures.values.items():
            self.rounds[name].append(value)
        for name, samples in figures.samples.items():
            self._samples[name].add(samples)
        self.seconds += sum(batch.duration for batch in batches)
        self._batches.extend(batches)

    def _watch_drafter(self, batches: list[Batch]) -> None:
        """Leaves out text that is made up, or forced past its end, since a healthy drafter may fail on that."""
        if self._drafts_on_every_step and not (self.measurement.synthetic or self._plan.shape.force):
            new = DrafterWatch(self._preset.quality.min_acceptance)
            watch: DrafterWatch = self._deployment.learned.setdefault(("drafter", self._session.model), new)
            self._report(
                watch.look(self._session.scrape().counters, total_counters(batches), self.measurement.key)
            )

    @staticmethod
    def _resource_figures(batches: list[Batch], sensed: dict[str, float]) -> Figures:
        tokens = sum(reply.output_tokens or 0 for batch in batches for reply in batch.replies)
        client = {"client_lag_ms": max(batch.client.lag_ms for batch in batches)}
        if shares := [batch.client.cpu_share for batch in batches if batch.duration > SHORTEST_CPU_SAMPLE]:
            client["client_cpu_share"] = max(shares)
        return Figures(sensed | client) | energy_figures(tokens, sensed)

    def _add_bandwidth_share(self, figures: Figures) -> None:
        hardware, values = self._preset.hardware, figures.values
        if (
            hardware.active_weights_gb
            and "decode_tps" in values
            and self._plan.params.get("concurrency") == 1
        ):
            steps = values["decode_tps"] / values.get("tokens_per_step", 1)
            figures.ratio("bandwidth_share", steps * hardware.active_weights_gb, hardware.bandwidth_gbs)

    def _bursts(self, batches: list[Batch]) -> Iterator[Flaw]:
        preset = self._preset
        positions = sum(name.startswith("accepted_at.") for name in batches[0].counters)
        interval = self._deployment.identity.get("server.stream-interval", "1")
        per_step = max(preset.draft_length, positions) + (int(interval) if interval.isdigit() else 1)
        if any(validity.is_burst(reply, per_step) for batch in batches for reply in batch.replies):
            yield (
                Code.BURST,
                "tokens came in a burst that speculation does not explain, so decode timings are left out",
            )

    def _parts_left_out(self) -> Iterator[Flaw]:
        metrics = self.measurement.metrics
        absent = [name for name in PARTS if name not in metrics]
        if absent and "decode_tps" in metrics and has_uncounted_steps(self._batches):
            yield (
                Code.STEPS_UNKNOWN,
                f"its chunks may hold several steps, and no counter says which, so it has no {' or '.join(absent)}",
            )

    def conclude(self) -> None:
        measurement, preset = self.measurement, self._preset
        measurement.findings[:] = [
            finding for finding in measurement.findings if finding.code not in _OF_ALL_ROUNDS
        ]
        left_out = _NEEDS_TOKEN_TIMES if measurement.has(Code.BURST) else ()
        measurement.metrics.clear()
        for name, rounds in self.rounds.items():
            if definition(name) and not name.startswith(left_out):
                measurement.metrics[name] = summarise(typical(rounds), rounds, self._samples[name].kept)
        measurement.drafted.clear()
        if "tokens_per_step" in measurement.metrics:
            measurement.drafted.update(drafted_by_prompt(self._batches))
        self._report(self._parts_left_out())
        self._report(validity.run_flaws(self.rounds))
        self._report(validity.host_flaws(self.rounds, self._deployment.resources.busiest_others))
        self._report(validity.neighbour_flaws(self._neighbours, self._deployment.resources.idle_load))
        method = self._deployment.draft_method
        self._report(acceptance_flaws(total_counters(self._batches), method, preset.quality.min_acceptance))

    def play(self, rounds: int) -> None:
        for _ in range(rounds):
            self.play_round()
        self.conclude()
