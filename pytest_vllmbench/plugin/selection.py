"""Which tests the user left out on the command line. Only that, or a shard, narrows what a run answers for."""

import os
import re
import shlex
from argparse import Namespace
from fnmatch import fnmatch
from pathlib import Path

import pytest
from _pytest.mark import KeywordMatcher, MarkMatcher  # what -k and -m mean has no public name
from _pytest.mark.expression import Expression
from msgspec import Struct

from . import PARSER

_SHARD = re.compile(r"--([\w-]*shard|splits\b|test-group|cdist)")


class Selection(Struct, frozen=True):
    """The options that pick tests. Paths are absolute."""

    keyword: str = ""
    markers: str = ""
    deselected: list[str] = []
    paths: list[str] = []
    ignored: list[str] = []
    remembered: bool = False  # --lf or --sw
    shard: str = ""
    text: str = ""

    @classmethod
    def of(cls, options: Namespace, here: Path, shard: str = "") -> "Selection":
        keyword, markers, deselected = options.keyword.strip(), options.markexpr, options.deselect or []
        ignored = [*(options.ignore or []), *(options.ignore_glob or [])]
        remembered = [name for name in ("lf", "stepwise") if getattr(options, name, False)]
        words = [
            *options.file_or_dir,
            *(["-k", keyword] if keyword else []),
            *(["-m", markers] if markers else []),
        ]
        words += [*(f"--deselect={test}" for test in deselected), *(f"--ignore={path}" for path in ignored)]
        words += [*(f"--{name}" for name in remembered), *filter(None, [shard])]
        paths, ignored = (
            [os.path.join(here, path) for path in given] for given in (options.file_or_dir, ignored)
        )
        return cls(keyword, markers, deselected, paths, ignored, bool(remembered), shard, shlex.join(words))

    @classmethod
    def on_the_command_line(cls, config: pytest.Config) -> "Selection":
        """Without `addopts` and PYTEST_ADDOPTS, which nobody sees when they read the command."""
        given = [str(argument) for argument in config.invocation_params.args]
        shard = next(filter(_SHARD.match, [*given, *os.environ.get("PYTEST_ADDOPTS", "").split()]), "")
        return cls.of(config.stash[PARSER].parse_known_args(given), config.invocation_params.dir, shard)

    def declines(self, item: pytest.Item) -> bool:
        unmarked = self.markers and not Expression.compile(self.markers).evaluate(
            MarkMatcher.from_markers(item.iter_markers())
        )
        return bool(unmarked) or self._declines(KeywordMatcher.from_item(item), item.nodeid)

    def _declines(self, names: KeywordMatcher, nodeid: str) -> bool:
        unnamed = self.keyword and not Expression.compile(self.keyword).evaluate(names)
        return bool(unnamed) or nodeid.startswith(tuple(self.deselected))

    def would_run(self, key: str, preset: str, suites: Path, root: Path) -> bool:
        """For a test that was not collected: whether these options would take it, if it were there."""
        file, _, test = key.partition("::")
        places = [suites / file, root / file]
        places = [place for place in places if place.exists()] or places
        names = KeywordMatcher({*Path(file).parts, suites.name, f"{test}[{{{preset}}}]"})
        return not self.remembered and any(
            self._reaches(place, test)
            and not self._declines(names, f"{os.path.relpath(place, root)}::{test}")
            for place in places
        )

    def _reaches(self, file: Path, test: str) -> bool:
        def within(folder: str) -> bool:
            return file.resolve().is_relative_to(os.path.realpath(folder)) or file.is_relative_to(folder)

        if any(within(path) or fnmatch(str(file), path) for path in self.ignored):
            return False
        return not self.paths or any(
            (within(path) or not os.path.exists(path))  # with --pyargs it is no path
            and (not name or test == name or test.startswith((f"{name}[", f"{name}::")))
            for path, _, name in (given.partition("::") for given in self.paths)
        )

    @property
    def picks_tests(self) -> bool:
        options = self.keyword or self.markers or self.deselected or self.remembered or self.shard
        return bool(options) or any("::" in path for path in self.paths)

    def leaves_files_out(self, suites: Path) -> bool:
        named = {Path(path).resolve() for path in self.paths}
        siblings = {other for path in named if path.is_file() for other in path.parent.glob("test_*.py")}
        inner = suites.resolve() not in named and any(
            p.is_dir() and suites.resolve() in p.parents for p in named
        )
        return bool(siblings - named or inner or self.ignored or self.remembered) or any(
            "::" in p for p in self.paths
        )
