"""Each finding, at the border where it begins."""

import pytest
from msgspec.structs import replace

from pytest_vllmbench.gate import validity
from pytest_vllmbench.records.raw import Batch, Prompt, Reply, Request

REPLY = Reply(0.0, 1.0, first_token=0.5, prompt_tokens=1000, output_tokens=10, cached_tokens=0)
COUNTERS = {"finished": 2, "generation_tokens": 20, "cache_hits": 0}


def flaws(reply=None, counters=None, replies=None, request=None, **fields):
    request = request or Request("", {"max_tokens": 10}, Prompt([], tokens=1000), 10)
    replies = replies or [REPLY, replace(REPLY, **reply or {})]
    counted = {name: value for name, value in (COUNTERS | (counters or {})).items() if value is not None}
    batch = Batch([request] * len(replies), replies, 0.0, counters=counted, **fields)
    return [
        f"{code}: {message}" for code, message in (*validity.fatal_flaws(batch), *validity.batch_flaws(batch))
    ]


UNREPORTED = [replace(REPLY, cached_tokens=None)] * 2
WRONG = ": one of them is wrong"
HIT = "cache_hit: 64 prompt tokens came from the cache in a cold test; does the server obey cache_salt? If it cannot, put nothing long before the first message, such as tools"
PREEMPTED = "preemption: 3 preemptions: the KV cache is too small for this load"


@pytest.mark.parametrize(
    ("change", "found"),
    [
        ({}, []),
        ({"counters": dict.fromkeys(COUNTERS)}, []),
        ({"restarted": True}, ["restart: the server's counters fell, so it restarted during the round"]),
        (
            {"replies": [replace(REPLY, error="later", ended=2), replace(REPLY, error="first")]},
            ["failed_request: 2 of 2 requests failed: first"],
        ),
        ({"counters": {"finished": 3}}, ["foreign_traffic: the server finished 3 requests, and we sent 2"]),
        ({"counters": {"generation_tokens": 36}}, []),
        (
            {"counters": {"generation_tokens": 37}},
            ["foreign_traffic: the server generated 37 tokens, and we got 20"],
        ),
        ({"left_running": 1.0}, ["foreign_traffic: 1 other requests were running when ours had ended"]),
        ({"counters": {"preemptions": 3, "cache_hits": 64}}, [PREEMPTED]),
        (
            {"counters": {"generation_tokens": 19}},
            [f"counts_disagree: usage claims 20 output tokens, and the counters 19{WRONG}"],
        ),
        ({"counters": {"generation_tokens": 10, "finished": 1}}, []),
        ({"counters": {"generation_tokens": None}}, []),
        (
            {"reply": {"output_tokens": 11}},
            [
                f"counts_disagree: usage claims 11 output tokens for max_tokens: 10; usage claims 21 output tokens, and the counters 20{WRONG}"
            ],
        ),
        ({"request": Request("", {"max_tokens": 5, "n": 2}, Prompt([]))}, []),
        ({"request": Request("", {}, Prompt([]))}, []),
        (
            {"reply": {"cached_tokens": 64}, "cold": False},
            [f"counts_disagree: usage claims 64 cached tokens, and the counters 0{WRONG}"],
        ),
        (
            {"counters": {"cache_hits": 64}},
            [f"counts_disagree: usage claims 0 cached tokens, and the counters 64{WRONG}"],
        ),
        (
            {
                "reply": {"cached_tokens": 64},
                "cold": False,
                "counters": {"cache_hits": 32, "external_cache_hits": 32},
            },
            [],
        ),
        ({"reply": {"cached_tokens": 64}, "counters": {"cache_hits": 128}}, [HIT]),
        ({"replies": UNREPORTED, "counters": {"cache_hits": 64}}, [HIT]),
        ({"replies": UNREPORTED, "counters": {"cache_hits": 64, "preemptions": 3}}, [PREEMPTED]),
        ({"reply": {"cached_tokens": 64}, "counters": {"preemptions": 3}}, [PREEMPTED, HIT]),
        (
            {"replies": UNREPORTED, "counters": {"cache_hits": None}},
            ["cache_unknown: the server reports no cached tokens, so the cache's state is not proven"],
        ),
        (
            {"cold": False},
            ["cache_miss: nothing came from the cache: it is off, or the prefix is shorter than a block"],
        ),
        ({"reply": {"output_tokens": 9}}, ["short_output: 9 of 10 tokens came, despite ignore_eos"]),
        ({"reply": {"prompt_tokens": 1010}}, []),
        (
            {"reply": {"prompt_tokens": 989}},
            ["prompt_length: the server counted 989 prompt tokens, and we sized 1000"],
        ),
        ({"concurrency": 8}, []),
        (
            {"reply": {"sent": 1.5, "ended": 2.0}, "concurrency": 2},
            ["missed_concurrency: at most 1 of 2 requests were in flight"],
        ),
        ({"reply": {"sent": 1.5, "ended": 2.0}}, []),
        (
            {
                "replies": [replace(REPLY, scheduled=0.0), replace(REPLY, sent=1.5, ended=2.0)],
                "concurrency": 2,
            },
            [],
        ),
        ({"reply": {"first_token": 1.0, "ended": 2.0}, "concurrency": 2}, []),
        (
            {"reply": {"first_token": 1.5, "ended": 2.0}, "concurrency": 2},
            ["queued: at most 1 of 2 streams decoded at once, so the rest were waiting"],
        ),
    ],
    ids=lambda value: str(value)[:60],
)
def test_the_flaws_of_a_batch(change, found):
    assert flaws(**change) == found


