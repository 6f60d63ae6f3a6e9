"""A server that is fluent and wrong fails its first run, with no baseline; a noisy or limited one does not."""

import pytest
from standins.hosts import RTX_3090
from support import SPECULATION, WORST_GPU, deviation_for, said, summed_up

AUDIT = "def test_audit(vllm_bench):\n    vllm_bench.audit()\n"
DRIFT = "def test_drift(vllm_bench):\n    vllm_bench.drift()\n"
PATHS = ["alone", "short", "batch", "beside", "depth", "cache", "sampled", "sampler", "after"]


@pytest.fixture
def audited(project):
    project.suite(AUDIT)
    return project


def audit_of(project):
    return project.latest.cases[0].measurements[0]


def wrong_paths(project):
    return [r.metric.partition(".")[2] for r in project.latest.rulings if r.status == "broken" and r.metric]


def test_a_healthy_server_reads_zero_on_every_path(audited):
    audited.preset(server=SPECULATION)
    assert audited.run().ret == 0
    assert list(audit_of(audited).paths) == PATHS
    assert audit_of(audited).metrics["audit_kl"].value < 1e-9


@pytest.mark.parametrize(
    ("script", "path", "words"),
    [
        (
            {"state_fault": "short"},
            "short",
            "right for a lone request; wrong after a very short prompt: decode and",
        ),
        ({"state_fault": "crowd"}, "batch", "right for a lone request; wrong in a batch of 24: decode and"),
        (
            {"state_fault": "beside"},
            "beside",
            "right for a lone request; wrong beside a long prompt of 4096 tokens",
        ),
        ({"state_fault": "deep"}, "depth", "right for a lone request; wrong at a depth of 16334 tokens"),
        (
            {"state_fault": "cached", "block": 1600},
            "cache",
            "right for a lone request; wrong on a cache hit of 1600 tokens",
        ),
        ({"sampler_fault": "hot"}, "sampler", "wrong in the sampler: asked for temperature"),
        ({"sampler_fault": "cool"}, "sampler", "wrong in the sampler: asked for temperature"),
        ({"sampler_fault": "no_top_k"}, "sampled", "token(s) were outside the server's own top-k"),
    ],
    ids=["short", "batch", "beside", "depth", "cache", "hot", "cool", "top-k"],
)
def test_a_fault_on_one_path_is_named(audited, script, path, words):
    if path in ("batch", "beside"):
        audited.use_exact_clock(False)  # the streams must really overlap
    flags = {"max-num-seqs": 24, "max-model-len": 16384, "dtype": "float32"}
    audited.preset(server=SPECULATION | flags, script={"tpot": 0.004})
    result = audited.run(**script)
    assert (result.ret, audited.latest.verdict, words in said(result)) == (1, "fast-but-invalid", True), said(
        result
    )
    assert path in wrong_paths(audited)
    assert set(wrong_paths(audited)) <= {path, "sampled", "sampler"}


def test_a_failure_shows_the_first_bad_token_in_its_context(audited):
    result = audited.run(sampler_fault="lenient")
    result.stdout.fnmatch_lines(
        [
            "*audit: wrong for a lone request: * token(s) were not the server's own top choice",
            "  the answer's token * is ' *', in place of ' *':",
            "  ' * *>>> *<<< *'",
        ]
    )
    assert audit_of(audited).paths["alone"][0].kl < 1e-9


def test_a_fault_that_comes_with_use_is_blamed_on_the_load(audited):
    audited.run(state_fault="late")
    reasons = " ".join(ruling.reason for ruling in audited.latest.rulings)
    assert "right for a lone request; wrong after the load" in reasons
    assert "alone" not in wrong_paths(audited)


def test_a_noisy_gpu_passes_and_a_fault_on_it_still_shows(audited):
    audited.preset(script=WORST_GPU)
    assert audited.run().ret == 0
    assert 0.02 < audit_of(audited).metrics["audit_floor"].value < 0.06
    assert audited.run(state_fault="deep", damage=1.5).ret == 1
    assert wrong_paths(audited) == ["depth"]


