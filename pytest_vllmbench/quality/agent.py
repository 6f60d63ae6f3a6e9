"""An agent's session: many tools, and turns that each need the result of an earlier one.

Each turn is sent streamed and whole on a warm cache, and a cold question follows. A turn that goes wrong is
asked again cold. If two turns are right cold and wrong warm, the cache is at fault.
"""

import json
import secrets
from collections.abc import Iterator
from functools import partial
from typing import Any

from ..client.session import Session
from ..presets.schema import Collapse
from ..records.findings import Code, Flaw
from ..records.raw import Message, Prompt, ToolCall
from ..records.verdicts import Grade
from ..workloads import prose
from ..workloads.toolbox import object_schema
from . import cases
from .canaries import canary_questions
from .cases import Graded

_TEXT = {"type": "string"}
_TOOLS: dict[str, tuple[str, dict[str, Any]]] = {
    "find_customer": ("Find a customer by name. Gives the customer's id.", {"name": _TEXT}),
    "list_orders": ("List the orders of a customer.", {"customer_id": _TEXT}),
    "get_order": ("Get the details of an order, with its parcel's id.", {"order_id": _TEXT}),
    "track_parcel": ("Find where a parcel is now.", {"parcel_id": _TEXT}),
    "cancel_order": ("Cancel an order.", {"order_id": _TEXT}),
    "refund": ("Refund part of an order.", {"order_id": _TEXT, "cents": {"type": "integer"}}),
    "change_address": ("Change a customer's address.", {"customer_id": _TEXT, "address": _TEXT}),
    "search_products": ("Search the catalogue.", {"query": _TEXT}),
    "check_stock": ("Count the stock of a product.", {"product_id": _TEXT}),
    "send_letter": ("Write to a customer.", {"customer_id": _TEXT, "text": _TEXT}),
    "open_ticket": ("Open a ticket for the support desk.", {"summary": _TEXT}),
    "opening_hours": ("Get the opening hours of a shop.", {"city": _TEXT}),
}
_SCHEMAS = {name: object_schema(**arguments) for name, (_, arguments) in _TOOLS.items()}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": purpose, "parameters": _SCHEMAS[name]}}
    for name, (purpose, _) in _TOOLS.items()
]
_SYSTEM = (
    "You work at a shop's help desk. Do what is asked with exactly one tool call, and never guess an id."
)
# What the user says, the right call, and its result.
_TURNS = [
    (
        "Find the customer Harbour Bakery.",
        "find_customer",
        {"name": "Harbour Bakery"},
        {"customer_id": "C-4821"},
    ),
    ("List the orders of that customer.", "list_orders", {"customer_id": "C-4821"}, {"orders": ["O-77310"]}),
    (
        "Get the details of that order.",
        "get_order",
        {"order_id": "O-77310"},
        {"parcel_id": "P-90562", "cents": 4200},
    ),
    ("Where is its parcel now?", "track_parcel", {"parcel_id": "P-90562"}, {"place": "depot"}),
]


def prompts(padding: str = "") -> list[Prompt]:
    """Each turn has the right calls before it, so that one miss does not spoil the rest."""
    messages: list[Message] = [{"role": "system", "content": _SYSTEM + padding}]
    found = []
    for number, (said, tool, arguments, result) in enumerate(_TURNS):
        messages = [*messages, {"role": "user", "content": said}]
        found.append(Prompt(messages))
        call_id = f"call{number:05}"  # Mistral's tokenizer wants nine letters and digits
        call = {
            "id": call_id,
            "type": "function",
            "function": {"name": tool, "arguments": json.dumps(arguments)},
        }
        messages = [
            *messages,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": json.dumps(result)},
            {"role": "assistant", "content": "Done."},
        ]
    return found


def _is_right(calls: list[ToolCall], tool: str, arguments: dict[str, str]) -> bool:
    return len(calls) == 1 and calls[0].name == tool and cases.json_in(calls[0].arguments) == arguments


def _turn(
    session: Session,
    prompt: Prompt,
    turn: int,
    streamed: bool,
    salt: str | None,
    budget: int,
    settings: Collapse,
) -> Graded:
    _, tool, arguments, _ = _TURNS[turn]
    request = session.request(prompt, budget, salt=salt, tools=TOOLS, tool_choice="auto")
    reply = session.ask([request])[0] if streamed else session.ask_whole(request)
    wanted = f"{tool}({json.dumps(arguments)})"
    return cases.grade(
        request, reply, settings, wanted, partial(_is_right, reply.tool_calls, tool, arguments)
    )


def _padding(session: Session) -> str:
    """The tools alone fill small blocks. A hybrid model's need more before anything comes from the cache."""
    words = min(
        int(2.5 * (session.description.block or 0)) - 800, (session.context_limit or 1 << 20) // 2 - 1500
    )
    return (
        "\n\nNotes from earlier days, which you can ignore: " + " ".join(prose.words("agent", words))
        if words > 0
        else ""
    )


def play(session: Session, budget: int, settings: Collapse) -> tuple[dict[str, Graded], list[Flaw]]:
    session.require_room(1500 + budget)
    turns, salt, before = prompts(_padding(session)), secrets.token_hex(12), session.scrape()
    ask = partial(_turn, session, budget=budget, settings=settings)
    plan = {
        f"turn {at + 1}{', streamed' * streamed}": (turns[at], at, streamed)
        for at in range(len(turns))
        for streamed in (False, True)
    }
    graded = {name: ask(*step, salt) for name, step in plan.items()}
    hits = session.cache_hits([found.reply for found in graded.values()], before)
    # A weak model misses cold as well. One that is right cold, and wrong warm, has a broken cache.
    missed = [name for name, found in graded.items() if found.grade is Grade.MISSED]
    only_warm = [name for name in missed if hits != 0 and ask(*plan[name], None).grade is Grade.OK]
    (graded["cold canary"],) = cases.ask(session, canary_questions(["copy"])[:1], budget, settings).values()
    return graded, list(_flaws(graded, only_warm, hits, session.greedy))


def _flaws(
    graded: dict[str, Graded], only_warm: list[str], hits: float | None, greedy: bool
) -> Iterator[Flaw]:
    # One turn may flip by luck, both streamed and not; when sampling, any may.
    if greedy and len({name.partition(",")[0] for name in only_warm}) > 1:
        yield (
            Code.WARM_CACHE,
            f"right cold; wrong on a warm cache in {'; '.join(only_warm)}: {graded[only_warm[0]].story}",
        )
    if hits == 0:
        yield Code.CACHE_MISS, "nothing came from the cache, so the session was not warm"
