"""Scoring fixed tokens with prompt logprobs: a comparison that survives unstable hashes."""

import secrets

from ..client.session import Session
from ..errors import NotApplicable
from ..records.findings import Code, Flawed
from ..records.raw import first_difference
from ..records.results import ScoredText

RIVALS = 5


def _ratings(
    session: Session, prompt_ids: list[int], token_ids: list[int], top: int
) -> list[dict[int, float]]:
    """For each of the tokens: its logprob in that place, and those of the `top` most likely."""
    if session.engine != "vllm" or not prompt_ids or not token_ids:
        raise NotApplicable("this server gives no token ids with prompt logprobs")
    body = {"model": session.model, "prompt": prompt_ids + token_ids, "prompt_logprobs": top}
    body |= {"max_tokens": 1, "temperature": 0, "cache_salt": secrets.token_hex(12)}
    answer = session.control.call(f"{session.control.api}/completions", body)
    try:
        places = answer["choices"][0]["prompt_logprobs"][len(prompt_ids) :]
        ratings = [
            {int(token): float(rating["logprob"]) for token, rating in place.items()} for place in places
        ]
        if all(token in rating for token, rating in zip(token_ids, ratings, strict=True)):
            return ratings
    except (LookupError, TypeError, ValueError, AttributeError):
        pass
    raise Flawed(Code.FAILED_REQUEST, "the server did not return a logprob for each token")


def score(session: Session, prompt_ids: list[int], token_ids: list[int]) -> ScoredText:
    ratings = _ratings(session, prompt_ids, token_ids, 1)
    logprobs = [
        round(max(rating[token], -100.0), 4) for token, rating in zip(token_ids, ratings, strict=True)
    ]
    return ScoredText(
        prompt_ids, token_ids, logprobs, [max(rating, key=rating.__getitem__) for rating in ratings]
    )


def parting(
    session: Session, prompt_ids: list[int], old: list[int], new: list[int], near_tie: float
) -> tuple[bool, str]:
    """Whether two greedy texts part at a near tie, and a phrase that says so."""
    at = first_difference(old, new)
    if at is None or not session.greedy:
        return False, "whether that is a near tie is unknown without greedy sampling and token ids"
    rating = _ratings(session, prompt_ids, old[: at + 1], RIVALS)[-1]
    if new[at] not in rating:
        return False, f"a real change: the new token is not among the {RIVALS} most likely"
    gap = max(rating.values()) - min(rating[old[at]], rating[new[at]])
    return (
        gap <= near_tie,
        f"{'a near tie' if gap <= near_tie else 'a real change'}: the tokens are {gap:.2f} nat apart",
    )
