"""The action's own steps, run in a scratch repository with a runner's variables."""

import json
import os
import re
import subprocess
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from zipfile import ZipFile

import pytest
import yaml
from support import ROOT, SUITE, program, write_files

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
EVENTS = [
    {"event": "labeled", "label": {"name": "accept-baseline"}, "actor": {"login": "first-adder"}},
    {"event": "unlabeled", "label": {"name": "accept-baseline"}, "actor": {"login": "remover"}},
    {"event": "labeled", "label": {"name": "accept-baseline"}, "actor": {"login": "last-adder"}},
    {"event": "labeled", "label": {"name": "speed"}, "actor": {"login": "other-adder"}},
]
PULLS = {
    "/repos/lab/tuning/pulls/7": {"number": 7, "labels": [{"name": "accept-baseline"}]},
    "/repos/lab/tuning/pulls/8": {"number": 8, "labels": []},
}
GATE = yaml.safe_load((ROOT / "examples/workflows/gate.yml").read_text())


def git(*args):
    subprocess.run(["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *args], check=True)


@pytest.fixture
def github(cleanup):
    """The part of GitHub's API that comments and labels use. Gives its URL, and the comments."""
    comments = []

    class Api(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.headers["authorization"] == "Bearer job-token" else 401)
            self.end_headers()
            answer = PULLS.get(self.path, EVENTS if "/issues/7/events" in self.path else comments)
            self.wfile.write(json.dumps(answer).encode())

        def do_POST(self):
            sent = json.loads(self.rfile.read(int(self.headers["content-length"])))
            if self.path == "/repos/lab/tuning/issues/7/comments":
                comments.append({"id": len(comments), "user": {"type": "Bot"}, **sent})
            else:
                comments[int(self.path.removeprefix("/repos/lab/tuning/issues/comments/"))].update(sent)
            self.do_GET()

        do_PATCH = do_POST

    server = cleanup.enter_context(HTTPServer(("127.0.0.1", 0), Api))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    cleanup.callback(server.shutdown)
    return f"http://127.0.0.1:{server.server_port}", comments


@pytest.fixture
def job(project, github, tmp_path):
    """Runs the action's shell steps as a runner would. Gives whether they passed, what they printed, and the summary."""
    files = {
        name: tmp_path / name
        for name in ("GITHUB_EVENT_PATH", "GITHUB_STEP_SUMMARY", "GITHUB_OUTPUT", "GITHUB_PATH")
    }
    (tmp_path / "pipx").mkdir()
    (tmp_path / "pipx" / "vllmbench").symlink_to(Path(sys.executable).with_name("vllmbench"))
    runner = {name: str(path) for name, path in files.items()} | {
        "CI": "true",
        "GITHUB_ACTIONS": "true",
        "GITHUB_ACTION_PATH": str(project.path / ".github" / "actions" / "vllmbench"),
        "GITHUB_API_URL": github[0],
        "GITHUB_REPOSITORY": "lab/tuning",
        "RUNNER_TEMP": str(tmp_path),
        "PATH": f"{tmp_path / 'pipx'}:/usr/bin:/bin",  # as after pipx, there is no pytest
    }

    def run(base="main", labels=(), token="job-token", queued=None, **given):
        event = {"pull_request": {"number": 7, "labels": [{"name": name} for name in labels]}}
        files["GITHUB_EVENT_PATH"].write_text(json.dumps({"merge_group": queued} if queued else event))
        files["GITHUB_STEP_SUMMARY"].write_text("")
        inputs = {name: spec.get("default") for name, spec in ACTION["inputs"].items()} | given
        context = run.context = {f"inputs.{name}": value for name, value in inputs.items()} | {
            "github.token": token
        }
        context |= {f"github.event.merge_group.{key}": value for key, value in (queued or {}).items()}
        passed, output = True, ""
        for step in (step for step in ACTION["runs"]["steps"] if "run" in step):
            condition = step.get("if", "")
            tests = re.findall(r"([\w.-]+) ([=!])= '(\w*)'", condition)
            if (passed or "cancelled()" in condition) and all(
                (context.get(n, "") == v) == (op == "=") for n, op, v in tests
            ):
                files["GITHUB_OUTPUT"].write_text("")
                done = subprocess.run(
                    ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]],
                    env=os.environ
                    | runner
                    | {"GITHUB_BASE_REF": base}
                    | {n: context.get(v[4:-3], "") for n, v in step["env"].items()},
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    text=True,
                )
                passed, output = passed and not done.returncode, output + done.stdout
                outputs = (line.split("=", 1) for line in files["GITHUB_OUTPUT"].read_text().splitlines())
                context |= {f"steps.{step.get('id')}.outputs.{name}": value for name, value in outputs}
        assert not files["GITHUB_PATH"].exists()
        print(output)
        return passed, output, files["GITHUB_STEP_SUMMARY"].read_text()

    return run


