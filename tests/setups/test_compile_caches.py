"""Setups that vLLM's own key cannot tell apart do not share a graph."""

import os
import time

from standins.engines import boxed_launch
from support import eventually, said, write_files

from pytest_vllmbench.presets.flags import merge

COMPILES = {"env": {"COMPILES": "yes"}}
PRIVATE_SWITCH = ("ab", "p", "--set", "LAB_FUSION=1", "--max-boots=8")


def cache_state(lab, *args):
    assert lab.run(*args).ret == 0
    return lab.latest.identity["boot.compile_cache"]


def test_a_private_switch_gets_a_graph_of_its_own(lab, from_source):
    lab.preset(**merge(from_source, COMPILES))
    assert lab.cli(*PRIVATE_SWITCH).ret == 0
    assert [cache_state(lab), cache_state(lab, "--vllmbench-set=env.LAB_FUSION=1")] == ["warm", "warm"]


def test_so_does_a_switch_of_the_shell_or_an_edited_plugin_inside_the_users_own_cache(
    lab, from_source, monkeypatch
):
    env = {"VLLM_CACHE_ROOT": "mine", "PYTHONPATH": f"{from_source['env']['PYTHONPATH']}:plugin"}
    write_files(lab.path, {"plugin/hook.py": ""})
    lab.preset(**merge(merge(from_source, COMPILES), {"env": env}))
    assert [cache_state(lab), cache_state(lab)] == ["cold", "warm"]
    monkeypatch.setenv("LAB_FUSION", "1")
    assert cache_state(lab) == "cold"
    write_files(lab.path, {"plugin/hook.py": "edited = True"})
    assert cache_state(lab) == "cold"
    assert (lab.latest.identity["env.VLLM_CACHE_ROOT"], len(list(lab.path.glob("mine/*/*")))) == ("mine", 3)


def test_a_launcher_with_a_fixed_cache_gets_no_verdict_on_anothers_graph(lab, from_source, monkeypatch):
    start = f'VLLM_CACHE_ROOT={lab.path}/fixed exec {" ".join(from_source["launch"]["command"])} "$@"'
    write_files(lab.path, {"start.sh": start})
    lab.preset(**merge(from_source, COMPILES | {"launch": {"command": ["sh", "start.sh"]}}))
    result = lab.cli(*PRIVATE_SWITCH)
    assert (result.ret, len(lab.boots)) == (11, 2)
    assert "loaded a graph that another setup compiled" in said(result)
    assert (lab.run("--vllmbench-update").ret, lab.run().ret, lab.latest.verdict) == (0, 0, "pass")
    monkeypatch.setenv("CI", "true")
    assert (lab.run("--vllmbench-set=env.LAB_FUSION=1").ret, lab.latest.trusted()) == (1, [])


def test_a_switch_that_a_launcher_reads_by_itself_voids_one_run_and_then_compiles_anew(lab, from_source):
    start = f'. ./tuning; exec {" ".join(from_source["launch"]["command"])} "$@"'
    write_files(lab.path, {"start.sh": start, "tuning": "export LAB_FUSION=1"})
    lab.preset(**merge(from_source, COMPILES | {"launch": {"command": ["sh", "start.sh"]}}))
    assert (lab.run("--vllmbench-update").ret, cache_state(lab)) == (0, "warm")
    write_files(lab.path, {"tuning": "export LAB_FUSION=0"})
    assert ("its launcher set other switches then" in said(lab.run()), lab.latest.trusted()) == (True, [])
    assert (lab.run().ret, lab.latest.verdict) == (1, "regression")


def test_a_container_keeps_its_cache_until_it_is_cleaned(lab, from_source, use_engine, tmp_path, cli):
    engine = use_engine("docker")
    launch = boxed_launch(lab, tmp_path / "src") | {"entrypoint": from_source["launch"]["command"]}
    lab.preset(
        launch=launch | {"mount_caches": True}, env=from_source["env"] | COMPILES["env"], hardware={"gpus": 0}
    )
    switched = "--vllmbench-set=env.LAB_FUSION=1"
    assert [cache_state(lab), cache_state(lab, switched), cache_state(lab)] == ["cold", "cold", "warm"]
    assert cli("clean", "--all")[0] == 0
    assert not [volume for volume in engine.volumes.list() if volume.name.startswith("vllmbench-compiled-")]


def test_clean_removes_what_is_old_and_never_what_a_server_uses(lab, pypi, cli, tmp_path):
    def folders():
        return sorted(path.parent.parent.name for path in (tmp_path / "cache").glob("*/*/used"))

    pypi.add("1.0")
    lab.preset(launch={"requirements": ["vllm"]}, **COMPILES)
    assert cache_state(lab) == "cold"
    assert (cli("clean")[0], folders()) == (0, ["compiled", "environments"])
    with lab.start("pytest", "suites", "--preset=p", "--vllmbench-set=env.SCRIPT_BOOT=hang") as run:
        eventually(lambda: len(lab.boots) == 2)
        for stamp in (tmp_path / "cache").glob("*/*/used"):
            os.utime(stamp, (0, time.time() - 15 * 86400))
        status, text = cli("clean")
        run.kill()
    assert (status, text.count("a server uses it"), text.count("removed")) == (1, 2, 1)
    eventually(lambda: not lab.survivors)
    (own := tmp_path / "cache" / "environments" / "mine").mkdir()
    assert (cli("clean", "--all")[0], folders(), own.exists()) == (0, [], True)
    assert cache_state(lab) == "cold"
