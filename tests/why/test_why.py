"""`vllmbench why`, from a failed run to its cause."""

import json
import subprocess
import sys
from itertools import combinations

import pytest
from support import ROOT, SPECULATION, eventually, said, summed_up, write_files

from pytest_vllmbench.experiments import suspects
from pytest_vllmbench.experiments.search import NotFound, Search

HARMLESS = {"server": {"max-num-seqs": 7, "seed": 3}, "env": {"LAB_LOGGING": "2"}}
AUDIT = "def test_audit(vllm_bench):\n    vllm_bench.audit(['alone', 'cache'])\n"
SPEED = "def test_speed(vllm_bench):\n    vllm_bench.throughput(prompt_tokens=64)\n"
OTHER = "def test_speed_too(vllm_bench):\n    vllm_bench.record('constant', 1, better='higher')\n"


def why(project, *args):
    before = len(project.boots)
    result = project.cli("why", *args)
    return result, result.outlines[-1], len(project.boots) - before


def upstream(project):
    return next(project.store.folder.glob("experiments/*/upstream"))


def reproduces(project, url):
    return subprocess.run([sys.executable, "-I", "-S", upstream(project) / "repro.py", url]).returncode


@pytest.mark.parametrize(
    ("change", "script", "cause"),
    [
        (
            {"env": {"SLOW": "1"}},
            {},
            "env.SLOW=1; decoding took 2 times as long*; attention went from 0.3 to 2.3 ms *flash_fwd*",
        ),
        (
            {"env": {"SLOW": "1"}},
            {"slow_kernel": "idle"},
            "env.SLOW=1; *; idle time, in which the GPU waits for the host, *",
        ),
        (
            {"server": {"max-num-batched-tokens": 8}},
            {"chunk_s": 0.01},
            "server.max-num-batched-tokens=8; prefill took 4.5 times as long, in 8 times the steps; prefill went from 1 to 8 steps*",
        ),
    ],
    ids=["kernel", "host", "steps"],
)
def test_a_slowdown_among_harmless_changes_gets_its_setting_and_its_place(project, change, script, cause):
    project.suite(SPEED + OTHER)
    script = {"rules": [[{"SLOW": "1"}, {"tpot": 0.004}]], **script}
    project.preset(script=script, server={"max-num-batched-tokens": 512})
    project.record()
    sections = {name: HARMLESS[name] | change.get(name, {}) for name in HARMLESS}
    project.preset(
        script=script, env=sections["env"], server={"max-num-batched-tokens": 512} | sections["server"]
    )
    failed = project.run()
    assert failed.outlines[-1].startswith("vllmbench why ")
    assert " times as long" in summed_up(failed)
    result, _, boots = why(project, failed.outlines[-1].split()[2])
    result.stdout.fnmatch_lines(
        ["time: * took *", "plan: try each change in turn *", "cure: * goes from *", f"cause: {cause}"]
    )
    assert (result.ret, boots <= 6, [case.key for case in project.latest.cases]) == (
        0,
        True,
        ["test_suite.py::test_speed"],
    )
    assert "[Performance]" in (upstream(project) / "issue.md").read_text()
    assert "profiler" not in (upstream(project) / "serve.sh").read_text()
    assert " why " in project.cli("log").outlines[-1]


def test_a_slow_server_gets_a_script_that_times_it(project, serve):
    project.use_exact_clock(False)
    project.suite(SPEED)
    lenient = {
        "gate": {"tolerance": 0.5, "drift": 0.1, "validity": {"client_behind": "mark"}},
        "workload": {"rounds": 2, "record_rounds": 2},
    }
    project.preset(script={"tpot": 0.004}, **lenient)
    project.record()
    project.run(tpot=0.04)
    assert "exits with 1 on the fault; it exits with 0 on the cured server" in said(why(project)[0])
    assert [reproduces(project, serve(tpot=tpot)) for tpot in (0.04, 0.004)] == [1, 0]


