"""Images of one plain colour, which any model that sees can name."""

import re

from ...client.images import plain_image, showing
from ...records.raw import Prompt
from .asker import Asker, Broken, Untold, new_salt, together

ASKED = Prompt.of("What is the colour of this image? Answer with one word.")
COLOURS = {"red": (230, 0, 0), "green": (0, 170, 0), "blue": (0, 0, 230)}
_NAMES = re.compile(r"\b(red|green|blue|black|white|gr[ae]y|yellow|orange|pink|purple|brown)\b")


def _named(asker: Asker, colour: str, shade: int, salt: str) -> str:
    """Gives the colour that the model names, or nothing. Each shade is an image that the server has not seen."""
    red, green, blue = COLOURS[colour]
    part = plain_image((red + shade, green + shade, blue + shade))
    answer = asker.chat(showing(ASKED.messages, [part]), 16, cache_salt=salt)
    found: list[str] = _NAMES.findall(answer.text.lower().rpartition("</think>")[2])
    return colour if colour in found else next(iter(found), "")


def images(asker: Asker) -> None:
    salt = new_salt()  # the same for all, so that only the image keeps their caches apart
    alone = {colour: _named(asker, colour, 0, salt) for colour in COLOURS}
    right = [colour for colour, named in alone.items() if named == colour]
    wrong = [f"{colour} {named}" for colour, named in alone.items() if named not in (colour, "")]
    if len(wrong) > 1:
        raise Broken(f"answers on images are wrong: it calls {', and '.join(wrong)}")
    if len(right) < 2:
        raise Untold("the model takes images, and does not name their colours")
    others = {
        "from the cache": [_named(asker, colour, 0, salt) for colour in right],
        "in a batch": together(lambda colour: _named(asker, colour, 8, new_salt()), right * 2),
    }
    for how, names in others.items():
        for colour, named in zip(right * 2, names, strict=False):
            if named not in (colour, ""):
                raise Broken(f"answers on images are wrong only {how}: it calls {colour} {named}")
        if not any(names):
            raise Broken(f"it names the colour of an image alone, and not {how}")
