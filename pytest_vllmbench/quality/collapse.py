"""Telling a collapsed answer from honest repetition.

What sets a collapse apart is that it does not end: a table or a rule repeats and then moves on.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ..presets.schema import Collapse, compiled

WINDOW = 8
ANCHORS = 12
SHORT_UNIT = 24
_FILLER = set("-=_*#~.|+:/ \t\n─━═│┃·…")
_OPERATORS = set("+*×÷/=")
_END_MARKS = re.compile(
    r"<\|(?:im_end|endoftext|eot_id|end_of_text|end|return|eom_id|eot|user)\|>|</s>|<eos>|<end_of_turn>|<｜end▁of▁sentence｜>"
)
_TAGS = re.compile(r"((?:<\|?/?(?:tool|function|think|parameter|invoke)[^<>]{0,40}>|\[TOOL_CALLS\])\s*){6,}")
_LIST_NUMBER = re.compile(r"(?m)^(\W{0,4}(?:Step )?)\d{1,4}(?=[.):] )")
_ASKS_TO_REPEAT = re.compile(r"(?i)\b(repeat|times|copies|copy|again and again)\b|[遍次]|ครั้ง")
_WORD = re.compile(r"\w+")


@dataclass(frozen=True)
class Loop:
    """A stretch of text that repeats one unit."""

    unit: str
    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def repeats(self) -> float:
        return self.length / len(self.unit)


def _loop_at(text: str, anchor: int, period: int) -> Loop:
    start, end = anchor - period, anchor
    for step in (256, 16, 1):
        while end + step <= len(text) and text[end : end + step] == text[end - period : end - period + step]:
            end += step
        while start >= step and text[start - step : start] == text[start - step + period : start + period]:
            start -= step
    return Loop(text[start : start + period], start, end)


def loops(text: str) -> Iterator[Loop]:
    """Periodic stretches, found from a few probes so that the cost stays near linear."""
    covered = len(text)
    for anchor in range(len(text) - WINDOW, 0, -max(2 * WINDOW, min(200, len(text) // ANCHORS))):
        earlier = anchor
        for _ in range(12 if anchor < covered else 0):
            earlier = text.rfind(text[anchor : anchor + WINDOW], max(0, anchor - 4000), earlier + WINDOW - 1)
            if earlier < 0:
                break
            period = anchor - earlier
            behind, ahead = text[max(0, earlier - period) : earlier], text[anchor : anchor + period]
            if (
                text[earlier:anchor] in (behind, ahead)
                and (loop := _loop_at(text, anchor, period)).repeats >= 2
            ):
                covered = loop.start if loop.repeats > 12 else covered
                yield loop


def _was_asked_for(loop: Loop, prompt: str) -> bool:
    words = _WORD.findall(loop.unit.lower())
    if loop.unit * 3 in prompt:
        return True
    return bool(words and _ASKS_TO_REPEAT.search(prompt[-2000:])) and all(
        word in prompt.lower() for word in words
    )


def _is_collapse(loop: Loop, text: str, settings: Collapse) -> bool:
    endless, share = loop.end >= len(text) - 2, loop.length / len(text)
    if set(loop.unit) <= _FILLER:
        return loop.length > 400 or (endless and (loop.length > 160 or (share > 0.8 and loop.length >= 24)))
    # In bytes, because a Chinese or Thai sentence has few characters.
    needed = (
        settings.short_repeats
        if len(loop.unit.encode(errors="replace")) <= SHORT_UNIT
        else settings.long_repeats
    )
    if not any(map(str.isalpha, loop.unit)) and any(map(str.isdigit, loop.unit)):  # a row of zeros, or 0.3333
        patience = 4 if _OPERATORS & set(loop.unit) else 8
        return loop.repeats >= patience * needed and (endless or share > 0.9)
    if len(set(loop.unit)) == 1 and loop.length >= 4 * needed:
        return True
    if endless:
        return loop.repeats >= needed and loop.length >= 3 * settings.short_repeats
    return loop.repeats >= 2 * needed and loop.length >= 200 and share > 0.5


def _one_character(text: str) -> str | None:
    """An answer such as B!!!! is too short to count as a loop."""
    last = text[-1]
    run = len(text) - len(text.rstrip(last))
    if run >= 4 and run >= 0.7 * len(text) and not last.isdigit() and last not in _FILLER:
        return f"a run of one character: {text[:40]!r}"
    return None


def collapse(
    text: str, prompt: str = "", *, forced: bool = False, settings: Collapse | None = None
) -> str | None:
    """What is wrong with the text, if anything. `forced` text ran on under ignore_eos."""
    settings = settings or Collapse()
    if not settings.enabled:
        return None
    ended = _END_MARKS.search(text) if forced else None
    natural = text[: ended.start()] if ended else text
    for pattern in settings.allow:
        natural = compiled(pattern).sub("", natural)
    if not natural.strip():
        return None if settings.allow and text.strip() else "an empty answer"
    broken = (
        natural.rstrip("\ufffd").count("\ufffd")
        if not natural.endswith("\ufffd" * 4)
        else natural.count("\ufffd")
    )
    if broken >= 3 and broken > len(natural) / 50 and "\ufffd" not in prompt:
        return f"{broken} replacement characters"
    if tags := _TAGS.search(natural):
        return f"repeated tags: {tags[0][:60]!r}"
    if (found := _one_character(natural.strip())) and natural.strip() not in prompt:
        return found
    # "1. same 2. same" is a loop too.
    plain = _LIST_NUMBER.sub(r"\1N", natural) if "\n" in natural else natural
    for loop in loops(plain):
        # Where we cannot see the end that the model chose, only a loop from the start is its fault.
        past_its_end = (
            forced
            and not ended
            and len(loop.unit) > SHORT_UNIT // 3
            and loop.start > max(40, len(plain) // 10)
        )
        if _is_collapse(loop, plain, settings) and not past_its_end and not _was_asked_for(loop, prompt):
            return f"{loop.unit[:60]!r} repeats {loop.repeats:.0f} times"
    return None
