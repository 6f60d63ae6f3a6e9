"""Every way through a script that leads to a server."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ...errors import InputError
from .interpreter import Interpreter
from .journey import Journey
from .scope import Scope

MOST_JOURNEYS, MOST_STEPS_IN_ALL = 600, 150_000


def _all_ways(
    text: str, scope: Scope, is_server: Callable[[Sequence[str]], bool], pasted: bool
) -> list[Journey]:
    journeys, pending, steps = list[Journey](), [list[bool]()], 0
    while pending and len(journeys) < MOST_JOURNEYS and steps < MOST_STEPS_IN_ALL:
        given = pending.pop(0)
        journey = Journey(is_server, list(given))
        Interpreter(replace(scope.copy(), files=dict(scope.files)), journey, pasted).run_script(text)
        journeys.append(journey)
        steps += journey.steps
        pending += [[*journey.choices[:at], True] for at in range(len(given), len(journey.choices))]
    for journey in journeys if pending else ():
        journey.puzzles.append("the script has too many ways that depend on its host for all to be followed")
    return journeys


def explore(
    text: str, scope: Scope, is_server: Callable[[Sequence[str]], bool], pasted: bool = False
) -> list[Journey]:
    """If it starts none as it is, such as for lack of a variable, then that variable may be set at launch."""
    try:
        for doubts_unset in (False, True):
            journeys = _all_ways(text, replace(scope, doubts_unset=doubts_unset), is_server, pasted)
            if started := [journey for journey in journeys if journey.starts]:
                return started
    except RecursionError:
        raise InputError("is nested too deeply; paste only the command that starts the server") from None
    return []


def parting_question(a: Journey, b: Journey) -> str:
    pairs = zip(a.questions, a.choices, b.choices, strict=False)
    return next((question for question, one, other in pairs if one != other), "")
