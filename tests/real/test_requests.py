"""Our requests and our family layers, before vLLM's own validators."""

import json
import os
import subprocess

import pytest
from support import ROOT, TESTS, USERS_ENV, journal_entries, said
from vllm_flags import CLAIMED, unpack_release

from pytest_vllmbench.presets.flags import to_argv
from pytest_vllmbench.presets.library import Library
from pytest_vllmbench.servers.environment import ensure_environment

pytestmark = [pytest.mark.real, pytest.mark.nightly]
LIBRARY = Library(ROOT / "suites" / "presets")
OWN_TRAFFIC = """
def test_own(vllm_bench):
    row = {"prompt": "Weather in Oslo?", "system": "Be brief.", "tools": [{"name": "f", "parameters": {"type": "object"}}]}
    vllm_bench.throughput(prompts=[row], images=["8x8"], sampling={"temperature": 0.7, "top_k": 5, "seed": -1})
"""


@pytest.fixture
def in_vllm(monkeypatch):
    def run(arguments, given, **env):
        monkeypatch.setenv("HOME", USERS_ENV["HOME"])
        python = ensure_environment(LIBRARY.load("smollm2-cpu").launch, print) / "bin" / "python"
        done = subprocess.run(
            [python, *arguments],
            input=json.dumps(given),
            capture_output=True,
            text=True,
            env=os.environ | env,
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout.splitlines()

    return run


@pytest.fixture(scope="module", params=CLAIMED)
def release(request, tmp_path_factory):
    """Gives a release's number, and the variables with which its files run on the CPU build's dependencies."""
    folder = tmp_path_factory.mktemp("source")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", USERS_ENV["HOME"])  # pip's settings and cache
        unpack_release(request.param, folder)
    return request.param, {"PYTHONPATH": f"{folder}:{ROOT / 'tools'}"}


def test_every_body_that_we_send_is_valid_and_leaves_no_default_to_the_server(project, in_vllm, release):
    release, env = release
    project.use_shipped_suites()
    project.suite(OWN_TRAFFIC, "test_own.py")
    bodies = {}
    for kind in ({}, {"template": "mistral"}, {"task": "embed"}, {"task": "rerank"}):
        project.journal.unlink(missing_ok=True)
        flags = {"enable-auto-tool-choice": True, "reasoning-parser": "qwen3"}
        project.preset(script=kind | {"version": release}, server=flags, workload={"turns": [2]})
        assert (result := project.run()).ret == 0, said(result)
        for entry in journal_entries(project.journal, "body")[4:]:  # the first ones find out what it refuses
            route, body = entry["path"].removeprefix("/v1/"), entry["body"]
            shape = (
                route,
                *sorted(body),
                len(str(body.get("messages"))),
                body.get("temperature"),
                *kind.values(),
            )
            bodies[shape] = [route, body, "template" in kind]
    assert {route for route, _, _ in bodies.values()} == {
        "chat/completions",
        "completions",
        "embeddings",
        "rerank",
    }
    chat = next(body for route, body, _ in bodies.values() if route == "chat/completions")
    refused = chat | {"chat_template_kwargs": {}, "skip_special_tokens": False}
    given = [*bodies.values(), ["chat/completions", refused, True]]
    version, complaints = json.loads(in_vllm([TESTS / "real" / "validate_bodies.py"], given, **env)[-1])
    assert version.startswith(release)
    control = "skip_special_tokens=False" if release == "0.11.0" else "chat_template"
    unsalted = ["embeddings ignores cache_salt", "rerank ignores cache_salt"] * (release == "0.11.0")
    assert [line.partition(" is not supported for Mistral")[0] for line in complaints] == [
        f"chat/completions: {control}",
        *unsalted,
    ]


def test_vllm_accepts_the_flags_of_each_shipped_preset(in_vllm, release):
    _, env = release
    names = [LIBRARY.name_of(path) for path in sorted(LIBRARY.folder.rglob("*.yaml"))]
    given = {name: to_argv(LIBRARY.load(name).server) for name in names} | {"control": ["--no-such-flag"]}
    refused = json.loads(in_vllm([TESTS / "real" / "validate_flags.py"], given, **env)[-1])
    assert refused.keys() == {"control"}, refused


def test_a_release_lacks_only_those_fields_of_features_that_it_is_not_blamed_for(project, in_vllm, release):
    release, env = release
    project.suite("def test_features(vllm_bench):\n    vllm_bench.features()\n")
    flags = {"enable-auto-tool-choice": True, "reasoning-parser": "qwen3"}
    project.preset(server=flags, script={"template": "has_switch", "thinking": "reasoning", "sees": True})
    assert (result := project.run()).ret == 0, said(result)
    sent = [
        (entry["path"].removeprefix("/v1/"), entry["featuring"])
        for entry in journal_entries(project.journal, "featuring")
    ]
    given = [[route, body, False] for route, body in sent if route.endswith("completions")]
    _, complaints = json.loads(in_vllm([TESTS / "real" / "validate_bodies.py"], given, **env)[-1])
    lacking = ["chat/completions ignores thinking_token_budget", "completions ignores bad_words"]
    assert complaints == (lacking if release == "0.11.0" else [])
