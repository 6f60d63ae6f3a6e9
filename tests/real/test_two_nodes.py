"""A real vLLM whose tensors are split over two nodes, both of which are this machine."""

import sys

import pytest
import yaml
from huggingface_hub import snapshot_download
from support import USERS_ENV, said, write_files

from pytest_vllmbench.records.store import Store

pytestmark = [pytest.mark.real, pytest.mark.nightly]
SPLIT = {
    "extends": ["smollm2-cpu"],
    "model": "distilbert/distilgpt2",  # its twelve heads can be split in two
    "expect": None,
    "launch": {"nodes": ["second"]},
    "server": {
        "tensor-parallel-size": 2,
        "distributed-executor-backend": "mp",
        **dict.fromkeys(["speculative-config", "revision", "tokenizer-revision", "max-model-len"]),
    },
    "env": {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"},
    "timeouts": {"boot": 300},
}


def test_it_serves_right_answers_from_two_nodes(pytester, monkeypatch, cli, sshd):
    monkeypatch.setenv("HOME", USERS_ENV["HOME"])
    snapshot_download(
        SPLIT["model"], allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns=["*/*"]
    )
    cli("init")
    hosts = {"second": {"ssh": sshd, "python": sys.executable}}
    files = {"hosts.yaml": yaml.safe_dump(hosts), "split.yaml": yaml.safe_dump(SPLIT)}
    write_files(pytester.path / "suites" / "presets", files)
    result = pytester.runpytest_subprocess("suites/", "--preset=split", "-k", "realistic or test_audit")
    assert result.ret == 0, said(result)
    identity = Store(pytester.path / ".vllmbench").load("latest").presets[0].identity
    assert identity["node.second.version"].startswith("0.32.0")
