"""The calls that time decoding: its steps, its drafts, and the ways of serving that one stream does not show."""

from collections.abc import Callable
from typing import get_args

from msgspec.structs import replace
from typing_extensions import Unpack

from ..errors import InputError, InvalidMeasurement, NotApplicable, Unused, suggest
from ..presets.schema import Coverage
from ..quality.acceptance import looks_up
from ..quality.known_bugs import CPU_SAMPLING
from ..records.description import Task
from ..records.findings import Code
from ..records.raw import Prompt
from ..workloads import plans, realistic
from ..workloads.plans import Plan, Shape
from . import limits
from .base import Overrides, Prompts, measuring
from .run import Run
from .speed import SpeedBench, at_least

CASES: tuple[str, ...] = get_args(Coverage)
USUAL_SAMPLING = {"temperature": 0.7, "top_p": 0.95}
SAMPLED_STREAMS = 4
CHARACTERS_PER_TOKEN = 1.5  # few enough for a table of numbers


class DecodingBench(SpeedBench):
    """Their answers are brief, since a step is as long in a short answer as in a long one."""

    def _by_class(self, prompts: Prompts | None, output_tokens: int | None, streams: int) -> Plan:
        at_least(1, output_tokens=output_tokens, concurrency=streams)
        shape = self._shape(output_tokens or self._workload.brief_tokens)
        if prompts is None:
            room = (self._session.context_limit or 1 << 20) - shape.output_tokens
            ours = realistic.class_prompts(self._workload.per_class(streams))
            chosen = [p for p in ours if len(p.text) < max(realistic.SHORT, CHARACTERS_PER_TOKEN * room)]
        else:
            chosen = [replace(p, at=None, label=p.label or "other") for p in self._prompts(prompts)]
        plan = plans.by_class(chosen, shape, streams)
        plan.brief = True
        return plan

    @measuring
    def decode(
        self,
        concurrency: int = 1,
        *,
        prompts: Prompts | None = None,
        output_tokens: int | None = None,
        rounds: int | None = None,
        **overrides: Unpack[Overrides],
    ) -> Run:
        """Real prompts by class, one of each for each stream. Gives `step_ms` and `tokens_per_step`."""
        return self._measure(self._by_class(prompts, output_tokens, concurrency), rounds)

    @measuring
    def acceptance(
        self,
        output_tokens: int | None = None,
        *,
        prompts: Prompts | None = None,
        concurrency: int = 1,
        **overrides: Unpack[Overrides],
    ) -> Run:
        """The draft counters over real prompts; all 48 with a `concurrency` of 8. Skips where nothing speculates."""
        session, method = self._session, self._deployment.draft_method
        counters = session.scrape().counters
        if "drafts" not in counters:
            if method and counters:
                raise InvalidMeasurement(
                    f"speculation ({method}) is configured, and the server has no draft counters"
                )
            raise (
                Unused("nothing speculates")
                if counters
                else NotApplicable("the server's /metrics has no counters")
            )
        if concurrency == 1:
            chosen = self._own_or_realistic(prompts)
            plan = plans.closed_loop(plans.repeated(chosen, len(chosen)), self._shape(output_tokens), 1)
        else:
            streams = concurrency if prompts else min(concurrency, self._workload.per_class(concurrency))
            plan = self._by_class(prompts, output_tokens, streams)
        plan.kind = "acceptance"
        plan.keep_only("acceptance", "tokens_per_step", *["step_ms"] * plan.brief)
        if plan.brief:
            timed = self._play(plan)
        else:
            timed = self._timed(plan, warmup=0)
            timed.play(1 if session.greedy else self._workload.rounds)  # greedy rounds repeat exactly
        if "acceptance_rate" not in timed.run:
            if looks_up(method):
                raise NotApplicable(f"{method} found nothing to draft in these prompts")
            self._notebook.report(
                timed.measurement, [(Code.DEAD_DRAFTER, "no token was drafted: the drafter did not load")]
            )
        return timed.run

    @measuring
    def cover(self, case: str, *, rounds: int | None = None, **overrides: Unpack[Overrides]) -> Run:
        """Times the server when it is "sampled", "full" of streams, or "deep" in its context."""
        if case not in CASES:
            raise InputError(f"cover: unknown case '{case}'; {suggest(case, CASES)}")
        self._session.require_task(Task.GENERATE)
        makers: dict[str, Callable[[], Plan]] = {
            "sampled": self._sampled,
            "full": self._full,
            "deep": self._deep,
        }
        plan = makers[case]()
        plan.brief = True
        return self._measure(plan, rounds)

    def _recorded_size(self, name: str) -> int | None:
        """The baseline's, so that a change of the server's limits is compared like any other flag."""
        own = self._references.own
        baseline = own.baseline if own else self._references.sized_by
        entry = baseline.entries.get(self._notebook.next_key) if baseline else None
        return entry.workload.get(name) if entry else None

    def _forced(self, prompts: list[Prompt]) -> Plan:
        """All streams end together, so that the batch stays full."""
        force = self._workload.ignore_eos
        shape = Shape(self._workload.brief_tokens, self._session.api_for(self._workload.api, force), force)
        return plans.closed_loop(prompts, shape, len(prompts))

    def _sampled(self) -> Plan:
        if limits.dies_when_sampling(self._deployment):
            raise NotApplicable(CPU_SAMPLING)
        if self._session.greedy:
            self._override("cover", {"sampling": USUAL_SAMPLING})
        return self._forced(realistic.short_prompts()[:SAMPLED_STREAMS])

    def _full(self) -> Plan:
        streams = self._workload.full_streams or self._recorded_size("concurrency")
        streams = streams or limits.full_streams(self._deployment, self._workload.brief_tokens)
        return self._forced(plans.repeated(realistic.short_prompts(), streams))

    def _deep(self) -> Plan:
        tokens, session = self._workload.brief_tokens, self._session
        depth = (
            self._workload.deep_tokens
            or self._recorded_size("prompt_tokens")
            or limits.deep_tokens(session, tokens)
        )
        session.require_room(depth + tokens)
        plan = self._forced(
            self._sized(depth, 1, session.api_for(self._workload.api, self._workload.ignore_eos))
        )
        plan.params["prompt_tokens"] = depth
        return plan