def test_noise_past_any_healthy_servers_is_no_excuse(audited):
    assert (audited.run(noise=1.2).ret, audited.latest.verdict) == (1, "fast-but-invalid")


def test_a_baseline_tightens_the_limit(audited):
    audited.preset(script={"noise": 0.02})
    slight = {"state_fault": "always", "damage": 0.25}
    assert audited.run(**slight).ret == 0
    audited.record()
    assert (audited.run().ret, audited.run(**slight).ret) == (0, 1)


@pytest.mark.parametrize("scoring", ["corrupt", "refused", "fatal"])
def test_a_server_that_cannot_score_prompts_is_not_blamed_or_killed(project, scoring):
    project.suite(AUDIT + DRIFT)
    project.preset(script={"scoring": scoring})
    project.record()
    project.run("--vllmbench-strict").assert_outcomes(passed=2)
    assert project.run(state_fault="deep").ret == 1
    assert wrong_paths(project) == ["depth"]
    project.run("-k", "drift", lossy=1.5).stdout.fnmatch_lines(["*drift: a KL of *"])


def test_without_logprobs_in_decode_the_margin_stands_in_or_it_skips(audited):
    assert audited.run(max_logprobs=5, state_fault="always").ret == 1
    result = audited.run("-rs", max_logprobs=0)
    result.assert_outcomes(skipped=1)
    assert "no logprobs that can be trusted" in said(result)


def test_a_path_that_cannot_be_tried_is_named_and_is_unchecked_if_the_baseline_had_it(audited):
    audited.record()
    result = audited.run(cache="off")
    assert audited.latest.verdict == "unchecked"
    assert "the baseline has the path 'cache', and it could not be tried now" in said(result)


def test_each_check_can_be_turned_off(project):
    project.suite(AUDIT + DRIFT + "def test_agent(vllm_bench):\n    vllm_bench.agent()")
    project.preset(quality={"audit": False, "drift": False, "agent": False})
    project.run().assert_outcomes(skipped=0)
    assert [(case.outcome, case.unused) for case in project.latest.cases] == [("skipped", True)] * 3
    assert len(project.requests) == 1  # the readiness probe


def test_an_attached_server_gets_only_short_requests(audited, serve):
    url = serve({"max-model-len": 200_000, "max-num-seqs": 256}, journal=str(audited.journal))
    audited.preset(launch={"url": url}, env=None)
    assert audited.run().ret == 0
    bodies = [entry["body"] for entry in audited.requests if "prompt" in entry["body"]]
    assert max(len(body["prompt"]) for body in bodies if "prompt_logprobs" in body) <= 640
    assert max(len(body["prompt"]) for body in bodies) < 4200
    assert audit_of(audited).paths["batch"][0].label == "in a batch of 16"


BFLOAT16 = {"noise": deviation_for(0.0015 / 2), "ties": 0.03}
QUICK = {"depth": 256}


def test_the_servers_own_penalties_do_not_reach_the_audit(audited):
    defaults = {"presence_penalty": 1.5, "frequency_penalty": 0.5}
    audited.preset(server={"override-generation-config": defaults}, quality={"audit": {"paths": ["alone"]}})
    assert (audited.run().ret, audited.latest.verdict) == (0, "pass")


@pytest.mark.parametrize(
    ("rows", "fault", "words"),
    [
        # The server counts its rows as they arrive, which need not be the order of sending.
        (256, {"state_fault": "row", "bad_row": 200}, "in row {worst} (KL 0.2"),
        (64, {"state_fault": "crowd", "damage": deviation_for(0.026)}, "on the same text (KL 0.02"),
    ],
    ids=["row", "leak"],
)
def test_a_slight_fault_of_a_large_batch_shows_at_a_gpus_noise(audited, rows, fault, words):
    audit = QUICK | {"batch": rows, "paths": ["alone", "short", "batch", "depth", "cache"]}
    audited.preset(script=BFLOAT16, quality={"audit": audit})
    result = audited.run(**fault)
    rows_of_tries = [found.worst_row for found in audit_of(audited).paths["batch"]]
    words = words.format(worst=max(rows_of_tries, key=lambda row: row.kl).number)
    assert (audited.latest.verdict, wrong_paths(audited), words in said(result)) == (
        "fast-but-invalid",
        ["batch"],
        True,
    ), said(result)


