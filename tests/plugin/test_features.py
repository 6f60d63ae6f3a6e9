"""A feature that is accepted and ignored fails with no baseline; one that is refused does not."""

from dataclasses import replace

import pytest
from support import DATA, SPECULATION, WORST_GPU, said, summed_up, write_files

from pytest_vllmbench.quality.features.asker import Answer
from pytest_vllmbench.quality.features.constraints import FORCED_CALL
from pytest_vllmbench.records.raw import ToolCall

FEATURES = "def test_features(vllm_bench):\n    vllm_bench.features()\n"
FULL = {"enable-auto-tool-choice": True, "reasoning-parser": "qwen3", "lora-modules": "poet=poet"}
ABLE = {"template": "has_switch", "thinking": "reasoning", "sees": True}
IGNORED = (
    "stop include_stop_str_in_output stop_token_ids min_tokens echo truncate_prompt_tokens logprobs "
    "presence_penalty frequency_penalty repetition_penalty logit_bias allowed_token_ids bad_words top_p min_p "
    "seed n thinking_token_budget"
)


def in_state(run, state):
    return {name: found.story for name, found in run.measurement.features.items() if found.state == state}


@pytest.mark.parametrize(
    ("flags", "script"),
    [({}, {}), ({}, WORST_GPU), ({"logprobs-mode": "processed_logprobs"}, {})],
    ids=["quiet", "noisy", "processed"],
)
def test_all_works_on_a_healthy_server_that_has_it_all(bench, flags, script):
    run = bench(FULL | flags, {"quality": {"abort": True}}, **ABLE, **script).features()
    assert in_state(run, "broken") == in_state(run, "not offered") == {}
    assert len(in_state(run, "not told")) <= (3 if script else 0)  # noise can take a text another way
    assert {"lora poet", "images", "abort", "/v1/messages with tools"} <= run.measurement.features.keys()


@pytest.mark.parametrize("field", IGNORED.split())
def test_a_field_that_is_accepted_and_ignored_is_broken(bench, field):
    broken = in_state(bench(FULL, **ABLE, ignores=field).features(), "broken")
    assert field in broken
    assert broken.keys() <= {field, f"{field} in a chat"} or field in (
        "stop",
        "logprobs",
    )  # other checks use these


