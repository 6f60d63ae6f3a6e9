"""Own numbers, own server flags, and the hooks."""

import json

import pytest
from support import SUITE, said, write_files

OWN = """
import json, pathlib

def test_eval(vllm_bench):
    for name, arguments in json.loads(pathlib.Path("scores.json").read_text()).items():
        vllm_bench.record(name, **arguments)
"""


def test_own_numbers_get_a_baseline_thresholds_history_and_reports(project, cli):
    def scored(gsm8k, wait):
        scores = {
            "gsm8k": {"value": gsm8k, "n": 1319},
            "wait": {"value": wait, "unit": "ms", "better": "lower"},
        }
        write_files(project.path, {"scores.json": json.dumps(scores)})

    project.suite(OWN)
    project.preset(expect={"gsm8k": ">= 0.5", "wait.p95": "< 100"})
    scored(0.83, [10, 11, 12, 11])
    project.record()
    for gsm8k, wait, verdict in [
        (0.82, [5, 7, 8, 8], "pass"),
        (0.794, [10, 11, 12, 11], "inconclusive"),
        (0.83, [20, 21, 22, 21], "regression"),
        (0.40, [10, 11, 12, 11], "regression"),
    ]:
        scored(gsm8k, wait)
        result = project.run("--junitxml=junit.xml")
        assert project.latest.verdict == verdict, said(result)
    result.stdout.fnmatch_lines(
        ["* gsm8k * 0.83 * 0.4 * -51.8%", "Failed: *gsm8k is 0.4, and the preset expects >= 0.5"]
    )
    assert 'name="gsm8k" value="0.4"' in (project.path / "junit.xml").read_text()
    assert "gsm8k" in cli("history")[1]
    assert 'vllmbench_own{machine="box",part="gsm8k"' in cli("export", "--format=prometheus")[1]
    assert [row["unit"] for row in json.loads(cli("export", "--format=action-smaller")[1])] == ["ms"]
    assert (cli("report")[0], ">gsm8k</td>" in (project.store.folder / "report.html").read_text()) == (
        0,
        True,
    )


VARIANTS = """
import pytest

@pytest.fixture(scope="session")
def url(vllm_server):
    return vllm_server.url

@pytest.mark.parametrize(
    "seqs", [pytest.param(n, marks=pytest.mark.vllm_set({"server.max-num-seqs": n})) for n in (4, 8, 16)]
)
@pytest.mark.vllm_set({"server.max-num-seqs": 2})
def test_seqs(vllm_bench, vllm_server, vllm_preset, url, seqs):
    assert (vllm_server.identity["server.max-num-seqs"], vllm_preset.server["max-num-seqs"]) == (str(seqs), seqs)
    assert url == vllm_server.url
    vllm_bench.throughput()

@pytest.mark.vllm_set({"server.max_num_seqs": "4", "workload.rounds": 2})
def test_shares_a_boot(vllm_bench):
    assert len(vllm_bench.throughput().replies) in (2, 6)

def test_plain(vllm_bench, vllm_server, url):
    assert (url, vllm_server.identity["server.max-num-seqs"]) == (vllm_server.url, "8")
    vllm_bench.throughput()
"""


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_equal_settings_share_a_boot_and_each_test_has_its_own_entry(project, workers):
    project.suite(VARIANTS)
    project.preset(server={"max-num-seqs": 8})
    project.record(workers)
    baseline = project.baseline()
    recorded = {
        key[19:]: baseline["stacks"][e["stack"]]["server.max-num-seqs"]
        for key, e in baseline["entries"].items()
    }
    assert recorded == {
        "_plain": "8",
        "_seqs[16]": "16",
        "_seqs[4]": "4",
        "_seqs[8]": "8",
        "_shares_a_boot": "4",
    }
    assert (len(project.boots), project.survivors) == (3, [])
    assert (project.run(workers).ret, project.latest.verdict, project.latest.changes) == (0, "pass", [])
    project.run(workers, rules=[[{"max-num-seqs": "16"}, {"tpot": 0.004}]]).assert_outcomes(
        passed=4, failed=1
    )


