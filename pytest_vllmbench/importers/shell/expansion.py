"""From a word as it is written to the words that a command gets."""

import fnmatch
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ...errors import InputError
from ...files import MIB
from ...redact import is_secret_name
from .. import marks
from .arithmetic import ASSIGNS, calculate
from .scope import Scope, Value
from .syntax import Word

_PARAMETER = re.compile(r"([#!]?)([A-Za-z_]\w*|\d+|[@*#?$!-])(?:\[([^\]]*)\])?(.*)", re.DOTALL)
_SIMPLE = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?$!-])")
_ANSI = re.compile(r"\$'((?:[^'\\]|\\.)*)'", re.DOTALL)
_ANSI_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\", "'": "'", '"': '"'}
_BRACES = re.compile(r"\{[^{}]*(,|\.\.)[^{}]*\}")
_NOT_AS_IN_PYTHON = re.compile(r"\\[\w<>]|\(\?|\[\[|\[[^\]]*(\\|\[)|[*+?}][+?]")


class Piece(NamedTuple):
    """A part of a word. None for its text ends one word, and starts the next."""

    text: str | None
    quoted: bool = False
    literal: bool = False  # it was written there, and so is never split


def _closing(text: str, at: int) -> int:
    """The end of the ${ that is open at `at`."""
    depth, quote = 1, ""
    while at < len(text):
        char = text[at]
        if char == "\\" and quote != "'":
            at += 1
        elif char in "'\"" and quote in ("", char):
            quote = "" if quote else char
        elif not quote and (depth := depth + text.startswith("${", at) - (char == "}")) == 0:
            return at
        at += 1
    raise InputError(f"a ${{ or a quote is never closed in {marks.shown(text)[:60]!r}; close it")


def _joined(pieces: list[Piece]) -> str:
    return "".join(" " if piece.text is None else piece.text for piece in pieces)


