"""Our requests and our family layers, before vLLM's own validators."""

import json
import os
import subprocess

import pytest
from support import ROOT, TESTS, USERS_ENV, journal_entries, said
from vllm_flags import unpack_release

from pytest_vllmbench.presets.library import Library
from pytest_vllmbench.servers.environment import ensure_environment

pytestmark = [pytest.mark.real, pytest.mark.nightly]
LIBRARY = Library(ROOT / "suites" / "presets")
OWN_TRAFFIC = """
def test_own(vllm_bench):
    row = {"prompt": "Weather in Oslo?", "system": "Be brief.", "tools": [{"name": "f", "parameters": {"type": "object"}}]}
    vllm_bench.throughput(prompts=[row], images=["8x8"], sampling={"temperature": 0.7, "top_k": 5, "seed": -1})
"""
PARSE = """
import json, sys
from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.config.speculative import SpeculativeMethod
from pydantic import TypeAdapter
for argv in json.load(sys.stdin):
    parsed = make_arg_parser(FlexibleArgumentParser()).parse_args(["m", *argv])
    validate_parsed_serve_args(parsed)
    ToolParserManager.get_tool_parser(parsed.tool_call_parser)
    parsed.reasoning_parser and ReasoningParserManager.get_reasoning_parser(parsed.reasoning_parser)
    parsed.speculative_config and TypeAdapter(SpeculativeMethod).validate_python(parsed.speculative_config["method"])
    print("accepted")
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


@pytest.mark.parametrize("release", ["0.11.0", "0.32.0", "0.35.0"])
def test_every_body_that_we_send_is_valid(project, in_vllm, release, tmp_path, monkeypatch):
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
    refused = {"model": "m", "messages": [], "chat_template_kwargs": {}, "skip_special_tokens": False}
    monkeypatch.setenv("HOME", USERS_ENV["HOME"])  # pip's settings and cache
    env = {}
    if release != "0.32.0":  # the makers' files run on the CPU build's own dependencies
        unpack_release(release, tmp_path / "source")
        env["PYTHONPATH"] = str(tmp_path / "source")
    given = [*bodies.values(), ["chat/completions", refused, True]]
    version, complaints = json.loads(in_vllm([TESTS / "real" / "validate_bodies.py"], given, **env)[-1])
    assert version.startswith(release)
    control = "skip_special_tokens=False" if release == "0.11.0" else "chat_template"
    unsalted = ["embeddings ignores cache_salt", "rerank ignores cache_salt"] * (release == "0.11.0")
    assert [line.partition(" is not supported for Mistral")[0] for line in complaints] == [
        f"chat/completions: {control}",
        *unsalted,
    ]


def test_vllm_accepts_each_family_s_flags(in_vllm):
    layers = [LIBRARY.load(f"families/{path.stem}") for path in (LIBRARY.folder / "families").iterdir()]
    assert all("has not been run on a GPU" in layer.notes for layer in layers)
    assert in_vllm(["-c", PARSE], [layer.arguments for layer in layers]).count("accepted") == 4
