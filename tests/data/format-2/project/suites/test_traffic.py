"""Does it hold up under traffic? Each test runs when the preset's `workload` gives it a size."""

import pytest


@pytest.mark.vllm_cells(rate="workload.rates")
def test_open_loop(vllm_bench, rate):
    vllm_bench.open_loop(rate)


@pytest.mark.vllm_cells(file="workload.traces")
def test_trace(vllm_bench, file):
    vllm_bench.trace(file)


@pytest.mark.vllm_cells(start="workload.search_rates")
def test_max_rate(vllm_bench, start):
    assert vllm_bench.max_rate(start).max_rate_rps >= start / 8


@pytest.mark.vllm_cells(turns="workload.turns")
def test_conversations(vllm_bench, turns):
    vllm_bench.conversations(turns)


@pytest.mark.vllm_cells(prefix="workload.shared_prefixes")
def test_shared_prefix(vllm_bench, prefix):
    vllm_bench.shared_prefix(prefix)


@pytest.mark.vllm_cells(seconds="workload.soak_seconds")
def test_soak(vllm_bench, seconds):
    assert vllm_bench.soak(seconds).speed_retention >= 0.8
