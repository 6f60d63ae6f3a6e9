"""Errors that are shown as a message, without a traceback.

VllmbenchError
├── InputError          a preset, option or stored file cannot be used
├── ServerError         the server did not start, or refused a call
│   └── ServerLost      it died or hung after a good start
├── InvalidMeasurement  the number cannot be trusted
├── NotMeasured         a test read a metric that is absent
└── NotApplicable       this server cannot run the test, so it is skipped
"""

from collections.abc import Iterable
from difflib import get_close_matches


class VllmbenchError(Exception):
    pass


class InputError(VllmbenchError):
    pass


class ServerError(VllmbenchError):
    pass


class ServerLost(ServerError):
    pass


class InvalidMeasurement(VllmbenchError):
    pass


class NotMeasured(VllmbenchError, AttributeError):
    pass


class NotApplicable(VllmbenchError):
    pass


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of an "unknown name" message: the nearest name, or else the choices."""
    names = sorted(known)
    if near := get_close_matches(name, names, n=1, cutoff=0.5):
        return f"did you mean '{near[0]}'?"
    return f"choose from {', '.join(names[:24])}" if names else "there are none"
