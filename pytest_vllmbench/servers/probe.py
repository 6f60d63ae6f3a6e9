"""Runs in the server's own Python, here or in a container, and prints what is installed there.

It imports no vLLM, and uses only the standard library. Its source and a request in JSON are its arguments.
"""

from __future__ import annotations

import hashlib
import importlib.util
import itertools
import json
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import unquote, urlsplit

ANSWER = "vllmbench-survey "  # starts its line, since a sitecustomize may print too
RUN = "import sys; exec(sys.argv[1])"
_MOST_FILES = 10_000
_LIBRARY_END = 1 << 16  # bytes; a library's build id is near its start, and its symbols are at its end


def interpreter(program: str) -> str | None:
    """Gives the Python that runs a program, or the one that stands beside it."""
    if os.path.basename(program).startswith("python"):
        return program
    with suppress(OSError), open(program, "rb") as script:
        words = script.readline(500).decode(errors="replace").replace("#!", "", 1).split()
        for word in words[:2]:
            if "python" in word:
                return word
    beside = os.path.join(os.path.dirname(program), "python")
    return beside if os.path.exists(beside) else None


def _text(path: str) -> str:
    with suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return file.read()
    return ""


def _distributions() -> Iterator[tuple[str, str, str]]:
    """Gives the name, the version and the folder of each, in the order in which Python finds them."""
    for place in filter(os.path.isdir, sys.path):
        for entry in sorted(os.listdir(place)):
            if entry.endswith((".dist-info", ".egg-info")):
                name, _, version = entry.rpartition(".")[0].partition("-")
                folder = os.path.join(place, entry)
                stated = re.findall(r"(?m)^Version: (\S+)", _text(os.path.join(folder, "PKG-INFO")))
                yield re.sub(r"[-_.]+", "-", name).lower(), stated[0] if stated else version, folder


def _digest_of_record(folder: str) -> str:
    """Digests the files that an installer listed, without its scripts, which hold the environment's path."""
    lines = _text(os.path.join(folder, "RECORD")).splitlines()
    files = sorted(line for line in lines if ",sha256=" in line and not re.match(r"\.\.|[^/]*-info/", line))
    return hashlib.sha256("\n".join(files).encode()).hexdigest()[:12]


def _files(top: str) -> Iterator[str]:
    for folder, inner, names in os.walk(top):
        inner[:] = sorted(
            name for name in inner if not re.match(r"\.|__pycache__|site-packages|build$", name)
        )
        yield from (
            os.path.join(folder, name) for name in sorted(names) if not re.match("test_|conftest", name)
        )


def _digest_of_files(top: str, endings: tuple[str, ...]) -> str:
    """Digests the files as they are now, since people edit and rebuild them in place. It is empty if there are none."""
    hashed = hashlib.sha256()
    paths = [path for path in itertools.islice(_files(top), _MOST_FILES) if path.endswith(endings)]
    for path in paths:
        with suppress(OSError), open(path, "rb") as file:
            hashed.update(os.fsencode(path[len(top) :]))
            if path.endswith(".so"):
                hashed.update(file.read(_LIBRARY_END))
                file.seek(max(0, os.fstat(file.fileno()).st_size - _LIBRARY_END))
            hashed.update(file.read())
    return hashed.hexdigest()[:12] if paths else ""


def _build(folder: str) -> str:
    """Digests a package that came from a file, a folder or a repository. One from an index has its version."""
    source = json.loads(_text(os.path.join(folder, "direct_url.json")) or "{}")
    if source.get("dir_info", {}).get("editable"):
        return _digest_of_files(unquote(urlsplit(source["url"]).path), (".py", ".so"))
    return _digest_of_record(folder) if source else ""


def _tree(package: str, wanted: list[str]) -> dict[str, str | None]:
    """Lists the folders that lead to the wanted files. Those files and the Python beside them come in Latin-1."""
    top = os.path.dirname(package)
    folders = {"/".join(path.split("/")[:end]) for path in wanted for end in range(1, path.count("/") + 1)}
    tree: dict[str, str | None] = {name: None for name in os.listdir(top) if re.match(r"vllm.*\.libs$", name)}
    for folder in (folder for folder in folders if os.path.isdir(os.path.join(top, folder))):
        for name in os.listdir(os.path.join(top, folder)):
            path = f"{folder}/{name}"
            if path in folders or name == "__pycache__":
                continue
            tree[path] = None
            if (path in wanted or name.endswith(".py")) and os.path.isfile(os.path.join(top, path)):
                with open(os.path.join(top, path), "rb") as file:
                    tree[path] = file.read().decode("latin-1")
    return tree


def _survey(first: str, wanted: list[str]) -> dict[str, object]:
    sys.path.insert(0, first)
    spec = importlib.util.find_spec("vllm")
    package = os.path.dirname(os.path.abspath(spec.origin)) if spec and spec.origin else ""
    versions: dict[str, str] = {}
    builds = {}
    if package:
        builds["vllm"] = _digest_of_files(package, (".py", ".json"))
        builds["vllm.libraries"] = _digest_of_files(package, (".so",))
    for name, version, folder in _distributions():
        if name not in (*versions, *builds, "pytest-vllmbench"):
            builds[name] = _build(folder)
        versions.setdefault(name, version or "unknown")
    return {
        "package": package,
        "versions": versions,
        "builds": {name: build for name, build in builds.items() if build},
        "python_path": os.environ.get("PYTHONPATH", ""),
        "comes_first": os.path.dirname(package) == first,
        "tree": _tree(package, wanted) if package else {},
    }


def main() -> None:
    request = json.loads(sys.argv[2])
    program = shutil.which(request["program"]) or request["program"]
    python = interpreter(program) if request["may_switch"] else None
    if python and shutil.which(python):
        os.execvp(python, [python, "-c", RUN, sys.argv[1], json.dumps({**request, "may_switch": False})])
    script = request["script"]
    first = os.path.dirname(os.path.realpath(shutil.which(script) or script)) if script else os.getcwd()
    sys.path[:] = filter(None, sys.path)
    print(ANSWER + json.dumps(_survey(first, request["wanted"])))


if __name__ == "__main__":
    main()
