"""The checks that compare texts: with the baseline's, or one way of serving with another."""

from collections.abc import Sequence
from contextlib import suppress

from typing_extensions import Unpack

from ..errors import InvalidMeasurement, NotApplicable, Unused
from ..gate.outputs import hashes, pair, prompt_changed
from ..gate.price import drift_figures
from ..importers.prompts import names_a_file
from ..quality import cases, texts
from ..quality.cases import Graded
from ..quality.rescoring import parting, rate_fixed_texts, score
from ..quality.scorer import require_ratings
from ..records.description import Task
from ..records.findings import Code, NothingCached
from ..records.raw import Prompt, Reply, digest
from ..records.results import Measurement, Output, Parting, Summary
from ..records.verdicts import Grade
from ..workloads.plans import repeated
from .call import Call, Overrides, Prompts
from .limits import price_depth
from .run import Run

MOST_TOGETHER = 8


def _preset_prompts(call: Call) -> list[Prompt]:
    """Gives those of `quality.prompts`, in which each is a text or the name of a file."""
    chosen = []
    for given in call.quality.prompts or texts.PROMPTS:
        chosen += call.prompts(given if names_a_file(given, call.path(".")) else [given])
    return chosen


def _texts(
    call: Call, kind: str, prompts: Prompts | None, output_tokens: int | None
) -> tuple[Measurement, list[Prompt], int]:
    call.session.require_task(Task.GENERATE)
    chosen = _preset_prompts(call) if prompts is None else call.prompts(prompts)
    chosen, tokens = repeated(chosen, len(chosen)), output_tokens or call.quality.output_tokens
    timeouts = call.preset.timeouts
    measurement = call.open(
        kind,
        chosen,
        {"output_tokens": tokens},
        quality=True,
        api=call.session.api_for(call.workload.api),
    )
    call.session.wait_until_idle(timeouts.idle, timeouts.idle_poll)  # a shared batch changes the text
    return measurement, chosen, tokens


def _generate(
    call: Call,
    measurement: Measurement,
    prompts: Sequence[Prompt],
    tokens: int,
    concurrency: int = 1,
    reuse: bool = False,
) -> list[Reply]:
    requests = texts.requests_for(call.session, prompts, tokens, call.workload.api)
    answers: dict[str, list[Reply]] = call.deployment.learned.setdefault("answers", {})
    asked = digest([[call.session.model, tokens, concurrency], measurement.workload | {"kind": ""}])
    replies = answers[asked] = (reuse and answers.get(asked)) or call.session.ask(requests, concurrency)
    if found := call.collapse_check().first_in(zip(requests, replies, strict=True)):
        call.notebook.report(measurement, [(Code.COLLAPSED, found)])
    return replies


def outputs(
    call: Call,
    prompts: Prompts | None = None,
    output_tokens: int | None = None,
    **overrides: Unpack[Overrides],
) -> Run:
    """Hashes the answers. One that was stable in the baseline and is now another fails, with a diff."""
    measurement, chosen, tokens = _texts(call, "outputs", prompts, output_tokens)
    recorded, now = entry.outputs if (entry := call.entry(measurement)) else {}, measurement.outputs
    passes: list[list[Reply]] = []
    while len(passes) < call.quality.repeats and not _is_as_recorded(call, chosen, passes, recorded):
        passes.append(_generate(call, measurement, chosen, tokens))
    for prompt, *replies in zip(chosen, *passes, strict=True):
        now[name := texts.prompt_id(prompt)] = texts.to_output(prompt, replies)
        if name in recorded and not recorded[name].unstable and call.preset.gate.outputs != "off":
            _find_partings(call, measurement, prompt, recorded[name], replies)
    measurement.metrics["stable_share"] = Summary.of(sum(not o.unstable for o in now.values()) / len(now))
    return Run(measurement, [reply for replies in passes for reply in replies])


def _is_as_recorded(
    call: Call, prompts: list[Prompt], passes: list[list[Reply]], recorded: dict[str, Output]
) -> bool:
    """Two passes that give the baseline's own answers leave nothing for a third to find out."""
    if len(passes) < 2 or call.quality.states("repeats") or call.references.recording:
        return False
    for prompt, *replies in zip(prompts, *passes, strict=True):
        old = recorded.get(texts.prompt_id(prompt))
        if not old or not (old.unstable or hashes(texts.to_output(prompt, replies)) == {old.hash}):
            return False
    return True


def _parting(call: Call, reply: Reply, old: Output, new: Output) -> Parting | None:
    if not call.session.greedy:
        return None
    return parting(call.scorer, reply.prompt_token_ids, old.token_ids, new.token_ids, call.quality.near_tie)


def _find_partings(
    call: Call, measurement: Measurement, prompt: Prompt, old: Output, replies: Sequence[Reply]
) -> None:
    for reply, new in ((reply, texts.to_output(prompt, [reply])) for reply in replies):
        with suppress(NotApplicable):
            if (
                not prompt_changed(old, new)
                and (both := pair(old, new.hash)) not in measurement.partings
                and (found := _parting(call, reply, old, new))
            ):
                measurement.partings[both] = found


