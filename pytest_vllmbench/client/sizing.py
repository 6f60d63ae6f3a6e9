"""Cutting text to an exact number of tokens, by the server's own tokenizer."""

from collections.abc import Callable
from typing import TypeVar

from ..errors import NotApplicable

T = TypeVar("T")
_PADDING = ["and", "then", "so", "it", "was", "the"]  # one token each in common vocabularies


def fit(words: list[str], target: int, build: Callable[[list[str]], T], count: Callable[[T], int]) -> T:
    """`build` of the longest start of `words` within `target` tokens, padded to reach it."""
    low, low_count = 0, count(build([]))
    if low_count > target:
        raise NotApplicable(f"{target} tokens are too few: the template and the question take {low_count}")
    high, high_count = len(words) + 1, low_count + 1.25 * (len(words) + 1)
    while high - low > 1 and low_count < target:
        # Tokens grow almost in line with words, so interpolation needs few calls.
        guess = low + round((target - low_count) * (high - low) / max(1.0, high_count - low_count))
        guess = min(max(guess, low + 1), high - 1)
        tokens = count(build(words[:guess]))
        if tokens > target:
            high, high_count = guess, tokens
        else:
            low, low_count = guess, tokens
    for missing in range(target - low_count, 0, -1):
        padded = build(words[:low] + [_PADDING[index % len(_PADDING)] for index in range(missing)])
        if count(padded) <= target:
            return padded
    return build(words[:low])
