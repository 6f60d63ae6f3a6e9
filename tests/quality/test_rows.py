"""The wrong row of a batch is named by its place in the order of sending."""

from math import log

import pytest

from pytest_vllmbench.quality.decoded import Decoded, Place
from pytest_vllmbench.quality.rows import worst_row
from pytest_vllmbench.records.raw import Reply

RIGHT = {1: log(0.9), 2: log(0.1)}
WRONG = {1: log(0.6), 2: log(0.4)}
TOKENS = 16


def decoded(rating):
    return Decoded([7], Reply(sent=0, ended=1, token_ids=[1] * TOKENS, ratings=[rating] * TOKENS))


@pytest.mark.parametrize("number", [1, 200, 256])
def test_the_wrong_row_is_counted_from_one(number):
    texts = [decoded(WRONG if row == number else RIGHT) for row in range(1, 257)]
    places = [Place(text, at, RIGHT) for text in texts for at in range(TOKENS)]
    found = worst_row(texts, places)
    assert found.number == number
    assert found.kl == pytest.approx(0.6 * log(0.6 / 0.9) + 0.4 * log(0.4 / 0.1))
    assert found.others == pytest.approx(0)
