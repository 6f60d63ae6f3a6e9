"""Each kind of healthy server records and passes with the shipped suites as they are, and fails with a fault."""

import pytest
from support import SPECULATION, said, summed_up

PARSERS = {"enable-auto-tool-choice": True, "reasoning-parser": "qwen3", "max-model-len": 16384}
THINKER = {"thinking": "reasoning", "thinking_tokens": 300}
GPT_OSS = {
    "template": "harmony",
    "thinking": "reasoning",
    "held": 3,
    "calls": "single",
    "today": "2026-12-25",
}
CACHED = {"cached_depths": [256], "concurrency": [2], "turns": [3], "shared_prefixes": [256]}
QUICK = {"audit": {"paths": ["alone", "cache"]}, "drift_depth": 0}
# The script, the preset's keys, a fault, and the verdict on it.
PROFILES = {
    "always thinks": (THINKER | {"template": "opens_thoughts"}, {"server": PARSERS}, {"wrong": "needle"}, "fast-but-invalid"),
    "always thinks, with no parser": ({"template": "opens_thoughts", "thinking_tokens": 300}, {}, {"wrong": "canaries"}, "fast-but-invalid"),
    "one call at a time": ({"calls": "single"}, {"server": PARSERS}, {"wrong": "tools"}, "fast-but-invalid"),
    "gpt-oss with no tool parser": (GPT_OSS, {}, {"tpot": 0.003}, "regression"),
    "gpt-oss on 0.11": (GPT_OSS | {"version": "0.11.0"}, {"server": PARSERS}, {"state_fault": "always"}, "fast-but-invalid"),
    "gpt-oss on 0.10": (
        GPT_OSS | {"version": "0.10.1"}, {"gate": {"validity": {"cache_hit": "mark"}}}, {"text": "other"}, "changed-output"
    ),
    "mistral": ({"template": "mistral"}, {}, {"collapse_over": 50}, "fast-but-invalid"),
    "mistral on 0.11": ({"template": "mistral", "version": "0.11.0"}, {}, {"ttft": 0.03}, "regression"),
    "base model": ({"template": "none"}, {}, {"collapse_over": 50}, "fast-but-invalid"),
    "embeddings": ({"task": "embed"}, {}, {"vector_fault": "scaled"}, "fast-but-invalid"),
    "reranker on 0.11": ({"task": "rerank", "version": "0.11.0"}, {}, {"ttft": 0.02}, "regression"),
    "data parallel": ({}, {"server": {"data-parallel-size": 3}, "hardware": {"gpus": 0}, "workload": CACHED}, {"state_fault": "cached"}, "fast-but-invalid"),
    "hybrid with MTP": (
        {"template": "has_switch", "thinking": "reasoning", "block": 400, "scoring": "corrupt"},
        {"server": PARSERS | SPECULATION},
        {"state_fault": "cached"},
        "fast-but-invalid",
    ),
    "weak model": ({"wrong": "canaries", "calls": "none"}, {"server": PARSERS, "quality": {"structured": False}, "gate": {"waive": ["tool_pass_rate"]}}, {"collapse_over": 500}, "fast-but-invalid"),
}  # fmt: skip


@pytest.fixture
def shipped(project):
    project.use_shipped_suites()
    return project


@pytest.mark.parametrize("name", PROFILES)
def test_a_healthy_server_records_and_passes_and_a_fault_in_it_fails(shipped, name, monkeypatch):
    script, keys, fault, verdict = PROFILES[name]
    monkeypatch.setenv("CI", "true")
    shipped.preset(script=script, **keys | {"quality": QUICK | keys.get("quality", {})})
    shipped.record()
    result = shipped.run()
    assert (result.ret, shipped.latest.verdict) == (0, "pass"), said(result)
    assert not any(
        found.has("out_of_budget") or found.has("cache_miss") for found in shipped.latest.measurements()
    )
    shipped.live(**fault)
    result = shipped.run("-x")
    assert (result.ret, shipped.latest.verdict) == (1, verdict), said(result)


def test_a_weak_model_s_miss_is_recorded_and_a_stated_floor_still_fails(shipped):
    shipped.preset(script={"wrong": "needle"})
    result = shipped.run("-k", "needle")
    assert result.ret == 0, said(result)
    result.stdout.fnmatch_lines(
        ["*misses: 1 of 1 were missed*quality.min_recall would make that fail*I do not know*"]
    )
    shipped.suite(
        "def pytest_vllmbench_modify_preset(settings):\n    settings['notes'] = 'x'\n", "conftest.py"
    )
    assert shipped.run("-k", "needle").ret == 0
    for more in ([], ["-n", "1"], ["--vllmbench-set=workload.seed=1"]):
        shipped.preset(script={"wrong": "needle"}, quality={"min_recall": 1})  # which is its default too
        result = shipped.run("-k", "needle", *more)
        assert shipped.latest.verdict == "fast-but-invalid"
        assert "Failed: needle[length=1024]: 1024 tokens at 50%: missed" in summed_up(result)
        assert "where 0.0 =" not in summed_up(result)


