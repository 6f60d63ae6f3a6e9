"""Asking the Python of an image, or of a running container, what it has installed."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress

from docker.errors import DockerException
from docker.models.containers import Container

from .survey import LIMIT, Survey, probe_arguments, read_survey


def _pythons(program: str) -> list[str]:
    """Gives the names that a Python may have there. The probe hands over to the program's own."""
    if os.path.basename(program).startswith("python"):
        return [program]
    beside = [os.path.join(os.path.dirname(program), "python")] if "/" in program else []
    return [*beside, "python3", "python"]


def survey_image(
    create: Callable[[list[str]], Container], argv: Sequence[str], wanted: Sequence[str]
) -> Survey | None:
    """Surveys an image in a container of its own, which `create` makes for a command."""
    for python in _pythons(argv[0]):
        container = create([python, *probe_arguments(argv, wanted, may_switch=True)])
        try:
            with suppress(DockerException):  # it has no Python of that name
                container.start()
                container.wait(timeout=LIMIT)
                if survey := read_survey(container.logs(stderr=False)):
                    return survey
        finally:
            container.remove(force=True, v=True)
    return None


def survey_container(container: Container, argv: Sequence[str], python_path: str | None) -> Survey | None:
    env = {} if python_path is None else {"PYTHONPATH": python_path}
    for python in _pythons(argv[0]):
        command = [python, *probe_arguments(argv, (), may_switch=True)]
        with suppress(DockerException, OSError):
            done = container.exec_run(command, stderr=False, environment=env)
            if isinstance(done.output, bytes) and (survey := read_survey(done.output)):
                return survey
    return None