@pytest.mark.parametrize(
    ("script", "cause", "cures"),
    [
        ({"spec_fault": "always"}, "speculation", ["server.speculative-config=null"]),
        ({"state_fault": "cached"}, "the prefix cache", ["server.enable-prefix-caching=false"]),
        (
            {"spec_fault": "cached"},
            "speculation together with the prefix cache",
            ["server.speculative-config=null", "server.enable-prefix-caching=false"],
        ),
    ],
    ids=["speculation", "cache", "both"],
)
def test_with_no_baseline_the_usual_suspects_give_each_cure_and_a_script(
    project, serve, script, cause, cures
):
    project.suite(AUDIT)
    project.preset(script=script, server=SPECULATION, env={"VLLM_API_KEY": "a-secret-key"})
    assert project.run().ret == 1
    result, last, _ = why(project)
    assert (result.ret, last) == (0, f"cause: {cause}")
    result.stdout.fnmatch_lines(
        [
            "repro.py sends * exits with 0 on the cured server",
            *(f"cure: {cure} (decode_tps *" for cure in cures),
        ]
    )
    assert [reproduces(project, serve(SPECULATION, **given)) for given in (script, {})] == [1, 0]
    assert reproduces(project, "http://127.0.0.1:" + project.boots[0]["flags"]["port"]) == 2
    texts = {path.name: path.read_text() for path in upstream(project).iterdir()}
    assert texts.keys() == {"issue.md", "repro.py", "serve.sh", "versions.txt"}
    assert texts["repro.py"].strip() in texts["issue.md"]
    assert not any("a-secret-key" in text or "OWN PROMPTS" in text for text in texts.values())


def test_a_fault_that_ends_the_server_gets_a_script_that_was_seen_to_do_so(project, serve):
    project.suite(SPEED + OTHER)
    log = "Traceback (most recent call last):\n  File 'sampler.py', line 7\nIndexError: out of range"
    dies = {"fault": "die", "fault_after": 5, "log": log.replace("\n", "\r\n")}
    project.preset(
        script={"rules": [[{"kv-cache-dtype": "fp8"}, dies | {"fault_after": 1}]]},
        server={"kv-cache-dtype": "fp8"},
    )
    assert project.run().ret == 1
    result, last, _ = why(project)
    assert (result.ret, last) == (0, "cause: the KV cache's type")
    issue = (upstream(project) / "issue.md").read_text()
    assert (log in issue, "server.log" in issue) == (True, False)
    assert [reproduces(project, serve(**given)) for given in (dies | {"fault_after": 0}, {})] == [1, 0]


@pytest.mark.parametrize(
    ("test", "script"),
    [
        (
            "vllm_bench.outputs(['Tell me of our secret plans. ' * 3 + end for end in ('Now.', 'Later.')])",
            {"text": "other"},
        ),
        ("assert vllm_bench.needle(1024).recall == 1", {"wrong": "needle"}),
        ("vllm_bench.features()", {"ignores": "stop"}),
    ],
    ids=["new text", "wrong answer", "feature"],
)
def test_a_wrong_or_a_new_answer_gets_a_script_too(project, serve, test, script):
    project.suite(f"def test_it(vllm_bench):\n    {test}\n")
    project.preset(script={"rules": [[{"NEW": "1"}, script]]})
    project.record()
    project.run("--vllmbench-set=env.NEW=1", "--vllmbench-set=server.seed=3")
    result, last, _ = why(project)
    assert (last, "may hold your own prompts" in said(result)) == ("cause: env.NEW=1", "secret" in test)
    assert [reproduces(project, serve(**given)) for given in (script, {})] == [1, 0]


def test_a_boot_that_fails_is_traced_to_its_flag(project):
    project.suite(SPEED)
    project.preset(script={"rules": [[{"block-size": "7"}, {"boot": "crash"}]]})
    project.record()
    project.run("--vllmbench-set=server.block-size=7", "--vllmbench-set=server.seed=3")
    assert why(project)[1] == "cause: server.block-size=7"


def test_a_machine_that_has_slowed_condemns_no_flag(project):
    project.suite(SPEED)
    project.record()
    project.preset(**HARMLESS)
    project.live(tpot=0.004)
    project.run()
    result, last, _ = why(project)
    assert (result.ret, last.startswith("not found: the fault shows without env.LAB_LOGGING=2")) == (11, True)
    assert json.loads((project.path / "baselines/experiments.jsonl").read_text())["change"] == {}


def test_a_cure_leaves_no_loss_that_the_gate_would_fail(project):
    project.suite(SPEED)
    rules = [*([{name: "1"}, {"tpot": 0.0026}] for name in "AB"), [{"A": "1", "B": "1"}, {"tpot": 0.004}]]
    project.preset(script={"rules": rules})
    project.record()
    project.run("--vllmbench-set=env.A=1", "--vllmbench-set=env.B=1")
    (cure,) = [line for line in why(project)[0].outlines if line.startswith("cure: ")]
    assert cure.startswith("cure: env.A=null env.B=null (decode_tps goes from 2")


