import json
import random
from itertools import pairwise

import pytest
from msgspec.structs import replace
from support import DATA

from pytest_vllmbench.client import stream, wire
from pytest_vllmbench.client.stream import parse
from pytest_vllmbench.workloads.formulas import request_figures

CHAT = (DATA / "vllm-0.32-chat.http").read_bytes()
USAGE = {"choices": [], "usage": {"prompt_tokens": 5, "completion_tokens": 8}}
FINISH = {"choices": [{"delta": {}, "finish_reason": "stop"}]}


class Quiet:
    def abort(self):
        pass


def received(*reads):
    """The reply that these network reads make, through the real connection."""
    connection = wire.Wire()
    connection.connection_made(Quiet())
    for data in reads:
        connection.data_received(data)
    return parse(connection.exchange)


def untimed(reply):
    times = dict.fromkeys(["sent", "ended", "first_response", "first_token", "first_answer", "last_token"], 0)
    return replace(reply, chunk_times=[0] * len(reply.chunk_times), **times)


def sse(event, end="\n\n"):
    return f"data: {event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)}{end}".encode()


def timed(*events):
    exchange = wire.Exchange()
    exchange.status, exchange.sent, exchange.ended = 200, 0.0, events[-1][0]
    exchange.stamps = [time for time, _ in events]
    exchange.pieces = [event if isinstance(event, bytes) else sse(event) for _, event in events]
    return parse(exchange)


def delta(tokens=None, **fields):
    usage = None if tokens is None else {"prompt_tokens": 5, "completion_tokens": tokens}
    return {"choices": [{"delta": fields}], "usage": usage}


def whole(*events):
    return timed(*events, *((events[-1][0], last) for last in (FINISH, USAGE, "[DONE]")))


def test_a_real_chat_stream():
    reply = received(CHAT)
    assert (reply.error, reply.text, reply.finish_reason) == (
        None,
        "The red fox ran over the old bridge.",
        "stop",
    )
    assert (reply.prompt_tokens, reply.output_tokens, reply.cached_tokens) == (41, 10, 0)
    assert reply.chunk_tokens == [1, 1, 1, 4, 2, 1]
    assert (len(reply.token_ids), len(reply.prompt_token_ids)) == (10, 41)


def test_keep_alive_comments_are_no_progress():
    connection = wire.Wire()
    connection.data_received(b"HTTP/1.1 200 OK\r\n\r\n" + sse(delta(content="a")))
    before = connection.last_progress()
    connection.data_received(b": keep-alive\n\n")
    assert connection.last_progress() == before > connection.exchange.sent
    connection.data_received(sse(delta(content="b")))
    assert connection.last_progress() > before


def test_a_real_completions_stream():
    reply = received((DATA / "vllm-0.32-completions.http").read_bytes())
    assert (reply.error, reply.text, reply.output_tokens) == (None, " four, five,", 4)
    assert reply.prompt_token_ids == [2705, 28, 827, 28, 1296, 28]


def test_a_real_stream_with_logprobs():
    reply = received((DATA / "vllm-0.32-logprobs.http").read_bytes())
    assert reply.token_ids == [next(iter(rating)) for rating in reply.ratings] == [282, 4461, 28]
    assert reply.ratings[2][338] == pytest.approx(-3.269574)


def test_every_split_of_the_bytes_gives_the_same_reply():
    expected, rng = untimed(received(CHAT)), random.Random(1)
    splits = [[at] for at in range(1, len(CHAT))] + [list(range(1, len(CHAT)))]
    splits += [sorted(rng.sample(range(1, len(CHAT)), rng.randint(2, 60))) for _ in range(300)]
    for cuts in splits:
        reads = [CHAT[start:end] for start, end in pairwise([0, *cuts, len(CHAT)])]
        assert untimed(received(*reads)) == expected, cuts


