"""How much the deep checks may ask of a server. No check may take down the server that it checks."""

import re
from math import inf

import psutil

from ..client.session import Session
from ..errors import NotApplicable
from ..files import MIB
from ..host import readiness
from ..presets.schema import Preset
from ..quality.known_bugs import has_cpu_sampling_bug
from ..quality.paths import Sizes
from ..quality.scorer import PADDED
from ..servers.deployment import Deployment

# Before 0.34, vLLM sets no memory aside for logprobs. A row of them is a few copies of a large vocabulary in float32.
MIB_PER_ROW = 3
ROWS_IF_UNKNOWN = PADDED + 64
DEPTH, DEPTH_IF_ATTACHED = 20_000, 4096
BATCH_IF_UNKNOWN, BATCH_IF_ATTACHED = 256, 16
LONGEST_COMPANION = 8192
LEAST_DEFAULT_SLOTS, MOST_STREAMS, SHORT_PROMPT = 128, 256, 128
DEEPEST = 32_768
PRICE_DEPTH, PRICE_DEPTH_IF_ATTACHED = 8192, 2048


def _flag(deployment: Deployment, name: str) -> int | None:
    value = deployment.identity.get(f"server.{name}", "")
    return int(value) if value.isdigit() else None


def _free_mib(deployment: Deployment) -> float | None:
    """Gives the free memory of the fullest device, if that can be seen."""
    resources, preset = deployment.resources, deployment.preset
    if preset.hardware.gpus == 0 and not preset.launch.url:
        return psutil.virtual_memory().available / MIB
    # The unified memory of another host cannot be read.
    sensors = [sensor for sensor in resources.gpus if not (resources.remote and sensor.gpu.unified)]
    return min((free for free in map(readiness.free_mib, sensors) if free is not None), default=None)


def _rows(deployment: Deployment) -> float:
    """Gives the number of tokens for which there is room to work out logprobs at once."""
    if deployment.session.scrape().cache_config.get("enable_extensible_kv_cache") == "True":
        return inf  # it has measured what logprobs take, and keeps that free
    if (free := _free_mib(deployment)) is None:
        return ROWS_IF_UNKNOWN
    if deployment.preset.launch.url:  # it may be in production
        return min(ROWS_IF_UNKNOWN, free / MIB_PER_ROW)
    return free / MIB_PER_ROW


def score_limit(deployment: Deployment, preset: Preset) -> float:
    """The longest text to send with prompt logprobs. They are worked out for one chunk of it at a time."""
    if preset.quality.score_limit is not None:
        return preset.quality.score_limit
    rows, chunk = _rows(deployment), _flag(deployment, "max-num-batched-tokens")
    return inf if chunk and chunk <= rows and not preset.launch.url else rows


def _fitting(deployment: Deployment, slots: int, output_tokens: int) -> int:
    """Gives the number of short streams, up to `slots`, that the KV cache holds."""
    stream = max(SHORT_PROMPT + output_tokens, deployment.session.description.block or 0)
    fitting = int(deployment.boot_facts.get("kv_tokens", 0)) // stream
    if not fitting or fitting >= slots:
        return slots
    return 1 << fitting.bit_length() - 1  # a power of two, since the capacity differs a little between boots


def audit_sizes(deployment: Deployment, preset: Preset) -> Sizes:
    settings, session, attached = preset.quality.audit, deployment.session, bool(preset.launch.url)
    scrape = session.scrape()
    drafted = max(preset.draft_length, sum(name.startswith("accepted_at.") for name in scrape.counters))
    slots = _flag(deployment, "max-num-seqs") or BATCH_IF_UNKNOWN
    slots = min(slots, BATCH_IF_ATTACHED) if attached else slots
    room = max(2, _rows(deployment) / (1 + drafted))
    safe = int(min(room, _fitting(deployment, slots, 2 * settings.tokens)))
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
    connection, scrape = deployment.connection, deployment.session.scrape()
    return has_cpu_sampling_bug(
        connection.version,
        connection.read_log(),
        scrape.cache_config.get("block_size"),
        speculates="drafts" in scrape.counters,
    )


def lossy_cache(deployment: Deployment) -> str:
    """Names the type of the KV cache, if that has fewer than 16 bits."""
    reported = deployment.session.scrape().cache_config.get("cache_dtype")
    kind = reported or deployment.identity.get("server.kv-cache-dtype", "auto")
    return "" if re.fullmatch(r"auto|b?float(16|32)", kind) else kind


def full_streams(deployment: Deployment, output_tokens: int) -> int:
    """As many as the server takes at once, and its KV cache holds."""
    if deployment.connection.engine == "llama.cpp":
        return int(deployment.connection.control.optional("props").get("total_slots") or 1)
    slots = _flag(deployment, "max-num-seqs") or (
        BATCH_IF_ATTACHED if deployment.preset.launch.url else LEAST_DEFAULT_SLOTS
    )
    return min(MOST_STREAMS, _fitting(deployment, slots, output_tokens))


def deep_tokens(session: Session, output_tokens: int) -> int:
    if session.context_limit is None:
        raise NotApplicable("the server does not report its context limit; set workload.deep_tokens")
    return max(1, min(DEEPEST, session.context_limit * 7 // 8, session.context_limit - output_tokens))
