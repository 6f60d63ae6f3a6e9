"""`launch.patches` and `ab --patch`."""

import sys

import pytest
from standins.builds import COMMENT, SLOWER, STEPS, diff, git, sources
from standins.engines import boxed_launch
from support import eventually, said, write_files

from pytest_vllmbench import Preset
from pytest_vllmbench.presets.flags import merge
from pytest_vllmbench.presets.patches import read_patches


def with_patches(lab, keys, name="p", **patches):
    write_files(lab.path, {f"{file}.patch": text for file, text in patches.items()})
    lab.preset(name, **merge(keys, {"launch": {"patches": [f"{file}.patch" for file in patches]}}))


def speed(lab):
    return round(next(lab.latest.measurements()).metrics["decode_tps"].value, -1)


@pytest.fixture(params=["environment", "checkout", "docker", "podman"])
def keys(request, lab, pypi, from_source, tmp_path):
    """The keys of each kind of preset that can be patched."""
    if request.param == "environment":
        pypi.add("1.0")
        return {"launch": {"requirements": ["vllm==1.0"]}}
    if request.param == "checkout":
        return from_source
    request.getfixturevalue("use_engine")(request.param)
    launch = boxed_launch(lab, tmp_path / "src") | {"entrypoint": from_source["launch"]["command"]}
    return {"launch": launch, "env": from_source["env"], "hardware": {"gpus": 0}}


def test_a_patch_reaches_its_own_preset_and_nothing_else(lab, keys, tmp_path):
    lab.preset(**keys)
    assert lab.run("--vllmbench-update").ret == 0
    with_patches(lab, keys, slower=SLOWER)
    result = lab.run()
    assert (result.ret, lab.latest.verdict, speed(lab)) == (1, "regression", 250)
    result.stdout.fnmatch_lines(["Likely cause: the one change to the setup, patch slower.patch (*): added*"])
    lab.preset(**keys)
    assert (lab.run().ret, speed(lab), lab.latest.changes) == (0, 500, [])
    assert git(tmp_path / "src", "status", "--porcelain") == ""


def test_a_kill_leaves_the_checkout_as_it_was(lab, from_source, tmp_path):
    with_patches(lab, from_source, slower=SLOWER)
    with lab.start("pytest", "suites", "--preset=p", "--vllmbench-set=env.SCRIPT_BOOT=hang") as run:
        eventually(lambda: lab.boots)
        assert git(tmp_path / "src", "status", "--porcelain") == ""
        run.kill()
    eventually(lambda: not lab.survivors)
    assert git(tmp_path / "src", "status", "--porcelain") == ""


def test_a_new_file_of_data_is_found_beside_a_modules_real_path(lab, from_source):
    with_patches(lab, from_source, tuned=diff("vllm/worker/configs/tuned.json", "0.001\n"))
    assert (lab.run().ret, speed(lab), lab.latest.servers[0].idle_patches) == (0, 1000, [])


@pytest.mark.skipif(sys.version_info < (3, 11), reason="an older Python always looks there first")
def test_a_checkout_that_is_the_working_folder_is_patched(lab, from_source):
    write_files(lab.path, sources())
    with_patches(lab, {"launch": from_source["launch"]}, slower=SLOWER)
    assert (lab.run().ret, speed(lab)) == (0, 250)


def test_a_slow_patch_is_a_regression_and_then_known_under_any_name(lab, from_source):
    lab.preset(**from_source)
    mail = "From 1234 Mon Sep 17\nSubject: [PATCH] Try it\n\n- a list\n---\n a | 1 +\n\n"
    renamed = f"{mail}{SLOWER}-- \n2.39.5\n".replace("\n", "\r\n")
    write_files(lab.path, {"slower.patch": SLOWER, "again.diff": renamed, "other.patch": COMMENT})
    assert lab.cli("ab", "p", "--patch", "slower.patch", "--max-boots=4").ret == 12
    assert "already failed on this stack" in said(lab.cli("ab", "p", "--patch=again.diff", "--dry-run"))
    write_files(lab.path, {"slower.patch": COMMENT})
    assert "already failed" not in said(lab.cli("ab", "p", "--patch=slower.patch", "--dry-run"))


