"""What the bench does on each kind of server."""

import pytest
from support import journal_entries

from pytest_vllmbench import InvalidMeasurement, NotMeasured, Reply, ServerError
from pytest_vllmbench.errors import NotApplicable
from pytest_vllmbench.quality.cases import Graded
from pytest_vllmbench.quality.tools import parser_flaws
from pytest_vllmbench.records.verdicts import Grade

TOOLS = {"enable-auto-tool-choice": True}


def codes(run):
    return [finding.code for finding in run.findings]


def test_a_model_that_always_thinks_is_not_told_otherwise(bench, tmp_path):
    thinker = bench(template="opens_thoughts", thinking="reasoning", journal=f"{tmp_path}/j")
    run = thinker.canaries()
    assert run.canary_pass_rate == 1 and all(
        reply.reasoning and "hm" not in reply.text for reply in run.replies
    )
    assert "chat_template_kwargs" not in journal_entries(tmp_path / "j", "body")[-1]["body"]


def test_thoughts_that_never_end_are_no_answer_even_if_they_hold_one(bench):
    thinker = bench(preset={"sampling": {"max_tokens": 9}}, template="opens_thoughts", thinking_tokens=20)
    with pytest.raises(NotApplicable, match="every answer ran out of tokens"):
        thinker.canaries()
    with pytest.raises(NotMeasured, match="every answer ran out of tokens"):
        assert thinker.checks([{"prompt": "Why?", "contains": "hm3"}]).check_pass_rate


def test_a_floor_that_depends_on_cut_answers_is_not_reached_by_the_rest(bench):
    rows = [{"prompt": "Say: yes", "exact": "yes"}, {"prompt": "Why?", "exact": "x", "max_tokens": 3}]
    assert bench(thinking="reasoning").checks(rows).measurement.void
    assert (
        not bench(preset={"quality": {"min_pass_rate": 0.5}}, thinking="reasoning")
        .checks(rows)
        .measurement.void
    )


def test_thinking_that_extra_body_turns_on_is_still_a_switch(bench):
    options = {"chat_template_kwargs": {"enable_thinking": True}}
    hybrid = bench(
        preset={"client": {"extra_body": options}},
        template="has_switch",
        thinking="reasoning",
        thinking_tokens=300,
    )
    assert hybrid._call.session.description.thinks == "on request"
    assert hybrid.canaries().canary_pass_rate == 1


def test_a_long_thought_before_a_call_loses_no_feature(bench):
    thinker = bench(TOOLS | {"max-model-len": 8192}, thinking="reasoning", thinking_tokens=400, tpot=0.0001)
    assert not {"feature.tools", "feature.parallel_calls"} & thinker._call.deployment.identity.keys()
    assert thinker.tool_calls().tool_pass_rate == 1


def test_a_gateway_with_no_tool_parser_behind_it_is_skipped(bench):
    with pytest.raises(NotApplicable, match="makes no tool call"):
        bench(preset={"engine": "openai"}).tool_calls()


@pytest.mark.parametrize(
    ("text", "is_call"),
    [
        ('{"name": "get_weather", "parameters": {"city": "Oslo"}}', True),
        ('[TOOL_CALLS]get_weather[ARGS]{"city": "Oslo"}', True),
        ('[get_weather(city="Oslo")]', True),
        ("<tool_call>\n<function=set_timer>\n</function>\n</tool_call>", True),
        ('<tool_call>{"name": "get_weather", "arguments": {"city": </tool_call>', False),
        ('You could call {"name": "get_weather", "arguments": {}}', False),
        ('{"name": "Oslo", "arguments": 1}', False),
    ],
)
def test_a_whole_call_in_the_text_is_the_parser_s_fault(text, is_call):
    graded = {"a": Graded(Grade.MISSED, Reply(0, 0, text=text))}
    assert len(list(parser_flaws(graded, True))) == is_call


def test_the_audit_s_batch_meets_on_one_rank(bench, tmp_path):
    bench({"data-parallel-size": 3}, journal=f"{tmp_path}/j").audit(["beside"])
    sent = [entry["headers"].get("x-data-parallel-rank") for entry in journal_entries(tmp_path / "j", "body")]
    ranks = [rank for rank in sent if rank]
    assert ranks == [ranks[0]] * 3


def test_an_answer_in_reasoning_alone_names_its_cause(bench):
    run = bench(thinking="reasoning", wrong="all_reasoning").canaries()
    assert "all of its answer came as reasoning, so check that sampling.thinking is false" in run.misses


def test_held_tokens_are_timed_when_they_were_made(bench):
    run = bench(held=3).throughput(prompts=["Tell a story."], rounds=1)
    assert run.replies[0].chunk_tokens == [1] * 24


def test_the_wait_for_a_first_token_grows_with_the_prompt(bench):
    slow = bench({"max-model-len": 1 << 20}, {"timeouts": {"stall": 0.5}}, prefill=1.5 / 100_000)
    assert slow.throughput(prompts=["word " * 100_000] * 2, rounds=1, warmup=0).ttft_ms > 1400
    with pytest.raises(InvalidMeasurement, match=r"no first token came within 0\.5 s"):
        bench(preset={"timeouts": {"stall": 0.5}}, prefill=0.004).throughput(prompts=["word " * 1000])