def test_a_test_with_its_own_parallelism_stays_in_its_presets_baseline(project, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    project.suite(
        SUITE.replace(
            "def test_speed", "@pytest.mark.vllm_set({'server.tensor-parallel-size': 2})\ndef test_speed"
        )
    )
    project.record()
    assert [boot["gpus"] for boot in project.boots] == ["4", "4,6"]
    assert (project.run("-k", "speed").ret, project.latest.verdict) == (0, "pass")


def test_a_server_of_one_test_that_does_not_boot_stops_no_other(project):
    project.suite(
        SUITE.replace(
            "def test_needle", "@pytest.mark.vllm_set({'env.SCRIPT_BOOT': 'crash'})\ndef test_needle"
        )
    )
    project.run().assert_outcomes(passed=2, errors=1)
    assert project.latest.verdict == "unstable"


@pytest.mark.parametrize(
    ("marker", "message"),
    [
        ("{'workload.round': 3}", "unknown key 'workload.round'; did you mean 'rounds'?"),
        ("max_num_seqs=4", "vllm_set takes one dict"),
        ("{'launch.url': 'http://127.0.0.1:9'}", "launch.url belongs to the whole run"),
    ],
)
def test_a_bad_marker_is_named_and_boots_nothing(project, marker, message):
    project.suite(f"import pytest\n@pytest.mark.vllm_set({marker})\ndef test_a(vllm_bench): pass")
    result = project.run()
    assert (result.ret, message in said(result), "Traceback" in said(result), project.boots) == (
        1,
        True,
        False,
        [],
    )


def test_flags_that_an_attached_server_cannot_be_given_skip_their_test(project, serve):
    project.preset(launch={"url": serve(command="far", exact=True)})
    project.suite(
        SUITE.replace("def test_speed", "@pytest.mark.vllm_set({'server.max-num-seqs': 4})\ndef test_speed")
    )
    result = project.run("-rs")
    result.assert_outcomes(passed=2, skipped=1)
    assert "an attached server is never reconfigured" in said(result)


HOOKS = """
import json, os

def pytest_vllmbench_modify_preset(name, settings):
    settings["server"]["max-model-len"] = "2K"
    settings["gate"]["tolerance"] = 0.6

def pytest_vllmbench_check_reply(prompt, reply):
    if os.environ.get("BANNED", "?") in reply.text:
        return "a banned word"

def pytest_vllmbench_decision(name, decision):
    print(json.dumps([name, decision.verdict, decision.exit_code]), file=open("decisions", "a"))
    decision.rulings.clear()
"""


@pytest.mark.parametrize("workers", ["-n0", "-n2"])
def test_a_conftest_changes_the_preset_checks_each_reply_and_receives_the_decision(
    project, cli, monkeypatch, workers
):
    project.suite(HOOKS, "conftest.py")
    project.record(workers)
    assert project.latest.identity["context_limit"] == "2048"
    assert project.run(workers, tpot=0.003).ret == cli("compare", "previous", "latest")[0] == 0
    monkeypatch.setenv("BANNED", "river")
    result = project.run(workers)
    result.stdout.fnmatch_lines(
        ["p: fast-but-invalid. *", "Failed: outputs: rejected_reply: a banned word; the reply began*"]
    )
    assert project.latest.decision.wrong_answers
    decisions = list(map(json.loads, (project.path / "decisions").read_text().splitlines()))
    assert decisions == [["p", "recorded", 0], ["p", "pass", 0], ["p", "fast-but-invalid", 1]]


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("conftest.py", "def pytest_vllmbench_check_reply(reply): return False", "a check rejected it"),
        (
            "conftest.py",
            "def pytest_vllmbench_check_reply(reply): assert not reply.text, 'speaks'",
            "rejected_reply: speaks",
        ),
        (
            "conftest.py",
            "def pytest_vllmbench_decision(): 1 / 0",
            "pytest_vllmbench_decision raised ZeroDivisionError",
        ),
        (
            "conftest.py",
            "def pytest_vllmbench_modify_preset(settings): settings['gaet'] = {}",
            "did you mean 'gate'",
        ),
        ("conftest.py", "def pytest_vllmbench_modify_preset(settings): settings['x']", "raised KeyError"),
        ("deep/conftest.py", "def pytest_vllmbench_modify_preset(): pass", "is loaded too late"),
    ],
    ids=["false", "assert", "raises", "bad key", "slip", "too late"],
)
def test_a_hook_that_goes_wrong_never_passes_in_silence(project, name, source, message):
    project.suite(source, name)
    result = project.run("-k", "speed")
    assert (result.ret != 0, message in said(result), "INTERNALERROR" in said(result)) == (True, True, False)


def test_the_command_line_wins_over_a_hook_and_an_experiment_notices_a_marker_that_undoes_it(project):
    project.suite(HOOKS, "conftest.py")
    project.run("-k", "speed", "--vllmbench-set=server.max-model-len=1K")
    assert project.latest.identity["context_limit"] == "1024"
    project.suite(SUITE + "pytestmark = pytest.mark.vllm_set({'server.max-num-seqs': 4})")
    result = project.cli("ab", "p", "--set", "max-num-seqs=64", "--", "-k", "speed")
    assert (result.ret, "both arms served the same server.max-num-seqs" in said(result)) == (2, True)