class Expander:
    """`capture` gives what a script would print."""

    def __init__(self, scope: Scope, capture: Callable[[str], str]) -> None:
        self._scope, self._capture = scope, capture
        self._word = Word("")

    def _pieces(self, text: str, quoted: bool = False, heredoc: bool = False) -> list[Piece]:
        found, at, opened = list[Piece](), 0, None
        while at < len(text):
            char, following, inside = text[at], text[at + 1 : at + 2], quoted or opened is not None
            if char == "\\" and following and (not inside or following in "$`\\\n" + '"' * (not heredoc)):
                found += [Piece(following, True)] * (following != "\n")
                at += 2
            elif char == '"' and not heredoc:
                if opened is not None and not re.fullmatch(r"\$@|\$\{(@|\w+\[@\])[^}]*\}", text[opened:at]):
                    found.append(Piece("", True))  # "" is a word, and "$@" of nothing is none
                opened, at = at + 1 if opened is None else None, at + 1
            elif char == "'" and not inside:
                end = text.find("'", at + 1) % (len(text) + 1)
                found.append(Piece(text[at + 1 : end], True))
                at = end + 1
            elif char in "$`" or (char in "<>" and following == "(" and not inside):
                pieces, at = self._dollar(text, at, inside)
                found += pieces
            else:
                found.append(Piece(char, inside, literal=True))
                at += 1
        if sum(len(piece.text or "") for piece in found) > MIB:
            raise InputError("a value grows past 1 MiB; paste only the command that starts the server")
        return found

    def _dollar(self, text: str, at: int, quoted: bool) -> tuple[list[Piece], int]:
        if inner := next(
            (found for found in self._word.substitutions if found and text.startswith(found, at)), None
        ):
            return [Piece(self._substituted(inner), quoted)], at + len(inner)
        if text.startswith(("$(", "`", "$["), at):
            return [Piece(marks.unknown(text[at:]), quoted)], len(text)
        if text.startswith("${", at):
            end = _closing(text, at + 2)
            return self._parameter(text[at + 2 : end], quoted), end + 1
        if simple := _SIMPLE.match(text, at):
            return self._parameter(simple[1], quoted), simple.end()
        if not quoted and (ansi := _ANSI.match(text, at)):
            plain = re.sub(r"\\(.)", lambda e: _ANSI_ESCAPES.get(e[1]) or marks.unknown(ansi[0]), ansi[1])
            return [Piece(plain, True)], ansi.end()
        return [] if text.startswith('$"', at) and not quoted else [Piece(text[at], quoted, True)], at + 1

    def _substituted(self, text: str) -> str:
        if text.startswith("$(("):
            found = self.number(text[3:-2], unset=None)
            return marks.unknown(text) if found is None else str(found)
        if text[0] in "<>":
            return marks.unknown(text)
        output = self._capture(text[1:-1].removeprefix("(" if text[0] == "$" else ""))
        return (
            marks.unknown(f"{text[:50]}, which would have to be run")
            if marks.reasons(output)
            else output.rstrip("\n")
        )

    def number(self, text: str, unset: str | None = "") -> int | None:
        """Works out a sum. With `unset` None, one that rests on a variable with no value is unknown."""
        scope = self._scope

        def known(given: str) -> str | None:
            return scope.known(given) if unset == "" else marks.resolved(given, scope.outer, None) or None

        for name in re.findall(r"[A-Za-z_]\w*", text) if ASSIGNS.search(text) else ():
            scope.set(name, marks.unknown(f"(({text}))"))
        plain = known(_joined(self._pieces(text, True)))
        if plain is None:
            return None
        return calculate(plain, lambda name: known(_first(scope.get(name)) or ""))

    def _parameter(self, body: str, quoted: bool) -> list[Piece]:
        scope, puzzle = self._scope, [Piece(marks.unknown(f"${{{body}}}"), quoted)]
        if not (parts := _PARAMETER.fullmatch(body)):
            return puzzle
        prefix, name, index, rest = parts.groups()
        if prefix == "!" and (
            index or not (name := scope.known(_first(scope.get(name)) or "") or "").isidentifier()
        ):
            return puzzle
        value, spread = scope.get(name), index if index in ("@", "*") else name if name in "@*" else ""
        if prefix == "#" and value is None and name.isidentifier() and name not in scope.variables:
            return puzzle
        if isinstance(value, str) and index is not None:
            value = [value]
        if spread:
            value = value or []
        elif isinstance(value, list):
            place = self.number(index or "0")
            if place is None or any(map(marks.reasons, value)):  # an unknown may be any number of words
                return puzzle
            value = value[place] if -len(value) <= place < len(value) else None
        if prefix == "#":
            items = [value or ""] if not isinstance(value, list) else value
            known = [marks.resolved(item, scope.outer, None) for item in items]
            return puzzle if None in known else [Piece(str(len(known if spread else known[0] or "")), quoted)]
        if default := re.fullmatch(r"(:?)([-+=?])(.*)", rest, re.DOTALL):
            chosen = self._with_default(name, value, default, quoted)
            if isinstance(chosen, tuple):
                return list(chosen)
            value = chosen
        elif rest:
            changed = self._changed(
                [scope.script, *scope.arguments] if name in "@*" and rest[0] == ":" else value, rest
            )
            if changed is None:
                return puzzle
            value = changed
        if value is None:
            is_ours = name in scope.variables or not name.isidentifier()
            value = (
                (
                    marks.unknown(f"the script's argument {name}")
                    if name.isdigit() and scope.doubts_unset
                    else ""
                )
                if is_ours
                else marks.reference(name)
            )
        return self._spread(value, spread, quoted)

    def _spread(self, value: Value, spread: str, quoted: bool) -> list[Piece]:
        if isinstance(value, str):
            return [Piece(value, quoted)]
        if spread == "*" and quoted:
            return [Piece(self._separators[:1].join(value), True)]
        return [piece for item in value for piece in (Piece(None), Piece(item, quoted))][1:]

    def _with_default(
        self, name: str, value: Value | None, form: re.Match[str], quoted: bool
    ) -> Value | tuple[Piece, ...] | None:
        """The value, or the pieces that stand in for it."""
        scope, (colon, sign, other) = self._scope, form.groups()
        text = " ".join(value) if isinstance(value, list) else value or ""
        if value is None and is_secret_name(name) and name not in scope.variables and sign == "-":
            return marks.reference(name, optional=not other)
        if sign == "?":
            return value
        if (known := scope.known(text)) is None and not re.sub(r"\ue000.*?\ue001|\ue002.*?\ue003", "", text):
            return (
                text
                if sign != "+" and not marks.references(text)
                else marks.unknown(f"whether {name} is empty")
            )
        is_there = known != "" if colon else value not in (None, [])
        if is_there != (sign == "+"):
            return "" if sign == "+" and value != [] else value
        pieces = [piece._replace(literal=False) for piece in self._pieces(other, quoted)]
        if sign != "=":
            return tuple(pieces)
        scope.set(name, _joined(pieces))
        return _joined(pieces)

    def _changed(self, value: Value | None, rest: str) -> Value | None:
        """After an operator such as %, / or ^^. None if that cannot be told."""
        if rest[0] == ":":
            bounds = [self.number(part or "0") for part in rest[1:].split(":")]
            whole = value if isinstance(value, list) else self._scope.known(value or "")
            start, length = [*bounds, MIB][:2]
            if (
                whole is None
                or start is None
                or length is None
                or min(start, length) < 0
                or marks.reasons(str("".join(whole)))
            ):
                return None
            return whole[start : start + length]
        if isinstance(value, list):
            items = [self._changed(item, rest) for item in value]
            return None if None in items else list(map(str, items))
        text = None if value is None or marks.ANY.search(value) else value
        if text is None or rest in ("^^", ",,"):
            return text and (text.upper() if rest == "^^" else text.lower())
        form = re.fullmatch(
            r"(##?|%%?)(.*)|(//?)((?:\\.|[^/\\#%])(?:\\.|[^/\\])*)(?:/([^&]*))?", rest, re.DOTALL
        )
        if not form or len(text) > 500 or (matches := self._matcher(form[2] or form[4] or "")) is None:
            return None
        if form[3]:
            return "".join(_replaced(text, matches, _joined(self._pieces(form[5] or "")), form[3] == "//"))
        cuts = range(len(text) + 1) if form[1] in ("#", "%%") else range(len(text), -1, -1)
        if form[1][0] == "#":
            return next((text[cut:] for cut in cuts if matches(text[:cut])), text)
        return next((text[:cut] for cut in cuts if matches(text[cut:])), text)

    def _matcher(self, written: str) -> Callable[[str], bool] | None:
        pieces = self._pieces(written)
        if "(" in "".join(piece.text or "" for piece in pieces if not piece.quoted) or "[:" in written:
            return None
        escaped = (
            re.sub(r"[*?[]", r"[\g<0>]", p.text or "") if p.quoted else (p.text or " ") * (p.text != "")
            for p in pieces
        )
        pattern = self._scope.known("".join(escaped).replace("[^", "[!"))
        return None if pattern is None else lambda text: fnmatch.fnmatchcase(text, pattern)

    @property
    def _separators(self) -> str:
        given = self._scope.variables.get("IFS")
        return given if isinstance(given, str) else " \t\n"

    def _start(self, word: Word) -> list[Piece]:
        self._word = word
        if word.text == "~" or word.text.startswith("~/"):
            return [
                Piece(_first(self._scope.get("HOME")) or marks.reference("HOME"), True),
                *self._pieces(word.text[1:]),
            ]
        return self._pieces(word.text)

    def text(self, word: Word) -> str:
        """As in an assignment: one text, never split."""
        return _joined(self._start(word))

    def heredoc(self, word: Word) -> str:
        self._word = word
        return _joined(self._pieces(word.text, quoted=True, heredoc=True))

    def matches(self, text: str, pattern: Word) -> bool | None:
        self._word = pattern
        known, matcher = self._scope.known(text), self._matcher(pattern.text)
        return True if pattern.text == "*" else None if known is None or matcher is None else matcher(known)

    def searches(self, text: str | None, pattern: Word) -> bool | None:
        """Answers `=~`. None where Python's regular expressions may mean something else than the shell's."""
        expression = ""
        unquoted = ""
        for piece in self._start(pattern):
            part = self._scope.known(piece.text or "")
            if part is None:
                return None
            expression += re.escape(part) if piece.quoted else part
            unquoted += "_" if piece.quoted else part
        if text is None or _NOT_AS_IN_PYTHON.search(unquoted):
            return None
        try:
            return bool(re.search(expression, text))
        except re.error:
            return None

    def fields(self, word: Word) -> list[str]:
        pieces, separators = self._start(word), self._separators
        bare = "".join(piece.text or " " if piece.literal and not piece.quoted else "_" for piece in pieces)
        if _BRACES.search(bare) or ("*" in bare and ("/" in bare or bare[0] == "*")):
            return [marks.unknown(f"{word.text}, which the shell would expand")]
        found: list[str | None] = [None]
        for text, quoted, literal in pieces:
            if text is None:
                found.append(None)
            elif quoted or literal or not separators:
                found[-1] = (found[-1] or "") + text if text or quoted else found[-1]
            elif separators.strip() and set(text) & set(separators):
                return [marks.unknown(f"{word.text}, split by IFS")]
            else:
                first, *others = re.split(f"[{re.escape(separators)}]+", text)
                found[-1] = (found[-1] or "") + first if first else found[-1]
                found += [other or None for other in others]
        return [one for one in found if one is not None]


def _first(value: Value | None) -> str | None:
    return next(iter(value), None) if isinstance(value, list) else value


def _replaced(text: str, matches: Callable[[str], bool], new: str, every: bool) -> Iterator[str]:
    at = 0
    while at < len(text):
        end = next((end for end in range(len(text), at, -1) if matches(text[at:end])), None)
        yield new if end else text[at]
        at = end or at + 1
        if end and not every:
            yield text[at:]
            return