def drift(
    call: Call,
    prompts: Prompts | None = None,
    output_tokens: int | None = None,
    *,
    reuse: bool = False,
    **overrides: Unpack[Overrides],
) -> Run:
    """Scores the baseline's text, and fixed ones, on this server. Gives `top1_agreement` and `price_kl`."""
    if not call.quality.drift:
        raise Unused("quality.drift is off")
    require_ratings(call.session)
    measurement, chosen, tokens = _texts(call, "drift", prompts, output_tokens)
    entry, scorer, replies = call.entry(measurement), call.scorer, []
    rated, again = rate_fixed_texts(call.session, scorer, price_depth(call.deployment, call.preset))
    measurement.rated.extend(rated)
    measurement.rated_again.extend(again)
    if entry is None and scorer.rates_whole_texts:
        replies = _generate(call, measurement, chosen, tokens, reuse=reuse)
    ids = [(text.prompt_ids, text.token_ids) for text in entry.scored] if entry else []
    scored = [score(scorer, *text) for text in ids or [(r.prompt_token_ids, r.token_ids) for r in replies]]
    measurement.scored.extend(filter(None, scored) if all(scored) else ())
    figures = drift_figures(entry, measurement) if entry else {}
    measurement.metrics.update({name: Summary.of(value) for name, value in figures.items()})
    return Run(measurement, replies)


def consistency(
    call: Call,
    against: str,
    prompts: Prompts | None = None,
    output_tokens: int | None = None,
    *,
    reuse: bool = False,
    **overrides: Unpack[Overrides],
) -> Run:
    """Answers alone and cold, against "batched", "cached", or another preset's recorded outputs.

    With `reuse` it takes the answers that `outputs()` got on this boot, and sends the cached ones together.
    """
    if not call.session.greedy:
        raise NotApplicable("with sampling on, a near tie cannot be told from a real difference")
    recorded = {} if against in ("batched", "cached") else _recorded_outputs(call, against)
    measurement, chosen, tokens = _texts(call, f"consistency {against}", prompts, output_tokens)
    if any(prompt.fields.get("temperature") for prompt in chosen):
        raise NotApplicable("with sampling on, a near tie cannot be told from a real difference")
    if against == "cached":
        block = call.session.description.block or 0
        ours, others, hits = texts.cold_and_cached(
            call.session,
            chosen,
            tokens,
            call.workload.api,
            block,
            reuse and len(chosen) <= MOST_TOGETHER,
        )
        if hits is None:
            raise NotApplicable("the server does not say what came from its cache, so no hit is proven")
        if hits == 0:
            raise NothingCached("nothing came from the prefix cache")
    else:
        ours = _generate(call, measurement, chosen, tokens, reuse=reuse)
        others = _generate(call, measurement, chosen, tokens, len(chosen)) if against == "batched" else []
    theirs = recorded or {
        texts.prompt_id(p): texts.to_output(p, [r]) for p, r in zip(chosen, others, strict=True)
    }
    graded = {
        f"prompt {number}": _agreement(call, prompt, reply, theirs[texts.prompt_id(prompt)])
        for number, (prompt, reply) in enumerate(zip(chosen, ours, strict=True), 1)
        if texts.prompt_id(prompt) in theirs
    }
    if not graded:
        raise InvalidMeasurement(f"the baseline of {against} has no stable output for these prompts")
    cases.tally(measurement, "consistency_rate", graded)
    return Run(measurement, [*ours, *others])


def _recorded_outputs(call: Call, preset: str) -> dict[str, Output]:
    if (baseline := call.references.baselines.get(preset)) is None:
        raise InvalidMeasurement(
            f"{preset} has no baseline on this machine; name it in quality.reference, "
            f"and run `vllmbench record {preset}`"
        )
    recorded = (item for entry in baseline.entries.values() for item in entry.outputs.items())
    if not (stable := {name: output for name, output in recorded if not output.unstable}):
        raise InvalidMeasurement(f"the baseline of {preset} has no stable output")
    return stable


def _agreement(call: Call, prompt: Prompt, reply: Reply, other: Output) -> Graded:
    own = texts.to_output(prompt, [reply])
    shared = min(len(own.token_ids), len(other.token_ids))  # the two may have had different budgets
    if own.hash == other.hash or (shared and own.token_ids[:shared] == other.token_ids[:shared]):
        return Graded(Grade.OK, reply)
    if (found := _parting(call, reply, other, own)) is None:
        raise NotApplicable("the texts differ, and without logprobs a near tie cannot be told from a fault")
    return Graded(
        Grade.OK if found.is_tie else Grade.DIFFERS,
        reply,
        f"{found}; {other.text[:70]!r} / {own.text[:70]!r}",
    )
