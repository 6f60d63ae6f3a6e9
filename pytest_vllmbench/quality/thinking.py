"""One request with thinking on: the reasoning parser must keep the thoughts and their tags out of the answer."""

import re

from ..client.session import Session
from ..errors import NotApplicable
from ..records.findings import Code, Flaw
from ..records.raw import Prompt, Reply

QUESTION = Prompt.of("What is 12 + 30? Think briefly, and then answer with the number.")
_TAG = re.compile(
    r"</?(\w+:)?think(ing)?>|\[/?THINK\]|◁/?think▷|<\|?(channel|message|start|end)\|>|<\|channel>|<\|\w*THINKING\|>"
)


def ask(session: Session, budget: int, has_parser: bool) -> tuple[Reply, list[Flaw]]:
    """`has_parser` is False where the server's flags cannot be seen; then only its reasoning shows that it has one."""
    session.require_chat()
    if not session.description.side_routes:
        raise NotApplicable("a hosted endpoint's thinking cannot be turned on from here")
    budget = min(budget, (session.context_limit or 2 * budget) // 2)
    (reply,) = session.ask([session.with_thinking(True).request(QUESTION, budget)])
    if not (has_parser or reply.reasoning):
        raise NotApplicable("it gave no reasoning, so it seems to have no reasoning parser")
    if tag := _TAG.search(reply.text):
        around = reply.text[max(0, tag.start() - 60) : tag.end() + 40]
        return reply, [
            (Code.LEAKED_REASONING, f"the content holds {tag[0]}, despite the reasoning parser: {around!r}")
        ]
    if not reply.text and reply.finish_reason == "length":
        raise NotApplicable(f"it was still thinking after {budget} tokens; raise sampling.max_tokens")
    if not reply.text.strip():
        raise NotApplicable("all of its answer came as reasoning; does reasoning-parser fit this model?")
    return reply, []
