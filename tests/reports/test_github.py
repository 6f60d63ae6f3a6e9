"""The action's own steps, run in a scratch repository with a runner's variables."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml
from support import ROOT, program

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())


def git(*args):
    subprocess.run(["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *args], check=True)


@pytest.fixture
def github(cleanup):
    """The part of GitHub's API that comments use. Gives its URL, and the comments."""
    comments = []

    class Api(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.headers["authorization"] == "Bearer job-token" else 401)
            self.end_headers()
            self.wfile.write(json.dumps(comments).encode())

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
def job(project, cli, github, tmp_path):
    """Runs the action's shell steps. Gives whether they passed, what they printed, and the job summary."""
    (tmp_path / "event.json").write_text('{"pull_request": {"number": 7}}')
    runner = {
        "CI": "true",
        "GITHUB_ACTIONS": "true",
        "GITHUB_ACTION_PATH": str(project.path / ".github" / "actions" / "vllmbench"),
        "GITHUB_API_URL": github[0],
        "GITHUB_EVENT_PATH": str(tmp_path / "event.json"),
        "GITHUB_REPOSITORY": "lab/tuning",
        "GITHUB_STEP_SUMMARY": str(tmp_path / "summary.md"),
        "RUNNER_TEMP": str(tmp_path),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }

    def run(base="main", **given):
        inputs = {name: spec.get("default") for name, spec in ACTION["inputs"].items()} | given
        context = {f"${{{{ inputs.{name} }}}}": value for name, value in inputs.items()}
        context["${{ github.token }}"] = "job-token"
        (tmp_path / "summary.md").write_text("")
        done = [
            subprocess.run(
                ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]],
                env=os.environ
                | runner
                | {"GITHUB_BASE_REF": base}
                | {n: context[v] for n, v in step["env"].items()},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for step in ACTION["runs"]["steps"]
            if "run" in step
        ]
        output = "".join(step.stdout for step in done)
        return not any(step.returncode for step in done), output, (tmp_path / "summary.md").read_text()

    return run


def test_pass_regression_and_an_edited_baseline(project, job, github, tmp_path):
    assert job(base="", preset="p", mode="record", boots="1")[0]
    git("init", "-qb", "main")
    git("add", "baselines")
    git("commit", "-qm", "Record")
    git("clone", "-q", "--bare", ".", tmp_path / "origin")
    git("remote", "add", "origin", tmp_path / "origin")

    passed, output, summary = job(preset="p", comment="true")
    assert passed, output
    assert summary.startswith("## ✅ p: pass")
    assert {"report.html", "junit.xml", "result.json"} <= set(os.listdir(project.store.folder))

    project.preset(script={"tpot": 0.004})
    passed, output, summary = job(preset="p", comment="true")
    assert not passed
    assert (
        "\n::error file=suites/test_suite.py,title=p%3A test_suite.py%3A%3Atest_speed::regression" in output
    )
    assert (
        summary.index("p: regression")
        < summary.index("| speed | decode_tps |")
        < summary.rindex("SCRIPT_TPOT")
    )
    (comment,) = github[1]
    assert "p: regression" in comment["body"]

    project.record()
    git("commit", "-qam", "Edit the baseline")
    assert project.run().ret == 0
    assert job(preset="p")[2].startswith("## ❌ p: regression")


def test_an_input_is_never_run(project, job):
    passed, output, _ = job(base="", preset="$(touch ran); touch ran")
    assert (passed, "unknown preset" in output, (project.path / "ran").exists()) == (False, True, False)
    assert not any("${{" in step.get("run", "") for step in ACTION["runs"]["steps"])


def test_actionlint_passes_on_what_init_writes_and_on_our_own_workflow(pytester, cli):
    git("init", "-q")
    cli("init", "--github")
    workflows = [*Path(".github/workflows").iterdir(), *(ROOT / ".github" / "workflows").iterdir()]
    assert len(workflows) == 4
    subprocess.run([program("actionlint"), *workflows], check=True)
