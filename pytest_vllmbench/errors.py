"""Errors that are shown as a message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

TOLD_BEFORE = " (the rest is under its first failure)"


class VllmbenchError(Exception):
    """The base of all our errors."""


class InputError(VllmbenchError):
    """A preset, option or stored file cannot be used."""


class ServerError(VllmbenchError):
    """The server did not start, or refused a call."""


class ServerLost(ServerError):
    """The server died or hung after a good start."""


class InvalidMeasurement(VllmbenchError):
    """The number cannot be trusted."""


class NotMeasured(VllmbenchError, AttributeError):
    """A test read a metric that is absent."""


class NotApplicable(VllmbenchError):
    """This server cannot run the test, so it is skipped."""


class Unused(NotApplicable):
    """The preset turns the test off, or it is for another kind of server. Nobody will miss it."""


class NoTime(NotApplicable):
    """The call would take longer than what is left of the budget."""


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of an "unknown name" message: the nearest name, or else the choices."""
    names = sorted(known)
    if near := get_close_matches(name, names, n=1, cutoff=0.5):
        return f"did you mean '{near[0]}'?"
    return f"choose from {', '.join(names[:24])}" if names else "there are none"