def test_the_batch_is_as_large_as_vllms_default_and_its_kv_cache_allow(audited):
    audited.preset(quality={"audit": {"paths": ["batch"], "tokens": 8}}, hardware={"gpus": 0})
    audited.run()
    assert audit_of(audited).paths["batch"][0].label == "in a batch of 128"  # of 23,296 tokens
    audited.run(kv_tokens=500_000)
    assert audit_of(audited).paths["batch"][0].label == "in a batch of 256"


def test_a_batch_invariant_gpu_is_not_held_to_the_limit_of_float32(audited):
    audited.preset(script={"gap": deviation_for(0.02)}, quality={"audit": QUICK})
    assert audited.run().ret == 0
    assert audit_of(audited).metrics["audit_floor"].value < 1e-9
    assert audited.run("--vllmbench-set=server.dtype=float32").ret == 1
    assert audited.run(state_fault="cached").ret == 1


def compressed(project, **keys):
    project.preset(
        server={"kv-cache-dtype": "turboquant_3bit_nc"},
        script={"cache_gap": deviation_for(0.1)},
        quality={"audit": QUICK | {"batch": 8}},
        **keys,
    )


def test_a_cache_that_is_lossy_by_design_has_a_price(audited):
    compressed(audited)
    assert "is over what passes unless gate.max_kl accepts more (0.05)" in said(audited.run())
    compressed(audited, gate={"max_kl": 0.15})
    result = audited.run()
    assert result.ret == 0
    result.stdout.fnmatch_lines(
        [
            "The model's predictions moved by a KL of 0.* (decoding from a KV cache in turboquant_3bit_nc; 99th*"
        ]
    )
    assert audited.run(state_fault="cached", damage=2).ret == 1
    assert wrong_paths(audited) == ["cache"]


def test_a_price_excuses_no_gap_that_the_cache_does_not_explain(audited):
    compressed(audited, gate={"max_kl": 0.15})
    in_decoding = {"cache_gap": deviation_for(0.003), "gap": deviation_for(0.1)}
    assert (audited.run(**in_decoding).ret, "alone" in wrong_paths(audited)) == (1, True)
    assert audited.run("--vllmbench-set=server.kv-cache-dtype=auto").ret == 1
    assert "cannot be told from a fault" in summed_up(audited.run(cache="off", **in_decoding))


def test_a_priced_cache_may_be_new_to_the_baseline_and_only_then_excuses_new_text(audited):
    audited.suite(AUDIT + "def test_outputs(vllm_bench):\n    vllm_bench.outputs()\n")
    compressed(audited, gate={"max_kl": 0.15})
    audited.record("--vllmbench-set=server.kv-cache-dtype=auto", cache_gap=0)
    result = audited.run(text="new")
    assert result.ret == 0, said(result)
    audited.record()
    assert (audited.run(text="new").ret, audited.latest.verdict) == (1, "changed-output")


def in_fp8(project, script=BFLOAT16, paths=None, **keys):
    project.preset(
        server={"kv-cache-dtype": "fp8"},
        script=script | {"cache_gap": deviation_for(0.003)},
        quality={"audit": QUICK | {"batch": 8, "paths": paths}},
        **keys,
    )


def test_a_broken_prefix_cache_does_not_set_its_own_allowance(audited):
    in_fp8(audited, gate={"max_kl": 0.15})
    audited.run(state_fault="cached", damage=deviation_for(0.15))
    assert wrong_paths(audited) == ["cache"]


def test_a_caches_gap_may_not_grow_past_its_baselines(audited):
    in_fp8(audited)
    audited.record()
    assert (audited.run().ret, audited.run(cache_gap=deviation_for(0.04)).ret) == (0, 1)


def test_two_paths_are_enough_for_a_price(audited):
    in_fp8(audited, paths=["alone", "batch"])
    assert "is over what passes" in said(audited.run(cache_gap=deviation_for(0.15)))


