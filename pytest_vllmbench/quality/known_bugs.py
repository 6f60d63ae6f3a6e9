"""What the audit is known to find in vLLM itself."""

import re

from ..presets.known_flags import release_of

CPU_SAMPLING = (
    "under speculation, the CPU build of vLLM 0.20 to 0.33 draws with a wrong temperature and top-k, "
    "and can die of it (vllm#55005)"
)
SHORT_SCORING = (
    "its prompt logprobs are wrong for short texts, as with MTP and CUDA graphs up to vLLM 0.33 (vllm#53488); "
    "the audit lengthens its texts, and other clients get wrong figures"
)
ZERO_LOGPROBS = (
    "it gave no logprobs for decoded tokens, or only zeros, as vLLM once did under speculation (vllm#17876)"
)


def has_cpu_sampling_bug(version: str | None, log: str, block_size: str | None, speculates: bool) -> bool:
    """Tells by the release, and so cannot see a patch. An unknown release is taken to have it."""
    # With no log to tell by, blocks of 128 tokens are the CPU build's default and no GPU's.
    on_cpu = "device_config=cpu" in log if log else block_size == "128"
    release = release_of(version or "")
    return on_cpu and speculates and (release is None or (0, 20) <= release <= (0, 33))


def wrong_drafts_by_design(method: str) -> str:
    """Says so if this `rejection_sample_method` accepts drafts that the model would not have written."""
    if re.fullmatch("fly|synthetic", method):
        return f"rejection_sample_method: {method} accepts wrong drafts on purpose"
    return ""
