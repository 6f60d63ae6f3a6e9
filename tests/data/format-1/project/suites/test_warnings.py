"""Did it start as it was meant to? This runs last, so that it also sees what the other tests logged."""


def test_server_log(vllm_bench):
    vllm_bench.boot_log()
