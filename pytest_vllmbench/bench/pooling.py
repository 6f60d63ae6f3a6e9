"""The calls for servers that embed or rerank."""

from math import isfinite

from typing_extensions import Unpack

from ..gate.validity import vector_flaws
from ..records.description import Task
from ..records.findings import Code
from ..records.raw import Prompt
from ..records.results import Summary
from ..workloads import plans
from ..workloads.vectors import largest_change
from .call import Call, Overrides, Prompts
from .rounds import at_least, measure, sized
from .run import Run

TEXTS = [
    "A storm closed the harbour, and two fishing boats were lost.",
    "The ferry leaves the harbour at nine.",
    "Knead the dough for ten minutes, and let it rise overnight.",
    "def area(r): return 3.14159 * r ** 2",
    "港では何が起きましたか。",
    "Yes.",
]
LEAST_REQUESTS, REQUESTS_PER_STREAM = 32, 8
LONGEST_CHECKED = 2048
MARGIN = 32  # of the context, for the query and the random start


def _fitting(call: Call, tokens: int, count: int) -> list[Prompt]:
    tokens = min(tokens, (call.session.context_limit or tokens + MARGIN) - MARGIN)
    return [Prompt(prompt.messages) for prompt in sized(call, tokens, count, "completions")]


def pooling(
    call: Call,
    prompt_tokens: int | None = None,
    concurrency: int = 1,
    *,
    prompts: Prompts | None = None,
    requests: int | None = None,
    **overrides: Unpack[Overrides],
) -> Run:
    """A closed loop of texts to embed or score, each of `prompt_tokens` or as many as fit. Gives `input_tps`."""
    at_least(1, prompt_tokens=prompt_tokens, concurrency=concurrency, requests=requests)
    call.session.require_task(Task.EMBED, Task.RERANK)
    own = None if prompts is None else call.prompts(prompts)
    count = requests or max(len(own or ()), LEAST_REQUESTS, REQUESTS_PER_STREAM * concurrency)
    chosen = own or _fitting(call, prompt_tokens or call.workload.prompt_tokens, count)
    return measure(call, plans.pooling(plans.repeated(chosen, max(count, concurrency)), concurrency))


def vectors(call: Call, prompts: Prompts | None = None, **overrides: Unpack[Overrides]) -> Run:
    """Embeddings or scores, alone against in a batch, and against the baseline's. Gives `vector_change`."""
    session, limit = call.session, call.quality.max_vector_change
    session.require_task(Task.EMBED, Task.RERANK)
    chosen = call.prompts(TEXTS if prompts is None else prompts)
    chosen = plans.repeated(chosen, len(chosen)) + (
        _fitting(call, LONGEST_CHECKED, 1) if prompts is None else []
    )
    measurement = call.open("vectors", chosen, {}, quality=True)
    replies = session.ask([session.pooling(prompt) for prompt in chosen])
    together = session.ask([session.pooling(prompt) for prompt in chosen], len(chosen))
    alone = [reply.vector for reply in replies]
    call.notebook.report(measurement, vector_flaws([*replies, *together]))
    apart, number = largest_change(alone, [reply.vector for reply in together])
    if apart > limit:
        why = f"text {number} differs by {apart:.2g} between alone and in a batch"
        call.notebook.report(
            measurement, [(Code.BAD_VECTOR, f"{why}, over quality.max_vector_change ({limit:g})")]
        )
    if len({prompt.text for prompt in chosen}) > 2 and all(vector == alone[0] for vector in alone):
        call.notebook.report(measurement, [(Code.BAD_VECTOR, "every text gives the same result")])
    measurement.vectors.extend([float(f"{value:.4g}") for value in vector] for vector in alone)
    entry = call.entry(measurement)
    if entry and entry.vectors and isfinite(moved := largest_change(entry.vectors, measurement.vectors)[0]):
        measurement.metrics["vector_change"] = Summary.of(moved)
    return Run(measurement, replies)
