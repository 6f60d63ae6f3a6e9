"""One self-contained HTML file: no server, and no network."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from importlib.resources import files
from pathlib import Path
from re import findall
from typing import Any

from jinja2 import Environment, PackageLoader

from ..gate.obligations.of_audit import metric_of
from ..records.catalog import HEADLINE
from ..records.identity import configured, identity_changes
from ..records.results import Experiment, HistoryEntry, PresetResult, RunResult
from ..records.store import Store, now, preset_folder
from ..records.verdicts import Check, Status, Verdict
from ..redact import scrub, scrub_data
from . import charts, markdown, overview, tables
from .charts import Chart
from .history import series_of, without_trials
from .remarks import remarks, sharpness, usual_line
from .timelines import timelines
from .words import count

MOST_EXPERIMENTS = 200
FIRST_ROWS = 3  # of each list on the first screen
LONGEST_PROBLEM = 200  # characters of one there
LOG_BYTES = 20_000
EXPERIMENT_FILE = "report.html"
_AUDIT_WORDS = {Status.HELD: "right", Status.UNSURE: "inconclusive", Status.BROKEN: "wrong"}


def word_diff(old: str, new: str) -> list[list[tuple[str, bool]]]:
    """Gives each of two texts in pieces, and for each piece whether the other text lacks it."""
    before, after = (findall(r"\s*\S+|\s+", text)[:4000] for text in (old, new))
    sides: list[list[tuple[str, bool]]] = [[], []]
    for kind, a, b, c, d in SequenceMatcher(None, before, after).get_opcodes():
        for side, words in zip(sides, (before[a:b], after[c:d]), strict=True):
            if words:
                side.append(("".join(words), kind != "equal"))
    return sides


def _end_of_log(folder: Path) -> str:
    """Gives the last lines of the newest log in a preset's folder."""
    with suppress(OSError, ValueError), max(folder.glob("*.log"), key=os.path.getmtime).open("rb") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_BYTES))
        is_cut = log.tell() > 0
        text = log.read().decode(errors="replace")
        return scrub(text.partition("\n")[2] if is_cut else text)
    return ""


def _audit(result: PresetResult) -> dict[str, Any]:
    """A row for each path, and the text of each that is in doubt."""
    rulings = {(r.key, r.metric): r for r in result.rulings if r.check is Check.AUDIT}
    rows, texts = [], []
    for measurement in result.measurements():
        for path, tries in measurement.paths.items():
            worst = max(tries, key=lambda found: (found.forbidden, found.kl or 0))
            ruling = rulings.get((measurement.key, metric_of(path)))
            verdict = _AUDIT_WORDS.get(ruling.status, tables.DISCARDED) if ruling else tables.DISCARDED
            kl = "" if worst.kl is None else f"{worst.kl:.2g}"
            rows.append([path, worst.label, str(worst.tokens), kl, str(worst.forbidden), verdict])
            if verdict != "right" and (bad := worst.bad_token):
                pieces = worst.marked or [(bad.before, False), (bad.token, True), (bad.after, False)]
                texts.append((worst.label, pieces, bad))
        rows += [[path, why, "", "", "", "not tried"] for path, why in measurement.not_covered.items()]
    head = ["path", "how it was asked", "tokens", "KL", "tokens ruled out", "verdict"]
    return {"rows": [head, *rows] if rows else [], "texts": texts}


