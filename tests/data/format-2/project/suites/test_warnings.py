"""Is it still right after the load, and did it start as it was meant to? These run last."""


def test_audit_after_load(vllm_bench):
    vllm_bench.audit(["after"])


def test_agent_after_load(vllm_bench, vllm_preset):
    run = vllm_bench.agent()
    assert run.agent_pass_rate >= vllm_preset.quality.required_pass_rate, run.misses


def test_server_log(vllm_bench):
    vllm_bench.boot_log()
