"""Rating fixed tokens, for a comparison with another server that survives unstable hashes."""

from math import sqrt

from ..client.session import Session
from ..errors import NotApplicable
from ..records.raw import digest, first_difference
from ..records.results import Parting, RatedText, ScoredText
from ..workloads import prose
from ..workloads.divergence import TOP, best, margin, top
from .passages import MIXED, PROSE
from .scorer import Ratings, Scorer

NEAREST_CAP = 2.0


def score(scorer: Scorer, prompt_ids: list[int], token_ids: list[int]) -> ScoredText | None:
    """None where only some places can be rated."""
    if not prompt_ids or not token_ids:
        raise NotApplicable("this server gives no token ids")
    ratings = scorer.rate(prompt_ids, token_ids)
    if any(token not in ratings.get(place, ()) for place, token in enumerate(token_ids)):
        return None
    logprobs = [round(max(ratings[place][token], -100.0), 4) for place, token in enumerate(token_ids)]
    return ScoredText(
        prompt_ids, token_ids, logprobs, [best(ratings[place]) for place in range(len(token_ids))]
    )


def _rated(name: str, ids: list[int], ratings: Ratings) -> RatedText:
    tops = {place: top(rating) for place, rating in sorted(ratings.items()) if len(rating) >= TOP}
    logprobs = [round(max(value, -100.0), 4) for rating in tops.values() for value in rating.values()]
    return RatedText(
        name, digest(ids), list(tops), [token for rating in tops.values() for token in rating], logprobs
    )


def rate_fixed_texts(session: Session, scorer: Scorer, depth: int) -> tuple[list[RatedText], list[RatedText]]:
    """Our passages, short and at depth; and the short ones a second time."""
    rated, again = [], []
    for text in (PROSE, MIXED):
        ids = session.tokenize(text)
        rated.append(_rated("short text", ids, scorer.rate(ids[:1], ids[1:])))
        again.append(_rated("short text", ids, scorer.rate_in_company(ids[:1], ids[1:])))
    if depth:
        # The passage comes twice, so that its second time depends on what lies a whole depth back.
        passage = session.tokenize(PROSE)
        filler = session.tokenize(" ".join(prose.words("depth", depth)))
        context = [*passage[: len(passage) // 2], *filler[1:]][:depth]
        rated.append(_rated(f"at depth {depth}", context + passage[1:], scorer.rate(context, passage[1:])))
    return rated, again


def parting(
    scorer: Scorer, prompt_ids: list[int], old: list[int], new: list[int], near_tie: float
) -> Parting | None:
    """How two greedy texts part. None if one is only the start of the other."""
    if (at := first_difference(old, new)) is None or not prompt_ids:
        return None
    rating = scorer.rate(prompt_ids + old[:at], [old[at]])[0]
    if new[at] not in rating:
        rating |= scorer.rate(prompt_ids + old[:at], [new[at]])[0]
    # A noise of x in the gap between two even tokens is a KL of x squared over 8; this is three such deviations.
    near = max(near_tie, min(NEAREST_CAP, 3 * sqrt(8 * scorer.floor)))
    listed = old[at] in rating and new[at] in rating
    gap = max(margin(old[at], rating), margin(new[at], rating))
    return Parting(round(gap, 4), near) if listed or gap > near else None
