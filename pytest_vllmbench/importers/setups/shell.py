"""Reading shell text into commands and words, without running any of it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from ...errors import InputError
from ...presets.variables import closing_brace

ALL_ARGUMENTS = "$@"
_VARIABLE = re.compile(r"\$[A-Za-z_]\w*")
_REDIRECT = re.compile(r"(\d?>>?&?|&>>?|<)[ \t]*(\"[^\"]*\"|[^\s;|&]*)")
_CONTINUATION = re.compile(r"\\[ \t]*(#[^\n]*)?\n")  # pasted text often has spaces after the backslash
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


@dataclass
class Command:
    """One simple command of a script."""

    words: list[str] = field(default_factory=list)
    spans: list[tuple[int, int]] = field(default_factory=list)  # where each word stands in the text


def assignment(word: str) -> tuple[str, str] | None:
    match = _ASSIGNMENT.fullmatch(word)
    return (match[1], match[2]) if match else None


class _Scanner:
    """Splits a script into commands, and runs none of them."""

    def __init__(
        self, text: str, expand: Callable[[str, dict[str, str]], str], unknown: Callable[[str], None]
    ) -> None:
        self.text, self.at, self._expand, self._unknown = text, 0, expand, unknown
        self.commands = [Command()]
        self.assigned: dict[str, str] = {}
        self.word: str | None = None
        self.start = 0

    def add(self, piece: str) -> None:
        self.word = (self.word or "") + piece

    def end_word(self) -> None:
        if self.word is not None:
            self.commands[-1].words.append(self.word)
            self.commands[-1].spans.append((self.start, self.at))
        self.word = None

    def end_command(self) -> None:
        self.end_word()
        words = [word for word in self.commands[-1].words if word != "export"]
        if all(pairs := [assignment(word) for word in words]):
            self.assigned |= dict(filter(None, pairs))
        self.commands.append(Command())

    def until(self, closing: str, start: int) -> int:
        if (end := self.text.find(closing, start)) < 0:
            raise InputError(
                f"a {closing} is never closed after {self.text[self.at : self.at + 30]!r}; close it"
            )
        return end

    def substitution(self) -> str:
        """$(...) or `...`: its output cannot be known, so it stays as written."""
        end, depth = self.at + 1, 1
        if self.text[self.at] == "`":
            end = self.until("`", end)
        while self.text[self.at] == "$" and depth:
            closing = self.until(")", end + 1)
            depth += self.text.count("(", end + 1, closing) - 1
            end = closing
        written, self.at = self.text[self.at : end + 1], end + 1
        if not re.match(r"`\s*#", written):  # `# a comment` between continued lines
            self._unknown(f"{written} would have to be run to be known")
            return written if written.startswith("$") else f"$({written[1:-1]})"
        return ""

    def dollar(self, quoted: bool) -> None:
        text = self.text
        if text.startswith(("$(", "`"), self.at):
            if written := self.substitution():
                self.add(written)
            return
        name = _VARIABLE.match(text, self.at)
        if text.startswith(("${@}", "$@"), self.at):
            self.at += 4 if text[self.at + 1] == "{" else 2
            self.add(ALL_ARGUMENTS)
            return
        end = (
            closing_brace(text, self.at + 2) + 1
            if text.startswith("${", self.at)
            else name.end()
            if name
            else self.at + 1
        )
        value, self.at = self._expand(text[self.at : end], self.assigned), end
        if quoted or assignment(self.word or "") or "$(" in value:
            self.add(value)
            return
        for piece in re.split(r"(\s+)", value):
            if piece.isspace():
                self.end_word()
            elif piece:
                self.add(piece)

    def double_quoted(self) -> None:
        self.at += 1
        self.add("")
        while (char := self.text[self.at : self.at + 1]) != '"':
            following = self.text[self.at + 1 : self.at + 2]
            if not char:
                raise InputError(
                    f'a " is never closed after {self.text[self.start : self.start + 30]!r}; close it'
                )
            if char in "$`":
                self.dollar(quoted=True)
            elif joined := _CONTINUATION.match(self.text, self.at):
                self.at = joined.end()
            else:
                escaped = char == "\\" and following != "" and following in '"\\$`'
                self.add(following if escaped else char)
                self.at += 1 + escaped
        self.at += 1

    def step(self) -> None:
        text, char = self.text, self.text[self.at]
        if self.word is None:
            self.start = self.at
        if joined := _CONTINUATION.match(text, self.at):
            self.at = joined.end()
        elif (self.word is None or char in "<>") and (redirect := _REDIRECT.match(text, self.at)):
            self.end_word()
            self.at = redirect.end()
        elif char == "#" and self.word is None:
            self.at = (text + "\n").index("\n", self.at)
        elif char == "\n" and re.match(r"\s*--\w", text[self.at : self.at + 200]):  # its backslash was lost
            self.end_word()
            self.at += 1
        elif char in ";&|\n" or char.isspace():
            self.end_command() if char in ";&|\n" else self.end_word()
            self.at += 1
        elif char == "'":
            end = self.until("'", self.at + 1)
            self.add(text[self.at + 1 : end])
            self.at = end + 1
        elif char == '"':
            self.double_quoted()
        elif char in "$`":
            self.dollar(quoted=False)
        else:
            self.at += char == "\\"
            self.add(text[self.at : self.at + 1])
            self.at += 1


def parse_script(
    text: str, expand: Callable[[str, dict[str, str]], str], unknown: Callable[[str], None]
) -> list[Command]:
    """`expand` gets a variable reference, and the variables that the script has set so far."""
    scanner = _Scanner(text, expand, unknown)
    while scanner.at < len(text):
        scanner.step()
    scanner.end_command()
    return [command for command in scanner.commands if command.words]
