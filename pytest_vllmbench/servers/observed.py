"""The part of an identity that no preset states: the live command line, the packages, and what the log says."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..presets.flags import as_text, flatten
from ..presets.schema import Preset
from ..records.identity import BACKEND, CONFIG, LIVE, SEEN, SHELL, WARNING, Identity, Part
from ..records.raw import Engine, digest
from ..redact import scrub_data
from . import bootlog, engine_config
from .checkout import source_identity
from .connection import Connection, Owned
from .finding import locate
from .installation import survey_identity
from .live import NEVER_COMPARED, LiveSetup, switches, tuning_env
from .survey import survey_here

_OURS = (*NEVER_COMPARED, "master-addr", "master-port", "nnodes")
_VOLATILE = re.compile(r"(?i)[-_.](port|id|log|log.?file|dir)$")  # a launcher may choose these anew each time


def log_identity(log: str) -> Identity:
    identity = {CONFIG + key: value for key, value in engine_config.read(log).items()}
    identity |= {BACKEND + kind: name for kind, name in bootlog.backends(log).items()}
    return identity | {WARNING + digest(gist, 8): text for gist, text in bootlog.warnings(log).items()}


def live_flags(preset: Preset, flags: Mapping[str, Any], port: int) -> Identity:
    """Gives what a launcher has made of the preset's flags."""
    given = {name: as_text(value) for name, value in flatten(preset.server).items()}
    live = {name: as_text(value).replace(str(port), "{port}") for name, value in flatten(flags).items()}
    if not preset.launch.pass_flags:
        given = {}
    changed = {name: value for name, value in live.items() if given.get(name) != value}
    changed |= {name: "not given" for name in given if name not in live and given[name] != "false"}
    return {
        LIVE + name: value for name, value in changed.items() if not (name in _OURS or _VOLATILE.search(name))
    }


def live_variables(preset: Preset, live: Mapping[str, str], given: Mapping[str, str]) -> Identity:
    """Gives the switches that the `env.` keys lack, which hold those that we know among the `given` ones."""
    known = tuning_env(given, list(preset.env))
    identity = {}
    for name, value in switches(live, preset.env).items():
        if known.get(name) != value and not _VOLATILE.search(name):
            is_the_shells = given.get(name) == value and not preset.launch.url
            identity[SHELL + name if is_the_shells else f"{LIVE}env.{name}"] = value
    return identity


def _joined(parts: Mapping[Part, Identity | None], engine: Engine) -> Identity:
    """Joins the parts, and notes which were seen. None stands for one that could not be."""
    seen = {part: found for part, found in parts.items() if found is not None}
    if engine != "vllm":  # it has no packages to miss
        seen[Part.PACKAGES] = {}
    identity = {key: value for found in seen.values() for key, value in found.items()}
    return {**scrub_data(identity), SEEN: " ".join(part for part in Part if part in seen)}


def of_launched(preset: Preset, launched: Owned, connection: Connection) -> Identity:
    """Raises if the server does not run its patches."""
    installation = launched.installation
    serving = locate(launched.port)
    env = installation.unpatched(serving.env, launched.env) if serving and serving.env else None
    command = live_flags(preset, serving.flags, launched.port) if serving else None
    if serving and command is not None and not preset.launch.image and not serving.is_plainly_ours:
        # Its launcher has handed over to a container or to another user.
        command |= {f"{LIVE}image": serving.container["Image"]} if serving.container else {}
        survey = None
    else:
        survey = launched.survey(serving.process.argv if serving else None, env or {})
    installation.require_patched(survey)
    is_checkout = "source.commit" in launched.identity()
    log = connection.read_log()
    parts = {
        Part.PACKAGES: survey_identity(survey, is_checkout) if survey else None,
        Part.COMMAND: command,
        Part.VARIABLES: live_variables(preset, env, launched.env) if env else None,
        Part.FILES: installation.files,
        Part.LOG: log_identity(log) if log else None,
    }
    return _joined(parts, connection.engine)


def of_attached(preset: Preset, setup: LiveSetup, engine: Engine) -> Identity:
    """Its whole command line stands under the `server.` keys, and it has no launcher of ours."""
    survey = (
        survey_here(setup.argv, setup.env, Path(f"/proc/{setup.pid}/cwd"))
        if setup.argv and setup.env
        else None
    )
    source = source_identity(survey.package if survey else None)
    parts: dict[Part, Identity | None] = {
        Part.PACKAGES: survey_identity(survey, bool(source)) if survey else None,
        Part.COMMAND: {} if setup.whole else None,
        Part.VARIABLES: live_variables(preset, setup.env, setup.env) if setup.env else None,
        Part.FILES: {},
    }
    return source | _joined(parts, engine)