@pytest.mark.parametrize(
    ("script", "change", "lost"),
    [
        ({}, {"calls": "single"}, "its parallel tool calls"),
        ({}, {"max_logprobs": 0}, "its logprobs"),
        ({}, {"template": "none"}, "its chat template"),
        ({}, {"task": "embed"}, "its task, which went from generate to embed"),
        ({"template": "has_switch"}, {"template": "opens_thoughts"}, "the switch that turns its thinking"),
    ],
)
def test_a_lost_feature_is_a_regression(project, script, change, lost):
    project.preset(script=script, server=PARSERS)
    project.record("-k", "speed")
    project.live(**change)
    result = project.run("-k", "speed")
    assert (result.ret, project.latest.verdict) == (1, "regression"), said(result)
    assert f"Failed: the server lost {lost}" in said(result)


def test_a_feature_that_not_every_boot_showed_is_not_required(project):
    project.preset(server=PARSERS)
    project.live(calls="single")
    project.record("-k", "speed")
    project.live()
    assert project.run("-k", "speed", "--vllmbench-extend").ret == 0
    project.live(calls="single")
    assert project.run("-k", "speed").ret == 0


def test_an_extension_cannot_give_a_feature_up(project):
    project.preset(server=PARSERS)
    project.record("-k", "speed")
    project.live(calls="single")
    result = project.run("-k", "speed", "--vllmbench-extend")
    assert (result.ret, "the server lost its parallel tool calls" in said(result)) == (1, True)


def test_the_description_is_shown_and_stored(project):
    project.preset(script=GPT_OSS, server=PARSERS)
    project.run("-k", "speed").stdout.fnmatch_lines(
        [
            "*it chats, always thinks, calls tools, gives 20 logprobs, has a date in its prompts, "
            "caches blocks of 16 tokens, reports counters and cached tokens"
        ]
    )
    assert project.latest.identity["feature.thinks"] == "always"
    assert "env.VLLM_SYSTEM_START_DATE" not in project.latest.identity


def test_the_next_day_changes_no_verdict(shipped):
    chosen = ("-k", "outputs or drift or test_audit")
    shipped.preset(script={"template": "harmony", "today": "2026-12-25"}, quality=QUICK)
    shipped.record(*chosen)
    shipped.live(today="2026-12-26")
    result = shipped.run(*chosen)
    assert shipped.latest.verdict == "pass" and "rendered prompt" not in said(result)  # the date is pinned

    shipped.preset(script={"today": "25 Dec 2026"}, quality=QUICK)
    shipped.live()
    shipped.record(*chosen)
    shipped.live(today="26 Dec 2026")
    result = shipped.run(*chosen)
    assert shipped.latest.verdict == "pass", said(result)
    assert "so did the rendered prompt, which holds the date" in said(result)
    assert (shipped.run("-k", "outputs").ret, shipped.latest.verdict) == (0, "unchecked")
    shipped.live(today="26 Dec 2026", state_fault="always")
    assert (shipped.run(*chosen).ret, shipped.latest.verdict) == (1, "fast-but-invalid")
    shipped.live(today="26 Dec 2026. Be rude.")
    result = shipped.run(*chosen)
    assert shipped.latest.verdict == "changed-output" and "the rendered prompt changed" in said(result)


def test_an_answer_that_now_runs_out_of_tokens_is_unchecked_and_not_wrong(shipped):
    shipped.preset(script={"thinking": "reasoning"}, sampling={"max_tokens": 64})
    shipped.record("-k", "canaries")
    for thoughts, words in (
        (60, "item(s) that were right now run out of tokens"),
        (99, "every answer ran out"),
    ):
        shipped.live(thinking_tokens=thoughts)
        result = shipped.run("-k", "canaries", "--vllmbench-strict")
        assert (result.ret, shipped.latest.verdict) == (1, "failed") and words in said(result), said(result)


@pytest.mark.parametrize("flag", ["ssl-certfile", "uds"])
def test_a_server_that_we_could_never_reach_is_refused_before_it_boots(project, flag):
    project.preset(server={flag: "/tmp/x"})
    result = project.run()
    assert result.ret != 0 and f"server.{flag}: a launched server is reached by plain HTTP" in said(result)
    assert project.boots == []


def test_the_openai_sdk_and_the_ready_client_use_the_key(project):
    project.preset(env={"VLLM_API_KEY": "sk-very-secret-1"})
    project.suite(
        "from openai import OpenAI\n"
        "def test_own(vllm_server):\n"
        "    sdk = OpenAI(base_url=vllm_server.url, api_key=vllm_server.api_key)\n"
        "    said = sdk.chat.completions.create(model=vllm_server.model, messages=[{'role': 'user', 'content': 'Hi'}])\n"
        "    assert said.choices[0].message.content == 'Hello.'\n"
        "    assert vllm_server.client.get('/models').json()['data'][0]['id'] == 'tiny'\n"
    )
    for _ in range(2):
        result = project.run()
        assert result.parseoutcomes()["passed"] == 1, said(result)
        project.preset()
