"""Telling a collapsed answer from honest repetition.

What sets a collapse apart is that it does not end: a table or a rule repeats and then moves on.
"""

import re
from dataclasses import replace

from ..presets.schema import Collapse, compiled
from .loops import Loop, loops
from .runaway import Sign, signs

SHORT_UNIT = 24
EMPTY_ROWS = 40  # of a table that is to be filled in
_FILLER = set("-=_*#~.|+:/ \t\n─━═│┃·…")
_RULES = set("–—―－ー%＝＊★☆•●■▬^")
_NEVER_A_RULE = set("!?\ufffd")  # token 0 is often "!", and that is what broken logits give
_OPERATORS = set("+*×÷/=")
_END_MARKS = re.compile(
    r"<\|(?:im_end|endoftext|eot_id|end_of_text|end|return|eom_id|eot|user)\|>|</s>|<eos>|<end_of_turn>|<｜end▁of▁sentence｜>"
)
_TAGS = re.compile(r"((?:<\|?/?(?:tool|function|think|parameter|invoke)[^<>]{0,40}>|\[TOOL_CALLS\])\s*){6,}")
_LIST_NUMBER = re.compile(r"(?m)^(\W{0,4}(?:Step )?)\d{1,4}(?=[.):] )")
_ASKS_TO_REPEAT = re.compile(r"(?i)\b(repeat|times|copies|copy|again and again)\b|[遍次]|ครั้ง")
_WORD = re.compile(r"\w+")


def _was_asked_for(loop: Loop, prompt: str) -> bool:
    words = _WORD.findall(loop.unit.lower())
    if loop.unit * 3 in prompt:
        return True
    return bool(words and _ASKS_TO_REPEAT.search(prompt[-2000:])) and all(
        word in prompt.lower() for word in words
    )


def _is_rule(unit: str) -> bool:
    return set(unit) <= _FILLER or (len(set(unit.strip())) == 1 and unit.strip()[0] in _RULES)


def _is_drawn(unit: str) -> bool:
    return not any(character.isalnum() or character in _NEVER_A_RULE for character in unit)


def _is_collapse(loop: Loop, text: str, settings: Collapse) -> bool:
    endless, share = loop.end >= len(text) - 2, loop.length / len(text)
    if _is_rule(loop.unit) or (not endless and _is_drawn(loop.unit)):
        if "|" in loop.unit and (not endless or ("\n" in loop.unit and loop.repeats < EMPTY_ROWS)):
            return False
        is_all = share > 0.8 and loop.length >= 24 and "\n" not in text[: loop.start].strip(" ")
        return loop.length > 400 or (endless and (loop.length > 160 or is_all))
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
    if run >= 4 and run >= 0.7 * len(text) and not last.isdigit() and not _is_rule(last):
        return f"a run of one character: {text[:40]!r}"
    return None


def _repetition(text: str, prompt: str, unseen_end: bool, settings: Collapse) -> str | None:
    broken = text.count("\ufffd") if text.endswith("\ufffd" * 4) else text.rstrip("\ufffd").count("\ufffd")
    if broken >= 3 and broken > len(text) / 50 and "\ufffd" not in prompt:
        return f"{broken} replacement characters"
    if ("<" in text or "[" in text) and (tags := _TAGS.search(text)):
        return f"repeated tags: {tags[0][:60]!r}"
    if (found := _one_character(text.strip())) and text.strip() not in prompt:
        return found
    # "1. same 2. same" is a loop too.
    plain = _LIST_NUMBER.sub(r"\1N", text) if "\n" in text else text
    for loop in loops(plain):
        past_its_end = unseen_end and len(loop.unit) > SHORT_UNIT // 3 and _is_late(loop.start, plain)
        if _is_collapse(loop, plain, settings) and not past_its_end and not _was_asked_for(loop, prompt):
            return f"{loop.unit[:60]!r} repeats {loop.repeats:.0f} times"
    return None


def _is_late(start: int, text: str) -> bool:
    """Where we cannot see the end that the model chose, only what goes wrong from the start is surely its fault."""
    return start > max(40, len(text) // 10)


def natural_part(text: str) -> str:
    """What a model wrote under ignore_eos before it wanted to stop."""
    return _END_MARKS.split(text, 1)[0]


def worst_sign(text: str, prompt: str, forced: bool, settings: Collapse) -> Sign | None:
    """Proof of a collapse if there is any, and else a doubt. `forced` text ran on under ignore_eos."""
    if not settings.enabled:
        return None
    natural = natural_part(text) if forced else text
    unseen_end = forced and natural == text
    for pattern in settings.allow:
        natural = compiled(pattern).sub("", natural)
    if not natural.strip():
        return None if settings.allow and text.strip() else Sign("an empty answer", 0, True)
    if reason := _repetition(natural, prompt, unseen_end, settings):
        return Sign(reason, 0, True)
    found = (
        replace(sign, is_proof=False) if unseen_end and _is_late(sign.start, natural) else sign
        for sign in signs(natural, prompt)
    )
    return max(found, key=lambda sign: sign.is_proof, default=None)


def collapse(
    text: str, prompt: str = "", *, forced: bool = False, settings: Collapse | None = None
) -> str | None:
    """What the text alone proves to be wrong with it."""
    sign = worst_sign(text, prompt, forced, settings or Collapse())
    return sign.reason if sign and sign.is_proof else None
