"""Runs that have a loss in them, or that checked less than they seem to. None may pass."""

import json
import os

import pytest
from support import SPECULATION, SUITE, said, summed_up, write_files

SPEED = "def test_speed(vllm_bench):\n    vllm_bench.throughput(prompts=['Tell a story.'])\n"


@pytest.fixture
def unchecked(project, monkeypatch):
    """Runs at a desk, where that warns, and under CI, where it fails. Gives what the desk printed."""

    def run(*args, **script):
        desk = project.run(*args, **script)
        assert (desk.ret, project.latest.verdict) == (0, "unchecked"), said(desk)
        with monkeypatch.context() as patch:
            patch.setenv("CI", "true")
            assert (project.run(*args, **script).ret, project.latest.verdict) == (1, "failed")
        return said(desk)

    return run


@pytest.mark.parametrize(
    "gate", [{"metrics": ["ttft_ms.p95"]}, {"metrics": [], "tolerances": {"ttft_ms.p95": "10%"}}], ids=str
)
def test_a_percentile_is_gated_and_sees_a_tail_that_the_median_hides(project, gate):
    project.suite("def test_speed(vllm_bench):\n    vllm_bench.throughput(prompts=['Go.'], requests=12)")
    project.preset(gate=gate)
    project.record()
    assert (project.run().ret, project.latest.verdict) == (0, "pass")
    project.run(slow_every=8).stdout.fnmatch_lines(["p: regression. *", "  speed *ttft_ms.p95 * 10*ms *"])
    assert project.latest.verdict == "regression"


@pytest.mark.parametrize(
    "gate",
    [
        {"metrics": ["decode_tps.typo"]},
        {"metrics": ["goodput_rps"]},
        {"tolerances": {"decode_tps.typo": 0.1}},
        {"tolerances": {"output_tps.p95": 0.1}},
        {"metrics": ["ttft_ms.p90"]},
    ],
    ids=str,
)
def test_a_gated_name_that_matches_nothing_is_an_error(project, gate):
    project.suite(SPEED)
    project.preset(gate=gate)
    result = project.run()
    assert result.ret in (1, 4)
    assert next(iter(*gate.values())) in said(result)


def test_a_recorded_test_that_no_longer_fits_the_context_is_unchecked(project, unchecked):
    project.record()
    output = unchecked("--vllmbench-set=server.max-model-len=512")
    assert "Not checked: needle: in the baseline, and not measured" in output
    assert "the server's limit is 512" in output


def test_a_lost_drafter_and_tool_parser_are_named(project, unchecked):
    project.suite(SPEED + "def test_tools(vllm_bench):\n    vllm_bench.tool_calls()")
    project.preset(server=SPECULATION | {"enable-auto-tool-choice": True})
    project.record()
    project.preset(server={"enable-auto-tool-choice": True})
    assert "the baseline has acceptance_length, and this run does not" in unchecked()
    project.preset(server=SPECULATION)
    result = project.run()
    assert (result.ret, "Failed: the server lost its tool calls" in said(result)) == (1, True)


def test_a_feature_that_the_server_never_had_is_no_obligation(project, monkeypatch):
    project.suite(SPEED + "def test_drafts(vllm_bench):\n    vllm_bench.acceptance()")
    project.preset(gate={"tolerances": {"acceptance_rate": 0.1}})
    project.record()
    monkeypatch.setenv("CI", "true")
    assert (project.run("--vllmbench-strict").ret, project.latest.verdict) == (0, "pass")


def test_a_test_of_asserts_alone_that_now_skips_is_unchecked(project, unchecked):
    project.suite(
        f"import pytest\n{SPEED}def test_own(vllm_server):\n"
        "    if 'env.SCRIPT_TEXT' in vllm_server.identity:\n        pytest.skip('no such route')"
    )
    project.record()
    assert "Not checked: own: it passed in the baseline, and did not run now: no such route" in unchecked(
        text="x"
    )


