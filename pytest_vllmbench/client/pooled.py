"""Turning the one JSON object that an embedding or reranking server sends into a reply."""

from math import nan
from typing import Any

from ..records.raw import Reply
from .wire import Exchange


def pooled_reply(exchange: Exchange, answer: Any) -> Reply | None:
    """None if the answer holds neither a vector nor a score."""
    try:
        found = (
            answer["data"][0]["embedding"] if "data" in answer else [answer["results"][0]["relevance_score"]]
        )
        vector = [nan if value is None else float(value) for value in found]  # JSON writes NaN as null
        tokens = int(answer["usage"].get("prompt_tokens") or answer["usage"]["total_tokens"])
    except (LookupError, TypeError, ValueError, AttributeError):
        return None
    return Reply(
        exchange.sent, exchange.ended, exchange.scheduled, prompt_tokens=tokens, vector=vector, status=200
    )