def test_a_comment_is_no_win_and_a_module_that_never_loads_was_not_tried(lab, from_source):
    lab.preset(**from_source)
    write_files(
        lab.path,
        {
            "comment.patch": COMMENT,
            "idle.patch": diff("vllm/unused.py", "ANSWER = 2\n") + diff("vllm/README.md", "Why.\n"),
        },
    )
    assert lab.cli("ab", "p", "--patch", "comment.patch", "--max-boots=8").ret == 10
    before = len(lab.boots)
    result = lab.cli("ab", "p", "--patch", "idle.patch")
    assert (result.ret, len(lab.boots) - before) == (11, 2)
    assert "never loaded what idle.patch changes" in said(result)
    result = lab.run("--vllmbench-set=launch.patches=[comment.patch, idle.patch]")
    result.stdout.fnmatch_lines(
        ["Note: the server never loaded vllm/unused.py, so that part of idle.patch *"]
    )
    assert "comment.patch had no effect" not in said(result)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (diff(STEPS, "A = 1\n", "B = 2\n"), f"does not apply to vLLM (patch failed: {STEPS}:1)"),
        (diff(STEPS, sources()[STEPS], sources(seconds=9)[STEPS]), "is already in vLLM"),
        (diff("vllm/unused.py", "ANSWER = 1\n", old=None).replace("@@", "@"), "is not a patch"),
        (
            SLOWER + diff("csrc/attention.cu", "// faster\n"),
            "touches csrc/attention.cu, which must be compiled",
        ),
        (diff("tests/test_it.py", "pass\n"), "changes tests/test_it.py, and nothing under vllm/"),
        (diff("vllm/../escaped.py", "pass\n"), "nothing under vllm/"),
        (SLOWER.replace("SECONDS ", "SECONDS\xa0"), "it has no-break or trailing spaces"),
        ("<html>Not found</html>", "is not a patch"),
    ],
)
def test_a_patch_that_cannot_be_tried_is_refused_before_any_boot(lab, from_source, text, why):
    lab.preset(**from_source)
    write_files(lab.path, {"bad.patch": text})
    result = lab.cli("ab", "p", "--patch", "bad.patch")
    assert (result.ret, "launch.patches: bad.patch: " in said(result), why in said(result)) == (2, True, True)
    result = lab.run("--vllmbench-set=launch.patches=[bad.patch]")
    assert (result.ret, why in said(result), lab.boots) == (1, True, [])


def test_a_patch_is_not_taken_for_the_same_edit_of_a_twin_function(lab, from_source, tmp_path):
    def twins(first, second):
        body = "def {}():\n    a = 1\n    b = 2\n    c = 3\n    x = {}\n    d = 4\n    e = 5\n    f = 6\n"
        write_files(source, {"vllm/unused.py": body.format("one", first) + body.format("two", second)})
        return git(source, "diff") + "\n"

    source = tmp_path / "src"
    twins(0, 0)
    git(source, "commit", "-qam", "Twins")
    with_patches(lab, from_source, second=twins(0, 1), first=twins(1, 0))
    both = read_patches(Preset(launch={"patches": ["first.patch", "second.patch"]}), lab.path)
    assert both[0].key != both[1].key
    assert "first.patch: is already in" in said(lab.run("--vllmbench-set=launch.patches=[first.patch]"))


def test_a_run_whose_patch_was_edited_since_is_not_accepted(lab, from_source):
    lab.preset(**from_source)
    assert lab.run("--vllmbench-update").ret == 0
    with_patches(lab, from_source, mine=COMMENT)
    assert lab.run().ret == 0
    write_files(lab.path, {"mine.patch": SLOWER})
    assert "its patches are no longer those of that run" in said(lab.cli("accept"))


def test_the_tests_and_docs_of_a_pull_request_are_left_out(lab, from_source):
    with_patches(lab, from_source, request=diff("tests/test_it.py", "new\n", "old\n") + SLOWER)
    assert (lab.run().ret, speed(lab)) == (0, 250)


def test_a_launcher_that_drops_the_patched_copy_fails_the_boot(lab, from_source, tmp_path):
    start = f'PYTHONPATH={tmp_path}/src exec {" ".join(from_source["launch"]["command"])} "$@"'
    write_files(lab.path, {"bin/start": f"#!/bin/sh\n{start}\n"})
    (lab.path / "bin/start").chmod(0o755)
    env = from_source["env"] | {"PATH": f"{lab.path}/bin:/usr/bin:/bin"}
    with_patches(lab, {"launch": {"command": ["bin/start"]}, "env": env}, slower=SLOWER)
    result = lab.run()
    assert (result.ret, "did not import the patched copy" in said(result)) == (1, True)


def test_bisect_takes_each_patch_as_one_setting(lab, from_source):
    lab.preset(**from_source)
    harmless = diff("vllm/entrypoints/__init__.py", "# Another comment.\n")
    with_patches(lab, from_source, "bad", first=COMMENT, second=SLOWER, third=harmless)
    assert lab.cli("bisect", "p", "bad").outlines[-1] == "culprit: launch.patches+=second.patch"


def test_a_rendered_command_does_not_drop_the_patches_in_silence(lab, from_source, cli):
    with_patches(lab, from_source, slower=SLOWER)
    assert "a command cannot carry them" in cli("preset", "render", "p", "--as=command")[1]
    assert cli("preset", "render", "p", "--as=command", "--set=launch.patches=null")[0] == 0


def test_why_names_the_patch_and_attaches_it_without_its_secret(lab, from_source):
    lab.preset(**from_source)
    assert lab.run("--vllmbench-update").ret == 0
    with_patches(
        lab, from_source, note=COMMENT, slower=SLOWER.replace("0.004", "0.004  # HF_TOKEN=abcdef123456")
    )
    assert lab.run().ret == 1
    assert lab.cli("why").outlines[-1].startswith("cause: the patch slower.patch;")
    attached = next(lab.store.folder.glob("experiments/*/upstream/*-slower.patch")).read_text()
    assert ("SECONDS = 0.004" in attached, "abcdef123456" in attached) == (True, False)


def test_an_attached_server_takes_no_patch(tmp_path):
    preset = Preset(launch={"url": "http://127.0.0.1:1/v1", "patches": ["a.patch"]})
    with pytest.raises(Exception, match="would never reach a server that others start"):
        read_patches(preset, tmp_path)
