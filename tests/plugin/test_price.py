"""What a lossy change costs, and which changed hashes count."""

import re

import pytest
from support import QUIET, SUITE, WORST_GPU, said

DEEP_CHECKS = """
@pytest.mark.vllm_quality
def test_drift(vllm_bench):
    vllm_bench.drift()

@pytest.mark.vllm_quality
def test_audit(vllm_bench):
    vllm_bench.audit(["alone"])
"""
FASTER = {"tpot": 0.002 / 1.18}


@pytest.fixture
def priced(project):
    project.suite(SUITE + DEEP_CHECKS)
    return project


def price_of(project):
    return next(ruling.price for ruling in project.latest.rulings if ruling.price)


def test_the_gate_shows_the_price_beside_the_gain_and_accepts_it_within_the_presets_limit(priced):
    priced.record()
    result = priced.run(lossy=0.3, **FASTER)
    assert priced.latest.verdict == "changed-output"
    result.stdout.fnmatch_lines(["*+1[78]* for a KL of 0.0* (*99th percentile *top-1 agreement *"])
    cost = price_of(priced).kl
    assert priced.run(f"--vllmbench-set=gate.max_kl={cost * 1.1}", lossy=0.3, **FASTER).ret == 0
    result = priced.run(f"--vllmbench-set=gate.max_kl={cost * 0.9}", lossy=0.3, **FASTER)
    assert (result.ret, "is over gate.max_kl" in said(result)) == (1, True)


def test_an_accepted_price_does_not_excuse_text_that_changed_for_another_reason(priced):
    priced.preset(gate={"max_kl": 0.05})
    priced.record()
    assert (priced.run(text="other").ret, priced.latest.verdict) == (1, "changed-output")
    assert (priced.run(lossy=0.1, state_fault="always").ret, priced.latest.verdict) == (1, "fast-but-invalid")


def test_a_lossy_change_wins_an_ab_only_within_the_price(priced):
    change = ["ab", "p", "--max-boots=4", "--set=SCRIPT_LOSSY=0.3", "--set=SCRIPT_TPOT=0.0016"]
    priced.cli(*change).stdout.fnmatch_lines(["diagnostic-only: *"])
    priced.preset(gate={"max_kl": 0.1}, script={"drift": 0.0002, "jitter": 0.0005})
    priced.cli(*change).stdout.fnmatch_lines(["win: decode_tps*+2[45].*for a KL of 0.0*"])


def test_a_sweep_shows_the_front_of_speed_against_price(priced):
    points = {"2": (0.0018, 0.1), "3": (0.0019, 0.2), "4": (0.0015, 0.3), "5": (0.001, 2)}
    rules = [[{"K": k}, {"tpot": tpot, "lossy": lossy}] for k, (tpot, lossy) in points.items()]
    priced.preset(script={"rules": rules, **QUIET}, gate={"max_kl": 0.1}, env={"K": "1"})
    result = priced.cli("sweep", "p", "--vary", "K=2,3,4,5", "--max-boots=4")
    rows = dict(re.findall(r"(?m)^\| env\.K=(\d) (.*)", said(result)))
    assert [k for k in points if "| yes " in rows[k]] == ["2", "4"], said(result)
    assert "fast-but-invalid" in rows["5"]
    result.stdout.fnmatch_lines(["win: env.K=4: *for a KL of*"])


@pytest.mark.parametrize(
    ("policy", "ties", "same_setup", "other_setup"),
    [("auto", 1, 0, 1), ("ties-ok", 1, 0, 0), ("fail", 1, 1, 1), ("auto", 0, 1, 1), ("ties-ok", 0, 1, 1)],
)
def test_a_flipped_token_fails_by_the_policy(project, policy, ties, same_setup, other_setup):
    project.preset(script={"ties": ties}, gate={"outputs": policy})
    project.record("-k", "outputs")
    project.live(text="flipped")
    assert project.run("-k", "outputs").ret == same_setup
    assert project.run("-k", "outputs", "--vllmbench-set=server.max-num-seqs=3").ret == other_setup


def test_where_no_text_is_stable_the_audit_and_the_drift_score_stand_in(priced, monkeypatch):
    priced.preset(script=WORST_GPU, quality={"output_tokens": 128})
    priced.record()
    monkeypatch.setenv("CI", "true")
    result = priced.run()
    assert (result.ret, "the audit and the drift score stand in" in said(result)) == (0, True), said(result)
    assert priced.run(lossy=1.5).ret == priced.run(state_fault="always", damage=1.5).ret == 1
    monkeypatch.delenv("CI")
    result = priced.run("-k", "outputs")
    assert (result.ret, priced.latest.verdict) == (0, "unchecked")
