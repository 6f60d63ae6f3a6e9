import json
import random

import pytest
from support import DATA

from pytest_vllmbench.presets.schema import Collapse
from pytest_vllmbench.quality.collapse import collapse
from pytest_vllmbench.workloads import prose

LABELLED = [json.loads(line) for line in (DATA / "collapse.jsonl").read_text().split("\n")[:-1]]


@pytest.mark.parametrize("row", LABELLED, ids=[f"{row['source']}-{at}" for at, row in enumerate(LABELLED)])
def test_the_model_labelled_set(row):
    assert bool(collapse(row["text"], row["prompt"], forced=row["forced"])) == row["collapsed"]


def test_any_endless_loop_after_any_prose_is_found_and_prose_alone_never_is():
    rng = random.Random(3)
    for seed in range(200):
        text = " ".join(prose.sentences(str(seed), rng.randint(1, 40)))
        unit = " " + " ".join(prose.words(f"unit {seed}", 60)[: rng.randint(1, 50)])
        assert collapse(text) is None
        assert collapse(text + (unit * 14)[: -rng.randint(1, len(unit))])


def test_a_preset_can_tune_it():
    text = "Status: " + "ok, fine. " * 10
    assert collapse(text)
    assert not collapse(text, settings=Collapse(short_repeats=20))
    assert not collapse(text, settings=Collapse(allow=["re:ok, \\w+\\. "]))
    assert not collapse(text, settings=Collapse(enabled=False))