@pytest.fixture
def branch(project, job, tmp_path):
    """A repository whose main branch has a baseline in `gated/`, on a new branch."""
    project.record("-o", "vllmbench_baselines=gated", version=7)
    git("init", "-qb", "main")
    git("add", "gated", "suites/presets", "suites/test_suite.py")
    git("commit", "-qm", "Record")
    git("clone", "-q", "--bare", ".", tmp_path / "origin")
    git("remote", "add", "origin", tmp_path / "origin")
    git("switch", "-qc", "change")
    return partial(job, preset="p", baselines="gated")


def test_the_action_records_with_its_settings(project, job):
    given = {"mode": "record", "boots": "1", "baselines": "gated", "set": "env.SCRIPT_VERSION=7\n"}
    assert job(base="", preset="p", **given)[0]
    assert "SCRIPT_VERSION" in (project.path / "gated/box/p.json").read_text()


def test_one_pull_request_takes_a_change_from_red_to_green(project, branch, job, github):
    project.preset(script={"tpot": 0.004})
    git("commit", "-qam", "Trade speed for something")
    passed, output, summary = branch(comment="true")
    first_artifact = job.context["steps.scope.outputs.artifact"]
    assert (passed, "have a maintainer add the label accept-baseline" in summary) == (False, True)
    assert (
        "\n::error file=suites/test_suite.py,title=p%3A test_suite.py%3A%3Atest_speed::regression" in output
    )
    assert (
        summary.index("p: regression")
        < summary.index("| speed | decode_tps |")
        < summary.rindex("SCRIPT_TPOT")
    )
    assert {"report.html", "junit.xml", "result.json"} <= set(os.listdir(project.store.folder))

    assert branch(base="", mode="accept")[0]
    git("add", "gated")
    git("commit", "-qm", "Accept the loss")
    passed, _, summary = branch(labels=["speed"])
    assert (passed, summary.startswith("## ❌ p: regression")) == (False, True)
    assert "Against its own baseline: pass." in summary

    passed, _, summary = branch(labels=["accept-baseline"], comment="true")
    assert (passed, summary.startswith("## ✅ p: pass")) == (True, True)
    assert (
        "accept-baseline; last-adder added it.\n\nAgainst the base branch's baseline: regression." in summary
    )
    (comment,) = github[1]
    assert "p: pass" in comment["body"]
    assert job.context["steps.scope.outputs.artifact"] != first_artifact


def test_a_change_of_docs_takes_no_gpu(project, branch):
    names = ["README.md", "notes/x.md", "suites/README.md"]
    write_files(project.path, dict.fromkeys(names, "A typo."))
    git("add", *names)
    git("commit", "-qm", "Mend a typo")
    passed, _, summary = branch()
    assert (passed, summary.startswith("Nothing was measured"), len(project.boots)) == (True, True, 1)


def test_markdown_among_the_tests_may_be_a_prompt_and_is_measured(project, branch, job):
    write_files(project.path, {"suites/prompts/long.md": "Sum this up."})
    git("add", "suites/prompts")
    git("commit", "-qm", "Change a prompt")
    assert branch(mode="changes")[0]
    assert job.context["steps.scope.outputs.relevant"] == "true"


def test_the_merge_queue_judges_a_pull_request_as_its_own_run_did(project, branch):
    def queued(number, **given):
        base = subprocess.check_output(["git", "rev-parse", "main"], text=True).strip()
        group = {"base_sha": base, "head_ref": f"refs/heads/gh-readonly-queue/main/pr-{number}-{base}"}
        return branch(base="", queued=group, comment="true", **given)

    write_files(project.path, {"notes/x.md": "A thought."})
    git("add", "notes")
    git("commit", "-qm", "Take a note")
    assert queued(8)[2].startswith("Nothing was measured")
    project.preset(gate={"tolerance": "99%"})
    git("commit", "-qam", "Ask for less")
    passed, _, summary = queued(8)
    assert (passed, "needs the label accept-baseline" in summary) == (False, True)
    passed, _, summary = queued(7)
    assert (passed, "last-adder added it" in summary) == (True, True)
    passed, output, _ = queued(7, token="has no rights")
    assert (passed, "::warning::the labels" in output) == (False, True)


def test_the_workflow_runs_in_the_merge_queue_and_only_our_label_cancels_it():
    assert "merge_group" in GATE[True]  # YAML reads the key `on` so
    assert "github.event_name == 'merge_group' ||" in GATE["jobs"]["gate"]["if"]
    assert GATE["concurrency"]["cancel-in-progress"] == (
        "${{ !github.event.label || github.event.label.name == 'accept-baseline' }}"
    )


