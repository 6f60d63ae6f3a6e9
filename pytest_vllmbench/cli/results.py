"""The commands that read stored runs. None needs a server."""

import json
import os
from pathlib import Path

import msgspec

from ..errors import InputError
from ..experiments.log import read_log
from ..files import read_text
from ..gate.compare import compare_runs
from ..gate.decision import Policy
from ..importers import results as imports
from ..presets.reference import described_schema, key_reference
from ..presets.schema import Preset
from ..records.catalog import HEADLINE
from ..records.results import RunResult
from ..records.store import STORED_LIMIT, Store
from ..records.verdicts import Verdict
from ..reports import exports, github, html, terminal
from ..reports.history import run_rows, series_of, trend_rows, without_trials
from ..reports.markdown import pasteable
from .common import Arguments, Commands, command, emit, find_project, say, warn, warn_all

_RUN_HELP = "a run's id, a result JSON, `latest` or `previous`"


def report(arguments: Arguments) -> None:
    """Make one self-contained HTML report of a run with its history, or of an A/B or a sweep."""
    project, problems, name = find_project(arguments.pytest_args), list[str](), arguments.run_name
    folders = (Path(name), project.store.folder / "experiments" / name)
    if own := [
        path
        for folder in folders
        if (path := folder / html.EXPERIMENT_FILE).is_file() and not (folder / "result.json").exists()
    ]:
        page = read_text(own[0], STORED_LIMIT)
    else:
        runs = Path(name).absolute().parent  # a run's folder may lie in another store
        store = Store(runs.parent) if Path(name).is_dir() and runs.name == "runs" else project.store
        page = html.render(store.load(name), store, store.history(problems), read_log(project, problems))
    warn_all(problems)
    emit(page, arguments.output or project.store.folder / "report.html")


def compare(arguments: Arguments) -> int:
    """Compare two stored runs by the gate's own decision. Exits with 1 if that fails, or if nothing compares."""
    project, policy = find_project(arguments.pytest_args), Policy.of_gate(os.environ, arguments.strict)
    old, new = (project.store.load(name) for name in (arguments.old, arguments.new))
    earlier = {result.name: result for result in old.presets}
    alone: set[str] = set()
    pairs = [(earlier[result.name], result) for result in new.presets if result.name in earlier]
    if not pairs and len(old.presets) == len(new.presets) == 1:
        pairs = [(old.presets[0], new.presets[0])]
    elif alone := earlier.keys() ^ {result.name for result in new.presets}:
        say(f"not checked: in only one of the runs: {', '.join(sorted(alone))}")
    results = []
    for before, after in pairs:
        preset = (
            project.library.load(after.name)
            if after.name in project.library.names()
            else Preset(name=after.name)
        )
        results.append(result := compare_runs(before, after, preset, policy))
        say(f"{before.name} in {old.id} -> {after.name} in {new.id}")
        say(terminal.summary_text(result, arguments.all or new.mode == "import"))
    measured = [found for result in results for found in result.measurements()]
    if not any(found.comparisons or found.compared_cases for found in measured):
        say("nothing was compared: the runs share no test, workload and machine")
        return 1
    if not alone and all(result.verdict is Verdict.PASS for result in results):
        say("no regression")
    return int(any(result.verdict.fails for result in results) or (bool(alone) and policy.unchecked_fails))


def history(arguments: Arguments) -> None:
    """Show metrics over past runs, and point out shifts and slow slides."""
    problems: list[str] = []
    entries = [
        entry
        for entry in find_project(arguments.pytest_args).store.history(problems)
        if arguments.preset in (None, entry.preset)
    ]
    warn_all(problems)
    if not entries:
        say("there are no such runs")
        return
    last = max(1, arguments.last)
    series = series_of(without_trials(entries), arguments.metric or HEADLINE, own=not arguments.metric)
    say(pasteable(run_rows(entries, series, last), right=(5,)))
    if series:
        say("\n" + pasteable(trend_rows(series, last), right=(3, 4, 5, 6)) + "\n")
    for one in series:
        if shift := one.shift():
            say(f"shift: {shift}")
        elif slide := one.slide():
            say(f"slow slide: {slide}")


def export(arguments: Arguments) -> None:
    """Write a run in another tool's format, or push it to a Pushgateway."""
    run = find_project(arguments.pytest_args).store.load(arguments.run_name)
    if arguments.push:
        exports.push(run, arguments.push)
    elif arguments.format:
        emit(exports.EXPORTS[arguments.format](run), arguments.output)
    else:
        raise InputError("give --format, or --push URL")


def import_results(arguments: Arguments) -> int:
    """Bring results of vllm bench serve, llama-benchy, guidellm, mjolnir or chat-c1-v1 into the history."""
    store, status = find_project(arguments.pytest_args).store, 0
    known = {entry.run for entry in store.history([])}
    for path in arguments.files:
        try:
            runs = [
                run
                for run in imports.read_results(path, arguments.preset, arguments.machine)
                if run.id not in known
            ]
        except InputError as error:
            warn(f"error: {error}")
            status = 1
            continue
        for run in runs:
            store.save(run)
            warn_all(filter(None, [store.add_to_history(run)]))
            known.add(run.id)
        say(f"{path}: imported {len(runs)} run(s)" if runs else f"{path}: is already in the history")
    return status


def comment(arguments: Arguments) -> None:
    """Under GitHub Actions, put a run's summary on the pull request, in place of the last one."""
    say(github.post_comment(find_project(arguments.pytest_args).store.load(arguments.run_name)))


def labeller(arguments: Arguments) -> None:
    """Under GitHub Actions, print who added the label accept-baseline. The action calls this."""
    say(github.who_labelled(ask_github=True))


def schema(arguments: Arguments) -> None:
    """Print the JSON Schema of presets or of the result JSON, or the reference of a preset's keys."""
    if arguments.kind == "keys":
        emit(key_reference(), None)
        return
    found = described_schema() if arguments.kind == "preset" else msgspec.json.schema(RunResult)
    emit(
        json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **found}, indent=2) + "\n",
        None,
    )


def register(commands: Commands) -> None:
    reporter, exporter = command(commands, "report", report), command(commands, "export", export)
    for parser in (reporter, exporter, command(commands, "comment", comment)):
        parser.add_argument(
            "run_name", nargs="?", default="latest", metavar="RUN", help=f"{_RUN_HELP} (default: latest)"
        )
    for parser in (reporter, exporter):
        parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="where to write it")
    exporter.add_argument("--format", choices=list(exports.EXPORTS))
    exporter.add_argument("--push", metavar="URL", help="a Prometheus Pushgateway")
    parser = command(commands, "compare", compare)
    parser.add_argument("old", metavar="OLD", help=_RUN_HELP)
    parser.add_argument("new", metavar="NEW")
    parser.add_argument("--all", action="store_true", help="show every metric")
    parser.add_argument(
        "--strict", action="store_true", help="also fail on what is unchecked or inconclusive"
    )
    parser = command(commands, "history", history)
    parser.add_argument("preset", nargs="?", metavar="PRESET")
    parser.add_argument("--metric", action="append", help="repeatable; default: the headline metrics")
    parser.add_argument(
        "--last", type=int, default=20, metavar="N", help="how many runs to list (default: 20)"
    )
    parser = command(commands, "import", import_results)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument(
        "--preset", metavar="NAME", help="file them under this preset; default: the model's name"
    )
    parser.add_argument("--machine", metavar="LABEL")
    command(commands, "labeller", labeller)
    command(commands, "schema", schema).add_argument("kind", choices=["preset", "result", "keys"])
