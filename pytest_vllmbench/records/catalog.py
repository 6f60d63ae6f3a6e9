"""Every metric's name, direction and one definition. docs/metrics.md is checked against this."""

import re
from difflib import get_close_matches
from typing import Literal, NamedTuple

# Raise this when a formula changes: baselines made with another version are stale.
FORMULA_VERSION = 1


class Definition(NamedTuple):
    """What one metric means."""

    better: str  # "higher", "lower", or "" for a fact with no direction
    unit: str
    formula: str
    peers: str = ""


def _up(unit: str, formula: str, peers: str = "") -> Definition:
    return Definition("higher", unit, formula, peers)


def _down(unit: str, formula: str, peers: str = "") -> Definition:
    return Definition("lower", unit, formula, peers)


METRICS = {
    "decode_tps": _up("tok/s", "1000 / mean `tpot_ms`: one stream's rate after its first token", "chat-c1-v1 `decode_tps`"),
    "step_ms": _down("ms", "Mean time of a decode step while every stream decodes, without each stream's last step"),
    "tokens_per_step": _up("tok/step", "Tokens after the first / steps; 1 where nothing speculates"),
    "output_tps": _up("tok/s", "Output tokens of all streams / wall time", "vllm bench `output_throughput`; guidellm `output_tokens_per_second`; aiperf `output_token_throughput`"),
    "total_tps": _up("tok/s", "Prompt and output tokens / wall time", "vllm bench `total_token_throughput`"),
    "input_tps": _up("tok/s", "Prompt tokens / wall time, on a server that embeds or reranks"),
    "e2e_tps": _up("tok/s", "Sum of output tokens / sum of request times", "chat-c1-v1 `e2e_tps`; Genesis `wall_TPS`"),
    "prefill_tps": _up("tok/s", "Sum of uncached prompt tokens / sum of times from send to first token", "chat-c1-v1 `prefill_tps`"),
    "first100_tps": _up("tok/s", "99 / (time of token 100 - time of token 1); median of the class medians"),
    "request_rps": _up("req/s", "Requests / wall time", "vllm bench `request_throughput`"),
    "ttft_ms": _down("ms", "Arrival to the first output on any channel, reasoning included", "vllm bench `ttft`; llama-benchy `e2e_ttft`"),
    "first_answer_ms": _down("ms", "Arrival to the first output that is not reasoning", "guidellm `time_to_first_output_token_ms`"),
    "tpot_ms": _down("ms", "(Last token - first token) / (output tokens - 1)", "vllm bench `tpot`; guidellm and aiperf `inter_token_latency`"),
    "chunk_gap_ms": _down("ms", "Gap between chunks that carry output; a chunk may hold several tokens", "vllm bench `itl`"),
    "e2e_ms": _down("ms", "Arrival to the end of the response", "vllm bench `e2el`"),
    "queue_ms": _down("ms", "Scheduled arrival to send, in an open loop"),
    "server_queue_ms": _down("ms", "Mean time that a request waited in the engine's queue, from `/metrics`"),
    "server_prefill_ms": _down("ms", "Mean time from its first step to its first token, from `/metrics`"),
    "server_decode_ms": _down("ms", "Mean time from its first token to its last, from `/metrics`; other requests' prefills are in it"),
    "front_end_ms": _down("ms", "Mean time from send to the end of the response, less those three"),
    "server_preemptions": _down("", "Requests that lost their KV cache in a round"),
    "output_tokens": Definition("", "tok", "Mean output tokens, by the server's count", "chat-c1-v1 `out_tokens_mean`"),
    "tokens_per_chunk": Definition("", "tok", "Output tokens / chunks that carry output"),
    "pp_tps": _up("tok/s", "Sum of prompt tokens / (latest first token - earliest send); `pp_req_tps` for one stream", "llama-benchy pp t/s (total)"),
    "pp_req_tps": _up("tok/s", "Prompt tokens / `est_ppt_ms`, per request", "llama-benchy pp t/s (req)"),
    "tg_tps": _up("tok/s", "Sum of tokens after each first chunk / (latest last - earliest first token); `tg_req_tps` for one stream", "llama-benchy tg t/s (total)"),
    "tg_req_tps": _up("tok/s", "Tokens after the first chunk / (last - first token), per request", "llama-benchy tg t/s (req)"),
    "peak_tps": _up("tok/s", "Most tokens in any one second, a chunk's tokens spread since the chunk before", "llama-benchy peak t/s"),
    "peak_req_tps": _up("tok/s", "The same, per request", "llama-benchy peak t/s (req)"),
    "ttfr_ms": _down("ms", "Send to the first chunk with `choices`, even an empty one", "llama-benchy `ttfr`"),
    "est_ppt_ms": _down("ms", "`ttfr_ms` less the mean of three round trips to `/models`", "llama-benchy `est_ppt`"),
    "ctx_pp_tps": _up("tok/s", "`pp_tps` of the request that loads a context into the cache", "llama-benchy `ctx_pp`"),
    "ctx_tg_tps": _up("tok/s", "`tg_tps` of that request", "llama-benchy `ctx_tg`"),
    "goodput_rps": _up("req/s", "Requests within every latency limit / wall time", "vllm bench `request_goodput`"),
    "goodput_share": _up("", "Share of requests within every latency limit"),
    "max_rate_rps": _up("req/s", "Highest arrival rate found at which `goodput_share` meets its target"),
    "cache_hit_rate": _up("", "Prefix-cache hits / queries from `/metrics`, else cached / prompt tokens from usage"),
    "speed_retention": _up("", "`decode_tps` in the last third of a soak / in the first third", "Genesis TPS retention"),
    "vram_growth_mib": _down("MiB", "Peak VRAM in the last round of a soak - in the first"),
    "rss_growth_mib": _down("MiB", "The same for the server's resident memory"),
    "acceptance_rate": _up("", "Accepted / drafted tokens", "vllm bench `spec_decode_acceptance_rate`, there in percent"),
    "acceptance_length": _up("tok/step", "1 + accepted tokens / drafts", "vllm bench `spec_decode_acceptance_length`"),
    "acceptance_at": _up("", "`acceptance_at.N`: tokens accepted at draft position N / drafts", "vllm bench `spec_decode_per_position_acceptance_rates`"),
    "recall": _up("", "Share of needle searches in which every code was found"),
    "canary_pass_rate": _up("", "Share of canaries answered correctly"),
    "tool_pass_rate": _up("", "Share of tool-call cases with the right names and valid arguments"),
    "structured_pass_rate": _up("", "Share of structured outputs that match their schema"),
    "check_pass_rate": _up("", "Share of your own checks that passed"),
    "consistency_rate": _up("", "Share of answers that are equal both ways, or part at a near tie"),
    "stable_share": _up("", "Share of prompts whose text was the same on every repeat"),
    "top1_agreement": _up("", "Share of the baseline's positions at which the most likely token is unchanged"),
    "logprob_change": _down("nat", "Mean absolute change in the logprob of the baseline's tokens"),
    "price_kl": _down("nat", "Mean KL from the baseline's top five logprobs to this server's, over fixed texts, short and at depth", "llama.cpp `Mean KLD`"),
    "price_kl_tail": _down("nat", "The 99th percentile of that KL over the tokens"),
    "price_agreement": _up("", "Share of those tokens at which the most likely one is unchanged", "llama.cpp `Same top p`"),
    "vector_change": _down("", "Largest distance of an embedding or a score from the baseline's, divided by that one's length if it is over 1"),
    "audit_kl": _down("nat", "Mean KL from the logprobs of decoded tokens to those of the server's own prefill, on the worst path; `audit_kl.PATH` for one"),
    "audit_floor": _down("nat", "Mean KL between two scorings of one text on this server, alone and in a batch"),
    "audit_surprise": Definition("", "", "`audit_surprise.sampler`: by how many deviations the sampled tokens are likelier than their temperature makes them"),
    "agent_pass_rate": _up("", "Share of the turns of an agent's session with the right call, and of its cold canary"),
    "boot_s": _down("s", "Launch to the first completion"),
    "load_s": _down("s", "Model loading, from the log", "chat-c1-v1 `weights_load_s`"),
    "compile_s": _down("s", "Sum of torch.compile times, from the log"),
    "capture_s": _down("s", "Graph capture, from the log"),
    "init_s": _down("s", "Engine start (profile, KV cache, warm-up), from the log"),
    "kv_tokens": _up("tok", "KV cache capacity"),
    "energy_j": _down("J", "Energy used by the server's GPUs"),
    "power_w": _down("W", "Energy / time", "chat-c1-v1 `gpu_w_avg`"),
    "peak_power_w": _down("W", "Highest sampled power"),
    "tokens_per_joule": _up("tok/J", "Output tokens / energy", "chat-c1-v1 `tokens_per_joule`"),
    "vram_peak_mib": _down("MiB", "Peak VRAM above the level before the boot", "chat-c1-v1 `vram_peak_mb`"),
    "ram_peak_mib": _down("MiB", "Peak memory in use on the host"),
    "rss_peak_mib": _down("MiB", "Peak resident memory of the server's processes"),
    "temperature_c": _down("C", "Highest GPU temperature"),
    "clock_mhz": _up("MHz", "Mean GPU clock"),
    "power_capped_share": _down("", "Share of samples held back by the power limit"),
    "throttled_share": _down("", "Share of samples held back by heat or a hardware brake"),
    "oom_kills": _down("", "Processes ended by the kernel for lack of memory"),
    "bandwidth_share": _up("", "Decode steps per second x active weight size / memory bandwidth, for one stream"),
    "client_cpu_share": _down("", "CPU time of the busiest client process / wall time"),
    "client_lag_ms": _down("ms", "p99 lateness of a 20 ms timer in the client's loop"),
}  # fmt: skip

