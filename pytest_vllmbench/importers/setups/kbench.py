"""A target of a kbench registry. Its server is someone's live one, so the preset attaches."""

from typing import Any, get_args

from ...presets.schema import Tier
from .compose import choose
from .draft import Draft


def take_target(draft: Draft, registry: dict[str, Any], wanted: str | None) -> None:
    targets = {target["id"]: target for target in registry["targets"]}
    by_alias = {alias: name for name, target in targets.items() for alias in target.get("aliases") or []}
    target = targets[choose(list(targets), [], by_alias.get(wanted, wanted), "target")]
    serving, host = target.get("serving") or {}, (registry.get("hosts") or {}).get(target.get("host")) or {}
    length = {"max_model_len": serving["max_model_len"]} if "max_model_len" in serving else {}
    draft.data |= {
        "model": serving.get("model_name"),
        "engine": None if serving.get("engine", "vllm") == "vllm" else "openai",
        "server": length | (serving.get("flags") or {}),
        "launch": {"url": serving["base_url"]} if serving.get("base_url") else None,
        "sampling": serving.get("sampling"),
        "hardware": {"bandwidth_gbs": host["memory_bandwidth_gbs"]}
        if "memory_bandwidth_gbs" in host
        else None,
        "aliases": target.get("aliases"),
        "tier": target.get("tier") if target.get("tier") in get_args(Tier) else None,
        "family": target.get("family"),
        "notes": target.get("notes"),
    }
    if ssh := host.get("ssh"):
        draft.note(
            f"its live flags; to read them on each run, add `host: {target['host']}` here, "
            f"and `{target['host']}: {{ssh: {ssh}}}` to hosts.yaml"
        )
    draft.note(
        f"the checkpoint behind the served name {serving.get('model_name')}; to boot it here, set `model` to that"
    )
