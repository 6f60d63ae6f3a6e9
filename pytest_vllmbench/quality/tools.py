"""Tool calls, streamed and not: the right names, and arguments that fit the schema."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from ..client.session import Session
from ..presets.schema import Collapse
from ..records.findings import Code, Flaw
from ..records.raw import Prompt, ToolCall
from ..records.verdicts import Grade
from ..workloads.toolbox import CASES, PARALLEL, SCHEMAS, TOOLS, Wanted
from .cases import Graded, grade, json_in, matches_schema

STREAMED = ", streamed"
_CALL_TAG = re.compile(r"<\|?tool_call\|?>|\[TOOL_CALLS\]|<\|python_tag\|>")
_OTHER_CALL = re.compile(r"(?s)<function=(\w+)>.*</function>|(\w+)(?:\[ARGS\])?\{.*\}$|\[(\w+)\(.*\)\]$")


def _fits(call: ToolCall, name: str, values: Mapping[str, Any]) -> bool:
    try:
        arguments = json.loads(call.arguments)
    except ValueError:
        return False
    if call.name != name or not matches_schema(arguments, SCHEMAS[name]):
        return False
    # "Lisbon, Portugal" is Lisbon.
    return all(
        str(arguments[key]).lower().split(",")[0] == str(value).lower() for key, value in values.items()
    )


def calls_are_right(calls: Sequence[ToolCall], wanted: Wanted) -> bool:
    return len(calls) == len(wanted) and all(any(_fits(call, *one) for call in calls) for one in wanted)


def grade_tools(session: Session, budget: int, settings: Collapse, parallel: bool) -> dict[str, Graded]:
    graded = {}
    for name, (text, wanted) in CASES.items():
        if name == PARALLEL and not parallel:
            continue
        whole, streamed = (
            session.request(Prompt.of(text), budget, tools=TOOLS, tool_choice="auto") for _ in range(2)
        )
        words = " and ".join(f"{tool}({json.dumps(values)})" for tool, values in wanted)
        for case, reply in {
            name: session.ask_whole(whole),
            name + STREAMED: session.ask([streamed])[0],
        }.items():
            graded[case] = grade(
                whole, reply, settings, words, partial(calls_are_right, reply.tool_calls, wanted)
            )
    return graded


def _holds_a_whole_call(text: str) -> bool:
    """After a tag, or as all of the text: a tag that is a special token never reaches us."""
    rest = text[tag.end() :].strip() if (tag := _CALL_TAG.search(text)) else text.strip()
    found = json_in(rest) if rest.startswith(("{", "[")) else None
    call = found[0] if isinstance(found, list) and found else found
    if isinstance(call, dict) and call.keys() & {"arguments", "parameters"}:
        return str(call.get("name")) in SCHEMAS
    return bool((other := _OTHER_CALL.match(rest)) and next(filter(None, other.groups())) in SCHEMAS)


def parser_flaws(graded: Mapping[str, Graded], greedy: bool) -> Iterator[Flaw]:
    """Misses that no weakness of the model explains."""
    missed = {name: found for name, found in graded.items() if found.grade is Grade.MISSED}
    if unparsed := [
        n for n, g in missed.items() if not g.reply.tool_calls and _holds_a_whole_call(g.reply.text)
    ]:
        why = "the model made a call, and it came as text; does tool-call-parser fit this model?"
        yield Code.TOOL_PARSER, f"{why} In {unparsed[0]}: {missed[unparsed[0]].story}"
    for wrong, right in ((STREAMED, ""), ("", STREAMED)):
        one_way = [n for n in CASES if n + wrong in missed and graded[n + right].grade is Grade.OK]
        if greedy and len(one_way) > 1:  # one may flip at a near tie
            how = "streamed" if wrong else "not streamed"
            yield Code.TOOL_PARSER, f"calls are wrong only when {how}: {missed[one_way[0] + wrong].story}"
