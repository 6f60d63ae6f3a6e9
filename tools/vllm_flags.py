"""Writes pytest_vllmbench/presets/vllm_flags.json from vLLM's own parser.

Each release's Python files come from the makers' wheel, and run on the dependencies of the CPU preset's environment.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

ROOT = Path(__file__).resolve().parent.parent
CLAIMED = ("0.11.0", "0.32.0", "0.35.0", "0.36.0")
RELEASES = sorted({*CLAIMED, "0.33.0", "0.34.0"})  # those between tell when a flag went


def _kind(action: argparse.Action) -> str:
    if action.nargs == 0:
        return "switch" if isinstance(action, argparse.BooleanOptionalAction) else "bare"
    return (
        "repeated"
        if isinstance(action, argparse._AppendAction)
        else "many"
        if action.nargs in ("+", "*")
        else "one"
    )


def _parses(action: Any, word: str) -> bool:
    try:
        action.type(word)
    except (ValueError, TypeError, argparse.ArgumentTypeError):
        return False
    return True


def _value_type(action: argparse.Action) -> str:
    """Names what a flag's value must be, by trying words on its parser."""
    if action.nargs == 0:
        return "boolean"
    if action.nargs in ("?", "*") or action.type is bool:
        return "any"
    if action.type is None or _parses(action, "word"):
        return "text"
    samples = {"json": "{}", "number": "0.5", "length": "auto", "size": "1k", "integer": "7"}
    return next((name for name, word in samples.items() if _parses(action, word)), "text")


def _wider(one: str, other: str) -> str:
    """Gives a type that takes the values of both, since a preset need not name its release."""
    for chain in (("integer", "size", "length", "text"), ("integer", "number", "text"), ("json", "text")):
        if one in chain and other in chain:
            return max(one, other, key=chain.index)
    return one if one == other else "any"


def serve_arguments() -> Any:
    """Imports the module that defines the flags of `vllm serve`. It runs inside vLLM's environment."""
    sys.modules["diskcache"] = MagicMock()  # only 0.11 imports it, and not for its flags
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    vllm.platforms._current_platform = CpuPlatform()  # or a CUDA build finds no device for its defaults
    modules = Path(vllm.__path__[0]).glob("entrypoints/*/cli_args.py")  # it moves between releases
    home = next(path for path in modules if "def make_arg_parser" in path.read_text())
    return import_module(f"vllm.entrypoints.{home.parent.name}.cli_args")


def serve_parser() -> Any:
    module = serve_arguments()
    return module.make_arg_parser(module.FlexibleArgumentParser(add_help=False))


def describe() -> dict[str, dict[str, str]]:
    parser = serve_parser()
    flags: dict[str, str] = {}
    types: dict[str, str] = {}
    short: dict[str, str] = {}
    for action in parser._actions:
        names = [option[2:] for option in action.option_strings if option.startswith("--")]
        names = [name for name in names if name.removeprefix("no-") not in set(names) - {name}]
        flags |= dict.fromkeys(names, _kind(action))
        types |= dict.fromkeys(names, _value_type(action))
        short |= {option: names[0] for option in action.option_strings if not option.startswith("--")}
    if "optimization-level" in flags:  # the parser rewrites this one before argparse sees it
        short["-O"] = "optimization-level"
    return {"flags": dict(sorted(flags.items())), "types": types, "short": dict(sorted(short.items()))}


def unpack_release(release: str, folder: Path) -> None:
    """Puts the Python and JSON files of the makers' wheel into `folder`."""
    download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
    subprocess.run([*download, "-d", folder, f"vllm=={release}"], check=True)
    with zipfile.ZipFile(path := next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder, [name for name in wheel.namelist() if name.endswith((".py", ".json"))])
    path.unlink()


def _of_release(release: str, python: Path) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        unpack_release(release, Path(folder))
        env = os.environ | {"PYTHONPATH": folder, "VLLM_NO_USAGE_STATS": "1"}
        return json.loads(subprocess.check_output([python, __file__, "describe"], env=env).splitlines()[-1])


def _as_json(releases: dict[str, Any]) -> str:
    """Writes a line for each flag: its newest kind, the first and last release that have it, and its type."""
    flags: dict[str, list[str]] = {}
    short: dict[str, str] = {}
    names = [release.removesuffix(".0") for release in releases]
    for name, found in zip(names, releases.values(), strict=True):
        short |= found["short"]
        for flag, kind in found["flags"].items():
            own_type = found["types"][flag]
            _, first, _, earlier_type = flags.get(flag, [kind, name, name, own_type])
            flags[flag] = [kind, first, name, _wider(earlier_type, own_type)]
    lines = ",\n".join(f" {json.dumps(flag)}: {json.dumps(facts)}" for flag, facts in sorted(flags.items()))
    return f'{{"releases": {json.dumps(names)},\n"short": {json.dumps(short)},\n"flags": {{\n{lines}\n}}}}\n'


def main() -> None:
    from pytest_vllmbench.presets.library import Library
    from pytest_vllmbench.servers.environment import ensure_environment

    environment = ensure_environment(Library(ROOT / "suites" / "presets").load("smollm2-cpu").launch, print)
    releases = {release: _of_release(release, environment / "bin" / "python") for release in RELEASES}
    (ROOT / "pytest_vllmbench" / "presets" / "vllm_flags.json").write_text(_as_json(releases))


if __name__ == "__main__":
    print(json.dumps(describe())) if sys.argv[1:] == ["describe"] else main()
