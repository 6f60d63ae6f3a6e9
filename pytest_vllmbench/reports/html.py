"""One self-contained HTML file: no server, and no network."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from importlib.resources import files
from re import findall

from jinja2 import Environment, PackageLoader

from ..records.catalog import HEADLINE
from ..records.results import Experiment, HistoryEntry, RunResult
from ..records.store import Store
from . import charts, markdown, tables
from .history import series_of
from .terminal import colour

MOST_EXPERIMENTS = 200


def word_diff(old: str, new: str) -> list[tuple[str, str]]:
    """Pieces of text, each with the tag that shows it: span, del or ins."""
    before, after = (findall(r"\s+|\S+", text)[:4000] for text in (old, new))
    pieces = []
    for kind, a, b, c, d in SequenceMatcher(None, before, after).get_opcodes():
        changed = [("del", "".join(before[a:b])), ("ins", "".join(after[c:d]))]
        pieces += (
            [("span", "".join(before[a:b]))] if kind == "equal" else [piece for piece in changed if piece[1]]
        )
    return pieces


def render(
    run: RunResult, store: Store, history: Sequence[HistoryEntry], experiments: Sequence[Experiment]
) -> str:
    from plotly.offline import get_plotlyjs

    sections = []
    for result in run.presets:
        own = [
            entry for entry in history if (entry.preset, entry.machine) == (result.name, result.machine.name)
        ]
        series = series_of(own, (*HEADLINE, "tokens_per_joule"), own=True)
        sections.append(
            {
                "result": result,
                "tone": colour(result.verdict),
                "coverage": tables.coverage(result),
                "failures": tables.failures(result),
                "rows": tables.grouped(tables.metric_rows(result, run.mode == "import")),
                "all_rows": tables.grouped(tables.metric_rows(result, True)),
                "needle": tables.needle_grid(result),
                "classes": [table for table in map(tables.class_table, result.measurements()) if table],
                "diffs": [
                    (c, word_diff(c.old, c.new)) for m in result.measurements() for c in m.output_changes
                ],
                "remarks": [*tables.doubts(result), *tables.remarks(result)],
                "slides": [slide for one in series if (slide := one.shift() or one.slide())],
                "data": {
                    "changes": charts.changes(result),
                    "speed": charts.speed(result),
                    "resources": charts.resources(result),
                    "timelines": charts.timelines(store.requests(run.id, result.name)),
                    "histories": charts.histories(series),
                },
            }
        )
    templates = Environment(
        loader=PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    assets = files(__package__) / "templates"
    return templates.get_template("report.html").render(
        run=run,
        sections=sections,
        columns=tables.Row._fields,
        experiments=markdown.experiment_rows(experiments[::-1][:MOST_EXPERIMENTS]) if experiments else [],
        style=(assets / "report.css").read_text(encoding="utf-8"),
        script=(assets / "report.js").read_text(encoding="utf-8"),
        plotly=get_plotlyjs(),
    )
