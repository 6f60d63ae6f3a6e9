import os
import sys

import pytest
from standins.builds import Index, write_checkout

SPEED = """
def test_speed(vllm_bench):
    vllm_bench.throughput(prompts=["Tell a story."])
"""


@pytest.fixture
def pypi(tmp_path, monkeypatch):
    """The only index that pip is set up to use."""
    index = Index(tmp_path / "pypi")
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_INDEX_URL", index.url)
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("VLLMBENCH_CACHE", str(tmp_path / "cache"))
    return index


@pytest.fixture
def lab(project, pypi):
    """A project with one timed test."""
    project.suite(SPEED)
    return project


@pytest.fixture
def from_source(lab, tmp_path):
    """Gives the keys of a preset that runs a checkout, which is the `src` beside the project."""
    source = write_checkout(tmp_path / "src")
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve"]
    return {"launch": {"command": command}, "env": {"PYTHONPATH": str(source)}}
