"""The variables by which users say which GPUs a server may see.

Each variable of a maker picks among the GPUs that the one before allows. A container is given its GPUs by
UUID. A process gets numbers unless the user gave UUIDs, since many releases of vLLM die on a UUID.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..errors import InputError
from .gpu import Gpu, Reading, Sensor

_NVIDIA = ("NVIDIA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
# Each counts within what the one before it shows.
_VARIABLES = {
    "nvidia": _NVIDIA,
    "jetson": _NVIDIA,
    "amd": ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    "intel": ("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"),
}
NAMES = frozenset(name for names in _VARIABLES.values() for name in names)


@dataclass
class Unsensed:
    """A device that a variable names and no driver here reports, such as a MIG slice."""

    gpu: Gpu

    def read(self) -> Reading:
        return Reading()


def _listed(name: str, value: str) -> list[str] | None:
    """None if the value leaves every GPU visible."""
    if name == "ONEAPI_DEVICE_SELECTOR":
        if not re.search(r"\d", value):
            return None
        if not re.fullmatch(r"((level_zero|\*):\d+(,\d+)*;?)+", value):
            raise InputError(f"{name}: '{value}' is not understood; write it as level_zero:0,1")
        return re.findall(r"\d+", value)
    if name == "NVIDIA_VISIBLE_DEVICES" and value in ("all", "void", ""):
        return None
    words = (word.strip().removeprefix("nvidia.com/gpu=") for word in value.split(","))
    return [word for word in dict.fromkeys(words) if word not in ("", "-1", "none")]


def restrictions(env: Mapping[str, str], vendor: str | None = None) -> dict[str, list[str]]:
    """The variables of a vendor, or of any, that hide some GPU, with the GPUs that each names."""
    names = [name for name in (_VARIABLES[vendor] if vendor else sorted(NAMES)) if name in env]
    if vendor == "amd" and "HIP_VISIBLE_DEVICES" in names:  # it wins over CUDA's, which is its alias
        names = [name for name in names if name != "CUDA_VISIBLE_DEVICES"]
    return {name: words for name in names if (words := _listed(name, env[name])) is not None}


def maker_named(*envs: Mapping[str, str]) -> str | None:
    """Gives the maker whose own variable picks GPUs in the first of these that has one."""
    for env in envs:
        for maker in ("intel", "amd"):
            if any(words for name, words in restrictions(env, maker).items() if name not in _NVIDIA):
                return maker
        if any(restrictions(env, "nvidia").values()):
            return None
    return None


def inherited(env: Mapping[str, str], count: int) -> dict[str, str]:
    """Inside a container that sees `count` GPUs, NVIDIA_VISIBLE_DEVICES has done its work, by the host's numbers."""
    given = restrictions(env, "nvidia").get(_NVIDIA[0])
    is_spent = given is not None and len(given) >= count
    return {name: value for name, value in env.items() if not (is_spent and name == _NVIDIA[0])}


def _named(name: str, word: str, numbered: Mapping[str, Sensor], vendor: str) -> Sensor:
    for number, sensor in numbered.items():
        if word == number or (word.startswith("GPU-") and sensor.gpu.id.startswith(word)):
            return sensor
    if numbered and (word.isdigit() or (word.startswith("GPU-") and vendor != "amd")):
        raise InputError(f"{name}: names GPU {word}, and can choose from {', '.join(numbered)}; correct it")
    return Unsensed(Gpu(vendor, word, f"{vendor}-{word}", f"{vendor} GPU"))


def _require_known_order(sensors: Sequence[Sensor], words: Sequence[str], env: Mapping[str, str]) -> None:
    by_speed = env.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID") != "PCI_BUS_ID"
    if by_speed and any(map(str.isdigit, words)) and len({sensor.gpu.name for sensor in sensors}) > 1:
        raise InputError(
            "CUDA_DEVICE_ORDER: only CUDA knows how it numbers these mixed cards; set it to PCI_BUS_ID, "
            "or name them in CUDA_VISIBLE_DEVICES by the UUIDs of `nvidia-smi -L`"
        )


def visible(sensors: Sequence[Sensor], env: Mapping[str, str]) -> list[Sensor]:
    """The sensors that the variables in `env` allow, in their order."""
    vendors = [sensors[0].gpu.vendor] if sensors else ["nvidia", "amd", "intel"]
    vendor = next((vendor for vendor in vendors if restrictions(env, vendor)), vendors[0])
    shown, numbered = list(sensors), {sensor.gpu.index: sensor for sensor in sensors}
    for name, words in restrictions(env, vendor).items():
        if name == "CUDA_VISIBLE_DEVICES":
            _require_known_order(shown, words, env)
        if not (shown := [_named(name, word, numbered, vendor) for word in words]):
            break
        numbered = {str(position): sensor for position, sensor in enumerate(shown)}
    return shown


def confined_to(gpus: Sequence[Gpu], env: Mapping[str, str]) -> dict[str, str]:
    """`env`, changed so that a process sees just these GPUs."""
    if not gpus:
        return dict(env)
    vendor, indices = gpus[0].vendor, ",".join(gpu.index for gpu in gpus)
    given = restrictions(env, vendor)
    if vendor == "amd":
        others = {name: value for name, value in env.items() if name not in _VARIABLES[vendor]}
        return others | {"HIP_VISIBLE_DEVICES": indices}
    if vendor == "intel":
        if given and len([*given.values()][-1]) == len(gpus):  # they name just these already
            return dict(env)
        selector = {name: "level_zero:*" for name in given if name == "ONEAPI_DEVICE_SELECTOR"}
        return {**env, **selector, "ZE_AFFINITY_MASK": indices}
    # UUIDs need no order, but many releases of vLLM die on them, so only those who ask get them.
    by_uuid = any(word.startswith("GPU-") for word in given.get("CUDA_VISIBLE_DEVICES", ()))
    if by_uuid or env.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID") != "PCI_BUS_ID":
        return {**env, "CUDA_VISIBLE_DEVICES": ",".join(map(engine_name, gpus))}
    return {**env, "CUDA_VISIBLE_DEVICES": indices, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def engine_name(gpu: Gpu) -> str:
    """Its UUID where it has one. A Jetson's runtime knows only numbers."""
    return gpu.id if gpu.vendor == "nvidia" and gpu.id.startswith("GPU-") else gpu.index