def test_a_machine_that_is_a_little_slower_hides_no_culprit(project):
    project.suite(SPEED)
    project.preset(script={"rules": [[{"A": "1"}, {"slow_steps_every": 1}]]})
    project.record()
    project.live(tpot=0.0023)
    project.run("--vllmbench-set=env.A=1", "--vllmbench-set=server.seed=3")
    assert why(project)[1].startswith("cause: env.A=1;")


def test_what_a_test_sets_itself_is_not_cleared_and_is_in_the_serve_command(project):
    project.suite("import pytest\n@pytest.mark.vllm_set({'server.kv-cache-dtype': 'fp8'})\n" + AUDIT)
    project.preset(script={"rules": [[{"kv-cache-dtype": "fp8"}, {"state_fault": "always", "damage": 3}]]})
    project.run()
    result, last, _ = why(project)
    assert (result.ret, "KV cache's type" in last, last.endswith("not tried: server.kv-cache-dtype=fp8")) == (
        11,
        False,
        True,
    )
    assert "--kv-cache-dtype fp8" in (upstream(project) / "serve.sh").read_text()


def test_a_path_in_the_home_folder_is_brought_back_whole(project):
    project.suite(AUDIT)
    write_files(project.path, {"good": "", "bad": ""})
    good, bad = (f"--vllmbench-set=env.D={project.path}/{name}" for name in ("good", "bad"))
    project.preset(
        script={"state_fault": "always", "rules": [[{"D": f"{project.path}/good"}, {"state_fault": ""}]]}
    )
    assert (project.run("--vllmbench-update", good).ret, project.run(bad).ret) == (0, 1)
    assert why(project)[1] == "cause: env.D=~/bad"


def test_a_dead_drafter_is_not_cured_by_having_none(project):
    project.suite("def test_it(vllm_bench):\n    vllm_bench.decode(output_tokens=100)\n")
    rules = [[{"kv-cache-dtype": "fp8"}, {"accept": 0}]]
    project.preset(script={"rules": rules}, server=SPECULATION | {"kv-cache-dtype": "fp8"})
    assert project.run().ret == 1
    assert why(project)[1] == "cause: the KV cache's type"


@pytest.mark.parametrize(("fault", "status"), [("cached", 0), ("always", 11)])
def test_where_a_switch_leaves_the_test_nothing_to_check_the_script_decides(project, fault, status):
    project.suite("def test_audit(vllm_bench):\n    vllm_bench.audit(['cache'])\n")
    project.preset(script={"state_fault": fault, "damage": 3})
    assert project.run().ret == 1
    result, last, _ = why(project)
    assert (result.ret, last == "cause: the prefix cache") == (status, not status)


def test_a_cure_for_what_the_baseline_had_too_says_so(project):
    project.suite(AUDIT)
    project.preset(server=SPECULATION)
    project.record()
    project.live(state_fault="cached")
    project.run()
    result, last, _ = why(project)
    assert (last, "what has changed is none of your settings" in said(result)) == (
        "cause: the prefix cache",
        True,
    )


def test_a_fault_that_a_restart_has_cured_condemns_no_flag(project):
    project.suite(AUDIT)
    project.preset(script={"state_fault": "always", "faulty_boots": "0"}, server=SPECULATION)
    project.run()
    result, last, _ = why(project)
    assert (result.ret, last) == (
        11,
        "not found: the fault did not show again in 4 more tries of that setup",
    )
    assert not (upstream(project) / "repro.py").exists()


def test_a_profiler_that_hangs_loses_no_result(project):
    project.suite(SPEED)
    write_files(
        project.path,
        {
            "suites/conftest.py": "from pytest_vllmbench.bench.inquiry import profiling\nprofiling.WRITING_LIMIT = 0"
        },
    )
    project.preset(script={"profiler": "hangs"}, timeouts={"stall": 1})
    project.record()
    project.run(tpot=0.004)
    result, last, _ = why(project)
    assert (result.ret, last.partition(";")[0]) == (0, "cause: env.SCRIPT_TPOT=0.004")
    assert ("there is no profile: the profiler did not stop" in said(result), project.survivors) == (True, [])


