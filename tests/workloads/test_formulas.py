import csv
import json
from itertools import pairwise
from math import sqrt
from statistics import fmean, stdev

import pytest
from msgspec.structs import replace
from support import shared

from pytest_vllmbench.client.scrape import parse_scrape
from pytest_vllmbench.importers.results import chat_c1_replies
from pytest_vllmbench.records.raw import Batch, Reply
from pytest_vllmbench.records.results import ScoredText, Summary
from pytest_vllmbench.workloads import formulas
from pytest_vllmbench.workloads.arrivals import arrival_times
from pytest_vllmbench.workloads.benchy import benchy_figures, peak_rate, token_times

OUR_NAMES = {
    "gpu_w_avg": "power_w",
    "out_tokens_mean": "output_tokens",
    "spec_accept_len": "acceptance_length",
}


def reply(times, counts, sent=0.0, prompt=100):
    return Reply(
        sent,
        times[-1],
        first_response=times[0],
        first_token=times[0],
        last_token=times[-1],
        prompt_tokens=prompt,
        output_tokens=sum(counts),
        chunk_times=times,
        chunk_tokens=counts,
    )


@pytest.mark.parametrize(
    ("method", "phase"), [("greedy", "http-greedy"), ("default sampling", "http-sampled")]
)
def test_the_published_chat_c1_table_with_its_energy(method, phase):
    run = json.loads(shared("labs/chat-c1-v1.run.json").read_text())
    table = csv.DictReader(shared("labs/chat-c1-v1.published.tsv").read_text().splitlines(), delimiter="\t")
    replies = chat_c1_replies(run, phase)
    counters = parse_scrape(
        "\n".join(f"{name} {value}" for name, value in run["counters"][phase].items())
    ).counters
    figures = formulas.request_figures(replies, 1) | formulas.acceptance_figures(counters)
    figures |= formulas.energy_figures(
        sum(r.output_tokens for r in replies), run["telemetry_summary"]["phases"][phase]
    )
    rows = [row for row in table if row["Method"] == method]
    assert len(rows) == 9
    for row in rows:
        name, digits = (
            OUR_NAMES.get(row["Metric"], row["Metric"]),
            len(row["Value"].lstrip("0.").replace(".", "")),
        )
        assert float(f"{figures.values[name]:.{digits}g}") == float(row["Value"]), name
        if row["± sd"] != "—":
            assert float(f"{stdev(figures.samples[name]):.3g}") == float(row["± sd"]), name


def test_llama_benchy_figures_leave_the_first_chunk_out():
    replies = [reply([0.5, 1.0, 1.5], [2, 4, 4]), reply([1.0, 2.0, 2.5], [1, 4, 2])]
    values = benchy_figures(replies, round_trip=0.1).values
    assert values["est_ppt_ms"] == pytest.approx(650)
    assert values["pp_req_tps"] == pytest.approx(fmean([100 / 0.4, 100 / 0.9]))
    assert values["pp_tps"] == pytest.approx(200)
    assert values["tg_req_tps"] == pytest.approx(fmean([8, 4]))
    assert values["tg_tps"] == pytest.approx(14 / 2)


def test_the_peak_is_the_busiest_second():
    assert peak_rate([0, 1, 2, 2.1, 2.2, 2.9, 4]) == 4
    assert peak_rate([0, 0.25, 0.5]) == 6
    assert peak_rate([1.0]) is None


def test_one_token_has_no_decode_rate():
    assert "decode_tps" not in formulas.request_figures([reply([0.1], [1])], 1).values


def test_the_first_hundred_tokens():
    assert formulas.first_100_rate([reply([1, 2, 4, 9], [1, 50, 50, 50])]) == 33
    assert formulas.first_100_rate([reply([1, 2], [1, 50])]) is None


def test_goodput_needs_every_limit_met():
    replies = [reply([0.1, 0.2], [1, 10]), reply([0.9, 1.0], [1, 10]), reply([0.1, 2.0], [1, 10])]
    values = formulas.goodput_figures(Batch([], replies, 0.0), {"ttft_ms": 500, "tpot_ms": 50}).values
    assert values == pytest.approx({"goodput_rps": 0.5, "goodput_share": 1 / 3})


@pytest.mark.parametrize(("pattern", "spread"), [("constant", 0), ("poisson", 1), ("gamma", 2)])
def test_arrivals_have_their_rate_and_their_spread(pattern, spread):
    times = arrival_times(5000, 20, pattern, 0.25, seed=1)
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert fmean(gaps) == pytest.approx(0.05)
    assert stdev(gaps) / 0.05 == pytest.approx(spread, abs=0.15)
    assert times == arrival_times(5000, 20, pattern, 0.25, seed=1)