def test_a_lower_baseline_alone_needs_the_label(project, branch):
    project.live(tpot=0.0034)
    project.record("-o", "vllmbench_baselines=gated")
    git("commit", "-qam", "Record again")
    project.live(tpot=0.002)
    passed, _, summary = branch()
    assert (passed, "better" in summary, "needs the label accept-baseline" in summary) == (False, False, True)
    assert summary.split("\n\n")[1].startswith("this lowers the baseline: ")
    passed, output, summary = branch(labels=["accept-baseline"], comment="true", token="has no rights")
    assert (passed, "::warning::the comment was not posted" in output) == (True, True)
    assert ("this lowers the baseline: " in summary, "who added it is not known" in summary) == (True, True)


@pytest.mark.parametrize(
    ("keys", "marker", "line"),
    [
        ({"gate": {"tolerance": "99%"}}, "", "gate.tolerance: 0.03 -> 0.99"),
        (
            {},
            '@pytest.mark.vllm_gate(tolerance="99%")\n',
            "adds pytest.mark.vllm_gate(tolerance='99%') on test_speed",
        ),
    ],
    ids=["preset", "marker"],
)
def test_a_looser_rule_needs_the_label(project, branch, keys, marker, line):
    project.preset(script={"tpot": 0.0036}, **keys)
    project.suite(SUITE.replace("def test_speed", marker + "def test_speed"))
    git("commit", "-qam", "Ask for less")
    passed, output, summary = branch()
    assert (passed, line in output) == (False, True)
    assert summary.split("\n\n")[1].startswith("this changes a rule: ")
    passed, output, _ = branch(labels=["accept-baseline"])
    assert (passed, line in output, "last-adder added it" in output) == (True, True, True)


def test_a_rerun_keeps_the_baselines_of_its_merge_commit(project, branch, job):
    def commit(name):
        write_files(project.path, {name: "new"})
        git("add", name)
        git("commit", "-qm", name)

    commit("patch.py")
    git("switch", "-q", "--detach", "main")
    then = Path(".git/HEAD").read_text().strip()
    git("merge", "-q", "--no-ff", "change", "-m", "Merge")
    git("branch", "merged")
    git("switch", "-q", "main")
    commit("gated/box/newer.json")
    git("push", "-q", "origin", "main")
    git("switch", "-q", "merged")
    assert branch(mode="changes")[0]
    assert (job.context["steps.scope.outputs.base"], job.context["steps.scope.outputs.relevant"]) == (
        then,
        "true",
    )


def test_the_tests_own_requirements_are_installed_apart(project, job, tmp_path):
    """Two small wheels stand in for this plugin and for what the tests import."""
    source = "def main():\n    import needed, shutil\n    print('python3 is', shutil.which('python3'))\n"
    for name, extra in [
        ("needed", {}),
        ("plugin", {"entry_points.txt": "[console_scripts]\nvllmbench = plugin:main\n"}),
    ]:
        info = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
            "RECORD": "",
        }
        with ZipFile(tmp_path / f"{name}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", source)
            for file, content in (info | extra).items():
                wheel.writestr(f"{name}-1.dist-info/{file}", content)
    (tmp_path / "pipx" / "python3").symlink_to(Path(sys.executable).resolve())
    write_files(project.path, {"tests.txt": tmp_path / "needed-1-py3-none-any.whl"})
    passed, output, _ = job(
        base="", preset="p", install=str(tmp_path / "plugin-1-py3-none-any.whl"), requirements="tests.txt"
    )
    assert (passed, f"python3 is {tmp_path}/pipx/python3" in output) == (True, True)


@pytest.mark.parametrize(
    ("relevant", "gate", "status"),
    [
        ("false", "skipped", 0),
        ("true", "success", 0),
        ("true", "skipped", 1),
        ("true", "failure", 1),
        ("", "skipped", 1),
    ],
)
def test_the_required_check_always_reports(relevant, gate, status):
    verdict = GATE["jobs"]["verdict"]
    done = subprocess.run(
        ["bash", "-ec", verdict["steps"][0]["run"]], env=os.environ | {"RELEVANT": relevant, "GATE": gate}
    )
    assert (verdict["if"], done.returncode) == ("always()", status)


def test_an_input_is_never_run(project, job):
    passed, output, _ = job(base="", preset="$(touch ran); touch ran")
    assert (passed, "unknown preset" in output, (project.path / "ran").exists()) == (False, True, False)
    assert not any("${{" in step.get("run", "") for step in ACTION["runs"]["steps"])


def test_actionlint_passes_on_what_init_writes_and_on_our_own_workflows(pytester, cli):
    git("init", "-q")
    cli("init", "--github")
    workflows = [*Path(".github/workflows").iterdir(), *(ROOT / ".github" / "workflows").iterdir()]
    assert len(workflows) == 5
    subprocess.run([program("actionlint"), *workflows], check=True)
