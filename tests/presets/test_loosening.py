"""Which edits of a preset's rules ask for less."""

import pytest

from pytest_vllmbench import Preset
from pytest_vllmbench.presets.flags import merge
from pytest_vllmbench.presets.loosening import loosened, undone
from pytest_vllmbench.presets.rules import rules_of

BASE = {
    "gate": {"tolerances": {"ttft_ms.p95": 0.1}, "waive": ["needle"]},
    "expect": {"decode_tps": ">= 50, < 900"},
    "log": {"forbid": ["fallback"]},
}


@pytest.mark.parametrize(
    "edit",
    [
        {"gate": {"tolerance": "99%"}},
        {"gate": {"drift": 0.2}},
        {"gate": {"tolerances": {"ttft_ms.p95": 0.2}}},
        {"gate": {"tolerances": {"ttft_ms.p95": None}}},
        {"gate": {"tolerances": {"decode_tps": 0.5}}},
        {"gate": {"metrics": ["ttft_ms"]}},
        {"gate": {"directions": {"decode_tps": "lower"}}},
        {"gate": {"outputs": "warn"}},
        {"gate": {"max_kl": 0.5}},
        {"gate": {"reference": "slow"}},
        {"gate": {"validity": {"cache_hit": "mark"}}},
        {"gate": {"waive": ["needle", "test"]}},
        {"expect": {"decode_tps": ">= 40, < 900"}},
        {"expect": {"decode_tps": ">= 60%, < 900"}},
        {"expect": {"decode_tps": ">= 50"}},
        {"expect": {"decode_tps": None}},
        {"log": {"forbid": []}},
        {"quality": {"min_agreement": 0.1}},
        {"quality": {"audit": {"max_kl": 1}}},
    ],
    ids=str,
)
def test_an_edit_that_may_ask_for_less_is_named_and_can_be_undone(edit):
    base, own = Preset(**BASE), Preset(**merge(BASE, edit))
    changes = loosened(base, own)
    assert (len(changes), rules_of(undone(own, changes))) == (1, rules_of(base))


@pytest.mark.parametrize(
    "edit",
    [
        {
            "gate": {
                "tolerance": "2%",
                "tolerances": {"e2e_ms": 0.03},
                "outputs": "fail",
                "waive": [],
                "confirm": False,
            }
        },
        {"expect": {"decode_tps": ">= 60, < 800", "ttft_ms": "< 5"}},
        {"log": {"forbid": ["fallback", "eager"], "require": ["FLASH"]}},
        {"quality": {"min_agreement": 0.95, "max_logprob_change": 0.01}, "server": {"dtype": "half"}},
    ],
    ids=str,
)
def test_an_edit_that_asks_for_more_stands(edit):
    assert loosened(Preset(**BASE), Preset(**merge(BASE, edit))) == []
