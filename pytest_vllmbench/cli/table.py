"""The command that puts presets and runs side by side."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..errors import InputError, suggest
from ..experiments.project import Project
from ..gate.baseline import read_baseline, read_baselines
from ..presets.schema import Preset
from ..records.identity import Identity
from ..records.verdicts import Verdict
from ..reports.side_by_side import readme
from ..reports.side_by_side.columns import Column, has_settings, of_baseline, of_run
from ..reports.side_by_side.differences import some_of
from ..reports.side_by_side.formats import FORMATS
from ..reports.side_by_side.table import table_of
from ..servers.identity import settings_identity
from .common import Arguments, Commands, command, emit, find_project, warn

_BY_SUFFIX = {".csv": "csv", ".html": "html", ".htm": "html"}


def _latest_run(project: Project, name: str) -> list[Column]:
    """Finds the preset's last run as its file has it. A boot of an experiment counts only if there is no other."""
    trials = []
    for path in sorted(project.store.folder.glob("runs/*/result.json"), reverse=True):
        try:
            run = project.store.load(str(path))
        except InputError as error:
            warn(f"warning: {error}")
            continue
        for result in run.presets:
            if result.name == name and not has_settings(run, result):
                if run.mode != "measure":
                    return [of_run(run, result)]
                trials.append(of_run(run, result))
    return trials[:1]


def _of_file_or_run(project: Project, name: str) -> list[Column]:
    if Path(name).is_file():
        with suppress(InputError):  # then it is a result, or is reported as a damaged one
            if baseline := read_baseline(Path(name)):
                return [of_baseline(baseline)]
    run = project.store.load(name)
    return [of_run(run, result) for result in run.presets]


def _edits(preset: Preset, identity: Identity) -> list[str]:
    """Lists what the preset's file has now, and a measured server did not have."""
    now = settings_identity(preset, preset.server, preset.env)
    now.pop("command", None)
    edits = []
    # The server may call its model by the path of its files.
    model = Path(preset.model or "").name
    if model not in identity.get("model", model) and "$" not in model:
        edits.append(f"model is now {preset.model}")
    for key, value in now.items():
        is_filled_in = set(value) & set("${~")
        if identity.get(key) != value and not is_filled_in:
            edits.append(f"{key} is now {value}")
    for key in identity:
        if key.startswith("server.") and key not in now:
            edits.append(f"{key} is now unset")
    return edits


def _with_edits(column: Column, preset: Preset) -> Column:
    if preset.launch.url or not column.identity:  # not all flags of an attached server can be seen
        return column
    setups = [column.identity, *(measured.identity for measured in column.measured.values())]
    edits = min((_edits(preset, setup) for setup in setups), key=len)  # a test may have its own settings
    if not edits:
        return column
    note = f"The preset has changed since this was measured ({some_of(edits)})."
    return replace(column, notes=[*column.notes, note])


def _warn_of_later_run(project: Project, column: Column) -> None:
    """The history is this machine's own, so what it says stays out of a table that is committed."""
    verdicts = []
    for entry in project.store.recent_history():
        is_own = (entry.preset, entry.machine) == (column.name, column.machine.name)
        if is_own and not (entry.overridden or entry.is_trial):
            verdicts.append(entry.verdict)
    if verdicts and verdicts[-1].fails and verdicts[-1] is not Verdict.INTERRUPTED:
        warn(
            f"warning: the table has the baseline of {column.name}, whose latest run ended as {verdicts[-1]}"
        )


def _of_preset(project: Project, name: str) -> list[Column]:
    columns = list(map(of_baseline, read_baselines(project.baselines, name).values()))
    for column in columns:
        _warn_of_later_run(project, column)
    return columns or _latest_run(project, name)


def _is_run(project: Project, name: str) -> bool:
    if name in ("latest", "previous") or Path(name).is_file() or (Path(name) / "result.json").is_file():
        return True
    return any(path.name.startswith(name) for path in project.store.folder.glob("runs/*"))


def _columns(project: Project, name: str) -> Iterator[Column]:
    try:
        path = project.library.find(name)
    except InputError:
        if _is_run(project, name):
            yield from _of_file_or_run(project, name)
        elif columns := _of_preset(project, name):  # its file is gone, or it was imported
            yield from columns
        else:
            known = [*project.library.names(), "latest", "previous"]
            raise InputError(f"no preset or run is '{name}'; {suggest(name, known)}") from None
        return
    preset = project.library.load(name)
    columns = _of_preset(project, project.library.name_of(path))
    if not columns:
        raise InputError(
            f"the preset '{name}' has no baseline, and no run without --vllmbench-set; "
            f"run `vllmbench record {name}`, or name a run"
        )
    for column in columns:
        yield _with_edits(column, preset)


def _format(arguments: Arguments) -> str:
    if arguments.readme and (arguments.output or arguments.format not in (None, "markdown")):
        raise InputError("--readme writes Markdown into that file; leave out -o and --format")
    if arguments.output and readme.has_markers(arguments.output):
        raise InputError(
            f"{arguments.output}: -o would replace the whole file; use --readme for its marked block"
        )
    suffix = arguments.output.suffix.lower() if arguments.output else ""
    return str(arguments.format or _BY_SUFFIX.get(suffix, "markdown"))


def table(arguments: Arguments) -> None:
    """Put presets or runs side by side, from their stored numbers."""
    write = FORMATS[_format(arguments)]
    project = find_project(arguments.pytest_args)
    columns: list[Column] = []
    for name in arguments.names:
        if not name:
            raise InputError("a NAME is empty; give a preset or a run")
        for column in _columns(project, name):
            if column not in columns:
                columns.append(column)
    text = write(table_of(columns, arguments.metric))
    if not arguments.readme:
        emit(text, arguments.output)
    elif readme.update(arguments.readme, text):
        warn(f"wrote {arguments.readme}")
    else:
        warn(f"{arguments.readme} is up to date")


def register(commands: Commands) -> None:
    parser = command(commands, "table", table)
    parser.add_argument(
        "names",
        nargs="+",
        metavar="NAME",
        help="a preset (its baseline, or else its latest run), a run's id, `latest`, `previous`, "
        "or the JSON of a result or a baseline",
    )
    parser.add_argument(
        "--metric", action="append", default=[], help="repeatable; default: the headline metrics"
    )
    parser.add_argument("--format", choices=list(FORMATS), help="default: by the ending of -o, or markdown")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="where to write it")
    parser.add_argument(
        "--readme", type=Path, metavar="FILE", help=f"rewrite the block from {readme.START} to {readme.END}"
    )
