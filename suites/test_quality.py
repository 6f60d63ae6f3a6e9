"""Is it still right? These run first. The preset's `quality` section sets their sizes and limits."""

import pytest

pytestmark = pytest.mark.vllm_quality


def test_audit(vllm_bench):
    vllm_bench.audit()


def test_outputs(vllm_bench):
    vllm_bench.outputs()


def test_drift(vllm_bench):
    vllm_bench.drift(reuse=True)


def test_vectors(vllm_bench):
    vllm_bench.vectors()


@pytest.mark.vllm_cells(length="quality.needle_lengths")
def test_needle(vllm_bench, vllm_preset, length):
    run = vllm_bench.needle(length, together=True)
    assert run.recall >= vllm_preset.quality.required_recall, run.misses


def test_canaries(vllm_bench, vllm_preset):
    run = vllm_bench.canaries(concurrency=8)
    assert run.canary_pass_rate >= vllm_preset.quality.required_pass_rate, run.misses


def test_tool_calls(vllm_bench, vllm_preset):
    run = vllm_bench.tool_calls()
    assert run.tool_pass_rate >= vllm_preset.quality.required_pass_rate, run.misses


def test_agent(vllm_bench, vllm_preset):
    run = vllm_bench.agent()
    assert run.agent_pass_rate >= vllm_preset.quality.required_pass_rate, run.misses


def test_thinking(vllm_bench):
    vllm_bench.thinking()


def test_features(vllm_bench):
    vllm_bench.features()


def test_structured_output(vllm_bench, vllm_preset):
    run = vllm_bench.structured_output(concurrency=8)
    assert run.structured_pass_rate >= vllm_preset.quality.min_pass_rate, run.misses


@pytest.mark.vllm_cells(against="quality.consistency")
def test_consistency(vllm_bench, against):
    run = vllm_bench.consistency(against, reuse=True)
    assert run.consistency_rate == 1, run.misses


@pytest.mark.vllm_cells(reference="quality.reference")
def test_matches_reference(vllm_bench, reference):
    run = vllm_bench.consistency(reference, reuse=True)
    assert run.consistency_rate == 1, run.misses


@pytest.mark.vllm_cells(file="quality.checks")
def test_own_checks(vllm_bench, vllm_preset, file):
    run = vllm_bench.checks(file, concurrency=8)
    assert run.check_pass_rate >= vllm_preset.quality.min_pass_rate, run.misses
