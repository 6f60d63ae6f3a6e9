"""The summary blames only what may be at fault."""

import pytest
from builders import gated, rounds, run, timed
from support import summed_up

from pytest_vllmbench.reports import markdown, terminal

SPEED = "import pytest\ndef test_speed(vllm_bench): vllm_bench.throughput(32, 8)\n"
NEEDLE = (
    "@pytest.mark.vllm_quality\ndef test_needle(vllm_bench): assert vllm_bench.needle(1024).recall == 1\n"
)


@pytest.fixture
def recorded(project):
    project.suite(SPEED)
    project.record()
    return project


@pytest.mark.parametrize("selection", ["test", "needle"])
def test_a_change_is_a_suspect_also_where_the_baseline_lacks_the_test(recorded, selection):
    recorded.suite(SPEED + NEEDLE)
    result = recorded.run("-k", selection, wrong="needle")
    assert "Likely cause: the one change to the setup, env.SCRIPT_WRONG: unset -> needle" in summed_up(result)


def test_a_test_whose_own_server_does_not_start_is_told_of_its_own_setting(recorded):
    marker = "@pytest.mark.vllm_set({'env.SCRIPT_BOOT': 'crash'})\n"
    recorded.suite(SPEED + marker + "def test_other(vllm_bench): vllm_bench.decode()\n")
    summary = summed_up(recorded.run())
    assert summary.startswith("p: unstable. One of the servers did not start")
    assert "Likely cause: the one change to the setup, env.SCRIPT_BOOT: unset -> crash" in summary


@pytest.mark.parametrize(("limit", "ttft", "is_blamed"), [(1, 0.0101, False), (11, 0.012, True)])
def test_a_change_is_blamed_for_a_threshold_only_if_the_baseline_met_it(recorded, limit, ttft, is_blamed):
    result = recorded.run(
        f"--vllmbench-set=expect.ttft_ms=< {limit}", "--vllmbench-set=gate.tolerance=0.9", ttft=ttft
    )
    summary = summed_up(result)
    assert result.ret == 1
    assert ("Likely cause" in summary, "the baseline misses that too" in summary) == (
        is_blamed,
        not is_blamed,
    )


@pytest.mark.parametrize(("ttft", "is_explained"), [(90.0, False), (110.0, True)])
def test_a_doubt_is_explained_only_if_the_number_got_worse(ttft, is_explained):
    restless = [run(timed(ttft_ms=level, server_queue_ms=10.0)) for level in (60.0, 100.0, 160.0)]
    result = gated(run(timed(ttft_ms=ttft, server_queue_ms=20.0)), *restless)
    assert result.verdict == "inconclusive"
    assert ("in the queue" in terminal.summary_text(result)) == is_explained


def test_a_figure_that_was_only_observed_is_no_change_to_the_setup():
    before = run(timed(decode_tps=rounds(100)), identity={"boot.kv_tokens": "100000"})
    now = run(timed(decode_tps=rounds(50)), identity={"boot.kv_tokens": "100016"})
    summary = terminal.summary_text(gated(now, *[before] * 3))
    assert "The settings are the baseline's, but this was seen to differ: boot.kv_tokens" in summary


@pytest.mark.parametrize(("tpot", "is_offered"), [(0.002, False), (0.004, True)])
def test_the_summary_of_a_job_offers_why_after_a_failure(recorded, tpot, is_offered):
    recorded.run(tpot=tpot)
    assert ("`vllmbench why`" in markdown.summary(recorded.store.load("latest"), 10**6)) == is_offered