PARTS = ("step_ms", "tokens_per_step")  # of decode_tps: the machine moves the first, and the text the second
HEADLINE = ("decode_tps", *PARTS, "output_tps", "ttft_ms", "acceptance_length", "goodput_rps", "input_tps")
STATISTICS = ("p50", "p95", "p99")
OF_THE_WALL = (
    "output_tps",
    "total_tps",
    "request_rps",
    "tg_tps",
    "peak_tps",
)  # the slowest stream sets these
_OF_A_STREAM = ("decode_tps", "tpot_ms", "e2e_tps", "e2e_ms", "first100_tps", "tg_req_tps", "goodput_rps")
_OF_THE_FIRST_TOKEN = (
    "ttft_ms",
    "ttfr_ms",
    "first_answer_ms",
    "est_ppt_ms",
    "prefill_tps",
    "pp_tps",
    "pp_req_tps",
)
Kind = Literal["rate", "step", "first token", "acceptance"]  # each drifts by its own amount
BY_CLASS = ("decode_tps", "ttft_ms", "acceptance_rate", "acceptance_length")
RESCORED = (
    "top1_agreement",
    "logprob_change",
    "price_kl",
    "price_kl_tail",
    "price_agreement",
    "vector_change",
)


def definition(name: str) -> Definition | None:
    """Names may have a suffix: a prompt class, a draft position or a percentile."""
    return METRICS.get(name.partition(".")[0])


