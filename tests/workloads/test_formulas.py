import csv
import json
from itertools import pairwise
from statistics import fmean, stdev

import pytest
from support import shared

from pytest_vllmbench.client.scrape import parse_scrape
from pytest_vllmbench.importers.results import chat_c1_replies
from pytest_vllmbench.records.raw import Batch, Reply
from pytest_vllmbench.workloads import formulas
from pytest_vllmbench.workloads.arrivals import arrival_times
from pytest_vllmbench.workloads.benchy import benchy_figures, peak_rate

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
