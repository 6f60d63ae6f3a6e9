import shutil

import pytest
from msgspec.structs import replace
from support import DATA

from pytest_vllmbench.records.results import FORMAT
from pytest_vllmbench.records.store import Store


@pytest.fixture
def store(pytester):
    """A project that holds a real vLLM run which regressed, with its history and an experiment."""
    pytester.makeini("[pytest]")
    found = Store(pytester.path / ".vllmbench")
    found.save(replace(found.load(str(DATA / "format-1")), format=FORMAT))
    shutil.copy(DATA / "format-1" / "history.jsonl", found.folder)
    shutil.copy(DATA / "format-1" / "experiments.jsonl", pytester.mkdir("baselines"))
    return found
