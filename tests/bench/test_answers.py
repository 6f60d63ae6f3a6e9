import json

import pytest
from support import journal_entries

from pytest_vllmbench import InputError, InvalidMeasurement, Preset
from pytest_vllmbench.errors import NotApplicable
from pytest_vllmbench.quality.needle import finds

TOOLS = {"enable-auto-tool-choice": True}


def test_the_needle_grid_is_sized_up_to_the_context_limit(bench):
    run = bench({"max-model-len": 2048}).needle([300, "max"], [0, 0.5, 1], needles=2, decoys=3, load=2)
    assert run.recall == 1
    assert list(run.cells)[::5] == ["300 tokens at 0%", "1984 tokens at 100%"]


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ({"wrong": "needle"}, "missed"),
        ({"wrong": "echo"}, "missed"),
        ({"thinking": "reasoning", "thinking_tokens": 640}, "ok"),
        ({"thinking": "reasoning_content"}, "ok"),
    ],
    ids=["missed", "echo", "long thoughts", "thinking"],
)
def test_a_needle_cell_says_how_it_went(bench, script, status):
    assert bench(**script).needle(400).cells == {"400 tokens at 50%": status}


def test_a_collapsed_needle_fails_at_once(bench):
    with pytest.raises(InvalidMeasurement, match="collapsed: 400 tokens at 50%: 'B!!!"):
        bench(collapse_over=300).needle(400)


def test_the_control_must_miss(bench):
    with pytest.raises(InvalidMeasurement, match="leak: the control"):
        bench(wrong="leak").needle(400)


@pytest.mark.parametrize(
    ("answer", "hit"),
    [
        ("It’s “27611”.", True),
        ("２７６１１", True),
        ("The code is 27,611", True),
        ("127611", False),
        ("27611 or 55555", False),
    ],
)
def test_a_code_is_found_in_any_wording(answer, hit):
    assert finds(answer, ["27611"], ["55555"], "") is hit


def test_haystacks_are_varied_and_start_differently(bench, tmp_path):
    bench(journal=str(tmp_path / "j")).needle([1000, 2000], [0.2, 0.8])
    texts = [entry["body"]["messages"][0]["content"] for entry in journal_entries(tmp_path / "j", "body")[1:]]
    assert len({text[:200] for text in texts}) == len(texts) == 5
    assert all(len(set(text.split(". "))) > 0.97 * len(text.split(". ")) for text in texts)


def test_canaries_tools_and_structured_output_pass_on_a_good_model(bench):
    good = bench(TOOLS)
    assert good.canaries().canary_pass_rate == good.structured_output().structured_pass_rate == 1
    assert list(good.tool_calls().cells.values()) == ["ok"] * 6


def test_they_fail_on_a_bad_one(bench):
    bad = bench(wrong="canaries")
    assert (bad.canaries().canary_pass_rate, bad.structured_output().structured_pass_rate) == (3 / 8, 0)
    run = bench(TOOLS, wrong="tools").tool_calls()
    assert run.tool_pass_rate == pytest.approx(4 / 6)
    assert "typed arguments, streamed: missed" in run.misses
    with pytest.raises(NotApplicable, match="it needs --enable-auto-tool-choice"):
        bad.tool_calls()


def test_hashes_are_taken_one_at_a_time_and_cold(bench, tmp_path):
    shifting = bench(wrong="batched", journal=str(tmp_path / "j"))
    first = shifting.outputs().outputs
    shifting.throughput(concurrency=2, rounds=1)
    assert shifting.outputs().outputs == first == bench().outputs().outputs
    salts = [entry["body"]["cache_salt"] for entry in journal_entries(tmp_path / "j", "body")]
    assert len(set(salts)) == len(salts)


def test_the_presets_sampling_is_obeyed(bench, tmp_path):
    sampling = {"temperature": 0.6, "top_k": 20, "seed": 7, "max_tokens": 99}
    bench(None, {"sampling": sampling}, journal=str(tmp_path / "j")).needle(300)
    assert sampling.items() <= journal_entries(tmp_path / "j", "body")[-1]["body"].items()


def test_consistency(bench):
    steady = bench()
    assert (
        steady.consistency("batched").consistency_rate == steady.consistency("cached").consistency_rate == 1
    )
    run = bench(wrong="batched").consistency("batched")
    assert run.consistency_rate < 1
    assert "a real change" in run.misses


def test_own_checks(bench, tmp_path):
    (tmp_path / "c.jsonl").write_text(
        '{"name": "exact", "prompt": "Say: a  b", "exact": "a b"}\n'
        '{"name": "contains", "prompt": "Say: Hello there", "contains": ["hello", "there"]}\n'
        '{"name": "regex", "prompt": "Say: x12", "regex": "^y"}\n'
        '{"name": "schema", "prompt": "Say: {\\"a\\": 1}", "schema": {"required": ["a"]}}\n'
    )
    served = bench()
    assert served.checks("c.jsonl").cells == {
        "exact": "ok",
        "contains": "ok",
        "regex": "missed",
        "schema": "ok",
    }
    assert served.checks([{"prompt": "Say: 4"}, {"prompt": "Say: x"}], str.isdigit).check_pass_rate == 0.5
    with pytest.raises(InputError, match=r"checks\[0\]: says nothing about the answer"):
        served.checks([{"prompt": "a"}])


def test_a_hosted_judge_is_retried_after_a_429_and_marked(serve, attach):
    judge = Preset(launch={"url": serve(hosted=True, fault="429")})
    served = attach(serve(), {"judge": judge}, quality={"judge": "judge"})
    run = served.checks(
        [{"prompt": prompt, "judge": "It is Paris"} for prompt in ("The capital of France?", "Say: Rome")]
    )
    assert run.cells == {"check 1 (model-judged)": "ok", "check 2 (model-judged)": "missed"}
    assert [finding.code for finding in run.findings] == ["model_judged"]


def test_a_hosted_endpoint_answers_canaries_and_skips_what_needs_a_tokenizer(bench):
    hosted = bench(hosted=True)
    assert hosted.canaries().canary_pass_rate == 1
    with pytest.raises(NotApplicable, match="no /tokenize"):
        hosted.needle(300)


def test_a_judge_s_grade_is_no_word_in_the_middle_of_a_sentence(serve, attach, tmp_path):
    judge = Preset(launch={"url": serve(live=str(live := tmp_path / "live.json"))})
    served = attach(serve(), {"judge": judge}, quality={"judge": "judge"})

    def rate(reply):
        live.write_text(json.dumps({"grade": reply}))
        return served.checks([{"prompt": "Say: Rome", "judge": "It is Paris"}]).check_pass_rate

    assert [rate(reply) for reply in ("**Pass**", "It names Rome. Verdict: FAIL", "Right\nPASS")] == [1, 0, 1]
    for reply in ("The answer does not pass.", "It does not FAIL", "PASS or FAIL? Hard to say"):
        with pytest.raises(InvalidMeasurement, match="neither PASS nor FAIL"):
            rate(reply)
