"""What is under test, as flat text pairs. It is shown beside a verdict, and is never a baseline's key."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..presets.flags import as_text, flatten
from ..presets.schema import Preset
from ..records.raw import digest
from ..records.results import Identity
from ..redact import is_secret_name, scrub_data
from .container_spec import hub_cache
from .live import tuning_env

_UNINFORMATIVE = re.compile(r"VLLM_NO_USAGE_STATS|VLLM_HOST_IP|\w+_VISIBLE_DEVICES|ZE_AFFINITY_MASK")


def hub_folder(model: str) -> Path:
    return Path(os.environ.get("HF_HUB_CACHE") or hub_cache() / "hub") / f"models--{model.replace('/', '--')}"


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
        if not _UNINFORMATIVE.fullmatch(name) and not (is_secret_name(name) and len(value) > 1):
            identity[f"env.{name}"] = preset.env[name] if "{port}" in preset.env.get(name, "") else value
    if preset.launch.requirements:
        identity["requirements"] = " ".join(preset.launch.requirements)
    elif preset.launch.command:
        identity["command"] = " ".join(preset.launch.command)
    return dict(scrub_data(identity))
