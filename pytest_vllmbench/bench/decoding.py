"""The calls that time decoding: its steps, its drafts, and the ways of serving that one stream does not show."""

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
from .call import Call, Overrides, Prompts
from .rounds import at_least, begin, measure, own_or_realistic, play, shape_of, sized
from .run import Run

CASES: tuple[str, ...] = get_args(Coverage)
USUAL_SAMPLING = {"temperature": 0.7, "top_p": 0.95}
SAMPLED_STREAMS = 4
CHARACTERS_PER_TOKEN = 1.5  # few enough for a table of numbers


def _by_class(call: Call, prompts: Prompts | None, output_tokens: int | None, streams: int) -> Plan:
    at_least(1, output_tokens=output_tokens, concurrency=streams)
    shape = shape_of(call, output_tokens or call.workload.brief_tokens)
    if prompts is None:
        room = (call.session.context_limit or 1 << 20) - shape.output_tokens
        ours = realistic.class_prompts(call.workload.per_class(streams))
        chosen = [p for p in ours if len(p.text) < max(realistic.SHORT, CHARACTERS_PER_TOKEN * room)]
    else:
        chosen = [replace(p, at=None, label=p.label or "other") for p in call.prompts(prompts)]
    plan = plans.by_class(chosen, shape, streams)
    plan.brief = True
    return plan


def decode(
    call: Call,
    concurrency: int = 1,
    *,
    prompts: Prompts | None = None,
    output_tokens: int | None = None,
    rounds: int | None = None,
    **overrides: Unpack[Overrides],
) -> Run:
    """Real prompts by class, one of each for each stream. Gives `step_ms` and `tokens_per_step`."""
    return measure(call, _by_class(call, prompts, output_tokens, concurrency), rounds)


def acceptance(
    call: Call,
    output_tokens: int | None = None,
    *,
    prompts: Prompts | None = None,
    concurrency: int = 1,
    **overrides: Unpack[Overrides],
) -> Run:
    """The draft counters over real prompts; all 48 with a `concurrency` of 8. Skips where nothing speculates."""
    session, method = call.session, call.deployment.draft_method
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
        chosen = own_or_realistic(call, prompts)
        plan = plans.closed_loop(plans.repeated(chosen, len(chosen)), shape_of(call, output_tokens), 1)
    else:
        streams = concurrency if prompts else min(concurrency, call.workload.per_class(concurrency))
        plan = _by_class(call, prompts, output_tokens, streams)
    plan.kind = "acceptance"
    plan.keep_only("acceptance", "tokens_per_step", *["step_ms"] * plan.brief)
    if plan.brief:
        timed = play(call, plan)
    else:
        timed = begin(call, plan, warmup=0)
        timed.play(1 if session.greedy else call.workload.rounds)  # greedy rounds repeat exactly
    if "acceptance_rate" not in timed.run:
        if looks_up(method):
            raise NotApplicable(f"{method} found nothing to draft in these prompts")
        call.notebook.report(
            timed.measurement, [(Code.DEAD_DRAFTER, "no token was drafted: the drafter did not load")]
        )
    return timed.run


def cover(call: Call, case: str, *, rounds: int | None = None, **overrides: Unpack[Overrides]) -> Run:
    """Times the server when it is "sampled", "full" of streams, or "deep" in its context."""
    if case not in CASES:
        raise InputError(f"cover: unknown case '{case}'; {suggest(case, CASES)}")
    call.session.require_task(Task.GENERATE)
    if case == "sampled" and call.session.greedy:
        call = call.overridden("cover", {"sampling": USUAL_SAMPLING})
    plan = {"sampled": _sampled, "full": _full, "deep": _deep}[case](call)
    plan.brief = True
    return measure(call, plan, rounds)


def _recorded_size(call: Call, name: str) -> int | None:
    """The baseline's, so that a change of the server's limits is compared like any other flag."""
    own = call.references.own
    baseline = own.baseline if own else call.references.sized_by
    entry = baseline.entries.get(call.notebook.next_key) if baseline else None
    return entry.workload.get(name) if entry else None


def _forced(call: Call, prompts: list[Prompt]) -> Plan:
    """All streams end together, so that the batch stays full."""
    force = call.workload.ignore_eos
    shape = Shape(call.workload.brief_tokens, call.session.api_for(call.workload.api, force), force)
    return plans.closed_loop(prompts, shape, len(prompts))


def _sampled(call: Call) -> Plan:
    if limits.dies_when_sampling(call.deployment):
        raise NotApplicable(CPU_SAMPLING)
    return _forced(call, realistic.short_prompts()[:SAMPLED_STREAMS])


def _full(call: Call) -> Plan:
    streams = call.workload.full_streams or _recorded_size(call, "concurrency")
    streams = streams or limits.full_streams(call.deployment, call.workload.brief_tokens)
    return _forced(call, plans.repeated(realistic.short_prompts(), streams))


def _deep(call: Call) -> Plan:
    tokens, session = call.workload.brief_tokens, call.session
    depth = (
        call.workload.deep_tokens
        or _recorded_size(call, "prompt_tokens")
        or limits.deep_tokens(session, tokens)
    )
    session.require_room(depth + tokens)
    plan = _forced(call, sized(call, depth, 1, session.api_for(call.workload.api, call.workload.ignore_eos)))
    plan.params["prompt_tokens"] = depth
    return plan