@pytest.mark.parametrize("call", ["consistency('cached')", "shared_prefix(256, 2)"])
def test_a_cache_that_no_longer_hits_is_a_regression(project, call):
    project.suite(f"def test_cache(vllm_bench):\n    vllm_bench.{call}")
    project.record()
    result = project.run(cache="off")
    assert (result.ret, project.latest.verdict) == (1, "regression")
    assert "the prefix cache no longer hits" in said(result)


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({"suites/test_more.py": "def helper(): pass"}, "its test is gone"),
        (
            {"suites/test_more.py": f"import pytest\npytest.importorskip('absent')\n{SPEED}"},
            "file was skipped",
        ),
        ({"suites/test_more.py": f"import pytest\n@pytest.mark.skip('later')\n{SPEED}"}, "skipped: later"),
        (
            {"suites/test_more.py": f"import pytest\n@pytest.mark.xfail\n{SPEED}    assert 0"},
            "expected to fail",
        ),
        ({"suites/test_more.py": "def test_speed(vllm_bench): pass"}, "no longer measures"),
        ({"suites/conftest.py": "def pytest_collection_modifyitems(items): items.pop(0)"}, "deselected it"),
    ],
    ids=["gone", "importorskip", "skip", "xfail", "emptied", "plugin"],
)
def test_a_recorded_test_that_is_gone_is_unchecked(project, unchecked, files, why):
    project.suite(SPEED)
    project.suite(SPEED, "test_more.py")
    project.record()
    write_files(project.path, files)
    output = unchecked()
    assert "Not checked: speed" in output
    assert why in output


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_addopts_do_not_narrow_the_scope_even_beside_the_users_own_selection(project, unchecked, workers):
    project.record()
    ini = project.path / "pytest.ini"
    ini.write_text(ini.read_text().rstrip() + " -m 'not vllm_quality'\n")
    output = unchecked(workers, "-k", "not needle")
    assert "Not checked: outputs" in output
    assert "needle: in the baseline" not in output


def test_a_run_in_which_every_test_skips_fails_in_ci(project, monkeypatch):
    project.record()
    project.suite(SUITE + "pytestmark = pytest.mark.skip('later')")
    assert (project.run().ret, project.latest.verdict) == (0, "skipped")
    monkeypatch.setenv("CI", "true")
    result = project.run()
    assert (result.ret, "Not checked: needle, outputs, speed" in said(result)) == (1, True)


SHARD = """
def pytest_addoption(parser):
    parser.addoption("--shard-id", type=int)

def pytest_collection_modifyitems(config, items):
    if config.option.shard_id is not None:
        items[:] = items[config.option.shard_id :: 5]
"""


@pytest.mark.parametrize(
    "args",
    [
        "suites -k speed",
        "suites -m vllm_quality",
        "suites --deselect suites/test_suite.py::test_needle",
        "suites --ignore suites/test_more.py",
        "suites/test_more.py",
        "suites/test_suite.py::test_speed",
        "suites --shard-id=1",
        "suites --shard-id=4",
    ],
)
def test_the_users_own_selection_narrows_the_scope_and_the_summary_says_so(project, monkeypatch, args):
    project.suite(SPEED, "test_more.py")
    project.suite(SHARD, "conftest.py")
    project.record()
    monkeypatch.setenv("CI", "true")
    result = project.pytester.runpytest_subprocess(*args.split(), "--preset=p", "--vllmbench-strict")
    assert (result.ret, project.latest.verdict) == ((5, "skipped") if args.endswith("4") else (0, "pass"))
    assert f"Only the selected tests ran ({args.split()[0]}" in said(result)


ADAPTER = """
import contextlib, json, pathlib, pytest

@contextlib.contextmanager
def adapter_loaded():
    live = pathlib.Path("live.json")
    live.write_text(json.dumps({"tpot": 0.003 if pathlib.Path("slow").exists() else 0.002}))
    yield
    live.write_text(json.dumps({"tpot": 0.00176}))
"""


