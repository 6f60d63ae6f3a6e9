"""Each LoRA answers otherwise than its base model, and keeps its answers beside the others."""

from statistics import fmean

from ...records.raw import first_difference
from ...workloads.divergence import kl
from .asker import STORY, Answer, Asker, Broken, Untold, together

PROMPTS = (STORY, "Question: How do I sort a list?\nAnswer:")
TOKENS = 8
MOST = 7  # with the base model, their prompts fill one batch
NONE = 1e-9  # a KL that is only rounding
CLEARLY = 10  # times the noise
BROKEN = 0.25  # a KL far past any healthy server's noise
LEAST_TO_MIX_UP = 0.01
Answers = list[Answer]  # one for each prompt


def _distance(one: Answers, other: Answers) -> float:
    """Gives the mean KL over the places that have the same context in both."""
    divergences = []
    for ours, theirs in zip(one, other, strict=True):
        parting = first_difference(ours.ids, theirs.ids)
        shared = TOKENS if parting is None else parting + 1
        divergences += list(map(kl, ours.ratings[:shared], theirs.ratings[:shared]))
    return fmean(divergences)


def listed(asker: Asker) -> dict[str, str]:
    """Gives the name of each LoRA, with that of its base model."""
    return {card["id"]: card["parent"] for card in asker.session.control.models() if card.get("parent")}


def _alone(asker: Asker, model: str) -> Answers:
    if (key := f"alone on {model}") not in asker.found:
        asker.found[key] = [asker.rated(prompt, TOKENS, model=model) for prompt in PROMPTS]
    answers: Answers = asker.found[key]
    return answers


def _beside(asker: Asker, models: list[str]) -> dict[str, Answers]:
    cases = [(model, prompt) for prompt in PROMPTS for model in models]
    answers = together(lambda case: asker.rated(case[1], TOKENS, model=case[0]), cases)
    return {model: answers[at :: len(models)] for at, model in enumerate(models)}


def lora(name: str, loras: dict[str, str], asker: Asker) -> None:
    base = loras[name]
    apart = _distance(_alone(asker, base), _alone(asker, name))
    if apart < NONE:
        raise Broken("it answers as the base model does, to the last logprob")
    noise = _distance([asker.rated(prompt, TOKENS, model=base) for prompt in PROMPTS], _alone(asker, base))
    if noise > BROKEN:
        raise Broken(f"after it has answered, the base model differs from itself by a KL of {noise:.2g}")
    if apart < CLEARLY * noise:
        raise Untold(
            f"it differs from the base model by a KL of {apart:.2g}, and the base from itself by {noise:.2g}"
        )
    others = [base, *[other for other in loras if other != name][: MOST - 1]]
    batched = _beside(asker, [name, *others])
    for model, rivals in ((name, others), (base, [name])):
        to_itself = _distance(batched[model], _alone(asker, model))
        for rival in rivals:
            to_rival = _distance(batched[model], _alone(asker, rival))
            if to_itself > max(LEAST_TO_MIX_UP, CLEARLY * noise, 4 * to_rival):
                raise Broken(f"only in a batch, '{model}' answers as '{rival}' does")
        if to_itself > max(BROKEN, CLEARLY * noise):
            raise Broken(f"in a batch, '{model}' differs from itself alone by a KL of {to_itself:.2g}")