@pytest.mark.parametrize("end", ["\n\n", "\r\n\r\n", "\r\r"])
def test_spaces_and_unicode_line_breaks_survive_any_split(end):
    text = "  a \u2028 b\u2029\x85語😀 "
    body = b": keep-alive\n\n" + b"".join(sse(e, end) for e in (delta(content=text), FINISH, USAGE, "[DONE]"))
    for at in range(1, len(body)):
        reply = timed((1, body[:at]), (2, body[at:]))
        assert (reply.error, reply.text) == (None, text)


def test_a_large_event_is_read_and_one_past_the_limit_is_refused(monkeypatch):
    assert len(whole((1, delta(content="x" * 3_000_000))).text) == 3_000_000
    monkeypatch.setattr(stream, "EVENT_LIMIT", 1000)
    assert "over the limit" in whole((1, delta(content="x" * 2000))).error


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        ([delta(content="a"), {"error": {"message": "engine died"}}, "[DONE]"], "engine died"),
        ([delta(content="a")], "cut before a finish reason"),
        (["[DONE]"], "cut before a finish reason"),
        ([delta(content="a"), FINISH, USAGE], "cut before [DONE]"),
        ([delta(content="a"), FINISH, "[DONE]"], "no usage"),
        ([{"choices": [{"finish_reason": "abort"}]}, USAGE, "[DONE]"], "'abort'"),
        (["{broken"], "not valid"),
        ([{"choices": "none"}], "not valid"),
    ],
)
def test_a_stream_that_does_not_end_well_is_a_failed_request(events, cause):
    assert cause in timed(*enumerate(events)).error


@pytest.mark.parametrize("channel", ["reasoning", "reasoning_content"])
def test_ttft_is_the_first_output_on_any_channel(channel):
    reply = whole(
        (0.01, delta(role="assistant", content="")),
        (0.1, delta(**{channel: "hm"}, tool_calls=None)),
        (0.5, delta(content="yes")),
    )
    values = request_figures([reply], 1).values
    assert (values["ttft_ms"], values["first_answer_ms"]) == pytest.approx((100, 500))
    assert (reply.first_response, reply.reasoning, reply.text) == (0.01, "hm", "yes")


def test_tokens_come_from_usage_and_never_from_chunks():
    reply = whole(
        (0.1, delta(1, content="a")), (0.13, delta(5, content="bcde")), (0.16, delta(8, content="fgh"))
    )
    figures = request_figures([reply], 0.16)
    assert (reply.output_tokens, reply.chunk_tokens) == (8, [1, 4, 3])
    assert (figures.values["ttft_ms"], figures.values["tpot_ms"]) == pytest.approx((100, 60 / 7))
    assert figures.samples["chunk_gap_ms"] == pytest.approx([30, 30])


def test_a_run_of_spaces_counts_as_the_server_counted_it():
    assert whole((0.1, delta(content="    ")), (0.2, delta(content="    "))).output_tokens == 8


def test_cached_tokens_that_are_not_reported_are_not_zero():
    assert whole((0.1, delta(content="a"))).cached_tokens is None


def test_tool_calls_are_put_together_from_their_parts():
    parts = [
        (0, {"name": "f"}),
        (1, {"name": "g", "arguments": "{}"}),
        (0, {"arguments": '{"a"'}),
        (0, {"arguments": ":1}"}),
    ]
    reply = whole(*((1, delta(tool_calls=[{"index": index, "function": part}])) for index, part in parts))
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("f", '{"a":1}'), ("g", "{}")]


def test_fuzzed_bytes_never_crash_and_a_success_is_always_whole():
    rng = random.Random(2)
    scraps = [b"null", b"[]", b'"', b"\xff", b"-1", b"1e999", b"\n", b"data:", b"\\ud800", b"9" * 30, b""]
    for _ in range(3000):
        data = bytearray(CHAT[CHAT.index(b"data:") :])
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(data))
            data[at : at + rng.choice([0, 1, 4, 200])] = rng.choice(scraps)
        reply = timed((1, bytes(data)))
        assert reply.error or (reply.output_tokens > 0 and reply.finish_reason and reply.first_token)
        assert len(reply.text.encode()) < 1000