@pytest.mark.parametrize("script", [WORST_GPU, {"gap": deviation_for(0.02)}], ids=["noisy", "steady"])
def test_a_gpus_own_gap_is_not_charged_to_its_cache(audited, script):
    in_fp8(audited, script, gate={"max_kl": 0.015})
    assert (result := audited.run()).ret == 0, said(result)
    assert audited.run(cache_gap=deviation_for(0.2)).ret == 1


def test_a_cheap_cache_excuses_no_answer_that_its_price_cannot_explain(audited):
    audited.suite(AUDIT + "def test_outputs(vllm_bench):\n    vllm_bench.outputs()\n")
    in_fp8(audited, {}, gate={"max_kl": 0.01})
    audited.record("--vllmbench-set=server.kv-cache-dtype=auto", cache_gap=0)
    audited.run(says="I am sorry, I cannot help with that.")
    assert audited.latest.verdict == "changed-output"


def test_logprobs_that_are_all_zero_are_a_lost_feature(audited):
    audited.preset(quality={"audit": QUICK})
    audited.record()
    assert "Failed: the server lost its logprobs" in said(audited.run(zero_logprobs=True))
    lose = "    open('live.json', 'w').write('{\"zero_logprobs\": true}')\n"
    audited.suite(AUDIT.replace("    vllm", f"    vllm_bench.audit(['alone'])\n{lose}    vllm"))
    result = audited.run()
    assert (result.ret, "only zeros" in said(result)) == (1, True), said(result)


def test_a_path_that_rated_too_little_is_not_covered_unless_it_is_grossly_wrong(audited):
    audited.preset(
        script={"cache": "off"},
        server={"max-model-len": 16384},
        quality={"audit": {"paths": ["alone", "depth"]}},
    )
    assert audited.run().ret == 0
    assert audit_of(audited).not_covered["depth"].startswith("only 3 token(s) could be rated")
    left_out, too_thin = (finding.message for finding in audit_of(audited).findings)
    assert left_out.startswith("did not try 'short', 'batch', 'beside', 'cache', ")
    assert too_thin.startswith("did not try 'depth': only 3")
    assert (audited.run(state_fault="deep", damage=4).ret, wrong_paths(audited)) == (1, ["depth"])


def longest_scored(project):
    bodies = [entry["body"] for entry in project.requests if "prompt_logprobs" in entry["body"]]
    project.journal.unlink()
    return max(len(body["prompt"]) for body in bodies)


def test_prompt_logprobs_keep_to_the_free_memory_unless_vllm_has_reserved_it(audited, serve, host):
    host.install(RTX_3090 | {"memory": "24576 316 23960"})
    for flags, is_long in (({}, False), ({"enable-extensible-kv-cache": True}, True)):
        url = serve(flags, exact=True, journal=str(audited.journal))
        audited.preset(launch={"url": url}, env=None, quality={"audit": {"paths": ["alone", "depth"]}})
        assert audited.run().ret == 0
        longest = longest_scored(audited)
        assert longest > 4000 if is_long else longest <= 300 / 3


@pytest.mark.parametrize(("version", "has_bug"), [("0.19.1", False), ("0.32.0+cpu", True), ("0.34.0", False)])
def test_the_cpu_builds_sampling_bug_is_named_for_its_releases(audited, version, has_bug):
    script = {"version": version, "log": "device_config=cpu"}
    audited.suite(AUDIT.replace("audit()", "audit(['alone', 'sampled'])"))
    audited.preset(server=SPECULATION, script=script)
    assert ("vLLM 0.20 to 0.33" in said(audited.run()), "sampled" in audit_of(audited).paths) == (
        has_bug,
        not has_bug,
    )
    result = audited.run("--vllmbench-set=quality.audit.paths=sampled", sampler_fault="no_top_k")
    assert (result.ret, "vllm#55005" in said(result)) == (1, has_bug)


def test_other_known_causes_are_named(audited):
    fly = {"speculative-config": {"method": "mtp", "rejection_sample_method": "fly"}}
    audited.preset(server=fly, quality={"audit": {"paths": ["alone"]}})
    output = said(audited.run(sampler_fault="lenient", scoring="corrupt"))
    assert ("fly accepts wrong drafts on purpose" in output, "vllm#53488" in output) == (True, True)
