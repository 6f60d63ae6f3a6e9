"""Where the time of a slower test went, with no boot."""

import pytest
from builders import gated, rounds, run, timed
from support import DATA

from pytest_vllmbench.client.scrape import parse_scrape
from pytest_vllmbench.records.raw import Reply
from pytest_vllmbench.reports.timing import time_went
from pytest_vllmbench.workloads.formulas import server_time_figures

USUAL = {"server_queue_ms": 1, "server_prefill_ms": 50, "server_decode_ms": 400, "front_end_ms": 5}
USUAL |= {"server_preemptions": 0, "clock_mhz": 1800}


@pytest.mark.parametrize(
    ("now", "words"),
    [
        ({"server_queue_ms": 301}, "waiting in the queue took 301 ms, against 1"),
        (
            {"front_end_ms": 100, "server_decode_ms": 405},
            "the front end and the network took 20 times as long",
        ),
        (
            {"server_decode_ms": 500, "clock_mhz": 1350},
            "decoding took 25% longer; the GPU's clock was 25% lower",
        ),
        (
            {"server_prefill_ms": 190, "server_decode_ms": 500, "server_preemptions": 2},
            "prefill took 3.8 times as long; decoding took 25% longer; a round had 2 preemption(s), against 0",
        ),
        ({}, ""),
    ],
)
def test_the_parts_that_have_grown_are_named(now, words):
    def measured(speed, times):
        return run(timed(decode_tps=rounds(speed), **{name: float(value) for name, value in times.items()}))

    result = gated(measured(50, USUAL | now), measured(100, USUAL))
    assert time_went(result, result.decision.failures[0]) == words


def test_a_real_scrape_gives_the_times_only_of_the_requests_that_it_has_counted():
    counters = parse_scrape((DATA / "vllm-0.32-metrics.prom").read_text()).counters
    figures = server_time_figures([Reply(0, 1.5)] * 3, counters).values
    assert (
        figures["server_prefill_ms"],
        figures["server_decode_ms"],
        figures["front_end_ms"],
    ) == pytest.approx((1131.1, 266.9, 102.0), abs=0.1)
    assert "front_end_ms" not in server_time_figures([Reply(0, 1.5)] * 2, counters).values
