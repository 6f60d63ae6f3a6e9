import shutil

import pytest
from support import DATA

from pytest_vllmbench.records.store import Store


@pytest.fixture
def store(pytester):
    """A project that holds a real vLLM run which regressed, with its history and an experiment."""
    pytester.makeini("[pytest]")
    found = Store(pytester.path / ".vllmbench")
    found.save(found.load(str(DATA / "format-1")))
    shutil.copy(DATA / "format-1" / "history.jsonl", found.folder)
    shutil.copy(DATA / "format-1" / "experiments.jsonl", pytester.mkdir("baselines"))
    return found
