import asyncio
import resource
import socket
import threading
from contextlib import closing
from statistics import fmean
from time import perf_counter

import pytest
import trustme
from support import DATA, journal_entries

from pytest_vllmbench import InvalidMeasurement, ServerError
from pytest_vllmbench.client import control, load, wire
from pytest_vllmbench.client.control import Control, retry_wait
from pytest_vllmbench.client.load import send_batch
from pytest_vllmbench.client.processes import send_spread
from pytest_vllmbench.records.raw import Endpoint, Prompt, Request
from pytest_vllmbench.workloads.formulas import most_at_once


def request(text="Hello", tokens=4, at=None):
    prompt = Prompt(Prompt.of(text).messages, at=at)
    body = {"messages": prompt.messages, "max_tokens": tokens, "stream": True, "stream_options": {}}
    return Request("chat/completions", body, prompt)


def test_times_are_never_earlier_than_the_server_sent(serve):
    (reply,) = send_batch(Endpoint(serve(ttft=0.1, tpot=0.02)), [request(tokens=6)], 1).replies
    assert reply.first_token - reply.sent >= 0.099
    assert reply.last_token - reply.sent >= 0.199
    assert reply.output_tokens == 6


def test_2048_streams_are_held_at_once_under_a_low_file_limit(serve, cleanup):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= limits[1] < 2400:
        pytest.skip("the hard limit on open files is too low here")
    cleanup.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
    load.raise_file_limit(2048)  # for the server
    url = serve(ttft=1.5)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    replies = send_batch(Endpoint(url), [request(tokens=2)] * 2048, 2048).replies
    assert {reply.error for reply in replies} == {None}
    assert most_at_once([(reply.sent, reply.ended) for reply in replies]) == 2048


def test_nothing_is_parsed_while_a_request_is_timed_even_in_a_round_that_spills(serve, monkeypatch):
    monkeypatch.setattr(load, "KEPT_IN_MEMORY", 1000)
    monkeypatch.setattr(load, "LARGE_ROUND", 10)
    parsed_at, parse = [], load.parse
    monkeypatch.setattr(load, "parse", lambda exchange: parsed_at.append(perf_counter()) or parse(exchange))
    replies = send_batch(Endpoint(serve()), [request(tokens=n) for n in range(2, 22)], 2).replies
    assert min(parsed_at) > max(reply.ended for reply in replies)
    assert [(reply.output_tokens, len(reply.chunk_times)) for reply in replies] == [
        (n, n) for n in range(2, 22)
    ]
    assert all(reply.sent < reply.chunk_times[0] == reply.first_token for reply in replies)
    assert replies[0].expanded().chunk_times == [replies[0].first_token, replies[0].last_token]


def test_a_hard_file_limit_is_named(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (1024, 1024))
    with pytest.raises(InvalidMeasurement, match="raise `nofile`"):
        load.raise_file_limit(1024)


def test_latency_counts_from_the_scheduled_arrival(serve):
    requests = [request(tokens=1, at=0.02 * index) for index in range(8)]
    replies = send_batch(Endpoint(serve(ttft=0.1)), requests, 1).replies
    assert [reply.scheduled - replies[0].scheduled for reply in replies] == pytest.approx(
        [r.prompt.at for r in requests]
    )
    assert fmean(reply.sent - reply.arrival for reply in replies) >= 0.279  # 3.5 x (0.1 - 0.02)
    assert fmean(reply.ended - reply.arrival for reply in replies) >= 0.379


def test_a_socket_closed_while_idle_is_retried_and_counted(cleanup):
    listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))

    def drop_then_answer():
        for answer in (b"", (DATA / "vllm-0.32-chat.http").read_bytes()):
            with listener.accept()[0] as connection:
                connection.recv(65536)
                connection.sendall(answer)

    threading.Thread(target=drop_then_answer, daemon=True).start()
    batch = send_batch(Endpoint(f"http://127.0.0.1:{listener.getsockname()[1]}/v1"), [request()], 1)
    assert (batch.replies[0].error, batch.client.retries) == (None, 1)


@pytest.mark.parametrize(
    ("script", "limits", "cause"),
    [
        ({"fault": "hang", "fault_after": 0}, {"stall": 0.3}, "stalled for 0.3 s"),
        ({"tpot": 0.05}, {"deadline": 0.3}, "past its deadline"),
    ],
)
def test_a_request_that_never_ends_fails_and_the_rest_are_not_sent(serve, script, limits, cause):
    first, second = send_batch(Endpoint(serve(**script), **limits), [request(tokens=1000)] * 2, 1).replies
    assert cause in first.error
    assert second.error.startswith("not sent")


def test_a_closed_port_and_a_refusal_are_failed_requests(serve, free_port):
    assert (
        "cannot connect"
        in send_batch(Endpoint(f"http://127.0.0.1:{free_port()}"), [request()], 1).replies[0].error
    )
    assert (
        "HTTP 400: This model's" in send_batch(Endpoint(serve()), [request(tokens=9999)], 1).replies[0].error
    )


def test_several_processes_keep_each_reply_with_its_request(serve):
    requests = [request(f"Say: {index}") for index in range(11)]
    batch = send_spread(Endpoint(serve()), requests, 3, 2)
    assert [reply.text for reply in batch.replies] == [str(index) for index in range(11)]
    assert batch.client.processes == 2


def test_it_works_inside_an_event_loop(serve):
    async def test():
        return send_batch(Endpoint(serve()), [request("Say: hi")], 1)

    assert asyncio.run(test()).replies[0].text == "hi"


def test_https_a_path_prefix_headers_body_fields_and_a_key(serve, attach, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    journal = tmp_path / "journal"
    url = serve(env={"VLLM_API_KEY": "open-sesame"}, tls=str(tmp_path / "server.pem"), journal=str(journal))
    client = {"ca_file": str(tmp_path / "ca.pem"), "headers": {"X-Team": "a"}, "extra_body": {"priority": 3}}
    with pytest.raises(ServerError, match="CERTIFICATE_VERIFY_FAILED"):
        attach(url)
    with pytest.raises(ServerError, match=r"401.*client\.api_key"):
        attach(url, client=client)
    assert (
        attach(url.replace("/v1", "/llm/v1"), client=client | {"api_key": "open-sesame"})
        .throughput()
        .decode_tps
    )
    last = journal_entries(journal, "body")[-1]
    assert (last["path"], last["headers"]["x-team"], last["body"]["priority"]) == (
        "/llm/v1/chat/completions",
        "a",
        3,
    )


def test_proxy_variables_do_not_touch_loopback(bench, monkeypatch, free_port):
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{free_port()}")
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    assert bench().throughput().output_tokens == 24


def test_responses_and_scrapes_past_their_limits_are_refused(serve, monkeypatch):
    endpoint = Endpoint(serve())
    with closing(Control(endpoint)) as calls:
        assert calls.scrape().counters
        monkeypatch.setattr(control, "SCRAPE_LIMIT", 100)
        assert not calls.scrape().counters
    monkeypatch.setattr(wire, "RESPONSE_LIMIT", 500)
    assert "over the limit" in send_batch(endpoint, [request(tokens=50)], 1).replies[0].error


@pytest.mark.parametrize(
    ("header", "wait"),
    [("3", 3), (None, 4), ("soon", 4), ("9999", 120), ("Wed, 21 Oct 2015 07:28:00 GMT", 0), ("nan", 0)],
)
def test_retry_after(header, wait):
    assert retry_wait(header, 2) == wait
