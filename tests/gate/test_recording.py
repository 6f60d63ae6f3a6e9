import pytest
from builders import H100, case, gated, graded, own, run, scored, texts, timed
from msgspec.structs import replace

from pytest_vllmbench import InputError, Preset
from pytest_vllmbench.gate import recording
from pytest_vllmbench.gate.baseline import Baseline, Entry, read_baseline, read_baselines
from pytest_vllmbench.records.findings import Code
from pytest_vllmbench.records.results import FORMAT, Boot, Machine, Summary
from pytest_vllmbench.records.verdicts import Grade

FAST, OTHER = timed(decode_tps=100.0, ttft_ms=10.0, e2e_ms=1.0), timed("t::other", ttft_ms=10.0)
VOID = timed(flaws=[Code.FOREIGN_TRAFFIC], decode_tps=1.0)


@pytest.fixture
def record(tmp_path):
    def write(*boots, extend=False, prune=False, **gate):
        baseline, notes = recording.record(
            tmp_path, [gated(boot) for boot in boots], Preset(gate=gate), extend=extend, prune=prune
        )
        assert read_baselines(tmp_path, "p") == {"box": baseline}
        return baseline, [note.replace(str(tmp_path), "") for note in notes]

    return write


def test_an_entry_keeps_each_boots_rounds_percentiles_and_errors():
    def boot(level, error):
        return run(
            timed(ttft_ms=Summary(level, [level, 1.23456789], None, 1, 2 * level, 3)),
            own("x", 0.5, error),
            scored([-level] * 10),
        )

    entries = Baseline.of([boot(1.0, 0.2), boot(2.0, 0.1)]).entries
    assert entries["t::speed"].values("ttft_ms") == [[1, 1.2346], [2, 1.2346]]
    assert (entries["t::speed"].values("ttft_ms.p95"), entries["t::speed"].values("e2e_ms")) == (
        [[2], [4]],
        [],
    )
    assert (entries["t::own#x"].errors, entries["t::speed"].errors) == ({"x": 0.2}, {})
    assert (entries["t::drift"].scored[0].logprobs[0], entries["t::drift"].kind) == (-1, "drift")
    scores = timed(top1_agreement=1.0, decode_tps=1.0)
    assert list(Baseline.of([run(scores)]).entries["t::speed"].metrics) == ["decode_tps"]
    assert Baseline.of([run(FAST), run(timed(workload={"c": 2}))]).boots == 1


def test_items_and_texts_that_differ_between_boots_are_marked():
    boots = [
        run(graded(items), texts(*answers))
        for items, answers in [("1100", "aaa"), ("1010", "aba"), ("1110", ["a", "c", "a|z"])]
    ]
    entries = Baseline.of(boots).entries
    assert [entries["t::items"].share_right(f"q{at}") for at in range(4)] == pytest.approx(
        [1, 2 / 3, 2 / 3, 0]
    )
    assert [(o.hash, o.unstable, o.other_hashes) for o in entries["t::outputs"].outputs.values()] == [
        ("a", "", []),
        ("a", "across boots", ["b", "c"]),
        ("a", "within a boot", ["z"]),
    ]
    assert Entry("checks", 5, "", {}, grades={"q": Grade.UNSTABLE}).share_right("q") == 0.5


def test_five_boots_end_the_provisional_mark(record, tmp_path):
    baseline, notes = record(*[run(OTHER, FAST)] * 4)
    assert (notes, baseline.provisional) == (["recorded /box/p.json (provisional: 4 of 5 boots)"], True)
    assert (baseline.format, baseline.preset, baseline.machine) == (FORMAT, "p", H100)
    baseline, notes = record(run(FAST, OTHER), extend=True)
    assert (notes, baseline.provisional) == (["recorded /box/p.json (5 boots)"], False)
    baseline, notes = record(run(FAST, selection="-k speed"))
    assert (notes[0], baseline.boots, list(baseline.entries)) == (
        "the entry of t::speed has only 1 boot(s)",
        5,
        ["t::other", "t::speed"],
    )
    assert read_baseline(tmp_path / "absent.json") is None


