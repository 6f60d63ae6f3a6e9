"""Answers under a schema, a grammar or a forced call, with thinking on and off, alone and in a batch.

Each constraint allows just two answers, so any model must give one of them.

Twelve tries see a fault that strikes one request in three 99% of the time. Thoughts take long, so most are
cut short by a budget. If the server has none, only schemas and forced calls are tried with thinking on. How
a parser streams the calls that a model makes of its own accord is left to `tool_calls()`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...workloads.toolbox import object_schema
from .asker import Answer, Asker, Broken, NotOffered, Untold, together

ENOUGH = 12  # tries; a fault that strikes one in three escapes them less than once in a hundred
FEW = 2
ANSWER_TOKENS = 48
SHORT_THOUGHTS = 16
BUDGET, BUDGET_SLACK = 8, 40  # the words that end the thoughts may be a sentence
THINGS = "grass,a cherry,a frog,blood,a pea,a poppy,moss,a ruby,a lime,a tomato,mint,a brick".split(",")  # noqa: SIM905
COLOURS = ("red", "green")
SCHEMA = object_schema(colour={"type": "string", "enum": list(COLOURS)})
_AS_JSON = tuple(f'{{"colour":"{colour}"}}' for colour in COLOURS)
_THINKING = ("with thinking off", "with thinking on")
_COMPANY = ("alone", "in a batch")
PAINT = {"name": "paint", "description": "Paint a thing.", "parameters": SCHEMA, "strict": True}


class Way(NamedTuple):
    """One combination."""

    thinking: bool
    batch: bool

    def __str__(self) -> str:
        return f"{_THINKING[self.thinking]} {_COMPANY[self.batch]}"


@dataclass(frozen=True)
class Constraint:
    """What a request says to allow only these answers."""

    plural: str
    fields: Mapping[str, Any]
    allowed: tuple[str, ...] = COLOURS
    asked: str = "Is {} red or green? Think very briefly."
    thinks_freely: bool = False  # in a batch, even where a budget could cut its thoughts short

    def said(self, answer: Answer) -> str:
        if "tools" in self.fields and answer.calls:
            return next(iter(answer.calls.values())).arguments
        return answer.text

    def is_obeyed(self, answer: Answer) -> bool | None:
        """Gives None if it ran out of tokens on a right way, or ended inside its thoughts."""
        said = "".join(self.said(answer).split())
        if "tools" in self.fields and answer.is_cut:
            return None  # a parser hands over a call that was cut as text, or with no arguments
        if "tools" in self.fields and said.lower() in self.allowed and answer.calls:
            return answer.has_call_id and next(iter(answer.calls.values())).name == "paint"
        if said in self.allowed:
            return "tools" not in self.fields
        if answer.reasoning and not said:
            return None
        # A named call ends with 'stop' or 'tool_calls', even if it was cut.
        may_be_cut = answer.is_cut or self.said(answer)[-8:].isspace()
        return None if may_be_cut and any(right.startswith(said) for right in self.allowed) else False


JSON_SCHEMA = Constraint(
    "schemas",
    {"response_format": {"type": "json_schema", "json_schema": {"name": "colour", "schema": SCHEMA}}},
    _AS_JSON,
    thinks_freely=True,
)
GRAMMAR = Constraint("grammars", {"structured_outputs": {"grammar": 'root ::= "red" | "green"'}})
REGEX = Constraint("regexes", {"structured_outputs": {"regex": "(red|green)"}})
CHOICE = Constraint("choices", {"structured_outputs": {"choice": list(COLOURS)}})
FORCED_CALL = Constraint(
    "forced calls",
    {
        "tools": [{"type": "function", "function": PAINT}],
        "tool_choice": {"type": "function", "function": {"name": "paint"}},
    },
    _AS_JSON,
    # Some parsers apply no grammar, and leave the call to the model.
    asked="Use the tool to paint {} in its own colour, red or green. Think very briefly.",
)


class _Trial:
    """The answers to one constraint, by the way that they were asked for."""

    def __init__(self, asker: Asker, constraint: Constraint) -> None:
        self._asker, self._constraint = asker, constraint
        self.answers: dict[Way, list[Answer]] = {}

    def fill(self, way: Way, count: int) -> None:
        """Sends requests until this way has so many answers. Every other one is streamed."""
        constraint, answers = self._constraint, self.answers.setdefault(way, [])
        fields = dict(constraint.fields)
        if way.thinking and self._asker.found.get("budget") and not (way.batch and constraint.thinks_freely):
            fields["thinking_token_budget"] = SHORT_THOUGHTS

        def send(number: int) -> Answer:
            asked = constraint.asked.format(THINGS[number])
            return self._asker.chat(asked, ANSWER_TOKENS, way.thinking, stream=number % 2 == 1, **fields)

        numbers = range(len(answers), count)
        try:
            answers += together(send, numbers) if way.batch else map(send, numbers)
        except NotOffered as refusal:
            if any(self.answers.values()):
                raise Broken(f"{constraint.plural} are taken, and then refused {way}: {refusal}") from None
            raise

    def that_are(self, obeyed: bool) -> list[tuple[Way, Answer]]:
        pairs = ((way, answer) for way, answers in self.answers.items() for answer in answers)
        return [(way, answer) for way, answer in pairs if self._constraint.is_obeyed(answer) is obeyed]

    def require_content(self) -> None:
        """Raises if answers end with none. A model may stop inside its thoughts, but not often."""
        for way, answers in self.answers.items():
            lost = [one for one in answers if not (one.is_cut or self._constraint.said(one).strip())]
            if len(lost) >= ENOUGH / 3:
                where = f"{way}, {len(lost)} times in {len(answers)}"
                raise Broken(
                    f"{self._constraint.plural} give no content {where}, after {lost[0].reasoning[-80:]!r}"
                )

    def story(self) -> str:
        wrong, right = self.that_are(False), self.that_are(True)
        only = []
        for axis, words in enumerate((_THINKING, _COMPANY)):
            sides = {way[axis] for way, _ in wrong}
            if len(sides) == 1 and sum(way[axis] not in sides for way, _ in right) >= ENOUGH:
                only.append(words[sides.pop()])
        struck = {way for way, _ in wrong}
        tries = len(wrong) + sum(way in struck for way, _ in right)
        where = f" only {' and '.join(only)}" if only else ""
        example = self._constraint.said(wrong[0][1])[:120]
        return f"{self._constraint.plural} break{where}, {len(wrong)} times in {tries}, as with {example!r}"


def _first_tries(asker: Asker, constraint: Constraint) -> dict[Way, int]:
    """Gives the tries for each way. Thoughts cost the most, so without a budget for them there are fewer."""
    tries: dict[Way, int] = {}
    if asker.description.thinks != "always":
        tries |= {Way(False, False): FEW, Way(False, True): ENOUGH}
    if asker.description.thinks == "never":
        return tries
    if asker.found.get("budget"):
        return tries | {Way(True, False): 1, Way(True, True): ENOUGH}
    if constraint is JSON_SCHEMA:
        return tries | {Way(True, True): ENOUGH}
    return tries | {Way(True, True): 8} if constraint is FORCED_CALL or not tries else tries


def constrained(constraint: Constraint, asker: Asker) -> str:
    """Raises if an answer breaks the constraint. Gives what it could not see."""
    if constraint is FORCED_CALL and asker.description.tools is False:
        raise NotOffered("the server has no tool parser")
    trial, tries = _Trial(asker, constraint), _first_tries(asker, constraint)
    for way, count in tries.items():
        trial.fill(way, count)
    if trial.that_are(False):
        for way in tries:  # so that the message can tell the ways apart
            trial.fill(Way(way.thinking, False), ENOUGH)
        raise Broken(trial.story())
    trial.require_content()
    right = [way.thinking for way, _ in trial.that_are(True)]
    without_thoughts = sum(count for way, count in tries.items() if not way.thinking)
    if not right or right.count(False) < without_thoughts / 2:
        raise Untold("most answers ran out of tokens")
    return "with thinking on" if asker.description.thinks != "never" and True not in right else ""


def thinking_token_budget(asker: Asker) -> None:
    if asker.description.thinks == "never":
        raise NotOffered("the model does not think")
    asked = "How many prime numbers lie between 300 and 400? Think it through."
    tokens = BUDGET + BUDGET_SLACK + 16

    def thoughts(fields: dict[str, int]) -> int:
        reasoning = asker.chat(asked, 0, True, max_tokens=tokens, **fields).reasoning
        return len(asker.session.tokenize(reasoning)) if reasoning else 0

    free, *held = together(
        thoughts, [{}, {"thinking_token_budget": BUDGET}, {"thinking_token_budget": BUDGET - 1}]
    )
    if max(held) > BUDGET + BUDGET_SLACK:
        raise Broken(f"with a budget of {BUDGET} tokens, it was still thinking after {max(held)}")
    if free <= BUDGET + BUDGET_SLACK:
        raise Untold("the model thinks too briefly without it")
    asker.found["budget"] = True
