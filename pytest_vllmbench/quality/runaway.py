"""Text that has gone wrong without repeating itself exactly: token salad, word lists and circles.

Each measure has two levels. Past the higher one the text alone is proof. Past the lower one it is a doubt,
which the server's own prefill can settle.
"""

import re
import unicodedata
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from operator import eq
from string import digits

from .loops import loops

RUN_ON = (300, 700)  # Latin letters' worth of text with no punctuation
STUTTERS = (4, 10)  # different words or signs, each four times in a row
SYMBOLS = (250, 500)
DRIFTING_REPEATS = (8, 20)
CIRCLE_BYTES, CIRCLE_RATIO = 2000, 0.1
SALAD_WINDOW = 600
FRESH_WORDS = 50

# Thai, Lao, Tibetan, Burmese and Khmer need no punctuation, so they break a stretch as it does.
_UNBROKEN = re.compile(r"[^.,;:!?。、，．！？；：।॥۔،؟።։\n|=\\{}<>\u0e00-\u109f\u1780-\u17ff]+")
_NO_WORDS = re.compile(rf"(?:[^\w\n]|_){{{SYMBOLS[0]},}}|\s{{{SYMBOLS[0]},}}")
_DATA = re.compile(
    r"\W*(?:[A-Za-z0-9+/_-]*\d[A-Za-z0-9+/_-]*|[A-Z]+|[acgtu]+)\W*"
)  # base64, hex, DNA, proteins
_STUTTER = re.compile(r"((?<!\S)[^\W\d_]{2,20} |[\U0001f300-\U0001faff])\1{3,}")
_WIDE = re.compile(r"[\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]")
_PLAIN_WORD = re.compile(r"(?<!\S)[^\W\d_]{2,}(?=[\s.,:]|$)|[\u3040-\u9fff]{2}")
_CODE_OR_TABLE = re.compile(
    r"(?ms)^[ \t]*```.*?(?:^[ \t]*```|\Z)|^[^\n]*(?:\|[^\n]*\||\": ?[\[{\d\"][^\n]{0,200})[^\n]{0,20}$"
)
_ASKS_FOR_NO_MARKS = re.compile(
    r"(?i)punctuation|space[- ]separated|separated by spaces|stream of consciousness"
)
_ASKS_FOR_A_SERIES = re.compile(
    r"(?i)\b(list|table|count|enumerate|for (each|every)|song|lyrics|\d+ (to|through) \d+|\d\d+ (\w+ )?\w+s)\b"
)
_EAST_ASIAN = {"CJK", "HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA", "IDEOGRAPHIC", "HALFWIDTH"}
# These stand among Latin letters in any healthy formula.
_NEUTRAL = {
    "GREEK",
    "MATHEMATICAL",
    "MODIFIER",
    "FULLWIDTH",
    "MICRO",
    "DOUBLE-STRUCK",
    "SCRIPT",
    "SUPERSCRIPT",
}


@dataclass(frozen=True)
class Sign:
    """Something odd in a text, and where it starts."""

    reason: str
    start: int
    is_proof: bool


@cache
def _script(character: str) -> str:
    name = unicodedata.name(character, "").partition(" ")[0]
    is_letter = character.isalpha() or unicodedata.category(character) in ("Mn", "Mc")
    if not is_letter or name in _NEUTRAL or name in ("COMBINING", "VARIATION"):
        return ""
    return "CJK" if name in _EAST_ASIAN else name


