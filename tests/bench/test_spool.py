from statistics import median

from pytest_vllmbench.bench import spool


def test_a_reservoir_is_bounded_and_draws_evenly(monkeypatch):
    monkeypatch.setattr(spool, "MOST_SAMPLES", 1000)
    reservoir = spool.Reservoir()
    reservoir.add(range(1000))
    assert reservoir.kept == list(range(1000))
    reservoir.add(range(1000, 100_000))
    assert (len(reservoir.kept), 45_000 < median(reservoir.kept) < 55_000) == (1000, True)


def test_a_soak_still_gives_every_reply(bench):
    run = bench().soak(0.01, 2, prompts=["Tell a story.", "Tell another."])
    assert [reply.output_tokens for reply in run.replies] == [24] * 2 * len(run.output_tps.rounds)