def test_it_keeps_to_a_budget_and_resumes_after_a_kill(project):
    project.suite(SPEED)
    project.preset(script={"boot_delay": 0.5})
    project.record()
    project.run("--vllmbench-set=server.seed=3", tpot=0.004)
    assert why(project, "--dry-run")[2] == 0
    result, last, boots = why(project, "--budget=1s")
    assert (result.ret, "the same command goes on" in last, boots <= 1) == (11, True, True)
    with project.start("pytest_vllmbench.cli", "why") as first:
        eventually(lambda: len(project.boots) == 5)
        first.kill()
    eventually(lambda: not project.survivors)
    result, last, _ = why(project)
    assert (last.startswith("cause: env.SCRIPT_TPOT"), "kept from the earlier try" in said(result)) == (
        True,
        True,
    )


def test_a_run_that_passed_or_whose_preset_has_changed_boots_nothing(project):
    project.record()
    project.run()
    result, last, boots = why(project)
    assert (result.ret, last.startswith("not found: run "), boots) == (11, True, 0)
    project.run(tpot=0.004)
    project.preset(server={"seed": 1})
    result, _, boots = why(project)
    assert (result.ret, "is no longer as it was in that run" in said(result), boots) == (2, True, 0)


def test_an_attached_server_is_not_searched_and_still_gets_a_script(project, serve):
    project.suite(AUDIT)
    project.preset(launch={"url": serve(state_fault="always", exact=True)}, env=None)
    project.run()
    result, last, _ = why(project)
    assert (result.ret, last) == (11, "not found: this server has no setting that could be tried")
    assert [reproduces(project, url) for url in (serve(state_fault="always"), serve())] == [1, 0]


def test_the_suspects_are_those_that_the_release_and_the_setup_have():
    def names(**identity):
        return [suspect.name for suspect in suspects.switches(identity)]

    assert names(version="0.11.0") == ["compiled graphs"]
    assert names(
        version="0.32.0", **{"config.enforce_eager": "True", "server.tensor-parallel-size": "2"}
    ) == ["async scheduling", "the custom all-reduce"]
    log = "Using FLASH_ATTN attention backend out of potential backends: ['FLASH_ATTN', 'FLASHINFER', 'TRITON_ATTN'].\nUsing V2 Model Runner"
    settings = {
        version: [s.settings[0] for s in suspects.replacements({"version": version}, log)]
        for version in ("0.32.0", "0.36.0")
    }
    assert settings == {
        "0.32.0": ["server.attention-backend=TRITON_ATTN", "env.VLLM_USE_V2_MODEL_RUNNER=0"],
        "0.36.0": ["server.attention-backend=TRITON_ATTN"],
    }


def test_a_switch_that_the_log_shows_was_ignored_is_no_cure(project):
    project.suite(AUDIT)
    log = "Initializing a V1 LLM engine (v1) with config: enforce_eager=False"
    project.preset(
        script={
            "log": log,
            "state_fault": "always",
            "rules": [[{"enforce-eager": "true"}, {"state_fault": ""}]],
        }
    )
    project.run()
    result = why(project)[0]
    assert (result.ret, "its log shows that compiled graphs is still on" in said(result)) == (11, True)


def causes(keys, is_bad):
    boots = []
    return Search(keys, lambda kept: boots.append(kept) or is_bad(kept)).causes(), len(boots)


def test_one_culprit_among_four_takes_at_most_five_boots_and_any_two_are_told_apart():
    for key in "abcd":
        found, boots = causes("abcd", lambda kept, key=key: key in kept)
        assert (found, boots <= 5) == ([[key]], True)
    for pair in combinations("abcde", 2):
        assert causes("abcde", set(pair).issubset)[0] == [list(pair)]
        assert sorted(causes("abcde", lambda kept, pair=pair: bool(kept & set(pair)))[0]) == [
            [key] for key in pair
        ]


def test_a_key_without_which_nothing_boots_is_not_named():
    with pytest.raises(NotFound, match="failed in another way"):
        causes("ab", lambda kept: True if "a" in kept else None)


def test_a_fault_in_four_of_five_boots_is_found_and_no_innocent_is_named(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from why_sim import simulate

    endings, _ = simulate(2000, 0.8, 1)
    assert (endings["right"] >= 1900, endings["innocent"] <= 40) == (True, True)
    assert simulate(2000, 0.8, 0)[0]["innocent"] <= 40
