import hashlib
import json
import random

import pytest
from support import DATA, shared

from pytest_vllmbench import InvalidMeasurement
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


LIST = " ".join(
    f"{start}{end}"
    for start in ["re", "un", "de", "pre", "mis", "over", "out", "sub", "inter"]
    for end in (
        [
            "form",
            "view",
            "tract",
            "serve",
            "script",
            "press",
            "play",
            "place",
            "mark",
            "load",
            "cast",
            "claim",
            "count",
            "cover",
        ]
    )
)
TRIES = "".join(f"Then try x = {n} and y = {90 - n}, but this does not work. " for n in range(40))
SALAD = "Theгород 所以 kettleשלום ofمدينة 바다 riverแม่น้ำ int学 सागरthe 灯 _idмост"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (", ".join(f"{word} " * 4 for word in LIST.split()[:12]), "again and again"),
        (SALAD, "token salad"),
        (LIST, "no punctuation"),
        (TRIES, "with other numbers"),
        ("So" + "(];" * 99 + "^ ~)" * 99, ""),
    ],
    ids=["stutter", "salad", "word list", "drifting numbers", "symbols"],
)
def test_a_runaway_is_a_collapse_unless_the_prompt_is_like_it(text, reason):
    assert reason in collapse(text, "Solve it.")
    assert collapse(text[:-1] + "x", text) is None


@pytest.mark.parametrize(
    ("text", "prompt"),
    [
        *((f"Title\n{mark * 70}{end}", "") for mark in "–―%＝★" for end in ("", "\nText.")),
        ("| a " * 20 + "|\n" + "|---" * 20 + "|\n" + ("|   " * 20 + "|\n") * 12 + "Fill it in.", ""),
        ("| a " * 20 + "|\n" + "|---" * 20 + "|\n" + ("|   " * 20 + "|\n") * 12, ""),
        ("English: hello\nRussian: привет\nArabic: مرحبا\nChinese: 你好\nHebrew: שלום\nThai: สวัสดี", ""),
        ("「привет」はロシア語で、안녕は韓国語、helloは英語です。Δxは5μmです。", ""),
        (
            "แม่น้ำเจ้าพระยาเป็นแม่น้ำสายสำคัญ "
            + " ".join("".join(random.Random(n).sample("กขคงจนมยรลวสอา", 9)) for n in range(99)),
            "",
        ),
        ("".join(random.Random(1).choices("ACGT", k=900)), ""),
        ("".join(hashlib.sha256(bytes(n)).hexdigest() for n in range(20)), ""),
        (" ".join(map(str, range(900))), ""),
        ("".join(f"| {n} | the square of it is | {n * n} |\n" for n in range(99)), ""),
        ("```sql\n" + "".join(f"INSERT INTO users VALUES ({n}, 'user {n}');\n" for n in range(99)), ""),
        ("[\n" + "".join(f'  {{"id": {n}, "text": "this is item number {n}"}},\n' for n in range(99)), ""),
        ("".join(f"The square of {n} is {n * n}.\n" for n in range(99)), "List the squares from 1 to 200."),
        (TRIES + "So there is no solution.", ""),
        (LIST, "Give 200 verbs, separated by spaces."),
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_rules_tables_data_and_languages_are_let_be(text, prompt):
    assert collapse(text, prompt) is None


def test_a_doubt_is_settled_by_the_servers_own_prefill(bench):
    doubtful = " ".join(LIST.split()[:55])
    assert collapse(doubtful) is None
    with pytest.raises(InvalidMeasurement, match="its own prefill finds 100% of it unlikely"):
        bench(says=doubtful).outputs(output_tokens=60)
    assert bench(says=doubtful, believes=True).outputs(output_tokens=60).findings == []
    unasked = {"quality": {"collapse": {"rescore": False}}}
    assert bench(None, unasked, says=doubtful).outputs(output_tokens=60).findings == []


def test_real_answers_of_large_models():
    """The third whose hash divides by three was kept out of the tuning."""

    def flagged(name):
        texts = [
            json.loads(line)["text"] for line in shared(f"gpu/{name}.jsonl").read_text().split("\n")[:-1]
        ]
        kept_out = [
            t for t in texts if int(hashlib.sha256(t.encode(errors="replace")).hexdigest(), 16) % 3 == 0
        ]
        return [sum(bool(collapse(text)) for text in part) / len(part) for part in (texts, kept_out)]

    assert flagged("healthy") == [0, 0]
    assert min(flagged("broken")) >= 0.85