def test_cached_requests_go_to_the_rank_that_has_their_prefix(bench, tmp_path):
    flags = {"data-parallel-size": 3}
    run = bench(flags, journal=f"{tmp_path}/j").throughput(depth=256, concurrency=2, cached=True)
    assert run.cache_hit_rate > 0.7 and "other_rank" not in codes(run)
    ranks = {
        entry["headers"].get("x-data-parallel-rank") for entry in journal_entries(tmp_path / "j", "body")
    }
    assert ranks == {None, "0", "1", "2"}
    old = bench(flags, version="0.11.0").throughput(depth=256, concurrency=2, cached=True)
    assert "other_rank" in codes(old) and old.measurement.void


@pytest.mark.parametrize(("block", "fits"), [(1600, True), (32, True), (16, False)])
def test_a_block_that_vllm_raised_is_no_mismatch(bench, block, fits):
    try:
        bench(preset={"server": {"block-size": 32}}, block=block)
    except ServerError as error:
        assert not fits and "block-size" in str(error)
    else:
        assert fits


def test_another_api_key_is_named_as_the_cause(serve, attach):
    url = serve(env={"VLLM_API_KEY": "the-right-key"})
    with pytest.raises(
        ServerError, match=r"it runs, and wants another API key: set client\.api_key"
    ) as error:
        attach(url, client={"api_key": "the-wrong-key"})
    assert "that the server runs" not in str(error.value)


def test_a_chat_that_is_refused_for_another_reason_is_not_taken_for_a_base_model(bench):
    with pytest.raises(ServerError, match="not supported for Mistral"):
        bench(preset={"client": {"extra_body": {"chat_template_kwargs": {"a": 1}}}}, template="mistral")


def test_a_base_model_may_loop_where_its_own_prefill_agrees(bench):
    looping = {"says": "the river " * 60, "template": "none"}
    assert bench(believes=True, **looping).throughput(prompts=["Go on."], output_tokens=99).decode_tps
    with pytest.raises(InvalidMeasurement, match="its own prefill finds"):
        bench(**looping | {"says": "zig zag " * 60}).throughput(prompts=["Go on."], output_tokens=99)


def test_tools_that_the_preset_requires_and_the_server_lacks(bench):
    with pytest.raises(NotApplicable, match="makes no tool call"):
        bench(template="mistral").tool_calls()
    with pytest.raises(
        InvalidMeasurement, match=r"quality\.tools is true, and the server makes no tool call"
    ):
        bench(preset={"quality": {"tools": True}}, template="mistral").tool_calls()


@pytest.mark.parametrize(
    ("calls", "words"), [("unparsed", "it came as text"), ("streamed_badly", "wrong only when streamed")]
)
def test_a_broken_tool_parser_is_not_taken_for_a_weak_model(bench, calls, words):
    with pytest.raises(InvalidMeasurement, match=f"tool_parser: .*{words}"):
        bench(TOOLS, {"server": TOOLS}, calls=calls).tool_calls()


@pytest.mark.parametrize("task", ["embed", "rerank"])
@pytest.mark.parametrize(
    ("fault", "words"),
    [("nan", "holds NaN"), ("same", "every text gives the same"), ("batched", "in a batch")],
)
def test_bad_vectors_need_no_baseline(bench, task, fault, words):
    with pytest.raises(InvalidMeasurement, match=f"bad_vector: .*{words}"):
        bench(task=task, vector_fault=fault).vectors()


def test_a_pooling_server_is_timed_and_skips_the_rest(bench):
    embedder = bench({"max-model-len": 128}, {"workload": {"rounds": 3}}, task="embed", noise=0.01)
    run = embedder.pooling(2048, 2)
    assert {reply.prompt_tokens for reply in run.replies} == {97} and len(run.replies) == 3 * 32
    assert run.input_tps == pytest.approx(97 * run.request_rps, rel=0.01) and "decode_tps" not in run
    assert len(embedder.vectors().replies[0].vector) == 16
    for call in ("audit", "outputs", "drift", "canaries", "realistic", "throughput", "thinking", "agent"):
        with pytest.raises(NotApplicable, match="the server's task is to embed"):
            getattr(embedder, call)()
    with pytest.raises(InvalidMeasurement, match="holds NaN"):
        bench(task="embed", vector_fault="nan").pooling()


def test_a_server_with_lora_is_never_scored_in_company(bench):
    run = bench({"lora-modules": "a=/x"}, tpot=0.02, noise=0.1).audit(["short"])
    assert run.audit_floor > 0.001


def test_a_model_that_never_calls_a_tool_is_spared_the_agent_s_session(bench):
    weak = bench(TOOLS, {"server": TOOLS}, calls="none")
    assert weak.tool_calls().tool_pass_rate == 0
    with pytest.raises(NotApplicable, match="made no tool call"):
        weak.agent()
