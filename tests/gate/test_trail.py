from pytest_vllmbench.gate.trail import image_trail
from pytest_vllmbench.records.results import HistoryEntry, Machine, PresetResult
from pytest_vllmbench.records.verdicts import Verdict


def night(day, digest, verdict, settings="s"):
    return HistoryEntry(
        2, "", f"2026-01-0{day}", "p", "box", Verdict(verdict), {}, {"image.digest": digest}, settings
    )


def trail(*history):
    identity = {"image": "vllm:nightly", "image.digest": "e"}
    return image_trail(
        history, PresetResult("p", Machine("box"), Verdict.REGRESSION, "", "s", identity), None
    )


def test_the_last_good_and_the_first_bad_digest():
    nights = [
        night(1, "a", "regression"),
        night(2, "b", "pass"),
        night(3, "x", "pass", "other"),
        night(4, "c", "regression"),
        night(5, "d", "regression"),
    ]
    assert trail(*nights) == [
        "vllm:nightly has moved: the last good digest is b (2026-01-02), and the first bad one is c (2026-01-04)"
    ]
    assert trail(*nights[:2])[0].endswith("the first bad one is e (this run)")


def test_an_image_that_has_passed_is_not_blamed():
    assert trail(night(1, "a", "pass"), night(2, "e", "pass")) == trail() == []
