"""How an A/B and a sweep end: a table to paste, a report of their own, and the verdict."""

import os
from statistics import geometric_mean

from ..experiments.ab import Goal
from ..experiments.contrast import arm
from ..experiments.outcome import Boots, Outcome
from ..experiments.project import Arm
from ..experiments.scores import scores
from ..experiments.sweep import Point, Sweep
from ..experiments.trials import Trials
from ..files import write_atomically
from ..presets.schema import Gate
from ..records.results import Measurement
from ..records.verdicts import Verdict
from ..reports import charts, html
from ..reports.markdown import pasteable
from ..reports.tables import figure, number, percent, short
from .common import say

_BESIDE = ("step_ms", "tokens_per_step", "ttft_ms")


def _mean(measurements: list[Measurement], metric: str) -> float | None:
    values = [found.value for one in measurements if (found := one.summary(metric)) and found.value > 0]
    return geometric_mean(values) if values else None


def ab_rows(boots: Boots, metric: str) -> list[list[str]]:
    """For each test, the mean of each arm's valid boots."""
    measured = [found for boot in boots for found in boot.trusted()]
    known = {
        name for found in measured for name in found.metrics if found.drafted or name != "tokens_per_step"
    }
    beside = [name for name in _BESIDE if name != metric and name in known]
    rows = [["test", f"A: {metric}", f"B: {metric}", "change", *beside]]
    for key, first in {m.key: m for m in measured if m.summary(metric)}.items():
        sides = [[m for boot in arm(boots, b) for m in boot.trusted() if m.key == key] for b in (False, True)]
        means = [[_mean(side, name) for side in sides] for name in (metric, *beside)]
        values = [figure(first, metric, value) if value else "not measured" for value in means[0]]
        rows.append([short(key), *values, *(percent(b / a - 1) if a and b else "" for a, b in means)])
    return rows if rows[1:] else []


def _boot_chart(boots: Boots, goal: Goal, gate: Gate) -> list[charts.Chart]:
    if not (boots and (found := scores(boots, goal.metric, goal.tests, gate))):
        return []
    points = {id(boot): (at + 1, found.value([at])) for at, boot in enumerate(boots)}
    arms = {name: [points[id(boot)] for boot in arm(boots, name == "B")] for name in "AB"}
    return charts.by_arm("Each boot", "boot", goal.metric, found.lower_is_better, arms)


def _end(trials: Trials, page: html.ExperimentPage, tables: str) -> None:
    write_atomically(report := trials.evidence / html.EXPERIMENT_FILE, html.render_experiment(page))
    say(
        f"evidence from {trials.boots} boots: {os.path.relpath(trials.evidence)}\nreport: {os.path.relpath(report)}"
    )
    say("\n\n".join(filter(None, ["\n" + "\n".join(page.lines), tables, f"{page.verdict}: {page.reason}"])))


def end_ab(trials: Trials, a: Arm, b: Arm, goal: Goal, outcome: Outcome, command: str) -> None:
    rows, lines = ab_rows(outcome.boots, goal.metric), [f"A: {a}", f"B: {b}"]
    if outcome.verdict is Verdict.INCONCLUSIVE and len(outcome.boots) >= goal.max_boots:
        lines.append(
            "All of --max-boots was spent. A verdict needs more confidence than a 95% interval gives."
        )
    page = html.ExperimentPage(
        "A/B",
        outcome.verdict,
        outcome.reason,
        lines,
        {"Each test": rows},
        _boot_chart(outcome.boots, goal, a.preset(trials.project).gate),
        outcome.boots[:2],
        command,
    )
    _end(trials, page, pasteable(rows, right=range(1, 7)) if rows else "")


def _change_of(point: Point, base: float | None) -> str:
    """Gives the change that its verdict rests on, or the plain one of a point that was ruled out."""
    if not (point.outcome and point.value and base):
        return ""
    return percent(point.outcome.numbers.get("change", point.value / base - 1))


def sweep_rows(search: Sweep, metric: str) -> list[list[str]]:
    priced, base = search.traded_for == "KL", search.base.value
    rows = [
        [
            "point",
            metric,
            "change",
            "ttft_ms",
            *["KL", "KL p99", "top-1"] * priced,
            "front",
            "boots",
            "verdict",
            "why",
        ]
    ]
    for point in search.points:
        price, outcome = point.price, point.outcome
        prices = [f"{price.kl:.2g}", f"{price.tail:.2g}", f"{price.agreement:.1%}"] if price else [""] * 3
        rows.append(
            [
                point.label,
                number(point.value) if point.value else "",
                _change_of(point, base),
                number(point.latency_ms) if point.latency_ms else "",
                *prices * priced,
                "yes" * point.on_front,
                str(len(point.boots)),
                outcome.verdict if outcome else "base",
                outcome.reason.split("\n")[0][:130] if outcome else "",
            ]
        )
    return rows


def end_sweep(trials: Trials, search: Sweep, goal: Goal, challenger: Point | None, command: str) -> Verdict:
    outcome = challenger.outcome if challenger else None
    verdict = outcome.verdict if outcome else Verdict.NO_WIN
    reason = (
        f"{challenger.label}: {outcome.reason}"
        if challenger and outcome
        else f"no valid point beat {search.base.arm} as it is"
    )
    rows, boots = sweep_rows(search, goal.metric), outcome.boots if outcome else ()
    front = f"(front: no valid point is better in both {goal.metric} and {search.traded_for})"
    values = [(point.label, point.value) for point in search.points if point.value]
    page = html.ExperimentPage(
        "Sweep",
        verdict,
        reason,
        [f"base: {search.base.arm}", front],
        {"Each point": rows, "The best point, B, against the base, A": ab_rows(boots, goal.metric)},
        [
            *charts.by_point(goal.metric, search.lower_is_better, values),
            *_boot_chart(boots, goal, search.base.arm.preset(trials.project).gate),
        ],
        [point.boots[0] for point in search.points if point.boots][:1],
        command,
    )
    _end(trials, page, pasteable(rows, right=(1, 2, 3)))
    return verdict
