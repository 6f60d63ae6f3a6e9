"""`vllmbench preset ...` and `vllmbench preflight`."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any

from ..errors import InputError, suggest
from ..experiments.log import change_between
from ..experiments.promote import TIERS
from ..experiments.recommend import METRIC_OF, ranking
from ..importers.setups.detect import Given, import_file
from ..importers.setups.draft import Draft
from ..presets.flags import as_text, merge
from ..presets.layer import override_layer
from ..presets.library import Library, require_model
from ..presets.lint import broken_rules, dropped_by_vllm, lint
from ..presets.render import RENDERERS
from ..presets.schema import Preset
from ..presets.values import wrong_values
from ..presets.yamlfile import FILE_LIMIT, dump_yaml
from ..redact import MASK, is_secret_name, scrub_data
from ..reports.tables import aligned, number
from ..servers import preflight as checks
from ..servers.snapshot import snapshot as take_snapshot
from .common import Arguments, Commands, add_set, command, emit, find_project, say, warn, warn_all


def _readable(library: Library) -> list[Preset]:
    found = []
    for name in library.names():
        try:
            found.append(library.load(name))
        except InputError as error:
            warn_all([str(error)])
    return found


def list_presets(arguments: Arguments) -> None:
    """List the presets."""
    library = find_project().library
    if not library.names():
        raise InputError(f"{library.folder}: has no presets; run `vllmbench init`")
    rows = [["name", "tier", "model", "launch", "host", "workloads", "aliases"]]
    for preset in _readable(library):
        wanted = all(
            getattr(arguments, key) in (None, getattr(preset, key)) for key in ("tier", "family", "host")
        )
        if wanted and arguments.workload in (None, *preset.workloads):
            tags = [",".join(preset.workloads), ",".join(preset.aliases)]
            rows.append(
                [preset.name, preset.tier, preset.model or "", preset.launch.kind, preset.host or "", *tags]
            )
    say("\n".join(aligned(rows)))


def show(arguments: Arguments) -> None:
    """Show a preset with its layers applied, and the server's command line."""
    preset = find_project().library.load(arguments.name, arguments.set)
    data: dict[str, Any] = {"name": preset.name, "model": None, "server": {}, "env": {}, "launch": {}}
    data |= preset.stated
    if preset.launch.kind == "command":
        data["launch"] = {"command": preset.program, **data["launch"]}
    data["argv"] = [] if preset.launch.url else [*preset.program, *preset.arguments]
    data = scrub_data(data, homes=False)
    emit(json.dumps(data, indent=2) + "\n" if arguments.json else dump_yaml(data), None)


def explain(arguments: Arguments) -> None:
    """Show which layer set each value."""
    found = find_project().library.explain(arguments.name, arguments.set)
    rows = [
        [key, origin, MASK if is_secret_name(key) else as_text(value)[:100]]
        for key, (value, origin) in sorted(found.items())
    ]
    say("\n".join(aligned([["key", "set by", "value"], *rows])))


def diff(arguments: Arguments) -> None:
    """Show the settings in which two presets differ."""
    project = find_project()
    a, b = (project.library.load(name) for name in (arguments.a, arguments.b))
    rows = [
        [key, *("unset" if value is None else value for value in sides)]
        for key, sides in change_between(a, b, project.root).items()
    ]
    say("\n".join(aligned([["key", a.name, b.name], *rows])) if rows else "they have the same settings")


def _new_file(library: Library, name: str) -> Path:
    if not re.fullmatch(r"\w[\w.@+-]*", name):
        raise InputError(f"'{name}' cannot be a preset's name; use letters, digits, dots and dashes")
    if name in library.names():
        raise InputError(f"{library.find(name)}: exists; choose another name, or delete it")
    return library.folder / f"{name}.yaml"


def new(arguments: Arguments) -> None:
    """Write a preset that extends another."""
    library = find_project().library
    parent = library.load(arguments.parent, arguments.set)
    own: dict[str, Any] = {}
    for setting in arguments.set:
        own = merge(own, override_layer(setting), keep_nulls=True)
    emit(dump_yaml({"extends": [parent.name], **own}), _new_file(library, arguments.name))


def validate(arguments: Arguments) -> int:
    """Check presets against the schema, and lint them."""
    library, failed = find_project().library, False
    for name in arguments.names or library.names():
        try:
            require_model(preset := library.load(name))
            wrong = list(wrong_values(preset, os.environ))
            broken = bool(wrong or broken_rules(preset))
            say(f"{name}: {'invalid' if broken else 'ok'}")
            for finding in wrong + lint(preset) + dropped_by_vllm(library.find(name)):
                say(f"  lint: {finding}")
        except InputError as error:
            broken = True
            say(f"{name}: invalid: {error}")
        failed |= broken
    return int(failed)


def render(arguments: Arguments) -> None:
    """Print a preset as a command, a `docker run` or a compose file."""
    preset = find_project().library.load(arguments.name, arguments.set)
    emit(RENDERERS[arguments.form or ("docker" if preset.launch.image else "command")](preset), None)