def test_a_void_number_is_left_out_and_its_old_entry_stays(record):
    record(run(FAST, OTHER))
    baseline, notes = record(run(VOID, OTHER), prune=True)
    assert (notes[0], baseline.entries["t::speed"].values("decode_tps")) == (
        "t::speed was left out, since its numbers were discarded",
        [[100] * 5],
    )


@pytest.mark.parametrize(
    ("boots", "why"),
    [
        ([run(VOID)], "nothing valid was measured"),
        ([run(FAST), run(FAST, errors=["after"])], "the run is failed"),
    ],
)
def test_nothing_is_recorded_from_a_failed_or_void_run(record, tmp_path, boots, why):
    with pytest.raises(InputError, match=f"^nothing was recorded for p, because {why}$"):
        record(*boots)
    assert read_baselines(tmp_path, "p") == {}


def test_entries_go_only_when_pruned_and_only_within_the_scope(record):
    record(run(FAST, OTHER, case(key="t::plain")))
    baseline, notes = record(run(FAST, identity={"version": "2"}))
    assert (
        notes[0] == "kept t::other, which was not measured; --vllmbench-prune, or record's --prune, drops it"
    )
    assert ([baseline.stacks[e.stack]["version"] for e in baseline.entries.values()], baseline.passed) == (
        ["1", "2"],
        ["t::plain"],
    )
    baseline, _ = record(run(FAST, selection="-k speed"), prune=True)
    assert (len(baseline.entries), baseline.passed, len(baseline.stacks)) == (2, ["t::plain"], 1)
    baseline, notes = record(run(FAST), prune=True)
    assert (notes[0], list(baseline.entries), baseline.passed) == (
        "dropped t::other, which is no longer measured",
        ["t::speed"],
        [],
    )


def test_an_update_says_what_it_gives_up(record):
    record(run(FAST, OTHER, graded("1110"), texts("a", "b", "c")))
    worse = timed(decode_tps=96.0, ttft_ms=10.4, e2e_ms=9.0)
    assert record(
        run(worse, timed("t::other", ttft_ms=10.2), graded("0010"), texts("x", "b", "c|d")), tolerance=0.5
    )[1][:-1] == [
        "this lowers the baseline: t::speed decode_tps goes from 100 to 96",
        "this lowers the baseline: t::speed ttft_ms goes from 10 to 10.4",
        "this lowers the baseline: t::items no longer passes q0, q1",
        "this accepts 1 changed output(s) in t::outputs",
        "t::outputs: 1 of 3 prompts are never stable, and are not gated",
    ]
    assert len(record(run(timed(workload={"c": 2}, decode_tps=1.0)), prune=True)[1]) == 4


def test_a_boot_of_another_setup_workload_or_machine_is_not_added(record):
    record(run(FAST, OTHER, identity={"version": "1", "boot.kv_tokens": "5"}))
    assert record(run(FAST), extend=True)[0].entries["t::speed"].boots == 2
    moved = Machine("box", {"gpu": "A"})
    with pytest.raises(InputError) as error:
        record(run(timed(workload={"c": 2}), OTHER, identity={"version": "2"}, machine=moved), extend=True)
    assert str(error.value).endswith(
        "p.json: this boot differs from the recorded ones (gpu: NVIDIA H100 NVL -> A; version: 1 -> 2; "
        "the workload of t::speed), so it was not added; record the whole baseline anew, on one setup"
    )
    with pytest.raises(InputError) as error:
        record(run(FAST, machine=moved))
    assert str(error.value).endswith(
        "p.json: is from another machine (gpu: NVIDIA H100 NVL -> A), and this run would replace only part of it; "
        "run all the tests with --vllmbench-prune, or record's --prune, or give this machine a name of its own in VLLMBENCH_MACHINE"
    )
    assert (
        record(run(FAST, OTHER, machine=moved))[1][0]
        == "this replaces a baseline from another machine (gpu: NVIDIA H100 NVL -> A)"
    )


def test_a_test_with_its_own_server_is_recorded_with_that_setup(record):
    boots = [Boot("", {"seqs": "8"}), Boot("v", {"seqs": "4"})]
    baseline, _ = record(run(FAST, replace(case(OTHER), variant="v"), servers=boots))
    assert [baseline.stacks[entry.stack] for entry in baseline.entries.values()] == [
        {"seqs": "4"},
        {"seqs": "8"},
    ]
