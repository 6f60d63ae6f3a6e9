"""What a request can ask for, each checked by a rule that needs no baseline and no clever model.

A check returns if its feature works, and else raises `Broken`, `NotOffered` or `Untold`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from ...errors import NotApplicable, ServerError
from ...presets.known_flags import Release
from ...records.findings import Code, Flawed
from ...records.results import FeatureTry
from ...redact import scrub
from . import aborts, apis, constraints, images, lengths, loras, sampling
from .asker import Asker, Broken, ChatAsker, NotOffered, Untold
from .constraints import constrained

__all__ = ["ABORT", "Asker", "all_features", "try_out"]

ABORT = "abort"
MOST_LORAS = 16


@dataclass(frozen=True)
class Feature:
    """A check, under the name that `gate.waive` takes. It may return what it could not see."""

    name: str
    check: Callable[[Asker], str | None]
    since: Release = (0, 11)  # an earlier release may lack the field, and vLLM ignores a field that it lacks


def _in_a_chat(name: str, check: Callable[[Asker], None]) -> Feature:
    return Feature(
        f"{name} in a chat",
        lambda asker: check(ChatAsker(asker.session, asker.can_sample_drafts, asker.show)),
    )


_OF_ANY_SERVER = [
    Feature("max_tokens", lengths.max_tokens),
    Feature("usage", lengths.usage),
    Feature("stream", lengths.stream),
    Feature("stop", lengths.stop),
    Feature("include_stop_str_in_output", lengths.include_stop_str_in_output),
    Feature("stop_token_ids", lengths.stop_token_ids),
    Feature("min_tokens", lengths.min_tokens),
    Feature("echo", lengths.echo),
    Feature("truncate_prompt_tokens", lengths.truncate_prompt_tokens),
    Feature("logprobs", sampling.logprobs),
    Feature("presence_penalty", sampling.presence_penalty),
    Feature("frequency_penalty", sampling.frequency_penalty),
    Feature("repetition_penalty", sampling.repetition_penalty),
    Feature("logit_bias", sampling.logit_bias),
    Feature("allowed_token_ids", sampling.allowed_token_ids),
    Feature("bad_words", sampling.bad_words, since=(0, 32)),
    Feature("top_p", sampling.top_p),
    Feature("min_p", sampling.min_p),
    Feature("seed", sampling.seed),
    Feature("n", sampling.n),
    _in_a_chat("stop", lengths.stop),
    _in_a_chat("frequency_penalty", sampling.frequency_penalty),
    _in_a_chat("n", sampling.n),
    Feature("thinking_token_budget", constraints.thinking_token_budget, since=(0, 32)),
    Feature("json_schema", partial(constrained, constraints.JSON_SCHEMA)),
    Feature("grammar", partial(constrained, constraints.GRAMMAR)),
    Feature("regex", partial(constrained, constraints.REGEX)),
    Feature("choice", partial(constrained, constraints.CHOICE)),
    Feature("tool_choice", partial(constrained, constraints.FORCED_CALL)),
    Feature("/v1/responses", partial(apis.conversation, apis.Responses), since=(0, 32)),
    Feature(
        "/v1/responses with tools", partial(apis.conversation_with_a_tool, apis.Responses), since=(0, 32)
    ),
    Feature("/v1/messages", partial(apis.conversation, apis.Messages)),
    Feature("/v1/messages with tools", partial(apis.conversation_with_a_tool, apis.Messages)),
    Feature("images", images.images),
]


def _too_many(_: Asker) -> None:
    raise Untold(f"only the first {MOST_LORAS} LoRAs are tried")


def all_features(asker: Asker) -> Iterator[Feature]:
    """Gives the abort last, since it may leave the server unusable."""
    yield from _OF_ANY_SERVER
    listed = loras.listed(asker)
    for number, name in enumerate(listed):
        check = partial(loras.lora, name, listed) if number < MOST_LORAS else _too_many
        yield Feature(scrub(f"lora {name}"), check)
    yield Feature(ABORT, aborts.abort)


def _require_alive(asker: Asker, feature: Feature, problem: Broken) -> None:
    try:
        asker.complete("The", 1)
    except (Broken, NotOffered, ServerError):
        raise Flawed(
            Code.FAILED_REQUEST, f"the feature '{feature.name}' ended the server: {problem}"
        ) from None


def try_out(asker: Asker, feature: Feature, release: Release | None) -> FeatureTry:
    try:
        return FeatureTry("works", feature.check(asker) or "")
    except NotOffered as why:
        return FeatureTry("not offered", scrub(str(why)))
    except (Untold, NotApplicable) as why:
        return FeatureTry("not told", scrub(str(why)))
    except ServerError as error:
        raise Flawed(Code.FAILED_REQUEST, f"while the feature '{feature.name}' was tried: {error}") from None
    except Broken as problem:
        _require_alive(asker, feature, problem)
        if release and (0, 10) <= release < feature.since:
            return FeatureTry("not offered", scrub(f"this release may lack it: {problem}"))
        return FeatureTry("broken", scrub(str(problem)))
