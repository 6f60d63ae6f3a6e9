"""The features of vLLM whose switches have cured the most faults, and whether each applies to a server."""

import re
from collections.abc import Callable
from typing import NamedTuple

from ..presets.known_flags import Release, predates, release_of
from ..records.identity import Identity

SPECULATION = "speculation"
_OTHER_BACKENDS = (
    r"Using (?P<chosen>.+?) (?:\w+ )?{kind} backend out of potential backends: [\[(](?P<all>.+?)[\])]"
)


class Suspect(NamedTuple):
    """One thing to turn off. `shown_as` is what the engine's config then says, if it says anything."""

    name: str
    settings: tuple[str, ...]
    shown_as: tuple[str, str] = ("", "")
    milder: "Suspect | None" = None  # a cure that costs less, if it works

    def is_ignored_in(self, identity: Identity) -> bool:
        key, value = self.shown_as
        return identity.get(key, value) != value


def _speculation(identity: Identity) -> Suspect | None:
    flags = dict.fromkeys(key.split(".")[1] for key in identity if key.startswith("server.spec"))
    settings = tuple(f"server.{flag}=null" for flag in flags)
    return Suspect(SPECULATION, settings, ("config.speculative_config", "None")) if flags else None


def _graphs(identity: Identity) -> Suspect | None:
    if identity.get("server.enforce-eager") == "true" or identity.get("config.enforce_eager") == "True":
        return None
    mode = "config.compilation_config.cudagraph_mode"
    piecewise = Suspect(
        "full graphs", ("server.compilation-config.cudagraph_mode=PIECEWISE",), (mode, "PIECEWISE")
    )
    milder = piecewise if "FULL" in identity.get(mode, "") else None
    return Suspect(
        "compiled graphs", ("server.enforce-eager=true",), ("config.enforce_eager", "True"), milder
    )


def _since(identity: Identity, first: Release) -> bool:
    return not predates(release_of(identity.get("version", "")), first)


def _async_scheduling(identity: Identity) -> Suspect | None:
    stated = identity.get("server.async-scheduling")
    was_refused = any(re.search("Async scheduling .* disabled", text) for text in identity.values())
    is_default = _since(identity, (0, 14))
    if stated == "false" or was_refused or not (stated or is_default):
        return None
    return Suspect("async scheduling", (f"server.async-scheduling={'false' if is_default else 'null'}",))


def _prefix_cache(identity: Identity) -> Suspect | None:
    if identity.get("feature.block", "none") == "none":
        return None
    return Suspect(
        "the prefix cache", ("server.enable-prefix-caching=false",), ("config.enable_prefix_caching", "False")
    )


def _kv_cache_type(identity: Identity) -> Suspect | None:
    if identity.get("server.kv-cache-dtype", "auto") == "auto":
        return None
    return Suspect("the KV cache's type", ("server.kv-cache-dtype=auto",))


def _custom_all_reduce(identity: Identity) -> Suspect | None:
    shown_as = ("config.disable_custom_all_reduce", "True")
    if identity.get("server.tensor-parallel-size", "1") == "1" or identity.get(shown_as[0]) == "True":
        return None
    return Suspect("the custom all-reduce", ("server.disable-custom-all-reduce=true",), shown_as)


def _compile_cache(identity: Identity) -> Suspect | None:
    is_warm = identity.get("boot.compile_cache") == "warm"
    return Suspect("the compile cache", ("env.VLLM_DISABLE_COMPILE_CACHE=1",)) if is_warm else None


_SWITCHES: list[Callable[[Identity], Suspect | None]] = [
    _speculation,
    _graphs,
    _async_scheduling,
    _prefix_cache,
    _kv_cache_type,
    _custom_all_reduce,
    _compile_cache,
]


def switches(identity: Identity) -> list[Suspect]:
    """Gives those that any server can do without, so that one boot can turn off all."""
    return [suspect for applies in _SWITCHES if (suspect := applies(identity))]


def _another_backend(log: str, kind: str) -> str | None:
    """Picks Triton's where the log offers it, since that one runs nearly everywhere."""
    if not (line := re.search(_OTHER_BACKENDS.format(kind=kind), log)):
        return None
    others = [name for name in re.findall(r"'(\w+)'", line["all"]) if name not in line["chosen"]]
    return next((name for name in others if name.startswith("TRITON")), next(iter(others), None))


def replacements(identity: Identity, log: str) -> list[Suspect]:
    """Gives the other back ends to try, each on a boot of its own, since a server may refuse it."""
    suspects = []
    if name := _another_backend(log, "attention"):
        key = "server.attention-backend" if _since(identity, (0, 13)) else "env.VLLM_ATTENTION_BACKEND"
        suspects.append(Suspect("the attention back end", (f"{key}={name}",)))
    if _another_backend(log, "MoE") == "TRITON" and _since(identity, (0, 17)):
        suspects.append(Suspect("the MoE back end", ("server.moe-backend=triton",)))
    if "Using V2 Model Runner" in log and not _since(identity, (0, 36)):
        suspects.append(Suspect("the new model runner", ("env.VLLM_USE_V2_MODEL_RUNNER=0",)))
    return suspects
