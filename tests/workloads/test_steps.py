"""Step time and tokens per step, against values worked out by hand."""

from itertools import accumulate

import pytest
from support import QUIET, SPECULATION

from pytest_vllmbench.records.findings import Code
from pytest_vllmbench.records.raw import Batch, Prompt, Reply, Request, digest
from pytest_vllmbench.workloads import realistic
from pytest_vllmbench.workloads.steps import drafted_by_prompt, step_values


def reply(gaps_ms, tokens, first=1.0, text="said"):
    times = list(accumulate((gap / 1000 for gap in gaps_ms), initial=first))
    chunks = [1, *tokens]
    return Reply(0, times[-1], output_tokens=sum(chunks), chunk_times=times, chunk_tokens=chunks, text=text)


def batch(*replies, concurrency=1, prompts="abcdefgh", **counters):
    requests = [Request("", {}, Prompt.of(prompt)) for prompt in prompts[: len(replies)]]
    return Batch(requests, list(replies), 0, concurrency, counters={"finished": len(replies), **counters})


def test_the_last_step_is_left_out_and_a_lookup_does_not_draft_on_every_step():
    found = step_values([batch(reply([51, 51, 51, 9], [3, 1, 1, 3]), accepted=4, drafts=2)])
    assert found == pytest.approx({"step_ms": 51, "tokens_per_step": 2})


def test_a_stall_on_every_twentieth_step_shows():
    assert step_values([batch(reply(([10] * 19 + [110]) * 2 + [1], [1] * 41))])["step_ms"] == pytest.approx(
        15
    )


def test_only_the_steps_of_a_full_batch_count():
    early = reply([500, 500, 20, 20, 20, 20, 20], [1] * 7)  # it waits for the other's prefill
    late = reply([20] * 5 + [5] * 9, [1] * 14, first=2.0)  # and this one ends alone
    assert step_values([batch(early, late, concurrency=2)])["step_ms"] == pytest.approx(20)
    assert "step_ms" not in step_values([batch(early, reply([20] * 9, [1] * 9, first=9), concurrency=2)])


def test_chunks_that_were_joined_are_not_taken_for_drafts():
    joined = reply([40] * 5, [4] * 5)
    assert step_values([batch(joined)]) == pytest.approx({"step_ms": 10, "tokens_per_step": 1})
    assert step_values([batch(joined, accepted=10, drafts=10, steps=10)]) == pytest.approx(
        {"step_ms": 20, "tokens_per_step": 2}
    )


def test_with_no_counters_only_single_tokens_are_steps():
    assert step_values([batch(reply([40] * 5, [4] * 5), finished=0)]) == {}
    assert step_values([batch(reply([40] * 5, [1] * 5), finished=0)])["step_ms"] == pytest.approx(40)


def test_a_prompt_counts_once_and_knows_whether_its_text_held():
    replies = [reply([9] * 2, [3, 3]), reply([9] * 2, [1, 1], text="other"), reply([9] * 2, [2, 2])]
    wavering, steady = drafted_by_prompt([batch(*replies, prompts="aab", accepted=6, drafts=6)]).values()
    assert (wavering.tokens_per_step, wavering.text, steady.tokens_per_step, bool(steady.text)) == (
        2,
        "",
        2,
        True,
    )


def test_there_are_48_prompts_and_their_texts_stay():
    prompts = realistic.class_prompts(8)
    assert len({prompt.text for prompt in prompts}) == 48
    assert sum(len(prompt.text) > 1000 for prompt in prompts) == 4
    assert digest([prompt.text for prompt in prompts]) == "a5f4c99b0508"  # baselines hold it


@pytest.mark.parametrize("streams", [1, 4])
@pytest.mark.parametrize("counts_steps", [True, False])
@pytest.mark.parametrize(
    ("script", "interval"),
    [
        ({"joined": 0.05}, 1),
        ({}, 4),
        ({}, 16),
        ({"joined": 0.05, "drafting": 0.5}, 1),
        ({"drafting": 0.5}, 8),
        ({"late_end": 0.1}, 4),
    ],
    ids=[
        "joined",
        "interval 4",
        "interval 16",
        "joined lookup",
        "interval lookup",
        "late end",
    ],
)
def test_joined_chunks_give_the_right_step_time_or_say_that_they_give_none(
    project, script, interval, counts_steps, streams
):
    project.suite(
        f"def test_decode(vllm_bench):\n    vllm_bench.decode({streams}, output_tokens=100, rounds=1)"
    )
    known = {"step": 0.02, "lucky": True, "counts_steps": counts_steps}
    drafter = SPECULATION["speculative-config"] | ({"method": "ngram"} if "drafting" in script else {})
    project.preset(
        server={"speculative-config": drafter, "stream-interval": interval}, script=QUIET | known | script
    )
    assert project.run().ret == 0
    (found,) = project.latest.measurements()
    if "step_ms" in found.metrics:
        assert found.metrics["step_ms"].value == pytest.approx(20, rel=0.01)
    assert found.has(Code.STEPS_UNKNOWN) == ("step_ms" not in found.metrics)
    if counts_steps or "drafting" not in script:
        assert "tokens_per_step" in found.metrics
        assert "step_ms" in found.metrics or streams > 1 or "late_end" in script


def test_drafts_that_max_tokens_trimmed_are_no_steps():
    trimmed = reply([20, 40, 20, 20], [2, 6, 3, 1])  # the last step accepted three more
    assert step_values([batch(trimmed, accepted=10, drafts=5, steps=5)]) == pytest.approx(
        {"step_ms": 20, "tokens_per_step": 2.4}
    )
    assert step_values([batch(trimmed, accepted=7, drafts=3)]) == {}
    assert step_values([batch(trimmed, accepted=10, drafts=5)]) == {}  # a lookup may have skipped a step
    assert step_values([batch(trimmed, accepted=7, drafts=3, steps=5)])["step_ms"] == pytest.approx(20)
