"""How much the deep checks may ask of a server. No check may take down the server that it checks."""

from math import inf

import psutil

from ..client.session import Session
from ..errors import NotApplicable
from ..files import MIB
from ..presets.schema import Preset
from ..quality.paths import Sizes
from ..quality.scorer import PADDED
from ..servers.deployment import Deployment

# vLLM sets no memory aside for logprobs. A row of them is a few copies of a large vocabulary in float32.
MIB_PER_ROW = 3
ROWS_IF_UNKNOWN = PADDED + 64
DEPTH, DEPTH_IF_ATTACHED = 20_000, 4096
BATCH_IF_UNKNOWN, BATCH_IF_ATTACHED = 64, 16
LONGEST_COMPANION = 8192
LEAST_DEFAULT_SLOTS, MOST_STREAMS, SHORT_PROMPT = 128, 256, 128
DEEPEST = 32_768
PRICE_DEPTH, PRICE_DEPTH_IF_ATTACHED = 8192, 2048


def _flag(deployment: Deployment, name: str) -> int | None:
    value = deployment.identity.get(f"server.{name}", "")
    return int(value) if value.isdigit() else None


def _rows(deployment: Deployment) -> float:
    """For how many tokens at once there is room to work out logprobs."""
    if deployment.preset.launch.url:
        return ROWS_IF_UNKNOWN
    if deployment.preset.hardware.gpus == 0:
        return psutil.virtual_memory().available / MIB / MIB_PER_ROW
    readings = ((sensor.gpu.memory_mib, sensor.read().memory_mib) for sensor in deployment.resources.gpus)
    free = [total - used for total, used in readings if total and used]
    return min(free) / MIB_PER_ROW if free else ROWS_IF_UNKNOWN


def score_limit(deployment: Deployment, preset: Preset) -> float:
    """The longest text to send with prompt logprobs. They are worked out for one chunk of it at a time."""
    if preset.quality.score_limit is not None:
        return preset.quality.score_limit
    rows, chunk = _rows(deployment), _flag(deployment, "max-num-batched-tokens")
    return inf if chunk and chunk <= rows and not preset.launch.url else rows


def audit_sizes(deployment: Deployment, preset: Preset) -> Sizes:
    settings, session, attached = preset.quality.audit, deployment.session, bool(preset.launch.url)
    scrape = session.scrape()
    drafted = max(preset.draft_length, sum(name.startswith("accepted_at.") for name in scrape.counters))
    slots = _flag(deployment, "max-num-seqs") or BATCH_IF_UNKNOWN
    safe = min(slots, BATCH_IF_ATTACHED if attached else max(2, int(_rows(deployment) / (1 + drafted))))
    depth = settings.depth or (DEPTH_IF_ATTACHED if attached else DEPTH)
    depth = min(depth, (session.context_limit or depth * 2) - settings.tokens - 2)
    companion = min(depth, LONGEST_COMPANION, 2 * (_flag(deployment, "max-num-batched-tokens") or 2048))
    return Sizes(settings.tokens, settings.batch or safe, depth, companion, session.description.block)


def price_depth(deployment: Deployment, preset: Preset) -> int:
    """A power of two, so that most changes of the context limit leave the text as it was."""
    if preset.quality.drift_depth is not None:
        return preset.quality.drift_depth
    depth = PRICE_DEPTH_IF_ATTACHED if preset.launch.url else PRICE_DEPTH
    while depth >= 512 and depth + 256 > (deployment.session.context_limit or inf):
        depth //= 2
    return depth if depth >= 512 else 0


def dies_when_sampling(deployment: Deployment) -> bool:
    """vLLM's CPU build can, under speculation."""
    scrape, log = deployment.session.scrape(), deployment.connection.read_log()
    # With no log to tell by, blocks of 128 tokens are the CPU build's default and no GPU's.
    on_cpu = "device_config=cpu" in log if log else scrape.cache_config.get("block_size") == "128"
    return on_cpu and "drafts" in scrape.counters


def full_streams(deployment: Deployment, output_tokens: int) -> int:
    """As many as the server takes at once, and its KV cache holds."""
    if deployment.connection.engine == "llama.cpp":
        return int(deployment.connection.control.optional("props").get("total_slots") or 1)
    slots = _flag(deployment, "max-num-seqs") or (
        BATCH_IF_ATTACHED if deployment.preset.launch.url else LEAST_DEFAULT_SLOTS
    )
    stream = max(SHORT_PROMPT + output_tokens, deployment.session.description.block or 0)
    fitting = int(deployment.boot_facts.get("kv_tokens", 0)) // stream
    # A power of two, since the capacity differs a little from boot to boot.
    return (
        min(slots, MOST_STREAMS)
        if not fitting or fitting >= slots
        else min(MOST_STREAMS, 1 << fitting.bit_length() - 1)
    )


def deep_tokens(session: Session, output_tokens: int) -> int:
    if session.context_limit is None:
        raise NotApplicable("the server does not report its context limit; set workload.deep_tokens")
    return max(1, min(DEEPEST, session.context_limit * 7 // 8, session.context_limit - output_tokens))
