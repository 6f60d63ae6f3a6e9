"""The commands that keep a server between runs: up and down."""

from ..errors import InputError
from ..presets.library import require_model
from ..presets.schema import Timeouts
from ..records.schedule import parse_duration, spoken
from ..servers.keeper import keep
from ..servers.kept import Kept
from .common import Arguments, Commands, add_set, command, find_project, say, warn


def _stop(kept: Kept) -> int:
    """Waits for a run that uses it. One that still boots has none, and stops at once."""
    if kept.state:
        kept.take_turn(Timeouts().lock, warn)
    try:
        errors = kept.stop()
    finally:
        kept.turn.release()
    say(f"{kept.name} is down")
    if errors:
        warn(f"error: {errors}")
    return int(bool(errors))


def up(arguments: Arguments) -> None:
    """Boot a preset and keep its server, so that pytest starts at once.

    pytest uses it while the setup stays the same. Recordings and experiments always boot their own.
    """
    project, idle = find_project(), parse_duration(arguments.idle, "--idle")
    require_model(preset := project.library.load(arguments.name, arguments.set))
    if preset.launch.url:
        raise InputError(f"preset {preset.name}: launch.url: it runs already, so there is nothing to keep")
    if preset.launch.nodes:
        raise InputError(
            f"preset {preset.name}: launch.nodes: `up` keeps only a server on one node; run pytest"
        )
    if (kept := Kept(project.store.kept, preset.name)).is_up:
        kept.take_turn(preset.timeouts.lock, warn)
        _stop(kept)
        kept.turn.release(force=True)
    project.store.hide_from_git()
    state = keep(preset, project.root, project.store.kept, idle, warn)
    say(
        f"{preset.name} is up at http://127.0.0.1:{state.port}/v1. It holds its device until `vllmbench down`, "
        f"or until no test has used it for {spoken(idle)}."
    )


def down(arguments: Arguments) -> int:
    """Stop a server that `up` keeps, or all of them."""
    project = find_project()
    if arguments.name is None:
        chosen = Kept.all_in(project.store.kept)
    elif (kept := Kept(project.store.kept, arguments.name)).is_up:
        chosen = [kept]
    else:
        kept = Kept(project.store.kept, project.library.load(arguments.name).name)  # it may be an alias
        chosen = [kept] if kept.is_up else []
    if not chosen:
        say("no server is up" if arguments.name is None else f"{arguments.name} is not up")
    return max(map(_stop, chosen), default=0)


def register(commands: Commands) -> None:
    parser = command(commands, "up", up)
    parser.add_argument("name", metavar="NAME")
    parser.add_argument(
        "--idle", default="30m", metavar="TIME", help="stop after so long with no test (default: 30m)"
    )
    add_set(parser)
    command(commands, "down", down).add_argument("name", nargs="?", metavar="NAME", help="default: all")
