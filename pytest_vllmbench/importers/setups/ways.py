"""One draft from all the ways through a script. What they do not agree on is unknown."""

import re
from collections.abc import Callable, Sequence

from ...presets.flags import flatten, merge, nest
from .. import marks
from ..shell.exploring import parting_question
from ..shell.journey import Journey, Start
from .draft import Draft, path_of

MOST_NAMED = 3


def _doubt(question: str) -> str:
    if re.search(r"\$\{?[1-9]", question):
        return marks.unknown(f"`{question[:30]}`; give the script's arguments after --")
    return marks.unknown(f"`{question[:45]}`, which only its host can answer")


def take_ways(draft: Draft, journeys: Sequence[Journey], take: Callable[[Draft, Start], None]) -> None:
    distinct = {repr((journey.starts[0], journey.puzzles)): journey for journey in reversed(journeys)}
    drafts = []
    for journey in reversed(distinct.values()):
        take(own := draft.copy(), journey.starts[0])
        drafts.append((journey, own))
    (first_way, first), *others = drafts
    data, agreed = first.data, flatten(first.data)
    for journey, own in others:
        values, question = flatten(own.data), parting_question(first_way, journey)
        for key in (key for key in [*agreed, *values] if agreed.get(key) != values.get(key)):
            if (agreed.get(key) == {} or values.get(key) == {}) and "." not in key:
                continue
            doubt = _doubt(question)
            is_plain = key in ("model", "launch.image") or key.startswith(("server.", "env."))
            if not is_plain:
                draft.cannot_know(f"{key} depends on {marks.reasons(doubt)[0]}")
            elif not marks.reasons(str(flatten(data).get(key, ""))):
                data = merge(data, nest(path_of(key), doubt))
    draft.data, draft.folder = data, first.folder
    for journey, own in drafts:
        for what in [*own.unsettled, *journey.puzzles]:
            draft.cannot_know(what)
        for what in own.unknown:
            draft.note(what)
    if any(start.words != way.starts[0].words for way in journeys for start in way.starts):
        draft.cannot_know("the script starts several servers, and this is the first")


def note_others(draft: Draft, commands: Sequence[str]) -> None:
    if listed := list(dict.fromkeys(commands)):
        more = f" and {len(listed) - MOST_NAMED} more" if len(listed) > MOST_NAMED else ""
        named = ", ".join(f"`{marks.shown(command)[:60]}`" for command in listed[:MOST_NAMED])
        draft.note(f"{named}{more} would run before the server, and will not; add to `before` what it needs")
