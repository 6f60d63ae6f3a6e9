"""The gate from end to end, through pytest, on the scripted server."""

import json
from xml.etree import ElementTree

import jsonschema
import pytest
from support import ROOT, SPECULATION, said


def test_the_shipped_suites_record_and_pass(project):
    project.use_shipped_suites()
    (project.path / "own.txt").write_text("Tell a story.\n")
    (project.path / "trace.jsonl").write_text(
        '{"prompt": "a", "timestamp": 0}\n{"prompt": "b", "timestamp": 0.01}\n'
    )
    (project.path / "checks.jsonl").write_text('{"prompt": "Say: a", "exact": "a"}\n')
    workload = {
        "depths": [0, 8192],
        "cached_depths": [256],
        "prompt_files": ["own.txt"],
        "traces": ["trace.jsonl"],
    }
    workload |= {"rates": [500], "arrivals": 6, "turns": [2], "shared_prefixes": [256], "soak_seconds": [0.1]}
    server = SPECULATION | {"enable-auto-tool-choice": True}
    project.preset(server=server, workload=workload, quality={"checks": ["checks.jsonl"]})
    project.record()
    result = project.run("-rs", "-v", "--vllmbench-json=out.json", "--junitxml=junit.xml")
    result.assert_outcomes(passed=28, skipped=1)
    result.stdout.fnmatch_lines(["*needs 8280 tokens of context, and the server's limit is 4096*"])
    result.stdout.fnmatch_lines(
        [
            "test *metric *value *spread *baseline *change *catches *verdict",
            "*decode_tps *[45][09]?* tok/s *±0.?% * [+-]0.?% *pass",
        ]
    )
    assert result.outlines[-2].startswith("Nothing to do.")
    assert (len(project.boots), project.survivors) == (2, [])

    run = json.loads((project.path / "out.json").read_text())
    jsonschema.validate(run, json.loads((ROOT / "docs" / "result.schema.json").read_text()))
    assert "KV cache size" in (project.store.run_folder(run["id"]) / "p" / "server.log").read_text()
    assert any("reply" in line for line in project.store.requests(run["id"], "p"))
    assert [entry.verdict for entry in project.store.history([])] == ["recorded", "pass"]
    properties = {p.get("name"): p.get("value") for p in ElementTree.parse("junit.xml").iter("property")}
    assert float(properties["decode_tps"]) == pytest.approx(500, rel=0.02)
    assert properties["kv_tokens"] == "23296.0"


def test_a_regression_fails_the_test_itself_with_old_new_and_the_change(project):
    project.record()
    result = project.run(tpot=0.008)
    result.assert_outcomes(passed=2, failed=1, errors=0)
    result.stdout.fnmatch_lines(
        ["  speed  decode_tps * tok/s * tok/s  -7[45].?% *", "*SCRIPT_TPOT: unset -> 0.008"]
    )
    speed = project.latest.cases[-1].measurements[0].metrics["decode_tps"]
    assert (project.latest.verdict, len(speed.rounds)) == ("regression", 3)  # a suspect gets more rounds


def test_on_the_real_clock_the_figures_are_the_servers_and_only_a_real_loss_fails(project):
    project.use_exact_clock(False)
    lenient = {"tolerance": 0.25, "metrics": ["decode_tps"], "validity": {"client_behind": "mark"}}
    project.preset(script={"ttft": 0.15, "tpot": 0.02}, gate=lenient, workload={"output_tokens": 16})
    project.record("-k", "speed")
    metrics = project.latest.cases[0].measurements[0].metrics
    assert (40 < metrics["decode_tps"].value < 62, 145 < metrics["ttft_ms"].value < 220) == (True, True)
    assert project.run("-k", "speed").ret == 0
    assert project.run("-k", "speed", tpot=0.04).ret == 1
    assert -0.6 < project.latest.cases[0].measurements[0].comparisons["decode_tps"].change < -0.4


def test_a_changed_output_fails_with_a_diff_under_the_presets_policy(project):
    project.record()
    result = project.run(text="other")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(
        ["*the output changed for 4 *", "*differs at token 1 (a real change)", '    was: " *', '    now: " *']
    )
    assert project.latest.verdict == "changed-output"
    warned = project.run("--vllmbench-set=gate.outputs=warn", text="other")
    assert (warned.ret, "Warning: the output changed" in said(warned)) == (0, True)
    ignored = project.run("--vllmbench-set=gate.outputs=off", text="other")
    assert (ignored.ret, "output changed" in said(ignored)) == (0, False)


