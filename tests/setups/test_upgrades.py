"""From a run on a new setup to a baseline of that setup."""

import json

from standins.builds import SLOWER
from support import said, write_files


def setups(project, key, name="p"):
    baseline = project.baseline(name)
    return {baseline["stacks"][entry["stack"]].get(key) for entry in baseline["entries"].values()}


def log(project):
    return [
        json.loads(line) for line in (project.path / "baselines/experiments.jsonl").read_text().splitlines()
    ]


def bars(project):
    return {key: entry | {"stack": ""} for key, entry in project.baseline()["entries"].items()}


def test_a_clean_upgrade_is_adopted_and_logged_with_no_boot_and_no_lower_bar(project):
    project.record()
    before = bars(project)
    project.live(version="0.0.2")
    assert (project.run().ret, "make it the baseline's with `vllmbench accept" in project.latest.advice) == (
        0,
        True,
    )
    result = project.cli("accept", "--note", "the new release")
    assert (result.ret, setups(project, "version"), len(project.boots)) == (0, {"0.0.2"}, 2)
    assert (log(project)[0]["note"], log(project)[0]["change"]) == (
        "the new release",
        {"version": ["0.0.1", "0.0.2"]},
    )
    assert bars(project) == before
    assert ("nothing that differs" in said(project.cli("accept")), len(log(project))) == (True, 1)
    assert (project.run().ret, project.latest.changes, project.latest.advice) == (0, [], "Nothing to do.")


def test_an_accepted_gain_brings_the_texts_to_its_setup_too(project):
    project.record()
    project.preset(script={"tpot": 0.0014})
    assert (project.run().ret, project.cli("accept").ret) == (0, 0)
    assert setups(project, "env.SCRIPT_TPOT") == {"0.0014"}


def test_a_change_that_only_some_entries_have_says_so(project):
    project.record()
    project.live(version="0.0.2")
    assert (project.run("-k", "speed").ret, project.cli("accept").ret) == (0, 0)
    assert "version: 0.0.1 -> 0.0.2 (for 2 of 3 tests)" in said(project.run())


def test_what_did_not_run_or_did_not_hold_keeps_its_setup(project):
    project.record()
    project.live(version="0.0.2")
    assert (project.run("-k", "speed").ret, project.cli("accept").ret) == (0, 0)
    assert setups(project, "version") == {"0.0.1", "0.0.2"}
    project.live(version="0.0.3", wrong="needle")
    assert (project.run().ret, project.cli("accept").ret) == (1, 2)
    assert setups(project, "version") == {"0.0.1", "0.0.2"}


def test_one_run_and_one_accept_upgrade_every_preset_that_still_fits(lab, pypi):
    pypi.add("0.11.0")
    pypi.add("0.32.0", seconds=0.00201)
    write_files(
        lab.path,
        {
            "slower.patch": SLOWER,
            "suites/presets/release/ours.yaml": "launch: {requirements: [vllm==0.11.0]}",
        },
    )
    gone = [
        [
            {"SCRIPT_VERSION": "0.32.0", "swap-space": "4"},
            {"boot": "crash", "log": "error: unrecognized arguments: --swap-space"},
        ]
    ]
    common = {"extends": ["release/ours"], "launch": {"command": None}}
    lab.preset("plain", **common)
    lab.preset("flagged", **common, server={"swap-space": 4}, script={"rules": gone})
    lab.preset("patched", **common | {"launch": {"command": None, "patches": ["slower.patch"]}})
    assert lab.run("--vllmbench-update", presets=["plain,flagged,patched"]).ret == 0
    write_files(lab.path, {"suites/presets/release/ours.yaml": "launch: {requirements: [vllm==0.32.0]}"})
    result = lab.run(presets=["all"])
    result.stdout.fnmatch_lines(["plain: pass.*", "flagged: unstable.*", "patched: unstable.*"])
    for news in (
        "server.swap-space: was removed",
        "bad flag: error: unrecognized",
        "slower.patch: does not apply to vLLM 0.32.0",
    ):
        assert news in said(result)
    result = lab.cli("accept", "--note", "0.32")
    assert (result.ret, [entry["preset"] for entry in log(lab)]) == (2, ["plain"])
    assert [setups(lab, "version", name) for name in ("plain", "patched")] == [{"0.32.0"}, {"0.11.0"}]


def test_the_record_that_follows_an_unchecked_run_leaves_its_trial_settings_out(project):
    project.preset(server={"max-num-seqs": 8})
    project.record("--vllmbench-set=server.dtype=half")
    tried = ["server.dtype=half", "server.max-model-len=512", "quality.repeats=2"]
    project.run(*(f"--vllmbench-set={setting}" for setting in tried))
    assert project.latest.verdict == "unchecked"
    assert "`vllmbench record p --boots 5 --set server.dtype=half --prune`" in project.latest.advice