def _hand_over(draft: Draft, where: str, name: str | None) -> None:
    text = draft.text(where)
    emit(text, _new_file(find_project().library, name) if name else None)
    for what in draft.unknown:
        warn(f"not known: {what}")
    if draft.unsettled:
        warn(
            f"the preset will not boot until you settle the {len(draft.unsettled)} line(s) under its `unsettled`"
        )


def import_preset(arguments: Arguments) -> None:
    """Make a preset from a script, a command, a vLLM config, a compose file, a systemd unit, a Pod or a recipe.

    Nothing in the file is run. What cannot be known is named. A script's own arguments follow --.
    """
    for setting in (setting for setting in arguments.env if "=" not in setting):
        raise InputError(f"--env {setting}: write it as NAME=VALUE")
    env = dict(setting.split("=", 1) for setting in arguments.env)
    given = Given(arguments.pytest_args, env, arguments.override, find_project().root)
    text = sys.stdin.read(FILE_LIMIT) if str(arguments.file) == "-" else None
    _hand_over(
        import_file(arguments.file, os.environ, arguments.service, text, given),
        str(arguments.file),
        arguments.name,
    )


def snapshot(arguments: Arguments) -> None:
    """Make a preset from a running server. The server is only read."""
    _hand_over(
        take_snapshot(arguments.target, arguments.ssh), arguments.target or "the server", arguments.name
    )


def recommend(arguments: Arguments) -> None:
    """Rank the presets that fit this machine by their recorded results."""
    project = find_project()
    presets = _readable(project.library)
    if not (tagged := [preset for preset in presets if arguments.workload in (None, *preset.workloads)]):
        tags = {tag for preset in presets for tag in preset.workloads}
        raise InputError(
            f"no preset has the workload '{arguments.workload}'; {suggest(arguments.workload or '', tags)}"
        )
    say(
        "\n".join(
            aligned(
                ranking(
                    project,
                    tagged,
                    arguments.metric or METRIC_OF.get(arguments.workload, "decode_tps"),
                    number,
                )
            )
        )
    )


def hosts(arguments: Arguments) -> None:
    """List the hosts of hosts.yaml, with their hardware."""
    listed = find_project().library.hosts().items()
    rows = [
        [name, host.ssh or "", as_text(host.hardware.model_dump(exclude_none=True)), host.notes.strip()]
        for name, host in listed
    ]
    say("\n".join(aligned([["host", "ssh", "hardware", "notes"], *rows])))


def preflight(arguments: Arguments) -> int:
    """Check that a preset could boot here, without booting it."""
    project = find_project()
    preset = project.library.load(arguments.name, arguments.set)
    rows = list(checks.checks(preset, project.site(warn), project.store.folder))
    rows += [
        ("warn", "lint", finding)
        for finding in lint(preset) + dropped_by_vllm(project.library.find(arguments.name))
    ]
    say("\n".join(aligned(rows)))
    return int(any(row[0] == "FAIL" for row in rows))


def register(commands: Commands) -> None:
    group = commands.add_parser("preset", help="List, inspect, import and render presets.")
    actions = group.add_subparsers(title="commands", metavar="COMMAND", required=True)
    parser = command(actions, "list", list_presets)
    parser.add_argument("--tier", choices=TIERS)
    for tag in ("family", "workload", "host"):
        parser.add_argument(f"--{tag}", help=f"only presets of this {tag}")
    named = {run.__name__: command(actions, run.__name__, run) for run in (show, explain, render, new)}
    for parser in (*named.values(), command(commands, "preflight", preflight)):
        parser.add_argument("name", metavar="NAME")
        add_set(parser)
    named["show"].add_argument("--json", action="store_true", help="as JSON")
    named["render"].add_argument(
        "--as", "--format", dest="form", choices=list(RENDERERS), help="default: docker for an image"
    )
    named["new"].add_argument("--from", dest="parent", required=True, metavar="PRESET")
    parser = command(actions, "diff", diff)
    parser.add_argument("a", metavar="A")
    parser.add_argument("b", metavar="B")
    command(actions, "validate", validate).add_argument(
        "names", nargs="*", metavar="NAME", help="default: all"
    )
    importing, live = command(actions, "import", import_preset), command(actions, "snapshot", snapshot)
    importing.add_argument("file", type=Path, metavar="FILE", help="or - for standard input")
    importing.add_argument(
        "--service", "--target", "--variant", help="which service, container, target or variant"
    )
    importing.add_argument(
        "--env",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a variable that it is started with; repeatable",
    )
    importing.add_argument(
        "--override",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="a compose file to apply over it; repeatable",
    )
    live.add_argument(
        "target", nargs="?", metavar="TARGET", help="a URL, a pid or a container; default: the only server"
    )
    live.add_argument("--ssh", metavar="HOST", help="look on this host; ssh options may come before its name")
    for parser in (importing, live):
        parser.add_argument("--name", help="save it under this name, rather than print it")
    parser = command(actions, "recommend", recommend)
    parser.add_argument("--workload", help="a tag from the presets' `workloads`")
    parser.add_argument("--metric", help="rank by this; the default follows the workload")
    command(actions, "hosts", hosts)
