"""`vllmbench clean`."""

from ..files import cache_folder
from ..records.schedule import parse_duration
from ..servers import caches
from .common import Arguments, Commands, command, say, warn


def clean(arguments: Arguments) -> int:
    """Remove the environments, patched copies and compile caches that no boot has used for a while."""
    seconds = 0.0 if arguments.all else parse_duration(arguments.unused, "--unused")
    folders = caches.unused_for(seconds)
    kept = 0
    for folder in folders:
        if arguments.dry_run:
            say(f"would remove {folder}")
        elif why := caches.remove(folder):
            warn(f"kept {folder}: {why}")
            kept += 1
        else:
            say(f"removed {folder}")
    if not folders:
        say(f"nothing in {cache_folder()} is that old")
    return int(bool(kept))


def register(commands: Commands) -> None:
    parser = command(commands, "clean", clean)
    parser.add_argument("--unused", default="14d", metavar="TIME", help="for how long (default: 14d)")
    parser.add_argument("--all", action="store_true", help="whatever its age, unless a server uses it now")
    parser.add_argument("--dry-run", action="store_true", help="list them, and remove nothing")