def _section(
    result: PresetResult, run: RunResult, store: Store, history: Sequence[HistoryEntry]
) -> dict[str, Any]:
    own = [entry for entry in history if (entry.preset, entry.machine) == (result.name, result.machine.name)]
    series = series_of(without_trials(own, run.id), (*HEADLINE, "tokens_per_joule"), own=True)
    failures = result.decision.failures
    folder = store.run_folder(run.id)
    found = remarks(result)
    is_lost = result.verdict is Verdict.UNSTABLE
    timed = (one.key for one in result.measurements() if not one.quality)
    prices = [(tables.short(r.key), r.price) for r in result.rulings if r.price]
    return {
        "result": result,
        "tone": overview.colour(result.verdict),
        "headline": overview.headline(result),
        "worse": overview.worse_rows(result),
        "problems": overview.problems(result),
        "explanation": overview.explanation(result),
        "step": overview.next_step(result, scrub(os.path.relpath(folder)), len(run.presets) > 1),
        "sharpness": "" if result.verdict.fails else sharpness(result),
        "remarks": found,
        "usual": usual_line(found),
        "changes": overview.changes(result),
        "log": _end_of_log(folder / preset_folder(result.name)) if is_lost else "",
        "rows": tables.grouped(tables.metric_rows(result, run.mode == "import")),
        "all_rows": tables.grouped(tables.metric_rows(result, True)),
        "audit": _audit(result),
        "steps": tables.step_rows(result),
        "prices": [[key, p.where, f"{p.kl:.2g}", f"{p.tail:.2g}", f"{p.agreement:.1%}"] for key, p in prices],
        "needle": tables.needle_grid(result),
        "classes": list(filter(None, map(tables.class_table, result.trusted()))),
        "diffs": [(c, word_diff(c.old, c.new)) for m in result.measurements() for c in m.output_changes],
        "slides": [slide for one in series if (slide := one.shift() or one.slide())],
        "data": {
            "changes": charts.changes(result),
            "speed": charts.speed(result),
            "resources": charts.resources(result),
            "timelines": timelines(
                store.requests(run.id, result.name), failures[0].key if failures else next(timed, "")
            ),
            "histories": charts.histories(series, run.id),
        },
    }


def filled(template: str, **values: Any) -> str:
    from plotly.offline import get_plotlyjs

    templates = Environment(
        loader=PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    assets = files(__package__) / "templates"
    return templates.get_template(template).render(
        style=(assets / "report.css").read_text(encoding="utf-8"),
        script=(assets / "report.js").read_text(encoding="utf-8"),
        plotly=get_plotlyjs(),
        **values,
    )


def render(
    run: RunResult, store: Store, history: Sequence[HistoryEntry], experiments: Sequence[Experiment]
) -> str:
    return filled(
        "run.html",
        run=run,
        sections=[_section(result, run, store, history) for result in run.presets],
        columns=tables.Row._fields,
        catches=tables.CATCHES,
        first=FIRST_ROWS,
        longest=LONGEST_PROBLEM,
        experiments=markdown.experiment_rows(experiments[::-1][:MOST_EXPERIMENTS]) if experiments else [],
    )


@dataclass(frozen=True)
class ExperimentPage:
    """What the report of an A/B or a sweep shows."""

    kind: str
    verdict: Verdict
    reason: str
    lines: list[str]
    tables: dict[str, list[list[str]]]  # by title
    charts: list[Chart]
    first_boots: Sequence[PresetResult]  # of A and of B
    command: str


def _circumstances(page: ExperimentPage) -> str:
    """Says when and where an experiment ran, and with which tests."""
    parts = [now().replace("T", " ").replace("+00:00", " UTC")]
    for boot in page.first_boots[:1]:
        tests = count(sum(case.outcome != "skipped" for case in boot.cases), "test")
        parts += [f"on {boot.machine.name}", f"{tests} ({boot.selection or 'none left out'})"]
    return " · ".join(parts)


def render_experiment(page: ExperimentPage) -> str:
    circumstances = _circumstances(page)
    setups = [configured(boot.identity) for boot in page.first_boots if boot.identity]
    undecided = page.verdict in (Verdict.NO_WIN, Verdict.INCONCLUSIVE)
    return filled(
        "experiment.html",
        page=page,
        circumstances=circumstances,
        reason=scrub(page.reason),
        lines=list(map(scrub, page.lines)),
        tables=scrub_data(page.tables),
        data=scrub_data({"charts": page.charts}),
        tone="green" if page.verdict is Verdict.WIN else "yellow" if undecided else "red",
        changes=identity_changes(*setups) if len(setups) == 2 else [],
        pasted=scrub(
            "\n\n".join(
                [
                    circumstances,
                    page.command,
                    *page.lines,
                    *(markdown.pasteable(t) for t in page.tables.values() if t),
                    f"{page.verdict}: {page.reason}",
                ]
            )
        ),
    )
