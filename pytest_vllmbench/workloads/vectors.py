"""Comparing embeddings, and scores as vectors of one number."""

from collections.abc import Sequence
from math import dist, hypot, inf, isfinite

Vector = Sequence[float]


def change(old: Vector, new: Vector) -> float:
    """A distance, since a cosine would not see a normalisation that was lost. For unit vectors, 0.1 is a cosine of 0.995."""
    return dist(old, new) / max(1.0, hypot(*old)) if len(old) == len(new) else inf


def largest_change(old: Sequence[Vector], new: Sequence[Vector]) -> tuple[float, int]:
    """And the number of its text, from 1."""
    return max((change(a, b), number) for number, (a, b) in enumerate(zip(old, new, strict=True), 1))


def defect(vector: Vector) -> str | None:
    if not all(map(isfinite, vector)):
        return "holds NaN or infinity"
    return None if len(vector) == 1 or any(vector) else "is all zeros"
