"""What would stop a preset from booting here. Each step asks the code that a run would."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import httpx

from ..errors import VllmbenchError
from ..files import require_writable
from ..host import devices, nvml, processes, readiness, visibility
from ..host.allocation import Choice, cards_for, described
from ..host.gpu import Sensor
from ..presets.patches import read_patches
from ..presets.schema import Host, Preset
from . import attach
from .cluster import other_nodes
from .deployment import ready_to_boot
from .environment import is_built
from .finding import find
from .identity import hub_folder
from .mounts import Mounts, hub_cache
from .node import Node
from .patch_check import check_patches
from .ports import free_port
from .process import find_program
from .resources import Resources, Site

LEAST_DISK_GB = 2
AMPLE_DISK_GB = 30
Result = tuple[str, str]  # ok, warn or FAIL; and what was seen
Row = tuple[str, str, str]  # the status, what was checked, and what was seen


def _why_no_gpu(preset: Preset) -> str:
    limits = visibility.restrictions(os.environ | preset.env)
    if devices.discover():
        return f"{next((name for name, words in limits.items() if not words), 'a variable')} hides every GPU"
    return "NVIDIA's driver is not loaded" if nvml.driver_not_loaded() else "no driver reports a GPU here"


def gpus(preset: Preset) -> Result:
    if preset.gpus_needed == 0:
        return "ok", "none is needed"
    choice = Choice.of(preset)
    unseen = [sensor.gpu.index for sensor in choice.candidates if isinstance(sensor, visibility.Unsensed)]
    if not choice.candidates or not devices.discover():
        return (
            "FAIL",
            f"it needs {preset.gpus_needed}, and {_why_no_gpu(preset)}; for a CPU server set hardware.gpus: 0",
        )
    if unseen:
        return "warn", f"no driver reports {', '.join(unseen)}, so it has no sensors"
    return "ok", f"it would take {', '.join(str(sensor.gpu) for sensor in choice.best())}"


def _unless_before(preset: Preset, problem: str) -> Result:
    return ("warn", f"{problem} (unless `before` changes that)") if preset.before else ("FAIL", problem)


def _memory(preset: Preset) -> Result:
    choice = Choice.of(preset)
    if problem := choice.first_shortage():
        return _unless_before(preset, problem)
    if any(readiness.free_mib(sensor) is not None for sensor in choice.best()):
        return "ok", "enough is free"
    return "warn" if preset.gpus_needed else "ok", "no GPU reports its memory"


def _power(preset: Preset) -> Result:
    choice, below = Choice.of(preset), preset.hardware.cool_below_c
    if problem := next(filter(None, map(choice.over_power, choice.best())), ""):
        return _unless_before(preset, problem)
    if below and (warm := readiness.too_warm(choice.best(), below)):
        return "warn", f"{warm}, so the run would wait"
    return "ok", "within the preset's limits"


def _card(sensor: Sensor, server: set[int], names: Callable[[set[int]], list[str]]) -> Row:
    reading = sensor.read()
    others = set(reading.pids or ()) - server
    used = f", {reading.memory_mib:.0f} MiB in use" if reading.memory_mib is not None else ""
    busy = f", {reading.busy:.0%} busy" if reading.busy is not None else ""
    who = "its processes are not listed" if reading.pids is None else "no other process is on it"
    seen = f"{described(sensor)}{used}{busy}; {'it runs ' + ', '.join(names(others)) if others else who}"
    return "warn" if others else "ok", f"GPU {sensor.gpu.index}", seen


def _launcher(preset: Preset, root: Path) -> Result:
    launch = preset.launch
    if launch.image:
        from .container import find_image, rehearse
        from .container_engine import age, connect

        with closing(connect()) as client:
            mounts = Mounts(preset, root)
            if (image := find_image(client, preset)) is None:
                return "warn", f"the engine answers; {launch.image} will be pulled, so it could not be tried"
            if not rehearse(client, mounts, [sensor.gpu for sensor in Choice.of(preset).best()]):
                return (
                    "warn",
                    f"the engine starts {launch.image}, which has no shell to look for its GPU with",
                )
        again = "; it will be pulled again" * (launch.pull == "always")
        return "warn" if again else "ok", f"the engine has {launch.image}, {age(image)}, and starts it{again}"
    if launch.requirements:
        if is_built(launch, root):
            return "ok", "its environment is built"
        return "warn", "its environment will be built on the first run"
    return "ok", find_program(preset, os.environ | preset.env, root)


def _patches(preset: Preset, site: Site) -> Result:
    read_patches(preset, site.root)
    if preset.launch.requirements and not is_built(preset.launch, site.root):
        return "warn", "they will be tried once its environment is built"
    check_patches(preset, site)
    return "ok", "each applies"


def _in_the_hub(preset: Preset, model: str) -> Result:
    is_hidden = preset.launch.image and not (preset.launch.mount_caches or preset.launch.volumes)
    if any(hub_folder(model).glob("snapshots/*")) and not is_hidden:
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


def _model(preset: Preset, root: Path) -> Result:
    if not (model := preset.model):
        return "ok", "the launcher chooses it"
    path: Path | None = root / os.path.expanduser(model)
    if preset.launch.image and (mounts := Mounts(preset, root)).is_mounted(
        inside := mounts.preset.model or ""
    ):
        path = mounts.on_host(inside)
    if path is None:
        return "warn", f"{model} is inside a volume, and was not checked"
    if path.exists():
        return "ok", model
    return (
        ("FAIL", f"{path} does not exist")
        if model.startswith(("/", ".", "~"))
        else _in_the_hub(preset, model)
    )


def _disk(results: Path) -> Result:
    places = (
        next(p for p in (folder, *folder.parents) if p.exists())
        for folder in (require_writable(results), hub_cache())
    )
    free = min(shutil.disk_usage(folder).free for folder in places) / 1e9
    return "FAIL" if free < LEAST_DISK_GB else "warn" if free < AMPLE_DISK_GB else "ok", f"{free:.0f} GB free"


def _attempted(name: str, step: Callable[[], Result]) -> Row:
    try:
        status, seen = step()
    except (VllmbenchError, OSError) as error:
        status, seen = "FAIL", str(error)
    return status, name, seen


def _attached(preset: Preset, site: Site) -> Iterator[Row]:
    resources = Resources(preset.name, site, Path())
    with resources.cleanup:
        attach.reach(preset, resources)
        found, host = find(preset, resources.remote), resources.remote or processes
        try:
            connection = attach.connect(preset, found, resources)[0]
            yield "ok", "server", f"it takes our key, and serves {connection.card['id']}"
        except VllmbenchError as error:
            status, seen = _unless_before(preset, str(error))
            yield status, "server", seen
        yield from (("warn", "server", note) for note in resources.notes)
        yield from (
            _card(sensor, set(host.family(found.setup.pid or 0)), host.names) for sensor in found.gpus
        )


def _of_node(name: str, host: Host, preset: Preset, site: Site) -> Iterator[Row]:
    try:
        with closing(Node(name, host, None, site.say)) as node:
            rows = node.begin("check", preset, site.root)["rows"]
    except VllmbenchError as error:
        rows = [("FAIL", "ssh", str(error))]
    yield from ((status, f"{name}: {what}", seen) for status, what, seen in rows)


def _launched(preset: Preset, site: Site) -> Iterator[Row]:
    if preset.host in site.ssh:
        yield "FAIL", "host", f"it runs on {preset.host}; run this command there"
        return
    yield from of_this_host(preset, site)
    for name, host in {} if preset.uses_ray else other_nodes(preset, site).items():
        yield from _of_node(name, host, preset, site)


def of_this_host(preset: Preset, site: Site) -> Iterator[Row]:
    yield (first := _attempted("GPUs", lambda: gpus(preset)))
    yield from (
        _card(sensor, set(), processes.names) for sensor in (cards_for(preset) if preset.gpus_needed else ())
    )
    if first[0] != "FAIL":
        yield _attempted("memory", lambda: _memory(preset))
    if first[0] != "FAIL" and (preset.hardware.max_power_w or preset.hardware.cool_below_c):
        yield _attempted("power", lambda: _power(preset))
    yield _attempted("launcher", lambda: _launcher(preset, site.root))
    if preset.launch.patches:
        yield _attempted("patches", lambda: _patches(preset, site))
    yield _attempted("model", lambda: _model(preset, site.root))
    yield _attempted("port", lambda: ("ok", f"loopback has free ports, such as {free_port()}"))


def checks(written: Preset, site: Site, results: Path) -> Iterator[Row]:
    try:
        preset = ready_to_boot(written)
        other_nodes(preset, site)
    except VllmbenchError as error:
        yield "FAIL", "settings", str(error)
        return
    yield "ok", "settings", "its variables and keys are set, and its env rules hold"
    yield from _attached(preset, site) if preset.launch.url else _launched(preset, site)
    yield _attempted("disk", lambda: _disk(results))