def lower_is_better(name: str, stated: str | None = None) -> bool:
    """A direction that the user stated, `lower` or `higher`, comes before the table's."""
    if stated:
        return stated == "lower"
    found = definition(name)
    # Imported figures are not in the table, and their tools name latencies in these ways.
    return found.better == "lower" if found else name.endswith(("_ms", "ttfr", "ttft", "est_ppt", "latency"))


def about_answers(name: str) -> bool:
    return (
        name in ("recall", "consistency_rate", "stable_share", *RESCORED)
        or name.endswith("_pass_rate")
        or name.startswith("audit_")
    )


def _slip_for(name: str) -> str | None:
    """The metric of ours that a name is most likely a slip for."""
    alike = [known for known in METRICS if abs(len(known) - len(name)) <= 1]
    near = get_close_matches(name.lower().replace("-", "_"), alike, n=1, cutoff=0.85)
    return next((known for known in (*near, f"{name}_ms", f"{name}_tps") if known in METRICS), None)


def check_metric(name: str) -> str:
    """Refuses a name that can match nothing. One that is not ours may be a number that a test records."""
    head, _, suffix = name.partition(".")
    if head not in METRICS:
        if meant := _slip_for(head):
            raise ValueError(f"unknown metric '{name}'; did you mean '{meant}'?")
        if (
            not re.fullmatch(r"[^\W\d_][^#\[\]]{0,79}", name)
            or re.search(r"::| @|\s$", name)
            or not name.isprintable()
        ):
            raise ValueError(
                f"{name!r} cannot name a metric; start with a letter, and leave out # [ ] and ::"
            )
        return name
    has_parts = head in (*BY_CLASS, "acceptance_at", "audit_kl", "audit_surprise") and not re.fullmatch(
        r"p\d+|sd|mean|median", suffix
    )
    if suffix not in ("", *STATISTICS) and not has_parts:
        raise ValueError(f"unknown metric '{name}'; the percentiles are {', '.join(STATISTICS)}")
    return name


def about_drafts(name: str) -> bool:
    return name.startswith(("acceptance_", "tokens_per_step")) and definition(name) is not None


def is_timing(name: str) -> bool:
    """Whether a busy or a slower machine could move it."""
    return definition(name) is not None and not (about_drafts(name) or about_answers(name))


def follows_the_text(name: str) -> bool:
    """Whether a text that is easier to draft makes it better."""
    return about_drafts(name) or name.partition(".")[0] in (*_OF_A_STREAM, *OF_THE_WALL)


def kind_of(name: str) -> Kind:
    if about_drafts(name):
        return "acceptance"
    head = name.partition(".")[0]
    return "step" if head == "step_ms" else "first token" if head in _OF_THE_FIRST_TOKEN else "rate"
