import pytest
from support import SPECULATION, journal_entries

from pytest_vllmbench import InputError, NotMeasured
from pytest_vllmbench.errors import NotApplicable


@pytest.fixture
def exact(bench, monkeypatch):
    """A bench on which a request takes 100 ms to its first token, and 20 ms for each further one."""
    from scripted import clock

    monkeypatch.setattr(clock.load, "parse", clock.parse)
    monkeypatch.setattr(clock.processes, "send_batch", clock.send_batch)
    return lambda *args, **script: bench(*args, **{"exact": True, "ttft": 0.1, "tpot": 0.02} | script)


@pytest.mark.parametrize("api", ["chat", "completions"])
def test_throughput_gives_the_scripted_numbers(exact, api):
    run = exact(SPECULATION).throughput(200, 21, concurrency=4, depth=300, api=api)
    assert (run.decode_tps, run.ttft_ms, run.ttft_ms.p95, run.tpot_ms) == pytest.approx((50, 100, 100, 20))
    assert (run.output_tps, run.prefill_tps) == pytest.approx((4 * 21 / 0.5, 5000))
    assert (run.pp_tps, run.tg_tps, run.tg_req_tps) == pytest.approx((20_000, 200, 50))
    assert run.acceptance_length == pytest.approx(1 + 3 * run.acceptance_rate)
    assert len(run.decode_tps.rounds) == 3


def test_prompts_have_their_exact_length_with_the_template(exact):
    run = exact().throughput(333, 8, concurrency=12)
    assert {reply.prompt_tokens for reply in run.replies} == {333}


def test_each_request_is_cold_and_the_prompts_are_the_same_each_run(exact, tmp_path):
    for _ in range(2):
        exact(journal=str(tmp_path / "journal")).throughput(concurrency=2)
    bodies = [
        entry["body"]
        for entry in journal_entries(tmp_path / "journal", "body")
        if entry["body"]["max_tokens"] > 2
    ]
    assert len({body["cache_salt"] for body in bodies}) == len(bodies) == 16
    assert len({str(body["messages"]) for body in bodies}) == 2


def test_a_warm_up_at_full_concurrency_is_left_out(exact, tmp_path):
    run = exact(journal=str(tmp_path / "journal")).throughput(concurrency=4)
    assert len(run.replies) == 3 * 4
    assert len(journal_entries(tmp_path / "journal", "body")) == 1 + 4 + 3 * 4


def test_sampling_is_always_sent_and_recorded(exact, tmp_path):
    run = exact(journal=str(tmp_path / "journal")).throughput()
    body = journal_entries(tmp_path / "journal", "body")[-1]["body"]
    assert (body["temperature"], body["top_p"], body["seed"], body["top_k"]) == (0, 1, 0, -1)
    assert body["chat_template_kwargs"]["enable_thinking"] is False
    assert run._measurement.workload["sampling"] == {"temperature": 0, "top_p": 1, "seed": 0}


def test_a_cached_context(exact):
    run = exact().throughput(64, 8, depth=512, cached=True)
    assert 0.8 < run.cache_hit_rate < 512 / 576
    assert run.ctx_tg_tps == pytest.approx(50)
    assert "ctx_pp_tps" in run


def test_realistic_prompts_have_figures_for_each_class_and_position(exact):
    run = exact(SPECULATION).realistic(output_tokens=120)
    classes = {name.partition(".")[2] for name in run.metrics if name.startswith("acceptance_rate.")}
    assert len(classes) == 6
    assert run["decode_tps.code"] == pytest.approx(50)
    assert run["acceptance_at.0"] > run["acceptance_at.1"] > run["acceptance_at.2"]
    assert "first100_tps" in run
    assert not run._measurement.synthetic


def test_chat_c1_discards_a_pass_and_sends_its_cohort(exact, tmp_path):
    run = exact(journal=str(tmp_path / "journal")).chat_c1("sampled", 40)
    requests = journal_entries(tmp_path / "journal", "body")[1:]
    assert (len(requests), len(run.replies)) == (32, 24)
    assert {(r["body"]["temperature"], r["body"]["top_k"]) for r in requests} == {(1, 20)}


def test_reasoning_counts_as_output(exact):
    run = exact(thinking="reasoning", thinking_tokens=5).throughput()
    assert (run.output_tokens, run.ttft_ms, run.first_answer_ms) == pytest.approx((24, 100, 200))


def test_an_open_loop_past_its_capacity_shows_its_queue(exact):
    run = exact().open_loop(
        10,
        arrival="constant",
        requests=8,
        output_tokens=21,
        prompts=["a"],
        max_concurrency=1,
        limits={"e2e_ms": 1000},
    )
    assert (run.queue_ms, run.e2e_ms, run.goodput_share) == pytest.approx((1400, 1900, 0.25))


def test_a_trace_is_replayed(exact, tmp_path):
    (tmp_path / "t.jsonl").write_text('{"prompt": "a", "timestamp": 7}\n{"prompt": "b", "timestamp": 7.1}\n')
    first, second = exact().trace("t.jsonl", speed=2).replies[:2]
    assert second.scheduled - first.scheduled == pytest.approx(0.05)


def test_the_rate_search_brackets_the_capacity(exact, monkeypatch):
    from scripted import clock

    monkeypatch.setattr(
        clock.processes, "send_batch", lambda e, requests, _: clock.send_batch(e, requests, 1)
    )
    bench = exact(None, {"workload": {"arrival": "constant"}}, ttft=0.005, tpot=0.001)  # one slot, 10 ms each
    run = bench.max_rate(40, limits={"ttft_ms": 5.01}, requests=8, output_tokens=6, prompts=["a"])
    assert 100 / 1.05 <= run.max_rate_rps <= 100.1


def test_conversations_and_shared_prefixes_have_a_hit_rate(exact):
    bench = exact()
    assert 0.2 < bench.conversations(4, 2).cache_hit_rate < 0.9
    assert bench.shared_prefix(1000, 2).cache_hit_rate > 0.8


def test_a_soak_reports_retention(exact):
    assert exact().soak(0.2, 2).speed_retention == pytest.approx(1)


def test_a_hosted_endpoint_is_cold_by_a_fresh_prefix(exact, tmp_path):
    run = exact(hosted=True, journal=str(tmp_path / "journal")).throughput(prompts=["Tell a story."])
    texts = [
        entry["body"]["messages"][0]["content"] for entry in journal_entries(tmp_path / "journal", "body")[1:]
    ]
    assert len(set(texts)) == len(texts) == 4
    assert all(text.endswith("Tell a story.") for text in texts)
    assert run.decode_tps == pytest.approx(50)


def test_what_cannot_be_measured_says_why(exact):
    bench = exact({"max-model-len": 512})
    with pytest.raises(NotApplicable, match="needs 536 tokens of context, and the server's limit is 512"):
        bench.throughput(512)
    with pytest.raises(NotApplicable, match="nothing speculates"):
        bench.acceptance()
    with pytest.raises(InputError, match="concurrency: is 0"):
        bench.throughput(concurrency=0)
    run = bench.throughput()
    with pytest.raises(NotMeasured, match="drafted no tokens"):
        float(run.acceptance_rate)
    with pytest.raises(NotMeasured, match="did you mean 'decode_tps'"):
        float(run.decode_tpz)


def test_decode_speed_as_a_share_of_the_memory_bandwidth(exact):
    run = exact(None, {"hardware": {"bandwidth_gbs": 273, "active_weights_gb": 2.73}}).throughput()
    assert run.bandwidth_share == pytest.approx(0.5)
