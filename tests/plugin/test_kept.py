"""`vllmbench up` and `down`."""

import os
import signal
import time

import pytest
from support import eventually, said, write_files

from pytest_vllmbench import Preset
from pytest_vllmbench.servers.kept import Kept
from pytest_vllmbench.servers.staleness import edited_since, watched_paths

SPEED = ("-k", "speed")


@pytest.fixture
def up(project):
    def start(*args):
        result = project.cli("up", "p", *args)
        assert result.ret == 0, said(result)

    yield start
    for kept in Kept.all_in(project.store.kept):
        kept.stop()


def test_runs_share_a_kept_server_until_it_is_down(project, up, cli):
    project.preset(after=["touch after"])
    project.record(*SPEED)
    (project.path / "after").unlink()
    up()
    for args in ((), ("--vllmbench-set=workload.warmup=2",)):
        assert (project.run(*SPEED, *args).ret, project.latest.verdict, project.latest.kept) == (
            0,
            "pass",
            True,
        )
    assert (len(project.boots), (project.path / "after").exists()) == (2, False)
    assert "a run of the full suites" in cli("promote", "p")[1]
    assert cli("down") == (0, "p is down\n")
    assert (project.survivors, (project.path / "after").exists()) == ([], True)
    assert cli("down", "p") == (0, "p is not up\n")


@pytest.mark.parametrize("change", ["flag", "env", "shell", "switch", "code", "recording"])
def test_another_setup_or_a_recording_gets_a_fresh_boot(project, up, monkeypatch, change):
    up()
    if change == "shell":
        monkeypatch.setenv("VLLM_USE_SOMETHING", "1")
    if change == "switch":
        monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    if change == "code":
        project.vllm.write_text(project.vllm.read_text() + "# patched\n")
    args = {
        "flag": ["--vllmbench-set=server.max-num-seqs=2"],
        "env": ["--vllmbench-set=env.OMP_NUM_THREADS=2"],
        "recording": ["--vllmbench-update"],
    }.get(change, [])
    result = project.run(*SPEED, *args)
    why = {
        "flag": "differs in server.max-num-seqs",
        "env": "differs in env.OMP_NUM_THREADS",
        "shell": "differs in $VLLM_USE_SOMETHING",
        "switch": "differs in $CUDA_LAUNCH_BLOCKING",
        "code": "vllm has changed since",
    }
    assert why.get(change, "") in said(result)
    assert "stopping the kept server of p" in said(result)
    assert (result.ret, len(project.boots), project.latest.kept, project.survivors) == (0, 2, False, [])


@pytest.mark.parametrize("change", ["link", "lora"])
def test_a_repointed_link_or_an_edited_lora_gets_a_fresh_boot(project, up, change):
    write_files(project.path, dict.fromkeys(["old/adapter_model.bin", "new/adapter_model.bin"], ""))
    link = project.path / "current"
    link.symlink_to("old")
    project.preset(server={"lora-modules": ["mine=current"]})
    up()
    if change == "link":
        link.unlink()
        link.symlink_to("new")
    else:
        (link / "adapter_model.bin").write_text("trained further")
    assert "the kept server is not used" in said(project.run(*SPEED))
    assert not project.latest.kept


def test_a_killed_up_takes_its_booting_server_with_it(project, up):
    with project.start("pytest_vllmbench.cli", "up", "p", "--set=env.SCRIPT_BOOT=hang") as command:
        eventually(lambda: project.boots)
        command.kill()
    eventually(lambda: not project.survivors, 15)


def test_down_waits_for_the_run_that_uses_the_server(project, up):
    project.suite(
        "import os, time\n"
        "def test_speed(vllm_bench):\n"
        "    open('started', 'w').close()\n"
        "    while not os.path.exists('go on'):\n"
        "        time.sleep(0.02)\n"
        "    vllm_bench.throughput(prompts=['Tell a story.'])\n"
    )
    up()
    with project.start("pytest", "suites", "--preset=p") as run:
        eventually((project.path / "started").exists)
        with project.start("pytest_vllmbench.cli", "down") as down:
            first = down.stdout.readline()
            (project.path / "go on").touch()
            assert (first.startswith("waiting for the kept server"), down.wait()) == (True, 0)
        assert run.wait() == 0
    assert project.survivors == []


def test_the_files_that_a_setup_names_are_watched(tmp_path):
    files = [
        "kv-cache-patch/hook.py",
        "drafter/model.safetensors",
        "moe/E=8.json",
        "result.json",
        "test_it.py",
    ]
    write_files(tmp_path, dict.fromkeys(files, ""))
    preset = Preset(
        server={"speculative-config": {"model": "drafter"}},
        launch={"image": "i", "volumes": ["./moe:/configs"]},
    )
    watched = watched_paths(preset, {"PYTHONPATH": "."}, tmp_path)
    for name in files:
        started = time.time()
        time.sleep(0.02)  # the kernel's clock for files is coarse
        (tmp_path / name).touch()
        assert edited_since(watched, started, tmp_path) == (str(tmp_path / name) if "/" in name else None)
        time.sleep(0.02)


def test_it_holds_its_lock_until_it_is_idle(project, up, tmp_path):
    up("--idle=3s")
    assert "preset p" in (tmp_path / "locks" / "cpu.holder").read_text()
    eventually(lambda: not Kept.all_in(project.store.kept))
    assert project.survivors == []


def test_a_killed_keeper_leaves_nothing_and_a_failed_boot_says_why(project, up, tmp_path):
    up()
    os.kill(int((tmp_path / "locks" / "cpu.holder").read_text().rpartition(" ")[2][:-1]), signal.SIGKILL)
    eventually(lambda: not project.survivors)
    assert (project.run(*SPEED).ret, project.latest.kept) == (0, False)
    result = project.cli("up", "p", "--set=env.SCRIPT_BOOT=crash")
    assert (result.ret, "exited with status 1 while booting" in said(result)) == (2, True)