def test_every_figure_of_a_round():
    first = replace(
        reply([1.5, 2.0, 3.5], [1, 2, 2], sent=1.0), first_answer=2.0, cached_tokens=40, scheduled=0.75
    )
    second = replace(reply([2.0, 2.5], [1, 2], sent=1.0, prompt=60), cached_tokens=0, ended=3.0)
    counters = {"draft_tokens": 5, "accepted": 1, "accepted_at.0": 1, "finished": 1}
    figures = formulas.round_figures(
        [
            Batch([], [first], 0.5, counters=counters | {"drafts": 3, "steps": 3}),
            Batch([], [second], 1.0, cold=False, counters=counters | {"drafts": 1, "steps": 1}),
        ]
    )
    assert figures.values == pytest.approx(
        {
            "ttft_ms": 875, "first_answer_ms": 1250, "tpot_ms": 375, "e2e_ms": 2375, "queue_ms": 250,
            "chunk_gap_ms": 2500 / 3, "output_tokens": 4, "decode_tps": 1000 / 375, "output_tps": 8 / 5,
            "total_tps": 168 / 5, "request_rps": 2 / 5, "e2e_tps": 8 / 4.75, "prefill_tps": 120 / 1.5,
            "tokens_per_chunk": 8 / 5, "acceptance_rate": 0.2, "acceptance_length": 1.5, "acceptance_at.0": 0.5,
            "cache_hit_rate": 0.25, "tokens_per_step": 1.5,
        }
    )  # fmt: skip
    assert [list(figures.samples[name]) for name in ("decode_tps", "ttft_ms")] == [[2, 4], [750, 1000]]
    renamed = figures.renamed({"ttft_ms": "a", "output_tps": "b", "absent": "c"})
    assert renamed.values == {"a": 875, "b": 1.6}
    assert {name: list(samples) for name, samples in renamed.samples.items()} == {"a": [750, 1000]}


def test_hits_that_only_the_counters_know_leave_the_prefill_rate_out():
    def values(cold=False, **counters):
        return formulas.round_figures(
            [Batch([], [reply([1.0, 2.0], [1, 1])], 0.0, cold=cold, counters=counters)]
        ).values

    assert (
        values(cache_hits=1, cache_queries=4)["cache_hit_rate"],
        "prefill_tps" in values(cache_hits=1),
    ) == (0.25, False)
    assert (values(cache_hits=0, cache_queries=4)["cache_hit_rate"], values(cache_hits=0)["prefill_tps"]) == (
        0,
        100,
    )
    assert "cache_hit_rate" not in values(True, cache_hits=1, cache_queries=4) | values()
    assert (values()["tpot_ms"], formulas.acceptance_figures({"drafts": 0, "accepted": 0}).values) == (
        1000,
        {},
    )


def test_percentiles_and_their_errors():
    found = formulas.summarise(7, [7], [value**2 for value in reversed(range(101))])
    assert (found.value, found.rounds, found.p50, found.p95, found.p99, found.error) == (
        7,
        [7],
        2500,
        9025,
        9801,
        0,
    )
    assert found.sd == pytest.approx(stdev(value**2 for value in range(101)))
    assert found.percentile_errors == pytest.approx([497.5, 412.0, 196.0], rel=1e-3)
    assert formulas.percentile([0, 10], 0.95) == 9.5
    few = formulas.summarise(1, [1], [0, 10])
    assert (few.sd, few.percentile_errors[1]) == pytest.approx(
        (sqrt(50), (10 - 9.5 + 10 * sqrt(0.0475 / 2)) / 2)
    )
    assert (formulas.summarise(1, [1], [3]).sd, formulas.summarise(1, [2], [])) == (None, Summary(1, [2]))


def test_energy():
    assert formulas.energy_figures(50, {"energy_j": 200, "duration_s": 0.5}).values == {
        "tokens_per_joule": 0.25,
        "power_w": 400,
    }


def test_llama_benchy_figures_of_one_stream_and_of_a_cached_context():
    one = reply([1.5, 2.0, 3.0], [2, 4, 2], sent=1.0)
    assert token_times(one) == [1.5, 1.5, 1.625, 1.75, 1.875, 2.0, 2.5, 3.0]
    assert token_times(replace(one, chunk_tokens=[], output_tokens=4)) == [1.5, 2, 2.5, 3]
    assert token_times(replace(one, chunk_tokens=[], output_tokens=3)) == [1.5, 2, 3]
    assert benchy_figures([one], 0.1, 20).values == pytest.approx(
        {
            "ttfr_ms": 500,
            "est_ppt_ms": 400,
            "pp_req_tps": 50,
            "pp_tps": 50,
            "tg_req_tps": 4,
            "tg_tps": 4,
            "peak_req_tps": 6,
            "peak_tps": 6,
        }
    )
    both = benchy_figures([one, replace(one, chunk_tokens=[], output_tokens=3)], 9).values
    assert (both["peak_tps"], both["tg_tps"], both["pp_tps"], both["est_ppt_ms"]) == pytest.approx(
        (8, 8 / 1.5, 400, 0)
    )


def test_borders_of_the_formulas():
    assert formulas.first_100_rate([reply([1, 2, 4, 9], [1, 98, 1, 1]), reply([1, 4], [1, 99])]) == 33
    assert formulas.first_100_rate([reply([1], [100]), reply([1], [])]) is None
    assert [peak_rate(stamps) for stamps in ([5, 5.5], [5, 5], [5, 5.5, 5.5], [5, 6, 7], [5, 5.25, 6])] == [
        4,
        None,
        6,
        1,
        2,
    ]
    assert [formulas.tpot_ms(found) for found in (reply([1], [9]), reply([1, 2], [1, 0]), Reply(0, 1))] == [
        None
    ] * 3
    assert formulas.total_counters([Batch([], [], 0, counters={"a": n}) for n in (1, 2)]) == {"a": 3}
    assert (
        formulas.goodput_figures(Batch([], [reply([0.5], [1])], 0.0), {"ttft_ms": 500}).values[
            "goodput_share"
        ]
        == 1
    )


def test_rescoring_is_over_the_tokens_of_all_texts():
    old = [ScoredText([1], [2], [-1.0], [2]), ScoredText([1], [3, 4, 5], [-1.0] * 3, [3, 4, 5])]
    new = [ScoredText([1], [2], [-3.0], [9]), old[1]]
    assert formulas.rescoring_figures(old, new) == {"top1_agreement": 0.75, "logprob_change": 0.5}