def test_text_that_was_never_stable_is_told_from_changed_text(project):
    project.preset(script={"text": "boot"}, gate={"outputs": "fail"})
    assert "4 of 4 prompts are never stable" in said(project.cli("record", "p", "--boots", "2"))
    result = project.run()
    result.stdout.fnmatch_lines(["Failed: outputs: none of the 4 prompts has stable output*"])
    assert (result.ret, "output changed" in said(result)) == (1, False)
    assert "none of the 4 prompts" in said(project.run("--vllmbench-update", text="request"))


def test_a_faster_server_that_collapses_is_invalid_and_is_never_recorded(project):
    project.record()
    before, broken = project.baseline(), {"tpot": 0.002 / 1.12, "collapse_over": 1000}
    for mode in ([], ["--vllmbench-update"]):
        result = project.run(*mode, "-v", **broken)
        result.stdout.fnmatch_lines(["Failed: needle: collapsed: 1024 tokens at 50%: 'B!!!!*"])
        result.stdout.fnmatch_lines(["*decode_tps *5[56]?* tok/s * discarded"])
        assert (result.ret, project.latest.verdict) == (1, "fast-but-invalid")
        assert project.latest.cases[-1].measurements[0].metrics["decode_tps"].value == pytest.approx(
            560, rel=0.02
        )
    project.preset(script=broken)
    assert project.cli("record", "p").ret == 1
    assert project.baseline() == before
    assert project.store.history([])[-1].metrics == {}


def test_a_needle_that_the_baseline_found_is_a_regression_with_no_assert(project):
    project.suite("def test_needle(vllm_bench):\n    vllm_bench.needle(512)")
    project.record()
    project.run(wrong="needle").stdout.fnmatch_lines(
        ["*512 tokens at 50% passed in the baseline, and is now missed*"]
    )


def test_the_drift_score_gates_when_hashes_cannot(project):
    project.suite("def test_drift(vllm_bench):\n    vllm_bench.drift()")
    project.record()
    assert project.run(text="other", lossy=0.02).ret == 0
    assert 0.002 < project.latest.cases[0].measurements[0].metrics["logprob_change"].value < 0.03
    project.run(lossy=1.5).stdout.fnmatch_lines(
        ["*drift: top1_agreement is 0.*", "*drift: logprob_change is *"]
    )


def test_a_run_that_compared_nothing_says_so_and_fails_in_ci(project, monkeypatch):
    result = project.run()
    result.stdout.fnmatch_lines(
        [
            "p: uncompared. 3 tests passed, but nothing was compared with a baseline.",
            "vllmbench record p --boots 5",
        ]
    )
    assert (result.ret, project.latest.verdict) == (0, "uncompared")
    assert project.run("--vllmbench-strict").ret == 1
    monkeypatch.setenv("CI", "true")
    project.run().assert_outcomes(failed=3)


def test_small_losses_add_up_against_the_pinned_baseline(project):
    project.record()
    before = project.baseline_path().read_bytes()
    assert [project.run("-k", "speed", tpot=0.002 * 1.02**step).ret for step in (1, 6)] == [0, 1]
    assert project.baseline_path().read_bytes() == before


def test_a_partial_update_keeps_the_rest_and_says_what_it_lowers(project):
    project.record()
    before = project.baseline()["entries"]
    result = project.run("--vllmbench-update", "-k", "speed", tpot=0.004)
    result.stdout.fnmatch_lines(
        ["*this lowers the baseline: test_suite.py::test_speed decode_tps goes from * to 2[45]?*"]
    )
    after = project.baseline()["entries"]
    assert [key for key in before if before[key] != after[key]] == ["test_suite.py::test_speed"]


def test_five_boots_end_the_provisional_mark_and_another_setup_cannot_be_added(project):
    assert "provisional: 4 of 5 boots" in said(project.cli("record", "p", "--boots", "4"))
    assert "this boot differs from the recorded ones (env.SCRIPT_TPOT" in said(
        project.run("--vllmbench-extend", tpot=0.003)
    )
    assert project.run("--vllmbench-extend").ret == 0
    baseline = project.baseline()
    assert (
        baseline["provisional"],
        len(baseline["entries"]["test_suite.py::test_speed"]["metrics"]["ttft_ms"]),
    ) == (False, 5)


