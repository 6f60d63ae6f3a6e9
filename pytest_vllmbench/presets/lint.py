"""Settings that are allowed, and likely to mislead."""

import re
from pathlib import Path

from .flags import as_text
from .known_flags import Release, absence, near_miss, release_of
from .layer import is_native
from .schema import UNKNOWN, Preset
from .yamlfile import read_mapping

LOW_MEMORY_SHARE = 0.5
_OFF = ("", "0", "false", "no", "off")
_ON_BY_DEFAULT = ("enable-prefix-caching", "enable-chunked-prefill", "async-scheduling")


def unpinned(preset: Preset) -> list[str]:
    """What could change under this preset without its file changing."""
    found = []
    image, model = preset.launch.image, preset.model or ""
    if image and not re.search(r"@sha256:|:[^/]*(\d+\.\d+\.\d+|[0-9a-f]{7,})[^/]*$", image):
        found.append(f"launch.image: {image} is a tag that can move; pin a release or a digest")
    if not all(re.search(r"==|@|\.whl$", line) for line in preset.launch.requirements or []):
        found.append("launch.requirements: not every entry is pinned; write NAME==VERSION")
    from_hub = (
        re.fullmatch(r"\w[\w.-]*/[\w.-]+", model) and not model.endswith(".gguf") and not Path(model).exists()
    )
    if (
        from_hub
        and not preset.launch.url
        and not re.fullmatch(r"[0-9a-f]{7,40}", str(preset.server.get("revision")))
    ):
        found.append(f"server.revision: {model} is not pinned to a commit, so its weights can change")
    return found


def _node_rules(preset: Preset) -> list[str]:
    launch, count = preset.launch, 1 + len(preset.launch.nodes)
    if len(set(launch.nodes)) < len(launch.nodes):
        return ["launch.nodes: names a host twice; remove one"]
    if not launch.nodes or launch.url or preset.uses_ray:
        return []
    if not launch.pass_flags:
        return [
            "launch.nodes: needs launch.pass_flags, since flags join the nodes; remove one of the two keys"
        ]
    if preset.node_count != count:
        return [
            f"server.nnodes: is {preset.node_count}, and with launch.nodes there are {count}; remove nnodes"
        ]
    if preset.world_size % count:
        return [
            f"launch.nodes: {count} nodes cannot share {preset.world_size} rank(s); "
            f"set a parallel size, such as server.tensor-parallel-size: {count}"
        ]
    return []


def broken_rules(preset: Preset) -> list[str]:
    on = {name for name, value in preset.env.items() if value.lower() not in _OFF}
    missing = [
        f"env.{switch}: requires {needed}, which is not on"
        for switch, needs in preset.requires.items()
        for needed in needs
        if switch in on and needed not in on
    ]
    together = [[name for name in group if name in on] for group in preset.conflicts]
    unreachable = [
        f"server.{flag}: a launched server is reached by plain HTTP on a loopback port; remove this flag, "
        "or start the server yourself and set launch.url"
        for flag in ("ssl-certfile", "uds")
        if preset.server.get(flag) and preset.launch.pass_flags and not preset.launch.url
    ]
    unknown = [key for key, value in preset.settings.items() if UNKNOWN in as_text(value)]
    return (
        [
            f"unsettled: {what}. Settle that in the preset, and delete this line of `unsettled`"
            for what in preset.unsettled
        ]
        + [f"{key}: is {UNKNOWN}; give its value, or remove it" for key in unknown]
        + missing
        + unreachable
        + _node_rules(preset)
        + [f"env: {' and '.join(names)} conflict; turn one off" for names in together if len(names) > 1]
    )


def dropped_by_vllm(path: Path) -> list[str]:
    """For a native config: where we and `vllm serve --config` would start different servers."""
    data = read_mapping(path)
    flags = [key for key, value in data.items() if value is False] if is_native(data) else []
    return [
        f"{flag}: vLLM's own --config reader drops false and leaves this on, while we turn it off; "
        f"write `no-{flag}: true` to have both agree"
        for flag in flags
        if flag.replace("_", "-") in _ON_BY_DEFAULT
    ]


def near_misses(preset: Preset) -> list[str]:
    flags = preset.server if preset.engine in (None, "vllm") else ()
    return [
        f"server.{flag}: is no flag of vLLM; did you mean '{near}'?"
        for flag in flags
        if (near := near_miss(flag))
    ]


def pinned_release(preset: Preset) -> Release | None:
    """Reads the release from an exact requirement, or from a tag such as vLLM's own images have."""
    launch = preset.launch
    pins = [line for line in launch.requirements or () if re.match(r"vllm(-cpu)?(\[.*\])? *==", line)]
    tags = re.findall(r"vllm[^:]*:(v0\.\d+)", launch.image or "")
    return release_of(" ".join([*pins, *tags]))


def absent_flags(preset: Preset) -> list[str]:
    """Names flags that the preset's own release lacks, or that a later one has removed."""
    release = pinned_release(preset)
    flags = preset.server if preset.engine in (None, "vllm") else ()
    return [f"server.{flag}: {why}" for flag in flags if (why := absence(flag, release))]


def lint(preset: Preset) -> list[str]:
    server, found = preset.server, []
    slots, most = server.get("max-num-seqs"), max(preset.workload.concurrency, default=1)
    if isinstance(slots, int) and most > slots:
        found.append(f"workload.concurrency: {most} is past max-num-seqs ({slots}), so it measures the queue")
    if server.get("enforce-eager") and preset.hardware.gpus != 0:
        found.append("server.enforce-eager: turns CUDA graphs off, which costs decode speed")
    share = server.get("gpu-memory-utilization")
    if isinstance(share, float) and share < LOW_MEMORY_SHARE:
        found.append(
            f"server.gpu-memory-utilization: {share} leaves most memory unused, which caps the KV cache"
        )
    if server.get("disable-log-stats"):
        found.append(
            "server.disable-log-stats: hides the counters, so acceptance and other traffic cannot be seen"
        )
    return found + near_misses(preset) + absent_flags(preset) + unpinned(preset) + broken_rules(preset)
