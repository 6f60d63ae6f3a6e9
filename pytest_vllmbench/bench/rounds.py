"""What all timed calls share: their prompts, and playing as many rounds as the verdict needs."""

from ..errors import InputError, NoTime
from ..files import read_text
from ..gate.pacing import Pace
from ..importers.rows import ROWS_LIMIT
from ..records.description import Task
from ..records.raw import Prompt
from ..workloads import realistic
from ..workloads.plans import Plan, Shape
from ..workloads.synthetic import sized_prompts
from .call import Call, Prompts
from .run import Run
from .timed import TimedRun


def at_least(least: int, **given: float | None) -> None:
    for name, value in given.items():
        if value is not None and value < least:
            raise InputError(f"{name}: is {value}, and must be at least {least}")


def begin(call: Call, plan: Plan, warmup: int) -> TimedRun:
    last_arrival = max((prompt.at or 0.0 for prompt in plan.prompts), default=0.0)
    if max(plan.params.get("seconds", 0), last_arrival) > call.references.seconds_left():
        raise NoTime
    if plan.brief or call.preset.sampling != call.deployment.preset.sampling:
        call = call.unseeded()  # the calls of the first release keep their seed, and so their baselines
    shape = plan.shape
    params = {"output_tokens": shape.output_tokens, **plan.params}
    hidden = {"api": shape.api, "ignore_eos": shape.force, "cohort": dict(shape.sampling) or None}
    measurement = call.open(plan.kind, plan.prompts, params, quality=False, **hidden)
    timed = TimedRun(call, plan, measurement)
    timed.settle(warmup)
    return timed


def play(call: Call, plan: Plan, rounds: int | None = None, warmup: int | None = None) -> TimedRun:
    """Every round is played here, while whatever the test has set up around this call still holds."""
    at_least(1, rounds=rounds)
    references = call.references
    again = references.rounds.get(call.notebook.next_key, 0)
    pace = Pace(call.preset, references.recording, rounds, plan.brief, again)
    timed = begin(call, plan, call.workload.warmup if warmup is None else warmup)
    if references.only_loads and again:
        timed.play(again)
        return timed
    timed.play_round()
    least = pace.least(timed.seconds)
    timed.play((least if rounds else max(least, timed.rounds_to_reach_all)) - 1)
    call.notebook.spare = True
    while references.has_time(timed.seconds / timed.played) and pace.wants_more(
        timed.measurement, references.rulings_on(timed.measurement), timed.played, timed.seconds
    ):
        timed.play(1)
    return timed


def measure(call: Call, plan: Plan, rounds: int | None = None, warmup: int | None = None) -> Run:
    return play(call, plan, rounds, warmup).run


def shape_of(call: Call, output_tokens: int | None) -> Shape:
    call.session.require_task(Task.GENERATE)
    return Shape(output_tokens or call.workload.realistic_tokens, call.session.api_for(call.workload.api))


def own_or_realistic(call: Call, prompts: Prompts | None) -> list[Prompt]:
    return (
        realistic.class_prompts(call.workload.prompts_per_class) if prompts is None else call.prompts(prompts)
    )


def sized(call: Call, tokens: int, count: int, api: str, shuffle: bool = True) -> list[Prompt]:
    workload = call.workload
    source = read_text(call.path(workload.text), ROWS_LIMIT) if workload.text else ""
    return sized_prompts(call.session, tokens, count, api, workload.seed, source, shuffle)