def test_a_suspects_further_rounds_play_inside_the_call(project):
    project.preset(workload={"rounds": 3, "record_rounds": 15})
    project.suite(
        ADAPTER + "def test_speed(vllm_bench):\n    with adapter_loaded():\n"
        "        vllm_bench.throughput()\n    vllm_bench.throughput(32)"
    )
    project.record()
    (project.path / "slow").touch()
    project.run().stdout.fnmatch_lines(["p: regression. *", "  speed *decode_tps * -33.?% *"])
    lines = project.store.requests(project.store.load("latest").id, "p")
    keys = [line["key"] for line in lines if line.get("phase", "").startswith("round")]
    assert keys == ["test_suite.py::test_speed"] * 15 + ["test_suite.py::test_speed#2"] * 3


@pytest.mark.parametrize("scope", ["function", "session"])
def test_a_confirming_boot_runs_the_test_again_with_its_fixtures(project, scope):
    project.preset(gate={"confirm": True})
    project.suite(
        f"{ADAPTER}\n@pytest.fixture(scope={scope!r})\ndef adapter(vllm_server):\n"
        "    print(vllm_server.url, file=open('urls', 'a'))\n    with adapter_loaded():\n        yield\n"
        "def test_speed(adapter, vllm_bench):\n    vllm_bench.throughput()\ndef test_last(vllm_server): pass"
    )
    project.record()
    write_files(project.path, {"slow": "", "urls": ""})
    project.run().assert_outcomes(failed=1, passed=1)
    assert (project.latest.verdict, project.latest.boots) == ("regression", 2)
    assert len(set((project.path / "urls").read_text().split())) == 2


def test_a_check_whose_name_looks_like_a_secret_is_gated(project):
    row = {"name": "reset-password", "prompt": "Say: done", "exact": "done"}
    project.suite(f"def test_own(vllm_bench):\n    vllm_bench.checks([{row}])")
    project.record()
    result = project.run(missed="done")
    assert (result.ret, "reset-password passed in the baseline" in said(result)) == (1, True)


def test_a_prompt_file_in_the_home_folder_is_gated_and_its_path_is_not_stored(project):
    write_files(project.path, {"own.txt": "Tell a story."})
    project.use_shipped_suites()
    project.preset(workload={"prompt_files": [f"{os.environ['HOME']}/own.txt"]})
    project.record("-k", "own_prompts")
    assert (project.run("-k", "own_prompts", tpot=0.004).ret, project.latest.verdict) == (1, "regression")
    assert os.environ["HOME"] not in project.baseline_path().read_text()


def test_a_checkout_behind_a_link_has_the_same_keys(project, tmp_path):
    project.record()
    (tmp_path / "link").symlink_to(project.path)
    args = [tmp_path / "link" / "suites", "--preset=p", "--vllmbench-set=env.SCRIPT_TPOT=0.004"]
    assert (project.pytester.runpytest_subprocess(*args).ret, project.latest.verdict) == (1, "regression")


@pytest.mark.parametrize("key", ["ollama", "passed", "test_speed"])
def test_a_placeholder_key_rewrites_no_name_or_status(project, monkeypatch, key):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    project.preset("ollama-box")
    project.record(presets=["ollama-box"])
    result = project.run(presets=["ollama-box"], tpot=0.004)
    result.stdout.fnmatch_lines(["ollama-box: regression. 1 of 3 tests *", "  speed *decode_tps *"])


def test_a_preset_that_a_conftest_overrides_under_another_name_is_gated(project):
    project.suite(
        "import pytest\n@pytest.fixture(scope='session')\ndef vllm_preset(vllm_preset):\n"
        "    return vllm_preset.model_copy(update={'name': 'mine', 'expect': {'ttft_ms': '< 15'}})",
        "conftest.py",
    )
    project.record()
    assert (project.run().ret, project.latest.verdict) == (0, "pass")
    result = project.run(ttft=0.02)
    assert (result.ret, project.latest.verdict) == (1, "regression")
    assert "the preset expects < 15" in said(result)


def test_a_threshold_on_a_void_number_is_unchecked_with_the_cause(project, unchecked):
    project.preset(expect={"decode_tps": ">= 90"})
    project.record()
    output = unchecked(fault="foreign", tpot=0.04)
    assert "the preset expects >= 90, but that number was discarded (foreign_traffic)" in output