@pytest.mark.parametrize(
    ("script", "feature", "story"),
    [
        (
            {"feature_fault": "thinking_schemas"},
            "json_schema",
            "schemas break only with thinking on, 8 times in 24",
        ),
        ({"feature_fault": "thinking_schemas"}, "tool_choice", "forced calls break only with thinking on"),
        ({"feature_fault": "batched_schemas"}, "json_schema", "schemas break only in a batch"),
        ({"ignores": "structured_outputs"}, "grammar", "grammars break, "),
        (
            {"feature_fault": "lost_answers"},
            "json_schema",
            "schemas give no content with thinking on in a batch",
        ),
        (
            {"feature_fault": "schemas_in_thought"},
            "json_schema",
            "are taken, and then refused with thinking on",
        ),
        ({"feature_fault": "chat_stop"}, "stop in a chat", "asked to stop at"),
        ({"feature_fault": "api_streams"}, "/v1/responses", "a stream ends without response.completed"),
        ({"feature_fault": "lora_stays"}, "lora poet", "the base model differs from itself"),
        ({"feature_fault": "streamed_text"}, "stream", "streamed"),
        ({"ignores": "model"}, "lora poet", "it answers as the base model does"),
        ({"feature_fault": "lora_in_a_batch"}, "lora poet", "only in a batch, 'poet' answers as 'tiny' does"),
        ({"feature_fault": "images"}, "images", "it calls red black"),
        ({"feature_fault": "image_hashes"}, "images", "it calls green red"),
        ({"feature_fault": "images_in_a_batch"}, "images", "wrong only in a batch"),
        ({"feature_fault": "messages_tools"}, "/v1/messages with tools", "it calls no tool"),
        ({"feature_fault": "second_turn"}, "/v1/responses", "it refuses a second turn"),
        ({"feature_fault": "abort_runs_on"}, "abort", "after an abort in prefill, 1 request(s) still run"),
        ({"feature_fault": "abort_keeps_blocks"}, "abort", "1.00% of the KV cache is still held"),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_fault_is_named_with_its_combination(bench, script, feature, story):
    keys = {"quality": {"abort": True}, "timeouts": {"stall": 1}}
    assert story in in_state(bench(FULL, keys, **ABLE, **script).features(), "broken")[feature]


def test_one_right_answer_among_runaways_is_not_enough(bench):
    assert "json_schema" in in_state(bench(feature_fault="white_space").features(), "not told")


def test_a_call_that_was_cut_is_not_blamed():
    cut = Answer(calls={0: ToolCall("paint", "{}")}, has_call_id=True, finish="length")
    assert (FORCED_CALL.is_obeyed(cut), FORCED_CALL.is_obeyed(replace(cut, finish="stop"))) == (None, False)


def test_an_attached_server_is_not_aborted_and_what_it_refuses_is_named(bench):
    run = bench(SPECULATION, feature_fault="abort_wedges", refuses="responses").features()
    assert in_state(run, "broken") == {}
    (finding,) = run.findings
    assert (
        "not offered: logit_bias, min_p, thinking_token_budget, tool_choice, /v1/responses" in finding.message
    )
    assert "not checked: abort (quality.abort: true allows it)" in finding.message


def test_an_old_release_is_not_blamed_for_a_field_that_it_lacks(bench):
    run = bench(version="0.11.0", ignores="bad_words,min_tokens").features()
    assert (list(in_state(run, "broken")), "bad_words" in in_state(run, "not offered")) == (
        ["min_tokens"],
        True,
    )


def test_the_shipped_test_fails_with_no_baseline_and_a_waiver_covers_only_its_own_feature(project):
    project.use_shipped_suites()
    project.preset(gate={"waive": ["seed", "features"]})
    result = project.run("-k", "test_features", ignores="seed")
    assert (result.ret, "the feature 'seed' is waived" in said(result)) == (0, True)
    result = project.run("-k", "test_features", ignores="echo,seed")
    assert (result.ret, "Fix the feature, or add 'echo' to gate.waive" in said(result)) == (1, True)


def test_an_abort_that_wedges_the_engine_is_named(project):
    project.suite(FEATURES)
    project.preset(timeouts={"stall": 0.5})
    result = project.run(feature_fault="abort_wedges")
    assert (result.ret, "the feature 'abort' was tried: after an abort in prefill" in said(result)) == (
        1,
        True,
    )


def test_a_feature_that_the_baseline_had_may_not_go_or_go_unseen(project):
    project.suite(FEATURES)
    project.preset(server=FULL, script=ABLE)
    project.record()
    assert (project.run().ret, project.latest.verdict) == (0, "pass")
    result = project.run("-v", "--vllmbench-set=server.lora-modules=null", refuses="messages")
    assert project.latest.verdict == "regression"
    assert all(
        f"the server lost the feature '{name}'" in said(result) for name in ("/v1/messages", "lora poet")
    )
    project.run("--vllmbench-set=quality.abort=false")
    assert project.latest.verdict == "unchecked"


def test_a_noisy_server_passes_its_own_baseline(project):
    project.suite(FEATURES)
    project.preset(script=WORST_GPU)
    project.record()
    assert [(project.run().ret, project.latest.verdict) for _ in range(2)] == [(0, "pass")] * 2


def test_kv_capacity_may_not_fall_with_the_same_flags(project):
    project.record("-k", "speed")
    assert "Nothing to do" in said(project.run("-k", "speed", kv_tokens=19_000))
    result = project.run("-k", "speed", "--vllmbench-set=server.uvicorn-log-level=error", kv_tokens=18_000)
    assert (project.latest.verdict, "fell from 23,296 to 18,000 tokens" in said(result)) == (
        "regression",
        True,
    )
    result = project.run("-k", "speed", "--vllmbench-set=server.max-num-seqs=32", kv_tokens=18_000)
    assert (result.ret, "Warning: KV capacity fell" in said(result)) == (0, True)


def test_a_large_move_in_compile_time_or_memory_is_a_warning(project):
    project.suite("def test_boot(vllm_bench):\n    vllm_bench.boot_log()\n", "test_boot.py")
    project.record("-k", "speed or boot", compile_s=60)
    assert "Nothing to do" in said(project.run("-k", "speed or boot", compile_s=70))
    result = project.run("-k", "speed or boot", compile_s=84, ballast_mib=300)
    assert result.ret == 0
    result.stdout.fnmatch_lines(
        ["Warning: compiling went from 60 to 84 s", "Warning: the server's RAM went*", "Find out what *"]
    )


@pytest.mark.parametrize(
    ("after", "words"),
    [
        (1800, "generated tokens of this boot; it last worked in test_suite.py::test_first"),
        (0, "weights did not load"),
    ],
    ids=["dies", "never worked"],
)
def test_a_drafter_that_dies_is_called_that_with_when(project, after, words):
    tests = (
        f"def test_{name}(vllm_bench):\n    vllm_bench.decode(output_tokens=100, rounds=3)\n"
        for name in ("first", "later")
    )
    project.suite("\n".join(tests))
    project.preset(server=SPECULATION)
    result = project.run(drafter_dies_after=after)
    told = summed_up(result)
    assert (result.ret, words in told, "The drafter does not work" in told) == (1, True, not after)
    assert "answers are wrong" not in told


def test_copied_suites_are_told_of_a_new_test_and_get_it_in_a_file_of_its_own(project, cli):
    old = {f"suites/{path.name}": path.read_text() for path in DATA.glob("format-2/project/suites/test_*.py")}
    old["suites/test_quality.py"] = old["suites/test_quality.py"].replace("test_outputs", "test_my_own_name")
    write_files(project.path, old)
    assert "have test_features, which yours lack" in said(project.run("-k", "canaries"))
    assert "added test_features to" in cli("init", "--add-tests")[1]
    assert all((project.path / name).read_text() == text for name, text in old.items())
    result = project.run("-m", "vllm_quality", "-k", "test_features", ignores="stop")
    assert (result.ret, "yours lack" in said(result), "'stop' is broken" in said(result)) == (1, False, True)
    assert "lacks no shipped test" in cli("init", "--add-tests")[1]
