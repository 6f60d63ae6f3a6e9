"""Prompts like real use. Speculation does very differently on each class."""

from ..records.raw import Prompt
from .prompt_classes import CLASSES

SHORT = 1000  # characters
_MORE_CHAT = [
    "Plan a three-day walking trip for two people on a small budget, with what to pack.",
    "Compare optimistic and pessimistic locking in databases, and say when each is the better choice.",
]
FOLLOW_UPS = [
    "Give one concrete example of that.",
    "What could go wrong, and why?",
    "Now explain it to a beginner.",
    "Which part matters most?",
    "Sum up our conversation.",
]
CHAT_COHORTS: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 1.0, "top_p": 0.95, "top_k": 20, "presence_penalty": 0},
}


def class_prompts(per_class: int) -> list[Prompt]:
    return [Prompt.of(text, name) for name, texts in CLASSES.items() for text in texts[:per_class]]


def short_prompts() -> list[Prompt]:
    """The classes in turn, so that any few of them are a mixture."""
    rows = zip(*([Prompt.of(text, name) for text in texts] for name, texts in CLASSES.items()), strict=True)
    return [prompt for row in rows for prompt in row if len(prompt.text) < SHORT]


def chat_prompts() -> list[Prompt]:
    """Eight prompts for the chat-c1-v1 method. They are ours, not that lab's."""
    return class_prompts(1) + [Prompt.of(text, "prose") for text in _MORE_CHAT]