def test_log_rules_hold_for_each_boot_with_no_test_of_the_log(project):
    project.suite(SPEED)
    project.preset(log={"forbid": ["Falling back"], "require": ["KV cache size"]})
    assert project.run().ret == 0
    result = project.run("--vllmbench-set=log.require=[FLASH_ATTN]", log="Falling back to eager")
    result.stdout.fnmatch_lines(["*log.forbid: the log says: Falling back*", "*no line has 'FLASH_ATTN'"])
    assert (result.ret, project.latest.verdict) == (1, "failed")


def test_log_rules_on_an_attached_server_are_unchecked(project, serve, unchecked):
    project.suite(SPEED)
    url = serve(command="far", exact=True)
    project.preset(launch={"url": url}, log={"forbid": ["Falling back"]})
    project.record()
    assert "Not checked: log.forbid: 'Falling back'" in unchecked()


def test_a_round_of_zero_in_the_baseline_leaves_its_metric_gated(project):
    project.suite(
        "def test_load(vllm_bench):\n    vllm_bench.open_loop(500, requests=4, limits={'ttft_ms': 15})"
    )
    project.preset(gate={"metrics": ["goodput_rps"]})
    project.record()
    baseline = project.baseline()
    baseline["entries"]["test_suite.py::test_load"]["metrics"]["goodput_rps"][0][0] = 0
    project.baseline_path().write_text(json.dumps(baseline))
    assert project.run().ret == 0
    project.run(ttft=0.02).stdout.fnmatch_lines(
        ["p: regression. *", "  load *goodput_rps * 0 req/s *-100.0%"]
    )


CATCHING = "def test_speed(vllm_bench):\n    try:\n        vllm_bench.throughput()\n    except Exception:\n        {}"
IN_TEARDOWN = """
import pytest

@pytest.fixture
def afterwards(vllm_bench):
    yield
    vllm_bench.throughput()

def test_speed(afterwards): pass
"""
SWALLOWING_ITS_OWN = """
import contextlib, httpx

def test_a(vllm_bench):
    vllm_bench.throughput()

def test_b(vllm_server):
    with contextlib.suppress(httpx.HTTPError):
        body = {"prompt": "a", "max_tokens": 9, "stream": True, "stream_options": {}}
        httpx.post(f"{vllm_server.url}/completions", json=body)
    import time; time.sleep(0.5)
"""


@pytest.mark.parametrize(
    ("source", "script", "verdict"),
    [
        (CATCHING.format("pass"), {"collapse_over": 3}, "fast-but-invalid"),
        (CATCHING.format("import pytest; pytest.skip('flaky')"), {"collapse_over": 3}, "fast-but-invalid"),
        (CATCHING.format("pass"), {"fault": "die", "fault_after": 2}, "unstable"),
        (CATCHING.format("pass"), {"fault": "error", "fault_after": 2}, "failed"),
        (SWALLOWING_ITS_OWN, {"fault": "die", "fault_after": 4}, "unstable"),
        (f"import pytest\n{SPEED}    pytest.skip('enough')", {"tpot": 0.004}, "regression"),
        (IN_TEARDOWN, {"tpot": 0.004}, "regression"),
    ],
    ids=["collapse", "collapse and skip", "death", "failed request", "own request", "skip", "teardown"],
)
def test_nothing_that_a_test_does_hides_what_it_measured(project, source, script, verdict):
    project.suite(source)
    project.record()
    result = project.run(**script)
    assert (result.ret, project.latest.verdict) == (1, verdict)
    assert {"failed", "errors"} & result.parseoutcomes().keys()


def test_a_bench_cannot_measure_after_its_test_has_ended(project):
    project.suite(
        "kept = []\ndef test_a(vllm_bench):\n    kept.append(vllm_bench)\n"
        "def test_b(vllm_server):\n    kept[0].throughput()"
    )
    result = project.run()
    assert (result.ret, "belongs to test_suite.py::test_a, which has ended" in said(result)) == (1, True)


def test_a_run_that_exits_early_with_status_0_is_interrupted(project):
    project.record()
    project.suite(SUITE.replace("vllm_bench.outputs()", "pytest.exit('enough', returncode=0)"))
    assert (project.run().ret, project.latest.verdict) == (1, "interrupted")


