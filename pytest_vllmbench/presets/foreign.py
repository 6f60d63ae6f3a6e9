"""YAML of other tools, which must never be taken for vLLM's flags."""

from collections.abc import Mapping
from typing import Any

from .flags import words_of
from .known_flags import is_known

_TELLING_KEYS = {
    "a Helm chart's values": {"servingEngineSpec", "replicaCount", "imagePullSecrets", "nameOverride"},
    "a llama-swap config": {"healthCheckTimeout", "models", "macros"},
    "a LiteLLM config": {"model_list"},
    "a GitHub workflow": {"jobs"},
    "a Ray Serve config": {"applications"},
    "a SkyPilot task": {"resources", "envs"},
    "an SGLang config": {"model-path", "model_path", "mem-fraction-static", "mem_fraction_static"},
    "Kubernetes YAML": {"apiVersion"},
    "a compose file": {"services"},
    "a sparkrun recipe": {"recipe_version"},
}
_OF_MANY_TOOLS = {"model", "host", "port", "seed", "config"}


def foreign_format(data: Mapping[str, Any]) -> str | None:
    return next((name for name, keys in _TELLING_KEYS.items() if keys & data.keys()), None)


def is_vllm_config(data: Mapping[str, Any]) -> bool:
    """A fork may have flags of its own, but not more of them than of vLLM's, nor whole sections."""
    flags = {
        "-".join(words_of(key.partition(".")[0])).removeprefix("no-"): value for key, value in data.items()
    }
    others = {flag: value for flag, value in flags.items() if not is_known(flag)}
    if any(
        isinstance(value, dict) and not flag.endswith(("config", "kwargs")) for flag, value in others.items()
    ):
        return False
    return len(others) <= max(len(flags.keys() - others.keys() - _OF_MANY_TOOLS), "model" in flags)
