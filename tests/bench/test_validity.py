import pytest
from support import SPECULATION, journal_entries

from pytest_vllmbench import InvalidMeasurement, NotMeasured
from pytest_vllmbench.gate import validity
from pytest_vllmbench.records.raw import Batch, Prompt, Reply, Request


def levels(run):
    return {finding.code: finding.level for finding in run.findings}


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ({"fault": "error", "fault_after": 3}, "failed_request: 1 of 1 requests failed.*the engine gave up"),
        ({"fault": "cut", "fault_after": 3}, "failed_request.*cut"),
        ({"fault": "429"}, "failed_request.*HTTP 429"),
        ({"fault": "short"}, "short_output: 12 of 24 tokens"),
        ({"fault": "restart", "fault_after": 3}, "restart: the server's counters fell"),
        ({"cache": "shared"}, "cache_hit: 48 prompt tokens came from the cache"),
        ({"collapse_over": 50}, "collapsed: .*speed and acceptance are void"),
    ],
    ids=["error", "cut", "429", "short", "restart", "cache", "collapse"],
)
def test_these_fail_the_test(bench, script, cause):
    with pytest.raises(InvalidMeasurement, match=cause):
        bench(**script).throughput()


def test_a_cold_cache_is_proven_by_counts_and_never_by_a_reset(bench):
    # Usage says nothing here, so the hits can only be seen in the counters.
    assert "cache_unknown" not in levels(bench(cache="unreported").throughput())
    assert levels(bench(cache="unreported", metrics="broken").throughput())["cache_unknown"] == "mark"
    batch = Batch([], [], 0.0, counters={"cache_hits": 64})
    assert [code for code, _ in validity.batch_flaws(batch)] == ["cache_hit"]


def test_foreign_traffic_voids_the_number(bench):
    run = bench(fault="foreign").throughput()
    assert levels(run)["foreign_traffic"] == "void"


def test_it_waits_for_an_idle_server_within_a_limit(bench, tmp_path):
    assert "void" not in levels(bench(busy_polls=20).throughput()).values()
    with pytest.raises(InvalidMeasurement, match="busy_server: 1 other requests"):
        bench(None, {"timeouts": {"idle": 0.2}}, busy_polls=10**6, journal=str(tmp_path / "j")).throughput()
    assert len(journal_entries(tmp_path / "j", "body")) == 1


def test_broken_metrics_leave_idle_unknown_and_acceptance_absent(bench):
    run = bench(SPECULATION, metrics="broken").throughput()
    assert levels(run)["idle_unknown"] == "mark"
    with pytest.raises(NotMeasured, match="no speculation counters"):
        float(run.acceptance_rate)


def test_a_burst_leaves_decode_timings_out(bench):
    run = bench(fault="burst").throughput(output_tokens=100)
    assert levels(run)["burst"] == "mark"
    assert ("decode_tps" in run, "e2e_ms" in run, run.tokens_per_chunk) == (False, True, 50)


def test_preemptions_and_a_queue_are_marked_and_a_preset_can_make_them_fail(bench):
    assert levels(bench(fault="preempt").throughput())["preemption"] == "mark"
    assert levels(bench(slots=2, ttft=0.1).throughput(concurrency=4))["queued"] == "mark"
    with pytest.raises(InvalidMeasurement, match="preemption"):
        bench(None, {"gate": {"validity": {"preemption": "fail"}}}, fault="preempt").throughput()


def test_a_missed_concurrency_and_m3_a_wrong_length_are_found():
    request = Request("", {}, Prompt([], tokens=4000))
    replies = [Reply(at, at + 0.5, prompt_tokens=4106, cached_tokens=0) for at in (0, 1)]
    found = dict(validity.batch_flaws(Batch([request] * 2, replies, 0.0, concurrency=2)))
    assert found.keys() == {"missed_concurrency", "prompt_length"}


@pytest.mark.parametrize(
    ("rounds", "codes"),
    [
        ({"client_cpu_share": [0.95, 0.99, 0.97]}, ["client_behind"]),
        ({"client_lag_ms": [80, 90, 1]}, ["client_behind"]),
        ({"client_lag_ms": [1, 900, 1]}, []),
        ({"decode_tps": [100, 120, 90]}, ["noisy"]),
        ({"decode_tps": [100, 103, 98]}, []),
        ({"throttled_share": [0, 0.5, 0.5]}, ["throttled"]),
        ({"other_gpu_processes": [0, 1, 0]}, ["gpu_shared"]),
    ],
)
def test_flaws_over_all_rounds(rounds, codes):
    assert [code for code, _ in validity.run_flaws(rounds)] == codes


def test_a_drafter_that_accepts_nothing_is_named(serve, attach):
    with pytest.raises(InvalidMeasurement, match=r"dead_drafter: 0 of .* weights did not load"):
        attach(serve(SPECULATION, accept=0)).acceptance()


def test_dead_draft_positions_are_pointed_out(bench):
    run = bench({"speculative-config": {"num_speculative_tokens": 8}}, accept=0.2).acceptance()
    assert "try num_speculative_tokens" in next(f.message for f in run.findings if f.code == "dead_positions")
