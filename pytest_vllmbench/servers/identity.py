"""What is under test, as flat text pairs. It is shown beside a verdict, and is never a baseline's key."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..presets.flags import as_text, flatten
from ..presets.schema import Preset
from ..records.identity import Identity
from ..records.raw import digest
from ..redact import is_secret_name, scrub_data
from . import bootlog
from .connection import Connection
from .live import LiveSetup, tuning_env
from .mounts import hub_cache
from .process import DATE_PIN
from .resources import Resources

_UNINFORMATIVE = re.compile(r"VLLM_NO_USAGE_STATS|VLLM_HOST_IP|\w+_VISIBLE_DEVICES|ZE_AFFINITY_MASK")


@dataclass(frozen=True)
class Started:
    """A server that is ready, and what its launcher knows about it."""

    connection: Connection
    setup: LiveSetup
    origin: Identity  # the image or the checkout, and what was seen of it
    facts: dict[str, float]  # boot times and KV capacity
    patched_files: dict[str, list[str]] = field(default_factory=dict)  # by the key of each patch
    foreign_graph: str = ""  # says so if it has loaded a graph that another setup compiled


def hub_folder(model: str) -> Path:
    return hub_cache() / f"models--{model.replace('/', '--')}"


def model_revision(model: str, revision: object, folder: Path) -> str | None:
    """A hub commit, or for local weights a digest of their names, sizes and first and last bytes."""
    path = folder / os.path.expanduser(model)
    with suppress(OSError):
        if path.exists():
            marks = []
            for file in sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]:
                with file.open("rb") as content:
                    size, head = file.stat().st_size, content.read(4096)
                    marks.append(
                        [file.name, size, head, os.pread(content.fileno(), 4096, max(0, size - 4096))]
                    )
            return f"files {digest(marks)}"
        return (hub_folder(model) / "refs" / str(revision or "main")).read_text().strip()
    return str(revision) if revision else None


def settings_identity(preset: Preset, flags: Mapping[str, Any], env: Mapping[str, str]) -> Identity:
    identity = {f"server.{flag}": as_text(value) for flag, value in flatten(flags).items()}
    for flag in ("host", "port", "model", "api-key", "hf-token"):
        identity.pop(f"server.{flag}", None)
    for name, value in tuning_env(env, list(preset.env)).items():
        if name not in preset.env and (name, value) == DATE_PIN:
            continue  # ours, which the first release did not set
        if not _UNINFORMATIVE.fullmatch(name) and not (is_secret_name(name) and len(value) > 1):
            identity[f"env.{name}"] = preset.env[name] if "{port}" in preset.env.get(name, "") else value
    if preset.launch.requirements:
        identity["requirements"] = " ".join(preset.launch.requirements)
    if preset.launch.requirements and preset.launch.overrides:
        identity["overrides"] = " ".join(preset.launch.overrides)
    if preset.launch.command:
        identity["command"] = " ".join(preset.launch.command)
    return dict(scrub_data(identity))


def asked_for(preset: Preset) -> Identity:
    """Gives the part of the identity that is known without a boot."""
    named = {"model": preset.model, "image": preset.launch.image}
    stated: Identity = scrub_data({key: value for key, value in named.items() if value})
    return stated | settings_identity(preset, preset.server, preset.env)


def identify(preset: Preset, started: Started, resources: Resources) -> tuple[Identity, dict[str, float]]:
    """The identity, and the boot's facts with what the server itself reports."""
    connection, flags, facts = started.connection, started.setup.flags, dict(started.facts)
    session = connection.session
    model, cache = connection.card.get("root") or session.model, session.scrape().cache_config
    if cache.get("kv_cache_size_tokens", "").isdigit():
        facts["kv_tokens"] = float(cache["kv_cache_size_tokens"])
    local = resources.machine is not None and resources.machine.facts["client"] == "local"
    found = {
        "engine": connection.engine,
        "version": connection.version,
        "model": model,
        "model.revision": local and model_revision(model, flags.get("revision"), resources.site.root),
        "context_limit": session.context_limit,
        "driver": next((sensor.gpu.driver for sensor in resources.gpus), None),
        "boot.kv_tokens": round(facts.get("kv_tokens", 0)),
        "boot.compile_cache": bootlog.compile_cache(connection.read_log()),
    }
    identity = scrub_data({key: str(value) for key, value in found.items() if value} | started.origin)
    identity |= session.description.as_identity()
    return identity | settings_identity(preset, flags, started.setup.env or {}), facts
