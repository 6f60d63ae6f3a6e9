"""Finding a collapse among replies, with the server's own prefill to settle what the text alone does not."""

from collections.abc import Iterable
from contextlib import suppress

from ..client.session import Session
from ..errors import NotApplicable
from ..presets.schema import Collapse
from ..records.raw import Reply, Request
from ..workloads.divergence import top
from .cases import sign_in
from .collapse import natural_part
from .runaway import SALAD_WINDOW, Sign
from .scorer import Scorer, require_ratings

MOST_SCORINGS = 2  # for one measurement
RATED_TOKENS = 64
UNLIKELY_SHARE = 0.75  # of tokens outside the top five; healthy sampling at temperature 1 stays far under it


class CollapseCheck:
    """Checks the replies of one measurement."""

    def __init__(self, session: Session, scorer: Scorer, settings: Collapse) -> None:
        self._session, self._scorer, self._settings = session, scorer, settings
        self._scorings = 0

    def first_in(self, pairs: Iterable[tuple[Request, Reply]]) -> str | None:
        for request, reply in pairs:
            if (sign := sign_in(request, reply, self._settings)) is None:
                continue
            where = f"after a prompt of {reply.prompt_tokens} tokens"
            if sign.is_proof:
                return f"{sign.reason}, {where}"
            if self._settings.rescore and self._scorings < MOST_SCORINGS:
                self._scorings += 1
                with suppress(NotApplicable):
                    if (share := self._unlikely_share(request, reply, sign)) > UNLIKELY_SHARE:
                        return f"{sign.reason}, {where}; its own prefill finds {share:.0%} of it unlikely"
        return None

    def _unlikely_share(self, request: Request, reply: Reply, sign: Sign) -> float:
        session, prompt = self._session, request.prompt
        require_ratings(session)
        context = session.tokenize(prompt.messages if "messages" in request.body else prompt.text)
        # The first token may be one that the tokenizer puts before any text.
        ids = session.tokenize(natural_part(reply.generated)[: sign.start + SALAD_WINDOW] or " ")[1:]
        context, tokens = context + ids[:-RATED_TOKENS], ids[-RATED_TOKENS:]
        session.require_room(len(context) + len(tokens) + 1)
        if len(tokens) < RATED_TOKENS // 4:
            raise NotApplicable("too few tokens to tell by")
        ratings = self._scorer.rate(context, tokens)
        return sum(tokens[place] not in top(rating) for place, rating in ratings.items()) / len(ratings)