def test_a_short_prompt_may_be_off_by_two_tokens():
    request = Request("", {}, Prompt([], tokens=20))
    found = [flaws(replies=[replace(REPLY, prompt_tokens=count)] * 2, request=request) for count in (22, 23)]
    assert list(map(len, found)) == [0, 2]


@pytest.mark.parametrize(
    ("rounds", "found"),
    [
        ({}, []),
        ({"client_cpu_share": [0.9], "client_lag_ms": [50], "throttled_share": [0.05]}, []),
        (
            {"client_cpu_share": [0.95, 0.99, 0.1]},
            ["client_behind: the client fell behind (CPU 95%, loop lag 0 ms); raise client.processes"],
        ),
        (
            {"client_lag_ms": [80, 90, 1]},
            ["client_behind: the client fell behind (CPU 0%, loop lag 80 ms); raise client.processes"],
        ),
        ({"client_lag_ms": [1, 900, 1]}, []),
        ({"decode_tps": [91, 100, 109]}, ["noisy: decode_tps varies by 9% between rounds"]),
        ({"output_tps": [90, 110]}, ["noisy: output_tps varies by 14% between rounds"]),
        ({"decode_tps": [92, 100, 108], "output_tps": [0, 0]}, []),
        (
            {"throttled_share": [0, 0, 0.18]},
            ["throttled: the GPU was throttled by heat or a hardware brake 6% of the time"],
        ),
    ],
    ids=str,
)
def test_the_flaws_over_all_rounds(rounds, found):
    assert [f"{code}: {message}" for code, message in validity.run_flaws(rounds)] == found


@pytest.mark.parametrize(
    ("chunks", "total", "per_step", "burst"),
    [
        ([1, 12], 13, 1, False),
        ([1, 13], 14, 1, True),
        ([1, 24], 25, 4, False),
        ([1, 25], 26, 4, True),
        ([13], 52, 1, False),
        ([13], 51, 1, True),
        ([], 26, 1, True),
        ([], 24, 1, False),
    ],
)
def test_a_burst_is_a_large_share_of_the_answer_in_one_chunk(chunks, total, per_step, burst):
    reply = Reply(0, 1, output_tokens=total, chunk_tokens=chunks, chunk_times=[0, 1])
    assert validity.is_burst(reply, per_step) is burst


def test_spans_that_only_touch_do_not_overlap():
    assert [
        validity.most_at_once(spans) for spans in ([], [(0, 1), (1, 2)], [(0, 3), (1, 2), (1.5, 4), (5, 6)])
    ] == [0, 1, 3]
