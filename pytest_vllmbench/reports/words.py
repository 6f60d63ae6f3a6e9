"""Small pieces of the sentences in a report."""

from collections.abc import Iterable

from .tables import short

MOST_NAMED = 4


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def some(names: list[str]) -> str:
    """Joins the first few names, and counts the rest."""
    shown = ", ".join(names[:MOST_NAMED])
    return f"{shown} and {len(names) - MOST_NAMED} more" if names[MOST_NAMED:] else shown


def named(keys: Iterable[str]) -> str:
    """Names the first few tests."""
    return some(list(dict.fromkeys(map(short, keys))))
