"""Is it still as fast? The baseline and the preset's `expect` judge these, so they need no assert."""

import pytest


def test_realistic(vllm_bench):
    vllm_bench.decode()


def test_acceptance(vllm_bench):
    vllm_bench.acceptance(concurrency=8)


@pytest.mark.vllm_cells(case="workload.coverage")
def test_coverage(vllm_bench, case):
    vllm_bench.cover(case)


@pytest.mark.vllm_cells(depth="workload.depths", c="workload.concurrency")
def test_throughput(vllm_bench, depth, c):
    vllm_bench.throughput(depth=depth, concurrency=c)


@pytest.mark.vllm_cells(depth="workload.cached_depths", c="workload.concurrency")
def test_cached_context(vllm_bench, depth, c):
    vllm_bench.throughput(depth=depth, concurrency=c, cached=True)


@pytest.mark.vllm_cells(cohort="workload.chat_cohorts")
def test_chat_c1(vllm_bench, cohort):
    vllm_bench.chat_c1(cohort)


@pytest.mark.vllm_cells(file="workload.prompt_files", c="workload.concurrency")
def test_own_prompts(vllm_bench, file, c):
    vllm_bench.throughput(prompts=file, concurrency=c)


@pytest.mark.vllm_cells(c="workload.concurrency")
def test_pooling(vllm_bench, c):
    vllm_bench.pooling(concurrency=c)