def _salad(text: str) -> Iterator[Sign]:
    """A list of languages keeps its scripts apart. Salad changes them in the middle of a word, or of a phrase."""
    for start in range(0, 0 if text.isascii() else len(text), SALAD_WINDOW // 2):
        window = text[start : start + SALAD_WINDOW]
        scripts = list(map(_script, window))
        if len(found := set(scripts) - {""}) < 3:
            continue
        glued = [{one, other} for one, other in pairwise(scripts) if one and other and one != other]
        odd = [
            pair for pair in glued if pair not in ({"LATIN", "CJK"}, {"LATIN", "HANGUL"}, {"CJK", "HANGUL"})
        ]
        western = {frozenset(pair) for pair in odd if not pair & {"CJK", "HANGUL"}}
        if len(odd) >= 2 or (len(found) >= 4 and glued):
            is_proof = len(found) >= 4 and len(odd) >= 3 and len(glued) >= 5 and len(western) >= 2
            yield Sign(f"token salad in {len(found)} scripts: {window[:80]!r}", start, is_proof)


def _length(stretch: str) -> int:
    """In Latin letters' worth. Numbers and data have none."""
    words = stretch.split()
    if sum(map(str.isdigit, stretch)) > len(stretch) / 5 or (
        0 < len(words) < 10 and _DATA.fullmatch(words[-1][:400])
    ):
        return 0
    return len(stretch) + 2 * len(_WIDE.findall(stretch))


def _run_ons(text: str) -> Iterator[Sign]:
    """A stray mark may cut one in two, so they add up."""
    total = 0
    for match in _UNBROKEN.finditer(text):
        if 3 * len(match[0]) >= RUN_ON[0] and (length := _length(match[0])) >= RUN_ON[0]:
            total += length
            reason = f"{len(match[0])} characters with no punctuation: …{match[0][-80:]!r}"
            yield Sign(
                reason, match.start(), length >= RUN_ON[1] or total >= max(3 * RUN_ON[0], len(text) / 4)
            )


def _stutters(text: str) -> Iterator[Sign]:
    words = text.split()
    if text.isascii() and not any(map(eq, words, words[1:])):  # far quicker than the search
        return
    found = list(_STUTTER.finditer(text))
    if (count := len({match[1] for match in found})) >= STUTTERS[0]:
        yield Sign(
            f"{count} words come again and again: {found[-1][0][:60]!r}",
            found[0].start(),
            count >= STUTTERS[1],
        )


def _symbols(text: str) -> Iterator[Sign]:
    for match in _NO_WORDS.finditer(text):
        is_row = match[0].count("|") > 2 and match.end() < len(text)
        reason = f"{len(match[0])} symbols or spaces with no word: {match[0][:40]!r}"
        yield Sign(reason, match.start(), len(match[0]) >= SYMBOLS[1] and not is_row)


def _circles(text: str) -> Iterator[Sign]:
    """Prose that says the same to its very end, with other numbers. Tables, code and data may well do that."""
    if text.isascii() and len(text) < CIRCLE_BYTES and not any(map(text.__contains__, digits)):
        return
    prose = _CODE_OR_TABLE.sub("\0", text).rpartition("\0")[2]
    masked, start = re.sub(r"\d+", "0", prose), len(text) - len(prose)
    for loop in loops(masked) if masked != prose else ():
        is_endless = loop.end >= len(masked) - 2 and loop.repeats >= DRIFTING_REPEATS[0]
        if is_endless and len(_PLAIN_WORD.findall(loop.unit)) >= 3:
            reason = f"{loop.unit[:60]!r} repeats {loop.repeats:.0f} times, with other numbers"
            yield Sign(reason, start + loop.start, loop.repeats >= DRIFTING_REPEATS[1])
    end = masked.encode(errors="replace")[-CIRCLE_BYTES:]
    has_ended = end[-16:] not in end[:-16]
    if (
        len(end) == CIRCLE_BYTES
        and not has_ended
        and len(zlib.compress(end, 9)) < CIRCLE_RATIO * CIRCLE_BYTES
    ):
        is_prose = len(_PLAIN_WORD.findall(end.decode(errors="ignore"))) >= 30
        yield Sign(
            f"it goes round in circles: …{text[-80:]!r}", max(start, len(text) - CIRCLE_BYTES), is_prose
        )


def _fresh_words(text: str) -> Iterator[Sign]:
    """Any language uses some words again and again. Salad in one script does not."""
    words = text.lower().split()[-2 * FRESH_WORDS :]
    if len(words) >= FRESH_WORDS and len(set(words)) > 0.96 * len(words):
        yield Sign(
            f"words with nothing to join them: …{text[-80:]!r}", len(text) - len(" ".join(words)), False
        )


def signs(text: str, prompt: str) -> Iterator[Sign]:
    """What the prompt asks for, or is like itself, is no sign."""
    for measure, asking in (
        (_salad, None),
        (_run_ons, _ASKS_FOR_NO_MARKS),
        (_stutters, _ASKS_FOR_A_SERIES),
        (_symbols, None),
        (_circles, _ASKS_FOR_A_SERIES),
        (_fresh_words, None),
    ):
        if found := list(measure(text)):
            is_asked_for = asking and asking.search(prompt[-300:])
            if not is_asked_for and not any(measure(prompt[-4000:])):
                yield from found
