"""What would stop a preset from booting here, found without booting it."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import httpx

from ..client.control import Control
from ..errors import ServerError, VllmbenchError
from ..host.allocation import candidate_gpus, memory_share
from ..host.readiness import short_of_memory
from ..presets.library import require_model, with_variables
from ..presets.lint import broken_rules
from ..presets.schema import Preset
from .connection import endpoint_of
from .container_spec import hub_cache, mounts
from .environment import environment_path
from .identity import hub_folder
from .process import free_port

LEAST_DISK_GB = 2
AMPLE_DISK_GB = 30
Result = tuple[str, str]  # ok, warn or FAIL; and what was seen


def gpus(preset: Preset) -> Result:
    hardware, needed, found = preset.hardware, preset.gpus_needed, candidate_gpus(preset)
    if needed == 0:
        return "ok", "none is needed"
    if len(found) < needed:
        return (
            "FAIL",
            f"it needs {needed}, and {len(found)} can be used here; for a CPU server set hardware.gpus: 0",
        )
    # Cards report a little under their nominal size.
    fitting = [
        s for s in found if (s.gpu.memory_mib or float("inf")) >= (hardware.memory_gb or 0) * 1024 * 0.9
    ]
    fitting = [s for s in fitting if (hardware.gpu or "").lower() in s.gpu.name.lower()]
    if len(fitting) < needed:
        wanted = f"{hardware.gpu or 'GPU'} with {hardware.memory_gb or 'any'} GB"
        return "FAIL", f"it needs {needed} x {wanted}; here: {', '.join(sensor.gpu.name for sensor in found)}"
    return "ok", f"{needed} of {len(fitting)} x {fitting[0].gpu.name}"


def _memory(preset: Preset) -> Result:
    sensors = [sensor for sensor in candidate_gpus(preset) if sensor.gpu.memory_mib]
    short = [found for sensor in sensors if (found := short_of_memory([sensor], memory_share(preset)))]
    if short and len(sensors) - len(short) < preset.gpus_needed:
        return "warn" if preset.before else "FAIL", short[0]
    return (
        ("ok", "enough is free")
        if sensors
        else ("warn" if preset.gpus_needed else "ok", "no GPU reports its memory")
    )


def _launcher(preset: Preset, root: Path) -> Result:
    launch = preset.launch
    if launch.image:
        from .container_engine import connect, has_image

        with closing(connect()) as client:
            present = has_image(client, launch.image)
        sources = [volume.partition(":")[0] for volume in mounts(preset, root)]
        if missing := [
            s for s in sources if s.startswith("/") and s != str(hub_cache()) and not os.path.exists(s)
        ]:
            return "FAIL", f"launch.volumes: {missing[0]} does not exist"
        return (
            ("ok", f"the engine has {launch.image}")
            if present
            else ("warn", f"the engine answers; {launch.image} will be pulled")
        )
    if launch.requirements:
        built = (environment_path(launch).parent / "ready").exists()
        return (
            ("ok", "its environment is built")
            if built
            else ("warn", "its environment will be built on the first run")
        )
    name = os.path.expanduser(preset.program[0])
    program = shutil.which(str(root / name) if "/" in name else name)
    return (
        ("ok", program)
        if program
        else ("FAIL", f"'{name}' is not found; install it, or use launch.requirements")
    )


def _model(preset: Preset, root: Path) -> Result:
    model = preset.model or ""
    if not model or (root / os.path.expanduser(model)).exists():
        return "ok", model or "the launcher chooses it"
    if model.startswith(("/", ".", "~")):
        mounted = any(
            Path(model).is_relative_to(volume.split(":")[1])
            for volume in preset.launch.volumes
            if ":" in volume
        )
        return (
            ("warn", f"{model} is inside a mount, and was not checked")
            if mounted
            else ("FAIL", f"{model} does not exist")
        )
    if any(hub_folder(model).glob("snapshots/*")):
        return "ok", f"{model} is in the hub's cache"
    if (os.environ | preset.env).get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        return "FAIL", f"{model} is not in the hub's cache, and HF_HUB_OFFLINE is set; download it first"
    token = preset.env.get("HF_TOKEN") or os.environ.get("HF_TOKEN")
    url = f"{os.environ.get('HF_ENDPOINT', 'https://huggingface.co')}/{model}/resolve/{preset.server.get('revision', 'main')}/config.json"
    try:
        status = httpx.head(
            url, headers={"authorization": f"Bearer {token}"} if token else {}, timeout=10
        ).status_code
    except httpx.HTTPError:
        return "warn", f"{model} is not cached, and the hub does not answer"
    if status in (401, 403, 404):
        return (
            "FAIL",
            f"the hub answers {status} for {model}: check its name and revision, or export HF_TOKEN if it is gated",
        )
    return "warn", f"{model} will be downloaded"


def _disk(root: Path) -> Result:
    cache = next(folder for folder in (hub_cache(), *hub_cache().parents) if folder.exists())
    free = min(shutil.disk_usage(folder).free for folder in (root, cache)) / 1e9
    return "FAIL" if free < LEAST_DISK_GB else "warn" if free < AMPLE_DISK_GB else "ok", f"{free:.0f} GB free"


def _url(preset: Preset) -> Result:
    with closing(Control(endpoint_of(preset, preset.launch.url or ""))) as control:
        return (
            "ok",
            f"it takes our key, and serves {', '.join(str(model['id']) for model in control.models()[:5])}",
        )


def _rules(preset: Preset) -> Result:
    require_model(preset)
    if broken := broken_rules(preset):
        raise ServerError("; ".join(broken))
    return "ok", "its variables and keys are set, and its env rules hold"


def checks(written: Preset, root: Path) -> Iterator[tuple[str, str, str]]:
    """Rows of a status, what was checked, and what was seen."""
    try:
        preset = with_variables(written, os.environ)
    except VllmbenchError as error:
        yield "FAIL", "settings", str(error)
        return
    steps: dict[str, Callable[[], Result]] = {"settings": lambda: _rules(preset)}
    if preset.launch.url:
        steps["server"] = lambda: _url(preset)
    else:
        steps |= {
            "GPUs": lambda: gpus(preset),
            "memory": lambda: _memory(preset),
            "launcher": lambda: _launcher(preset, root),
            "model": lambda: _model(preset, root),
            "port": lambda: ("ok", f"loopback has free ports, such as {free_port()}"),
        }
    for name, step in (steps | {"disk": lambda: _disk(root)}).items():
        try:
            status, seen = step()
        except (VllmbenchError, OSError) as error:
            status, seen = "FAIL", str(error)
        yield status, name, seen
