"""How a running server was really started, and how that differs from its preset."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from ..presets.flags import as_text, flatten, normalise
from ..presets.schema import Preset
from ..redact import is_secret_name

# Variables that change how a server runs. Others count only when the preset names them.
TUNING = re.compile(
    r"(VLLM|NCCL|PYTORCH|TORCH|TRITON|FLASHINFER|OMP|KMP|GGML|LLAMA)_|TORCHDYNAMO|TORCHINDUCTOR|LD_PRELOAD$"
)
# Baselines of formats 1 and 2 lack these, so they have keys of their own in an identity.
_MORE_TUNING = re.compile(
    r"(CUDA|CUBLAS|CUDNN|NVSHMEM|DG|CCL|ZE|SYCL|UR|IPEX|HIP|HSA|ROCM|RCCL|AITER|UCX|GLOO|MKL|ONEDNN|DNNL|GOMP"
    r"|LMCACHE|GENESIS|SNDR)_|PYTHONPATH$"
)
# These say where a server runs or who started it, and not how it runs.
_CIRCUMSTANTIAL = re.compile(
    r"(VLLMBENCH|GITHUB|RUNNER|ACTIONS|PYTEST|PIP|UV|XDG|SSH|TERM|VSCODE|CONDA|HF_HUB|DOTNET|HOMEBREW|GIT)_.*"
    r"|CI|SHLVL|(NO_|FORCE_|CLI)COLOR|PYTHON(UNBUFFERED|DONTWRITEBYTECODE|SAFEPATH)|DO_NOT_TRACK|SPT_NOENV"
    r"|VLLM_NO_USAGE_STATS|VLLM_HOST_IP|VLLM_SYSTEM_START_DATE|CUDA_DEVICE_ORDER|\w+_VISIBLE_DEVICES|ZE_AFFINITY_MASK"
)
_SWITCH_VALUES = ("0", "1", "true", "false", "on", "off", "yes", "no")
_CACHE_LABELS = {
    "block_size": "block-size",
    "cache_dtype": "kv-cache-dtype",
    "enable_prefix_caching": "enable-prefix-caching",
    "gpu_memory_utilization": "gpu-memory-utilization",
    "kv_cache_memory_bytes": "kv-cache-memory-bytes",
}
NEVER_COMPARED = ("host", "port", "api-key", "hf-token", "model")


@dataclass
class LiveSetup:
    """The flags and variables that a server runs with, as far as they can be seen."""

    flags: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] | None = None
    pid: int | None = None
    argv: list[str] = field(
        default_factory=list
    )  # only of a process of our own user, since we run its Python
    whole: bool = False  # the command line was read, so a flag that is not there was not given


def is_loopback(url: str) -> bool:
    return bool(re.fullmatch(r"localhost|::1|0\.0\.0\.0|127\.[\d.]+", urlsplit(url).hostname or ""))


def tuning_env(env: Mapping[str, str], named: Collection[str] = ()) -> dict[str, str]:
    return {name: value for name, value in env.items() if name in named or TUNING.match(name)}


def switches(env: Mapping[str, str], named: Collection[str] = ()) -> dict[str, str]:
    """Gives the variables that may change how a server runs: known ones, and any other that is on or off."""
    return {
        name: value
        for name, value in env.items()
        if name in named or TUNING.match(name) or _MORE_TUNING.match(name) or value.lower() in _SWITCH_VALUES
        if not (_CIRCUMSTANTIAL.fullmatch(name) or (is_secret_name(name) and len(value) > 1))
    }


def reported_flags(model: Mapping[str, Any], cache_config: Mapping[str, str]) -> dict[str, Any]:
    """The flags that can be told from /v1/models and /metrics."""
    flags = {
        flag: cache_config[label]
        for label, flag in _CACHE_LABELS.items()
        if cache_config.get(label, "None") != "None"
    }
    return normalise(
        flags | ({"max-model-len": model["max_model_len"]} if model.get("max_model_len") else {})
    )


def _is_adjusted(flag: str, declared: Any, reported: Any) -> bool:
    """vLLM raises a hybrid model's block to fit its state, and picks its own variant of an FP8 cache."""
    if flag == "block-size":
        return isinstance(declared, int) and isinstance(reported, int) and reported > declared
    return flag == "kv-cache-dtype" and declared == "fp8" and str(reported).startswith("fp8")


def mismatches(
    preset: Preset, live: LiveSetup, root: str | None, reported: Mapping[str, Any]
) -> tuple[list[tuple[str, str, str]], list[str]]:
    """Rows of (key, declared, live) that differ, and the declared keys that could not be seen.

    `reported` are the values that the server uses, which need not be those that it was given.
    """
    declared = flatten(preset.server)
    used = {flag: v for flag, v in reported.items() if not _is_adjusted(flag, declared.get(flag), v)}
    seen = flatten(used | live.flags)
    rows, unseen = [], []
    for flag, value in declared.items():
        if flag in seen:
            if seen[flag] != value and value not in ("auto", -1):
                rows.append((flag, as_text(value), as_text(seen[flag])))
        elif live.whole and value is not False:
            rows.append((flag, as_text(value), "not given"))
        else:
            unseen.append(flag)
    for name, value in preset.env.items():
        if live.env is None:
            unseen.append(f"env.{name}")
        elif live.env.get(name) != value and name not in ("VLLM_API_KEY", "HF_TOKEN"):
            rows.append((f"env.{name}", value, live.env.get(name, "unset")))
    if (
        preset.model
        and root
        and os.path.basename(root.rstrip("/")) != os.path.basename(preset.model.rstrip("/"))
    ):
        rows.append(("model", preset.model, root))
    return rows, unseen


def undeclared(preset: Preset, live: LiveSetup) -> list[tuple[str, str, str]]:
    """Flags on the live command line that a preset with flags of its own does not list."""
    declared = flatten(preset.server)
    extra = {
        flag: value for flag, value in flatten(live.flags).items() if flag not in (*declared, *NEVER_COMPARED)
    }
    extra.pop("served-model-name", None)
    return (
        [(flag, "not declared", as_text(value)) for flag, value in extra.items()]
        if declared and live.whole
        else []
    )


def mismatch_table(rows: Sequence[tuple[str, str, str]]) -> str:
    table = [("key", "declared", "live"), *rows]
    widths = [max(len(row[column]) for row in table) for column in (0, 1)]
    return "\n".join(f"  {key:{widths[0]}}  {declared:{widths[1]}}  {live}" for key, declared, live in table)