def test_confirm_needs_the_regression_on_a_fresh_boot(project):
    project.record()
    assert project.run("--vllmbench-set=confirm=true", tpot=0.004).ret == 1
    assert len(project.boots) == 3
    # Slow on the first boot alone: the hook takes the marker away before the second.
    (project.path / "slow").touch()
    launcher = f'[ -e slow ] && export SCRIPT_TPOT=0.004; rm -f slow; exec {project.vllm} serve "$@"'
    project.preset(launch={"command": ["sh", "-c", launcher, "--"]}, gate={"confirm": True})
    result = project.run()
    assert (result.ret, project.latest.verdict, len(project.boots)) == (0, "inconclusive", 5)
    assert "a loss on one boot, and not on another under the same load" in said(result)


def test_a_changed_workload_or_machine_is_refused(project):
    project.record()
    project.run("--vllmbench-set=workload.output_tokens=9").stdout.fnmatch_lines(
        ["Failed: *: the workload changed (output_tokens: 24 -> 9)*"]
    )
    project.move_baseline_to_an_h100()
    project.run().stdout.fnmatch_lines(
        ["Failed: *: the baseline is from another machine (gpu: H100 -> unset)*"]
    )


def test_a_preset_can_use_anothers_baseline_and_kv_capacity_is_shown(project):
    project.record()
    project.preset("q", script={"log": "GPU KV cache size: 99,999 tokens"}, gate={"reference": "p"})
    result = project.run(presets=["q"])
    result.stdout.fnmatch_lines(["q: pass.*", "Changed since the baseline: *boot.kv_tokens: 23296 -> 99999"])


def test_speculation_is_held_against_a_reference_without_it(project):
    project.record()
    project.suite("def test_same(vllm_bench):\n    assert vllm_bench.consistency('p').consistency_rate == 1")
    project.preset("q", server=SPECULATION, quality={"reference": "p"})
    assert [project.run(presets=["q"], text=text).ret for text in ("usual", "other")] == [0, 1]


def test_thresholds(project):
    project.preset(expect={"decode_tps": ">= 600", "ttft_ms.p95 @ test_speed": "< 11"})
    result = project.run()
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["Failed: speed: decode_tps is [45][09]?*, and the preset expects >= 600"])
    project.preset(expect={"acceptance_rate": ">= 0.5"})
    result = project.run()
    assert (result.ret, "expect: nothing measured acceptance_rate" in said(result)) == (1, True)


def test_a_marker_sets_the_tolerance_and_strict_fails_a_void_number(project):
    project.suite(
        "import pytest\n@pytest.mark.vllm_gate(tolerance=0.5)\ndef test_a(vllm_bench):\n    vllm_bench.throughput()"
    )
    project.record()
    assert project.run(tpot=0.0025).ret == 0
    assert (project.run(fault="foreign").ret, project.latest.verdict) == (0, "unchecked")
    project.run("--vllmbench-strict", fault="foreign").assert_outcomes(failed=1)


def test_log_rules(project):
    project.suite("def test_log(vllm_bench):\n    assert vllm_bench.boot_log().load_s == 1.5")
    project.preset(log={"forbid": ["does not yet support"], "require": ["re:KV cache size: \\d+"]})
    assert project.run().ret == 0
    result = project.run("--vllmbench-set=log.require=[FLASH_ATTN]", log="DFlash2 does not yet support this")
    result.stdout.fnmatch_lines(
        ["*log.forbid: the log says: DFlash2 does not*", "*log.require: no line has 'FLASH_ATTN'"]
    )


def test_secrets_reach_nothing_that_is_stored_or_shown(project, monkeypatch):
    monkeypatch.setenv("LAB_TOKEN", "s3cr3t-value")
    project.suite(
        "def test_a(vllm_bench):\n    vllm_bench.outputs(['Say: s3cr3t' + '-value in /home/ada/x'])"
    )
    project.preset(server={"api-key": "${LAB_TOKEN}"}, script={"journal": ""})
    result = project.run("--vllmbench-update", "--junitxml=baselines/junit.xml", "-v")
    assert (result.ret, project.cli("report").ret) == (0, 0)
    stored = [
        path.read_bytes()
        for name in ("baselines", ".vllmbench")
        for path in (project.path / name).rglob("*.*")
    ]
    raw = str(list(project.store.requests(project.store.load("latest").id, "p"))).encode()
    for content in (*stored, raw, said(result).encode()):
        assert b"s3cr3t-value" not in content
        assert b"/home/ada" not in content
    assert any(b"'api_key': '[redacted]'" in content for content in stored)


def test_the_servers_text_cannot_drive_the_terminal_or_a_workflow(project):
    project.preset(script={"log": "ValueError: \x1b]0;title\x07 ##[error]x", "boot": "crash"})
    output = project.run().stdout.str()
    assert "\\x1b]0;title\\x07 ## [error]x" in output
    assert "\x1b]0" not in output
