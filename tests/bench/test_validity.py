import pytest
from support import SPECULATION, journal_entries

from pytest_vllmbench import InvalidMeasurement, NotMeasured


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
        ({"collapse_over": 50}, "collapsed: .*speed and acceptance were discarded"),
    ],
    ids=["error", "cut", "429", "short", "restart", "collapse"],
)
def test_these_fail_the_test(bench, script, cause):
    with pytest.raises(InvalidMeasurement, match=cause):
        bench(**script).throughput()


def test_a_cold_cache_is_proven_by_counts_and_never_by_a_reset(bench):
    # Usage says nothing here, so the hits can only be seen in the counters.
    assert "cache_unknown" not in levels(bench(cache="unreported").throughput())
    assert levels(bench(cache="unreported", metrics="broken").throughput())["cache_unknown"] == "mark"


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


def test_a_drafter_that_accepts_nothing_is_named(serve, attach):
    with pytest.raises(InvalidMeasurement, match=r"dead_drafter: 0 of .* weights did not load"):
        attach(serve(SPECULATION, accept=0)).acceptance()


def test_dead_draft_positions_are_pointed_out(bench):
    run = bench({"speculative-config": {"num_speculative_tokens": 8}}, accept=0.2).acceptance()
    assert "try num_speculative_tokens" in next(f.message for f in run.findings if f.code == "dead_positions")
