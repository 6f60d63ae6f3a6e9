"""A kernel's short name and its class. A wrong class misleads more than none, so the rules are narrow."""

import re
from functools import lru_cache

from ...records.profile import UNKNOWN

LONGEST_NAME = 90
# These run whatever their first template argument is.
_LAUNCHERS = ("device_kernel", "Kernel", "Kernel2", "kentry")
_SPACES = re.compile(r"\(anonymous namespace\)::|^void |^std::enable_if<.*?>::type ")
_FUNCTOR = re.compile(r"native::(\w*copy_kernel_cuda|\w+Functor\w*|ArgMaxOps)")
# The first rule that fits gives the class. Inductor names a kernel for all that it has fused into it.
_RULES = {
    "fused": r"^triton_(poi|red|per|for)_",
    "communication": r"nccl|rccl|msccl|all_?reduce|all_?gather|reduce_?scatter|all_?to_?all|cross_device_reduce|deep_ep|^(c10d|gloo)",
    "moe": r"(?<![a-z])moe|moe(?![a-z])|expert|matmul_ogs|finalize_matmul|_routing_|bitmatrix|^_topk_forward|topk_?gating"
    r"|topk_softmax|grouped_?(gemm|topk|mm)|^bmm_.*dynbatch",
    "kv cache": r"reshape_and_cache|(store|append|update)\w*kv_?cache|kv_cache_update|concat_and_cache|(copy|swap)_blocks|slot_mapping|quant_(and_)?cache",
    "mamba": r"mamba|selective_s(can|tate)|causal_conv1d|gated_delta|(?<![a-z])(gdn|ssm|ssd)(?![a-z])|_chunk_(scan|state)"
    r"|linear_att(ention|n)|^_bmm_chunk",
    "attention": r"attention|attn|fmha|flash_fwd|flash::|(?<![a-z])mla(?![a-z])|batch(prefill|decode)|merge_?states"
    r"|^reduce_segments|xqa|sdpa|mqa_logits|top_k_per_row|^_fwd_(grouped_)?kernel_stage|^aiter::pa_",
    "lora": r"^_lora_",
    "gemm": r"gemm|gemv|matmul|^nvjet|^cijk_|marlin|machete|splitk|(?<![a-z])(add|b)?mm(?![a-z])|^aten::linear$|packed_linear|_linear_pointwise|mul_mat",
    "norm": r"(rms|layer)_?norm",
    "activation": r"act_and_mul|silu|gelu|swiglu",
    "rope": r"rotary|(?<![a-z])m?rope(?![a-z])",
    "quantization": r"quant|cvt_fp16_to_fp4",
    "sampling": r"(?<!up)(?<!grid_)sampl(e|er|ing)|top_?[kp](?![a-z])|radix_?sort|sort_postprocess|argmax|gumbel|penalt|multinomial",
    "copy": r"^mem(cpy|set)|copy_kernel|^aten::(_to_)?copy_?$|catarraybatchedcopy",
    "elementwise": r"elementwise|^aten::(add|sub|mul|div|fill|zero|pow|rsqrt|mean|sum)_?$",
}
_PATTERNS = {name: re.compile(pattern) for name, pattern in _RULES.items()}


def _mangled_parts(name: str, start: int) -> tuple[list[str], int]:
    """Reads a run of names that each stand behind their length, and gives where it ends."""
    parts = []
    while length := re.compile(r"\d+").match(name, start):
        start = length.end() + int(length[0])
        parts.append(name[length.end() : start])
    return parts, start


def _demangled(name: str) -> str:
    parts, end = _mangled_parts(name, len(re.findall(r"^_Z[NLK]*", name)[0]))
    if parts[-1:] and parts[-1] in _LAUNCHERS and (first := re.compile(r"N(S\d*_)?(?=\d)").search(name, end)):
        return f"{'::'.join(parts)}<{'::'.join(_mangled_parts(name, first.end())[0])}>"
    return "::".join(parts) or name


def short_name(name: str) -> str:
    """Leaves out arguments, since a type among them can look like a class."""
    if name.startswith("_Z"):
        return _demangled(name)
    plain = _SPACES.sub("", name)
    head = re.split(r"[<(]", plain)[0].strip()
    if head.startswith(("Memcpy", "Memset")):
        return plain
    rest = plain[len(head) + 1 :]
    if head.rpartition("::")[2] in _LAUNCHERS and (first := re.search(r"[A-Za-z_][\w:]*", rest)):
        return f"{head}<{first[0]}>"
    if head.startswith("at::native") and (functor := _FUNCTOR.search(rest)):
        return f"{head}<{functor[1]}>"
    return head or plain


@lru_cache(maxsize=1 << 14)
def named(name: str) -> tuple[str, str]:
    """Gives the short name and the class of a kernel, or of an operator on the CPU."""
    short = short_name(name)
    found = next((kind for kind, rule in _PATTERNS.items() if rule.search(short.lower())), UNKNOWN)
    if found == "gemm" and "GroupProblemShape" in name:  # one problem for each expert
        found = "moe"
    return short[:LONGEST_NAME], found
