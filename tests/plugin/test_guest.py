"""Installed and unused, the plugin is a good guest; used wrongly, it says how."""

import pytest
from support import said


def test_unused_it_imports_nothing_and_changes_no_outcome(pytester):
    pytester.makeconftest("def pytest_addoption(parser):\n    parser.addoption('--preset')")
    pytester.makepyfile(
        """
        import sys, pytest

        @pytest.mark.parametrize("preset", [1, 2])
        def test_own(preset):
            assert preset == 1

        def test_imports():
            ours = {name for name in sys.modules if name.startswith("pytest_vllmbench")}
            assert ours == {"pytest_vllmbench", "pytest_vllmbench.plugin"}
            assert not {"httpx", "pydantic", "yaml", "msgspec", "docker", "psutil"} & sys.modules.keys()
        """
    )
    for switch in ([], ["-p", "no:vllmbench", "-k", "own"]):  # the project's own --preset still works
        result = pytester.runpytest_subprocess("--preset=theirs", *switch)
        result.assert_outcomes(passed=1 if switch else 2, failed=1)
    assert not (pytester.path / ".vllmbench").exists()


def test_with_no_preset_a_server_test_is_an_error_and_no_skip(project):
    project.use_shipped_suites()
    result = project.run(presets=[])
    assert result.parseoutcomes().keys() == {"errors"}
    assert "pass --vllmbench-preset=NAME" in said(result)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--preset=pp"], "unknown preset 'pp' in *; did you mean 'p'?"),
        (["--vllmbench-set=workload.round=3"], "unknown key 'workload.round'; did you mean 'rounds'?"),
        (["--vllmbench-update", "--vllmbench-extend"], "exclude each other; pass one"),
    ],
)
def test_bad_options_get_one_line_and_no_boot(project, args, message):
    result = project.run(*args)
    result.stderr.fnmatch_lines([f"ERROR: *{message}"])
    assert (result.ret, len(list(filter(None, result.errlines))), project.boots) == (4, 1, [])


@pytest.mark.parametrize("plugins", [[], ["-p", "no:benchmark"]], ids=["with its plugin", "without"])
def test_benchmark_json(project, plugins):
    assert project.run(*plugins, "-k", "speed", "--benchmark-json=out.json").ret == 0
    assert "decode_tps" in (project.path / "out.json").read_text()


def test_a_preset_can_be_a_path_to_a_native_config(project, monkeypatch):
    monkeypatch.setenv("PATH", str(project.vllm.parent), prepend=":")
    (project.path / "native.yaml").write_text("model: tiny\nmax_model_len: 2K\nport: 1\n")
    (project.path / "native.env").write_text("SCRIPT_EXACT=true\n")
    project.suite("def test_a(vllm_server):\n    assert vllm_server.context_limit == 2048")
    project.run(presets=["native.yaml"]).assert_outcomes(passed=1)


def test_each_preset_boots_once_however_the_tests_are_ordered(project):
    project.preset("q", model="other")
    project.suite(
        """
import pytest

@pytest.fixture(scope="session", params=["x", "y"])
def flavour(request):
    return request.param

def test_a(flavour, vllm_server): pass
def test_plain(): pass
def test_b(vllm_preset, vllm_server, flavour):
    assert vllm_server.model == vllm_preset.model
"""
    )
    project.run(presets=["p", "q"]).assert_outcomes(passed=9)
    assert [boot["boot"] for boot in project.boots] == ["tiny", "other"]
