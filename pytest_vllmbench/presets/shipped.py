"""The suites that ship with this release, and the tests that a user's copy of them lacks."""

import ast
import re
from pathlib import Path

from ..files import MIB, read_text

_PACKAGE = Path(__file__).parent.parent
# A wheel holds a copy of these files; a checkout has the originals.
SOURCE = _PACKAGE / "starter" if (_PACKAGE / "starter").is_dir() else _PACKAGE.parent
ADDED = "test_added.py"
SUITE_LIMIT = 64 * MIB
LEAST_SHARED = 5  # tests, for a folder to count as a copy
HEAD = '"""Shipped tests that these suites lacked."""\n\nimport pytest  # noqa: F401\n'


def _shipped_tests() -> dict[str, str]:
    """Gives the source of each test, with the marker that its file gives it."""
    tests = {}
    for path in sorted((SOURCE / "suites").glob("test_*.py")):
        text = path.read_text("utf-8")
        marker = "".join(f"@{mark}\n" for mark in re.findall(r"(?m)^pytestmark = (.*)", text))
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef):
                first = min([node.lineno, *(mark.lineno for mark in node.decorator_list)])
                tests[node.name] = marker + "".join(text.splitlines(True)[first - 1 : node.end_lineno])
    return tests


def missing_tests(suites: Path) -> dict[str, str]:
    """Gives the shipped tests that a copy lacks. One that it names anywhere, even in a comment, is not wanted."""
    own = "\n".join(read_text(path, SUITE_LIMIT) for path in suites.rglob("test_*.py"))
    named, shipped = set(re.findall(r"\btest_\w+", own)), _shipped_tests()
    if len(named & shipped.keys()) < LEAST_SHARED:
        return {}
    # A test that was renamed is not missing.
    return {
        name: source for name, source in shipped.items() if name not in named and _body(source) not in own
    }


def _body(source: str) -> str:
    return source.partition("):\n")[2]
