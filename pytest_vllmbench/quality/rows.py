"""Finding the one wrong row of a large batch, which the mean over all rows would hide."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from ..records.results import BadRow
from ..workloads.divergence import kl
from .decoded import Decoded, Place

MOST_OF_A_TOKEN = 0.5  # so that one token at which another expert was picked condemns no row
LEAST_TOKENS = 16


def _row_kl(divergences: Sequence[float]) -> float:
    return sum(min(found, MOST_OF_A_TOKEN) for found in divergences) / max(len(divergences), LEAST_TOKENS)


def oddest_first(texts: Sequence[Decoded]) -> list[int]:
    """Orders rows by how far their ratings are from those of rows with the same context. That costs no request."""
    fellows: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for row, text in enumerate(texts):
        fellows[tuple(text.prompt)].append(row)
    divergences: list[list[float]] = [[] for _ in texts]
    groups = [(0, rows) for rows in fellows.values()]
    while groups:
        at, rows = groups.pop()
        rows = [row for row in rows if at < len(texts[row].reply.ratings)]
        if len(rows) < 2:
            continue
        ratings = [texts[row].reply.ratings[at] for row in rows]
        to_previous = [kl(rating, ratings[place - 1]) for place, rating in enumerate(ratings)]
        by_token = defaultdict(list)
        for place, row in enumerate(rows):
            # A wrong row is far from both its neighbours, and each of those only from it.
            divergences[row].append(min(to_previous[place], to_previous[(place + 1) % len(rows)]))
            by_token[texts[row].reply.token_ids[at]].append(row)
        groups += [(at + 1, same) for same in by_token.values()]
    return sorted(range(len(texts)), key=lambda row: -_row_kl(divergences[row]))


def worst_row(texts: Sequence[Decoded], places: Sequence[Place]) -> BadRow:
    by_text = defaultdict(list)
    for place in places:
        by_text[id(place.text)].append(place.divergence)
    rows = [by_text[id(text)] for text in texts]
    worst = max(range(len(rows)), key=lambda row: _row_kl(rows[row]))
    others = [row for row in range(len(rows)) if row != worst]
    # Some prompts are noisier than others.
    fellows = [row for row in others if texts[row].prompt == texts[worst].prompt]
    usual = max(
        fmean([min(found, MOST_OF_A_TOKEN) for row in group for found in rows[row]] or [0.0])
        for group in (others, fellows)
    )
    return BadRow(worst + 1, _row_kl(rows[worst]), usual)
