"""Which edits of a preset's rules ask for less."""

import subprocess

import pytest

from pytest_vllmbench import Preset
from pytest_vllmbench.plugin.base_commit import BaseCommit
from pytest_vllmbench.presets.flags import merge
from pytest_vllmbench.presets.loosening import loosened, undone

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
        {"quality": {"audit": False}},
        {"quality": {"audit": {"paths": ["alone"]}}},
        {"quality": {"collapse": {"enabled": False}}},
        {"quality": {"collapse": {"allow": ["."]}}},
        {"quality": {"near_tie": 1000}},
        {"quality": {"min_recall": 0}},
        {"quality": {"tools": False}},
    ],
    ids=str,
)
def test_an_edit_that_may_ask_for_less_is_named_and_can_be_undone(edit):
    base, own = Preset(**BASE), Preset(**merge(BASE, edit))
    changes = loosened(base, own)
    assert (len(changes), undone(own, changes).model_dump()) == (1, base.model_dump())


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
        {"quality": {"min_pass_rate": 1, "near_tie": 0.01}},
        {"expect": {"decode_tps": ">= 60, < 800", "ttft_ms": "< 5"}},
        {"log": {"forbid": ["fallback", "eager"], "require": ["FLASH"]}},
        {"quality": {"min_agreement": 0.95, "max_logprob_change": 0.01}, "server": {"dtype": "half"}},
    ],
    ids=str,
)
def test_an_edit_that_asks_for_more_stands(edit):
    assert loosened(Preset(**BASE), Preset(**merge(BASE, edit))) == []


TEST = "def test_speed(c):\n    pass\n"
LOOSE = "pytest.mark.vllm_gate(tolerance=0.9)"


@pytest.mark.parametrize(
    ("source", "old", "new", "is_changed"),
    [
        ("A = {}\nB = A\n@pytest.mark.vllm_gate(tolerance=B)\n" + TEST, 0.03, 0.9, True),
        ("gate = mark.vllm_gate\n@gate(tolerance={})\n" + TEST, 0.03, 0.9, True),
        (
            "@pytest.mark.parametrize('c', [{}])\n" + TEST,
            f"1, param(2, marks={LOOSE})",
            f"param(1, marks={LOOSE}), 2",
            True,
        ),
        ("pytestmark = [pytest.mark.vllm_set({})]\n", {"gate.drift": 0.1}, {"gate.drift": 0.5}, True),
        ("pytestmark = [pytest.mark.vllm_set({})]\n", {"server.seed": 1}, {"server.seed": 2}, False),
        (f"OTHER = {{}}\n@{LOOSE}\n" + TEST, 1, 2, False),
        (f"'vllm_gate {{}}'\n@{LOOSE}\n" + TEST, "is old", "is new", False),
    ],
    ids=["constant", "alias", "case", "module", "flag", "other constant", "docstring"],
)
def test_a_marker_is_changed_by_whatever_it_rests_on(tmp_path, source, old, new, is_changed):
    (path := tmp_path / "test_it.py").write_text(source.format(old))
    for command in ("init -q", "add .", "-c user.name=t -c user.email=t@example.com commit -qm base"):
        subprocess.run(["git", *command.split()], cwd=tmp_path, check=True)
    path.write_text(source.format(new))
    assert bool(BaseCommit("HEAD", tmp_path).changed_markers()) is is_changed
