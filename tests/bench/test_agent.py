import pytest
from support import journal_entries

from pytest_vllmbench import InvalidMeasurement
from pytest_vllmbench.errors import NotApplicable

TOOLS = {"enable-auto-tool-choice": True, "max-model-len": 32768}


@pytest.mark.parametrize("block", [16, 4128])
def test_a_session_chains_a_dozen_tools_on_a_warm_cache(bench, tmp_path, block):
    run = bench(TOOLS, block=block, journal=str(tmp_path / "j")).agent()
    assert (run.agent_pass_rate, run.findings, list(run.cells)[-1]) == (1, [], "cold canary")
    *turns, canary = [entry["body"] for entry in journal_entries(tmp_path / "j", "body")[1:]]
    assert [body.get("stream", False) for body in turns] == [False, True] * 4
    assert {(len(body["tools"]), body["cache_salt"]) for body in turns} == {(12, turns[0]["cache_salt"])}
    assert canary["cache_salt"] != turns[0]["cache_salt"]


def test_calls_that_break_only_when_warm_are_the_servers_fault(bench):
    with pytest.raises(InvalidMeasurement, match="warm_cache: right cold; wrong on a warm cache in turn"):
        bench(TOOLS, wrong="warm_tools").agent()
    weak = bench(TOOLS, wrong="tools").agent()
    assert (weak.agent_pass_rate, [finding.code for finding in weak.findings]) == (1 / 9, ["misses"])


def test_a_session_that_was_never_warm_says_so(bench):
    assert [finding.code for finding in bench(TOOLS, cache="off").agent().findings] == ["cache_miss"]


def test_a_tag_in_the_content_fails_where_a_parser_should_have_taken_it(bench):
    assert bench(thinking="reasoning").thinking().replies[0].text == "42"
    with pytest.raises(InvalidMeasurement, match="leaked_reasoning: the content holds </think>"):
        bench(thinking="reasoning", wrong="tags").thinking()
    with pytest.raises(NotApplicable, match="no reasoning parser"):
        bench(wrong="tags").thinking()


def test_a_launched_parser_that_takes_nothing_out_fails(project):
    project.suite("def test_thinking(vllm_bench):\n    vllm_bench.thinking()")
    assert (project.run(wrong="tags").ret, project.latest.cases[0].unused) == (0, True)
    project.preset(server={"reasoning-parser": "qwen3"})
    assert (project.run().ret, project.run(wrong="tags").ret) == (0, 1)
    asked = [entry["body"] for entry in project.requests if "12 + 30" in str(entry)]
    assert asked[-1]["chat_template_kwargs"]["enable_thinking"] is True


def test_the_cached_check_is_sized_from_the_block_and_needs_a_proven_hit(bench):
    run = bench({"max-model-len": 32768}, block=4128).consistency("cached")
    assert min(reply.cached_tokens for reply in run.replies[4:]) >= 2 * 4128
    with pytest.raises(NotApplicable, match="nothing came from the prefix cache"):
        bench(cache="off").consistency("cached")
