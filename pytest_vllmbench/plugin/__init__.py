"""The pytest entry point. It loads on every run, so all else is imported only once a preset is named."""

from __future__ import annotations

import argparse
import sys
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from collections.abc import Generator

    from ..bench.bench import Bench
    from ..bench.server import Server
    from ..presets.schema import Preset
    from ..records.raw import Prompt, Reply
    from ..records.results import Decision
    from .runner import Runner

RUNNER = "vllmbench-runner"
COLLECTOR = "vllmbench-collector"
_MARKERS = [
    "vllm_cells(**arguments): run the test for each value of the preset keys that the arguments name",
    "vllm_gate(**settings): override the preset's `gate` keys for this test",
    "vllm_quality: run before the speed tests; after a failure, no speed counts",
    "vllm_set(settings): give this test its own server, by a dict of dotted preset keys",
]
PARSER = pytest.StashKey[pytest.Parser]()


class Hooks:
    """What a conftest.py or another plugin may implement."""

    @pytest.hookspec
    def pytest_vllmbench_modify_preset(
        self, name: str, settings: dict[str, Any], config: pytest.Config
    ) -> None:
        """Change a preset's `settings` in place, before any test. `--vllmbench-set` still has the last word."""

    @pytest.hookspec
    def pytest_vllmbench_check_reply(self, prompt: Prompt, reply: Reply, item: pytest.Item) -> str | None:
        """Look at each reply that `vllm_bench` gets. Return a complaint, or assert, to call it a wrong answer."""

    @pytest.hookspec
    def pytest_vllmbench_decision(self, name: str, decision: Decision, config: pytest.Config) -> None:
        """Receive a copy of the decision on each preset, at the end of the run."""


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(Hooks)


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("vllmbench", "vLLM benchmarks as tests").addoption
    add(
        "--vllmbench-preset",
        action="append",
        metavar="NAME",
        help="the preset to test; repeat it for several, or give `all` for each that has a baseline",
    )
    add(
        "--vllmbench-set",
        action="append",
        metavar="KEY=VALUE",
        help="override a dotted preset key; repeatable",
    )
    add("--vllmbench-update", action="store_true", help="record this run as the baseline")
    add("--vllmbench-extend", action="store_true", help="add this boot to the baseline")
    add(
        "--vllmbench-prune",
        action="store_true",
        help="when recording, drop the entries that no test measured",
    )
    add("--vllmbench-strict", action="store_true", help="also fail on what is unchecked or inconclusive")
    add(
        "--vllmbench-budget",
        metavar="TIME",
        help="fit the run to a time such as 10m; what it leaves out is unchecked",
    )
    add(
        "--vllmbench-plan",
        metavar="PATH",
        help="write each test's expected cost here, as `vllmbench plan` does",
    )
    add(
        "--vllmbench-times",
        metavar="RUN",
        help="expect each test to take what it took in this earlier run, as an experiment's later boots do",
    )
    add("--vllmbench-errand", metavar="PATH", help=argparse.SUPPRESS)  # how `vllmbench why` instructs a boot
    add("--vllmbench-json", metavar="PATH", help="also write the result JSON here")
    add(
        "--vllmbench-machine",
        metavar="LABEL",
        help="this machine's name in baselines/; or set VLLMBENCH_MACHINE",
    )
    add(
        "--vllmbench-measure",
        choices=["rounds", "full"],
        help="measure without a baseline, as experiments do; `full` runs as many rounds as a recording",
    )
    add(
        "--vllmbench-against",
        metavar="PATH",
        help="with --vllmbench-measure: the baseline whose text to score, or `stored` for the preset's own",
    )
    add(
        "--vllmbench-keep-sizes",
        action="store_true",
        help="with --vllmbench-measure: size the tests as the baseline did, whatever the server's limits are now",
    )
    add(
        "--vllmbench-base",
        metavar="FOLDER",
        help="on a pull request: the base branch's baselines, which judge it unless it has the label accept-baseline",
    )
    add(
        "--vllmbench-base-commit",
        metavar="COMMIT",
        help="with --vllmbench-base: the base branch's commit, whose `gate` and `expect` bind it likewise",
    )
    add(
        "--vllmbench-only-baselines",
        action="store_true",
        help="with --vllmbench-base: it changes nothing but baselines, so a machine's first one needs no label",
    )
    parser.addini("vllmbench_presets", "folder of presets", default="suites/presets")
    parser.addini("vllmbench_baselines", "folder of baselines", default="baselines")
    parser.addini("vllmbench_results", "folder of results and history", default=".vllmbench")


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None]:
    """--benchmark-json is pytest-benchmark's. We add it only to a run of ours that would fail without it."""
    early_config.stash[PARSER] = parser
    yield
    if any(argument.startswith("--benchmark-json") for argument in args):
        known = parser.parse_known_args(args)
        if known.vllmbench_preset and not hasattr(known, "benchmark_json"):
            parser.addoption("--benchmark-json", metavar="PATH")


@contextmanager
def _plain_imports() -> Generator[None]:
    """pytest would rewrite the asserts of this whole package, and so compile it anew where it cannot cache."""
    rewriters = [finder for finder in sys.meta_path if type(finder).__name__ == "AssertionRewritingHook"]
    sys.meta_path[:] = [finder for finder in sys.meta_path if finder not in rewriters]
    try:
        yield
    finally:
        sys.meta_path[:0] = rewriters


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)
    is_worker = "vllmbench" in getattr(config, "workerinput", ())
    if is_worker or (config.getoption("vllmbench_preset") and not config.getoption("help")):
        with _plain_imports():
            from .activation import activate

        activate(config)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    # With no preset the cells are unknown. One placeholder lets `vllm_preset` say what is missing.
    if not metafunc.config.pluginmanager.has_plugin(RUNNER):
        for marker in metafunc.definition.iter_markers("vllm_cells"):
            for argument in marker.kwargs:
                metafunc.parametrize(argument, [None])


def _runner(request: pytest.FixtureRequest) -> Runner:
    runner: Runner | None = request.config.pluginmanager.get_plugin(RUNNER)
    if runner is None:
        pytest.fail(
            "this test needs a server: pass --vllmbench-preset=NAME; see `vllmbench preset list`",
            pytrace=False,
        )
    return runner


@pytest.fixture(scope="session")
def vllm_preset(request: pytest.FixtureRequest) -> Preset:
    """The preset under test, with its layers and overrides applied."""
    return _runner(request).preset()


@pytest.fixture(scope="session")
def vllm_server(request: pytest.FixtureRequest, vllm_preset: Preset) -> Server:
    """The running server: `url`, `model`, `context_limit`, `identity` and `log`. It boots once."""
    return _runner(request).server(vllm_preset)


@pytest.fixture
def vllm_bench(request: pytest.FixtureRequest, vllm_preset: Preset, vllm_server: Server) -> Bench:
    """Measures the server. The preset's thresholds and the baseline gate each measurement."""
    return _runner(request).bench(vllm_preset)
