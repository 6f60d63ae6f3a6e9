import pytest
from support import DATA, shared

from pytest_vllmbench.client.scrape import parse_scrape
from pytest_vllmbench.workloads.formulas import acceptance_figures


def corpus(name):
    return parse_scrape(shared(f"corpus/metrics/{name}.prom").read_text())


def test_a_real_scrape():
    scrape = parse_scrape((DATA / "vllm-0.32-metrics.prom").read_text())
    wanted = {
        "finished": 3,
        "drafts": 2,
        "draft_tokens": 6,
        "accepted": 4,
        "accepted_at.0": 2,
        "generation_tokens": 16,
    }
    assert {name: scrape.counters[name] for name in wanted} == wanted
    assert (scrape.in_flight, scrape.cache_config["block_size"]) == (0, "128")


def test_names_are_exact_and_engines_add_up():
    scrape = parse_scrape(
        'vllm:spec_decode_num_accepted_tokens_total{engine="0"} 3\n'
        'vllm:spec_decode_num_accepted_tokens_total{engine="1"} 4\n'
        'vllm:spec_decode_num_accepted_tokens_created{engine="0"} 1.7e9\n'
        'vllm:spec_decode_num_accepted_tokens_per_pos_total{engine="0",position="0"} 2\n'
        'vllm:num_requests_waiting_by_reason{reason="capacity"} 9\n'
        "vllm:prompt_tokens_total{broken\nvllm:generation_tokens_total NaN\n"
    )
    assert (scrape.counters, scrape.gauges) == ({"accepted": 7, "accepted_at.0": 2}, {})


def test_old_names_are_read_and_an_absent_series_is_not_zero():
    scrape = parse_scrape("vllm:gpu_cache_usage_perc 0.5\nvllm:num_requests_running 0\n")
    assert (scrape.gauges["kv_usage"], scrape.in_flight) == (0.5, None)


def test_acceptance_has_one_definition_and_is_undefined_without_drafts():
    values = acceptance_figures({"drafts": 4687, "draft_tokens": 46870, "accepted": 12368}).values
    assert (round(values["acceptance_rate"], 3), round(values["acceptance_length"], 2)) == (0.264, 3.64)
    assert acceptance_figures({"drafts": 0, "draft_tokens": 0, "accepted": 0}).values == {}


def test_the_corpus_pair_gives_its_delta_and_not_its_lifetime():
    before, after = corpus("vllm-dflash2-k7-before"), corpus("vllm-dflash2-k7-after")
    delta = after.since(before)
    values = acceptance_figures(delta).values
    assert (delta["drafts"], delta["finished"]) == (1799, 51)
    assert (round(values["acceptance_rate"], 4), round(values["acceptance_length"], 3)) == (0.3826, 3.678)
    assert acceptance_figures(after.counters).values["acceptance_rate"] == pytest.approx(0.4395, abs=5e-5)
    assert before.restarted_since(after)
    assert not after.restarted_since(before)


def test_the_other_corpus_scrapes():
    loaded, old = corpus("vllm-0.25.1-loaded-no-spec"), corpus("vllm-2024-v0-engine")
    assert corpus("sglang-busy").in_flight > 0
    assert loaded.in_flight > 0
    assert "drafts" not in loaded.counters
    assert "kv_usage" in old.gauges
    assert old.cache_config["block_size"] == "16"
