"""False alarms and power of the shipped gate and A/B rules, on simulated machines. Seeded."""

import argparse
import random
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from math import log, sqrt

from pytest_vllmbench.gate import abba, rule

# Deviation between rounds, and between boots.
MACHINES = {"quiet": (0.01, 0.005), "typical": (0.02, 0.01), "noisy": (0.08, 0.03)}
TESTS, METRICS, ROUNDS, FULL_ROUNDS = 10, 4, 5, 15
STALL_SHARE = 0.03
LOSSES = (0.05, 0.10, 0.20)
GAINS = (0.0, 0.03, 0.05, -0.05)
MOST_BOOTS = 16
Boot = list[list[list[float]]]  # log costs by test, metric and round


def simulate_boot(rng: random.Random, jitters: list[list[float]], drift: float) -> Boot:
    """Half of each variance is shared: by all metrics of a boot, and by those of a round."""
    half, gauss, boot = sqrt(0.5), rng.gauss, []
    of_boot = gauss(0, 1)
    for own in jitters:
        rounds = [
            (gauss(0, 1), log(rng.uniform(1.1, 1.4)) if rng.random() < STALL_SHARE else 0.0)
            for _ in range(FULL_ROUNDS)
        ]
        levels = [drift * half * (of_boot + gauss(0, 1)) for _ in own]
        boot.append(
            [
                [level + jitter * half * (shared + gauss(0, 1)) + stall for shared, stall in rounds]
                for level, jitter in zip(levels, own, strict=True)
            ]
        )
    return boot


def verdicts(recorded: list[rule.Recorded], now: list[list[float]], noise: rule.Noise) -> list[str]:
    """One test's verdicts: as in a real run, a suspect gets the full rounds, once."""
    for count in (ROUNDS, FULL_ROUNDS):
        found = [rule.assess(old, new[:count], noise).verdict for old, new in zip(recorded, now, strict=True)]
        if set(found) == {"pass"}:
            break
    return list(found)


def gate_row(machine: str, boots: int, runs: int) -> list[float]:
    """Shares of runs with a false alarm, of healthy metrics left inconclusive, and of losses caught."""
    rng, (jitter, drift) = random.Random(f"gate {machine} {boots}"), MACHINES[machine]
    alarms, unsure, caught = 0, 0, Counter[float]()
    for _ in range(runs):
        jitters = [[jitter * rng.uniform(0.5, 1.5) for _ in range(METRICS)] for _ in range(TESTS)]
        *history, now = (simulate_boot(rng, jitters, drift) for _ in range(boots + 1))
        recorded = [
            [rule.Recorded([boot[t][m] for boot in history]) for m in range(METRICS)] for t in range(TESTS)
        ]
        noise = rule.Noise.of([metric for test in recorded for metric in test])
        found = [verdict for test in range(TESTS) for verdict in verdicts(recorded[test], now[test], noise)]
        alarms += "regression" in found
        unsure += found.count("inconclusive")
        for loss in LOSSES:
            slower = [[cost + log(1 + loss) for cost in now[0][0]], *now[0][1:]]
            caught[loss] += verdicts(recorded[0], slower, noise)[0] == "regression"
    return [alarms / runs, unsure / (runs * TESTS * METRICS), *(caught[loss] / runs for loss in LOSSES)]


def ab_trial(rng: random.Random, machine: str, gain: float) -> tuple[str, int]:
    (jitter, drift), costs = MACHINES[machine], list[float]()
    jitters = [[jitter * rng.uniform(0.5, 1.5)]]
    while True:
        centre = rule.trimmed_mean(simulate_boot(rng, jitters, drift)[0][0][:ROUNDS])
        costs.append(centre - log(1 + gain) * abba.is_b(len(costs)))
        if len(costs) >= abba.FIRST_LOOK and len(costs) % abba.BLOCK == 0:
            verdict = abba.effect(costs).verdict()
            if verdict != "inconclusive" or len(costs) == MOST_BOOTS:
                return verdict, len(costs)


def ab_row(machine: str, trials: int) -> list[float]:
    """Shares of false wins, of no-wins at no change, of gains found and of losses found; then mean boots."""
    rng = random.Random(f"ab {machine}")
    found = {gain: [ab_trial(rng, machine, gain) for _ in range(trials)] for gain in GAINS}
    wanted = [(0.0, "win"), (0.0, "no-win"), (0.03, "win"), (0.05, "win"), (-0.05, "regression")]
    shares = [sum(seen == verdict for seen, _ in found[gain]) / trials for gain, verdict in wanted]
    return [*shares, sum(boots for _, boots in found[0.05]) / trials]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=2000, help="for each cell (default: 2000)")
    runs = parser.parse_args().runs
    with ProcessPoolExecutor() as pool:
        gates = {
            (name, boots): pool.submit(gate_row, name, boots, runs) for name in MACHINES for boots in (5, 1)
        }
        abs_ = {name: pool.submit(ab_row, name, runs) for name in MACHINES}
        print(
            "| Machine | Boots | False alarms | Inconclusive | 5% loss | 10% loss | 20% loss |\n"
            + "|---" * 7
            + "|"
        )
        for (name, boots), row in gates.items():
            alarms, *others = row.result()
            print(
                f"| {name} | {boots} | {alarms:.2%} | "
                + " | ".join(f"{share:.1%}" for share in others)
                + " |"
            )
        print(
            "\n| Machine | False win | No-win at 0 | Win at +3% | Win at +5% | Regression at -5% | Boots at +5% |"
        )
        print("|---" * 7 + "|")
        for name, row in abs_.items():
            *shares, mean_boots = row.result()
            print(f"| {name} | " + " | ".join(f"{share:.1%}" for share in shares) + f" | {mean_boots:.1f} |")


if __name__ == "__main__":
    main()
