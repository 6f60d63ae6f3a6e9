"""Sweep, bisect and promote."""

import random
from functools import cache

import pytest
from support import QUIET, eventually, said

from pytest_vllmbench.experiments.search import first_bad, smallest_set
from pytest_vllmbench.experiments.sweep import axis, points_of

SWITCHES = {f"SWITCH_{number:02}": "1" for number in range(30)}


def test_a_killed_sweep_resumes_and_an_invalid_point_never_wins(project, cli):
    rules = [
        [{"K": "2"}, {"tpot": 0.004}],
        [{"K": "4"}, {"tpot": 0.0016}],
        [{"K": "5"}, {"tpot": 0.001, "collapse_over": 1000}],
        [{"K": "6"}, {"boot": "crash", "log": "ValueError: To serve at least one request"}],
    ]
    project.preset(script={"rules": rules, **QUIET}, env={"K": "3"})
    command = ("sweep", "p", "--vary", "K=2,3,4,5,6", "--max-boots=4")
    with project.start("pytest_vllmbench.cli", *command) as first:
        eventually(lambda: len(project.boots) == 3)
        first.kill()
    eventually(lambda: not project.survivors and len(list(project.store.folder.glob("runs/*"))) == 3)
    result = project.cli(*command)
    assert said(result).count("kept from the earlier try") == 2
    result.stdout.fnmatch_lines(
        [
            "| env.K=3 (as it is) *500 * base *",
            "| env.K=2 *250 | -50.0% * regression *clear loser*",
            "| env.K=4 *625 | +25.0% |* 10 | yes * win *",
            "| env.K=5 * fast-but-invalid *",
            "| env.K=6 * unstable *KV cache too small*",
            "win: env.K=4: decode_tps 500 -> 625*",
        ]
    )
    assert (result.ret, len(project.boots)) == (0, 1 + 6 + 4)
    assert cli("log")[1].count("env.K: 3 -> ") == 4


def test_what_a_sweep_can_vary():
    assert axis("vllm=0.11.0,0.32.0")[1] == "vllm=0.32.0"
    assert axis("image=a:1,a:2")[0] == "launch.image=a:1"
    assert axis("max-num-seqs=4,8")[0] == "server.max-num-seqs=4"
    assert axis("speculative-config={method: mtp, k: 1},null") == [
        'server.speculative-config={"method":"mtp","k":1}',
        "server.speculative-config=null",
    ]
    assert [len(points_of(["abc", "xy"], grid)) for grid in (True, False)] == [6, 5]


def test_any_one_culprit_among_30_takes_at_most_8_boots_and_any_few_are_found():
    rng, keys = random.Random(4), list(SWITCHES)
    for culprits in [[key] for key in keys] + [
        sorted(rng.sample(keys, rng.choice([2, 3]))) for _ in range(200)
    ]:
        is_bad = cache(frozenset(culprits).issubset)
        assert smallest_set(keys, is_bad) == culprits
        assert len(culprits) > 1 or 2 + is_bad.cache_info().misses <= 8


def test_versions_that_cannot_tell_are_skipped():
    assert first_bad(9, lambda at: None if at in (4, 5) else at >= 7) == (6, 7)
    assert first_bad(9, lambda at: None if at == 6 else at >= 7) == (5, 7)


@pytest.mark.parametrize(
    ("rule", "finding", "most"),
    [
        ([{"SWITCH_17": "1"}, {"tpot": 0.004}], "culprit: env.SWITCH_17=1", 8),
        (
            [{"SWITCH_03": "1", "max-num-seqs": "64"}, {"collapse_over": 3}],
            "*only together: server.max-num-seqs=64 env.SWITCH_03=1",
            12,
        ),
    ],
    ids=["one", "pair"],
)
def test_bisect(project, rule, finding, most):
    project.preset(script={"rules": [rule]})
    project.preset("bad", script={"rules": [rule]}, env=SWITCHES, server={"max-num-seqs": 64})
    project.cli("bisect", "p", "bad", "--", "-k", "speed").stdout.fnmatch_lines([finding])
    assert len(project.boots) <= most


def test_bisect_over_versions_skips_one_that_does_not_boot(project):
    rules = [[{"V": "3"}, {"boot": "crash"}], *([{"V": v}, {"tpot": 0.004}] for v in "56")]
    project.preset(script={"rules": rules})
    result = project.cli("bisect", "p", "--over", "V=1,2,3,4,5,6", "--", "-k", "speed")
    assert result.outlines[-1] == "first bad: env.V=5 (last good: env.V=4)"


def test_promote_lists_what_is_missing_and_moves_one_tier_on_evidence(project, cli):
    path = project.path / "suites" / "presets" / "p.yaml"
    path.write_text(f"# mine\n{path.read_text()}")
    assert "a run of the full suites" in cli("promote", "p")[1]
    project.record()
    assert cli("promote", "p") == (0, "p is now candidate\n")
    assert path.read_text().startswith("# mine")
    status, output = cli("promote", "p")
    assert (status, "5 recorded boot(s), and there are 1" in output) == (1, True)
    project.preset(model="org/unpinned")
    assert "a pin: server.revision" in cli("promote", "p")[1]


@pytest.mark.parametrize(("tpot", "verdict"), [(0.0018, "win"), (0.0022, "regression")])
def test_a_sweep_logs_no_dead_end_for_one_bad_boot(project, cli, tpot, verdict):
    project.preset(script={"bad_boots": "1" if verdict == "win" else "", **QUIET})
    project.cli("sweep", "p", "--vary", f"SCRIPT_TPOT={tpot}", "--max-boots=4", "--", "-k", "speed")
    assert f"  {verdict}  " in cli("log")[1]


@pytest.mark.parametrize(
    ("script", "last_words"),
    [
        ({"bad_boots": "1"}, "a bad boot misled the search"),
        ({"rules": [[{"V": "2"}, {"tpot": 0.0025}]]}, "first bad: env.V=2"),
    ],
    ids=["bad boot", "real"],
)
def test_a_bisect_names_no_culprit_for_one_bad_boot(project, script, last_words):
    project.preset(script=script)
    result = project.cli("bisect", "p", "--over", "V=1,2", "--", "-k", "speed")
    assert (last_words in said(result), len(project.boots)) == (True, 3)


def test_a_step_of_a_bisect_that_is_like_neither_end_is_repeated(project):
    rules = [[{"V": "3"}, {"tpot": 0.0028}]]  # the bad boot is 25% slower, and the bad end 40%
    project.preset(script={"rules": rules, "bad_boots": "2"})
    result = project.cli("bisect", "p", "--over", "V=1,2,3", "--", "-k", "speed")
    assert (result.outlines[-1], len(project.boots)) == ("first bad: env.V=3 (last good: env.V=2)", 4)
