"""Which machine a number belongs to."""

import os
import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..records.results import Machine
from .gpu import Gpu


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9._]+", "-", re.sub(r"\((r|tm)\)", "", text.lower())).strip("-.") or "machine"


def _cpu_facts() -> dict[str, str]:
    fields: dict[str, str] = {}
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines():
            name, _, value = line.partition(":")
            fields[name.strip()] = value.strip()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Cloud hosts give many CPUs one name; the vector units decide both speed and text.
    vector = {"avx2", "avx512f", "avx512_bf16", "amx_bf16"} & set(fields.get("flags", "").split())
    model = fields.get("model name") or platform.machine()
    return {"cpu": model, "cores": str(cores), "cpu_features": " ".join(sorted(vector))}


def gpu_facts(gpus: Sequence[Gpu]) -> dict[str, str]:
    facts = {"gpu_count": str(len(gpus))}
    for fact, attribute in [
        ("gpu", "name"),
        ("gpu_memory_mib", "memory_mib"),
        ("power_limit_w", "power_limit_w"),
        ("power_mode", "power_mode"),
        ("interconnect", "interconnect"),
    ]:
        values = {getattr(gpu, attribute) for gpu in gpus} - {None}
        if values:
            # Whole GiB: the reported size moves by a few MiB from one driver to the next.
            step = 1024 if attribute == "memory_mib" else 1
            facts[fact] = ", ".join(
                sorted({v if isinstance(v, str) else str(round(v / step) * step) for v in values})
            )
    return facts


def local_machine(gpus: Sequence[Gpu], label: str | None) -> Machine:
    cpu = _cpu_facts()
    if not gpus:
        return Machine(slug(label or f"{cpu['cpu']} {cpu['cores']}c"), cpu | {"client": "local"})
    facts = {"cpu": cpu["cpu"], "client": "local", **gpu_facts(gpus)}
    former = [
        replace(gpu, name=gpu.former_name or gpu.name, former_name=None, power_mode=None) for gpu in gpus
    ]
    name = slug(label or f"{len(gpus)}x {facts['gpu']}")
    return Machine(name, facts, local_machine(former, label) if former != list(gpus) else None)


def remote_machine(host: str, label: str | None, gpus: Sequence[Gpu] = ()) -> Machine:
    """We know of its hardware only the `gpus` that ssh showed, and this host's must not stand in for it."""
    unseen = Machine(slug(label or f"remote {host}"), {"server": host, "client": "remote"})
    return Machine(unseen.name, unseen.facts | gpu_facts(gpus), unseen) if gpus else unseen
