"""The tests of `[`, `test` and `[[`. None is the answer that cannot be known."""

import operator
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from tree_sitter import Node

from .. import marks
from .expansion import Expander
from .scope import Scope
from .syntax import Word, text_of, word_of, words_of

Status = bool | None
_NUMBERS = {"-eq": operator.eq, "-ne": operator.ne, "-lt": operator.lt, "-le": operator.le, "-gt": operator.gt, "-ge": operator.ge}  # fmt: skip
_FILES = {"-e": os.path.exists, "-r": os.path.exists, "-f": os.path.isfile, "-d": os.path.isdir}
_BINARY = ("=", "==", "!=", "=~", "<", ">", *_NUMBERS)
_EXPRESSIONS = ("binary_expression", "unary_expression", "parenthesized_expression")


def negated(status: Status) -> Status:
    return None if status is None else not status


def _atoms(nodes: Sequence[Node]) -> Iterator[Node]:
    """The grammar's own nesting does not follow the shell's precedence."""
    for node in nodes:
        yield from _atoms(node.children) if node.type in _EXPRESSIONS else [node]


def words_in_test(node: Node) -> list[Word]:
    words, pending = list[Word](), list[Node]()
    for atom in _atoms(node.children[1:-1]):
        if atom.type in ("(", ")", "&&", "||"):
            words, pending = [*words, *words_of(pending), word_of(atom)], []
        else:
            pending.append(atom)
    return [*words, *words_of(pending)]


class Test:
    """In `[`, the words are expanded first. In `[[`, each is expanded as it is needed."""

    def __init__(self, scope: Scope, expander: Expander, words: Sequence[Word | str]) -> None:
        self._scope, self._expander, self._words = scope, expander, list(words)

    @classmethod
    def of(cls, node: Node, scope: Scope, expander: Expander) -> "Test":
        words = words_in_test(node)
        if text_of(node).startswith("[["):
            return cls(scope, expander, words)
        return cls(scope, expander, [field for word in words for field in expander.fields(word)])

    def _sign(self, at: int = 0) -> str:
        word = self._words[at] if at < len(self._words) else ""
        return word if isinstance(word, str) else word.text

    def _next(self) -> str:
        word = self._words.pop(0)
        return word if isinstance(word, str) else self._expander.text(word)

    def outcome(self) -> Status:
        try:
            found = self._chain(0) if self._words else False
        except IndexError:
            return None
        return None if self._words else found

    def _chain(self, level: int) -> Status:
        """Level 0 joins by "or", and level 1 by "and"."""
        signs, decisive = [(("-o", "||"), True), (("-a", "&&"), False)][level]
        parts = [self._one() if level else self._chain(1)]
        while self._sign() in signs:
            self._words.pop(0)
            parts.append(self._one() if level else self._chain(1))
        return decisive if decisive in parts else None if None in parts else not decisive

    def _one(self) -> Status:
        sign = self._sign()
        if self._sign(1) in _BINARY and len(self._words) > 2:
            return self._binary(self._next(), self._next())
        if sign in ("!", "(") and len(self._words) > 1:
            self._words.pop(0)
            if sign == "!":
                return negated(self._one())
            found = self._chain(0)
            self._words.pop(0)
            return found
        if re.fullmatch("-[a-zA-Z]", sign) and len(self._words) > 1:
            return self._unary(self._next(), self._next())
        return self._unary("-n", self._next())

    def _unary(self, sign: str, text: str) -> Status:
        scope, known = self._scope, self._scope.known(text)
        if sign in ("-n", "-z"):
            return None if known is None else bool(known) == (sign == "-n")
        if sign in _FILES and scope.path(text) in scope.files:
            return sign != "-d"
        path = marks.resolved(scope.path(text), scope.outer, None)
        # What is outside the script's folder may be otherwise on the host where it really runs.
        if sign in _FILES and known == "":
            return False
        if sign in _FILES and scope.home and path and Path(path).is_relative_to(scope.home):
            # If the script gives up without it, such as without its model, then it is there at launch.
            return _FILES[sign](path) or (None if scope.doubts_unset else False)
        return None

    def _binary(self, given: str, sign: str) -> Status:
        written = self._words[0]
        if isinstance(written, Word) and sign in ("=", "==", "!="):
            self._words.pop(0)
            found = self._expander.matches(given, written)
            return negated(found) if sign == "!=" else found
        if isinstance(written, Word) and sign == "=~":
            self._words.pop(0)
            found = self._expander.searches(self._scope.known(given), written)
            self._scope.set("BASH_REMATCH", [marks.unknown("BASH_REMATCH")])
            return found
        left, right = self._scope.known(given), self._scope.known(self._next())
        if left is None or right is None:
            return None
        if sign in _NUMBERS:
            whole = all(re.fullmatch(r"0|-?[1-9]\d{0,17}", side) for side in (left, right))
            return bool(_NUMBERS[sign](int(left), int(right))) if whole else None
        return (left == right) != (sign == "!=") if sign in ("=", "==", "!=") else None
