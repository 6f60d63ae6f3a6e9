"""A server that is fluent and wrong fails its first run, with no baseline; a noisy or limited one does not."""

import pytest
from support import SPECULATION, WORST_GPU, said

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
        ({"state_fault": "short"}, "short", "right alone; wrong after a very short prompt: its KL"),
        ({"state_fault": "crowd"}, "batch", "right alone; wrong in a batch of 24: its KL"),
        ({"state_fault": "beside"}, "beside", "right alone; wrong beside a long prompt of 4096 tokens"),
        ({"state_fault": "deep"}, "depth", "right alone; wrong at a depth of 16334 tokens"),
        (
            {"state_fault": "cached", "block": 1600},
            "cache",
            "right alone; wrong on a cache hit of 1600 tokens",
        ),
        ({"sampler_fault": "hot"}, "sampler", "wrong in the sampler: asked for temperature"),
        ({"sampler_fault": "cool"}, "sampler", "wrong in the sampler: asked for temperature"),
        ({"sampler_fault": "no_top_k"}, "sampled", "token(s) were outside top-k"),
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
            "*audit: wrong alone: * token(s) were not the best one by the server's own logprobs",
            "  first bad token, number *: ' * *>>> *<<< *'; the best is ' *'",
        ]
    )
    assert audit_of(audited).paths["alone"][0].kl < 1e-9


def test_a_fault_that_comes_with_use_is_blamed_on_the_load(audited):
    result = audited.run(state_fault="late")
    assert "right alone; wrong after the load" in said(result)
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
