"""One way through a script: the choices that it made where it could not know, and what it started."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ...errors import InputError
from .. import marks

MOST_STEPS = 20_000


@dataclass
class Start:
    """A command that starts a server."""

    words: list[str]
    env: dict[str, str]
    folder: str
    files: dict[str, str]
    place: tuple[int, int] | None  # in the script itself, where its own arguments are still at hand


@dataclass
class Journey:
    """It makes the `choices` that it is given, and takes "no" for each one after them."""

    is_server: Callable[[Sequence[str]], bool]
    choices: list[bool] = field(default_factory=list)
    questions: list[str] = field(default_factory=list)
    starts: list[Start] = field(default_factory=list)
    others: list[str] = field(default_factory=list)  # commands before the server that may bear on it
    puzzles: list[str] = field(default_factory=list)  # what could not be followed
    steps: int = 0

    def decide(self, question: str) -> bool:
        if self.starts:  # nothing later can change that server
            return False
        self.questions.append(" ".join(question.split())[:80])
        self.choices += [False] * (len(self.questions) - len(self.choices))
        return self.choices[len(self.questions) - 1]

    def puzzled(self, what: str) -> None:
        if not self.starts:
            self.puzzles.append(marks.shown(what))

    def step(self) -> None:
        self.steps += 1
        if self.steps > MOST_STEPS:
            raise InputError(f"runs past {MOST_STEPS} commands; paste only the one that starts the server")


class Leave(Exception):
    """`exit`, `return`, `break` or `continue` on its way out."""

    def __init__(self, kind: str, status: bool | None = True) -> None:
        self.kind, self.status = kind, status