RERUN = """
import json, pathlib

def test_speed(vllm_bench):
    first = not pathlib.Path("tried").exists()
    pathlib.Path("tried").touch()
    pathlib.Path("live.json").write_text(json.dumps({"collapse_over": 3 if first and COLLAPSES else 10**9}))
    if first and not COLLAPSES:
        raise ConnectionError("the test's own service")
    vllm_bench.throughput()
"""


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
@pytest.mark.parametrize(
    ("collapses", "ending"), [(True, (1, "fast-but-invalid")), (False, (0, "uncompared"))]
)
def test_a_rerun_finds_a_server_and_undoes_no_wrong_answer(project, collapses, ending, workers):
    project.suite(f"COLLAPSES = {collapses}\n{RERUN}")
    result = project.run("--reruns=1", workers)
    assert result.parseoutcomes() == {"passed": 1, "rerun": 1}
    assert (result.ret, project.latest.verdict) == ending


def test_a_failure_outside_the_server_tests_is_in_the_verdict(project):
    project.record()
    project.suite("def test_plain():\n    assert 0", "test_plain.py")
    result = project.run()
    assert (result.ret, summed_up(result)[:10]) == (1, "p: failed.")


def test_a_result_that_cannot_be_written_is_in_the_verdict(project):
    project.record()
    result = project.run("--vllmbench-json=pytest.ini/out.json")
    assert (result.ret, summed_up(result)[:10], project.latest.verdict) == (1, "p: failed.", "failed")


@pytest.mark.parametrize(
    ("fault", "call", "message"),
    [
        ("inflate", "throughput(output_tokens=12)", "usage claims 24 output tokens for max_tokens: 12"),
        ("inflate", "throughput(prompts=['Say: a b c'])", "usage claims 6 output tokens, and the counters 3"),
        ("phantom", "shared_prefix(256, 1)", "cached tokens, and the counters 0"),
    ],
)
def test_usage_that_disagrees_with_the_counters_is_a_finding(project, fault, call, message):
    project.suite(f"def test_speed(vllm_bench):\n    vllm_bench.{call}")
    project.preset(gate={"validity": {"cache_hit": "mark"}})
    output = said(project.run(fault=fault, cache="off"))
    assert "counts_disagree" in output
    assert message in output
    assert project.store.history([])[-1].metrics == {}


def test_a_large_set_of_checks_is_judged_by_its_flips_and_the_table_agrees(project):
    rows = [json.dumps({"prompt": f"Say: w{number}", "exact": f"w{number}"}) for number in range(60)]
    write_files(project.path, {"checks.jsonl": "\n".join(rows)})
    project.suite("def test_own(vllm_bench):\n    vllm_bench.checks('checks.jsonl')")
    project.preset(gate={"tolerances": {"check_pass_rate": "10%"}})

    def missing(numbers):
        return ",".join(f"w{number}" for number in numbers)

    project.record(missed=missing(range(8)))
    for wrong, row, status in [
        (range(10), "pass, no worse than the baseline", 0),
        (range(6, 16), "pass, no worse than the baseline", 0),
        (range(20), "regression", 1),
    ]:
        result = project.run("-v", missed=missing(wrong))
        result.stdout.fnmatch_lines([f"own *check_pass_rate * {row}"])
        assert result.ret == status
    result.stdout.fnmatch_lines(["*12 went wrong and 0 came right*", "*asked 'Say: w8', wanted exact: 'w8'"])


def test_a_test_of_asserts_alone_whose_file_is_skipped_is_unchecked(project, unchecked):
    project.suite("def test_route(vllm_server): pass", "test_more.py")
    project.record()
    project.suite("import pytest\npytest.importorskip('absent')", "test_more.py")
    assert "Not checked: route" in unchecked()


def test_a_plugins_rerun_is_the_confirming_one(project):
    project.preset(gate={"confirm": True})
    project.record()
    result = project.run("--reruns=1", tpot=0.004)
    assert (result.ret, result.parseoutcomes()["rerun"], project.latest.cases[-1].confirming) == (1, 1, True)
