"""What the draft counters say about the drafter's health."""

from collections.abc import Iterator, Mapping

from ..records.description import LOOKUP_METHODS
from ..records.findings import Code, Flaw

ENOUGH_DRAFTS = 20


def looks_up(method: str) -> bool:
    return method.startswith(LOOKUP_METHODS)


def acceptance_flaws(counters: Mapping[str, float], method: str, floor: float) -> Iterator[Flaw]:
    drafts, drafted, accepted = (counters.get(name, 0.0) for name in ("drafts", "draft_tokens", "accepted"))
    if drafts < ENOUGH_DRAFTS or not drafted:
        return
    if accepted / drafted < floor:
        seen = f"{accepted:g} of {drafted:g} draft tokens were accepted"
        if looks_up(method):
            yield Code.LOW_ACCEPTANCE, f"{seen}: this text has too little repetition for {method}"
        else:
            yield Code.DEAD_DRAFTER, (
                f"{seen}: most likely the drafter's weights did not load, or do not belong to this model; "
                "look for skipped or missing weights in the server's log"
            )  # fmt: skip
        return
    by_position = {
        int(name.partition(".")[2]): n for name, n in counters.items() if name.startswith("accepted_at.")
    }
    if dead := sorted(position for position, count in by_position.items() if count < drafts / 100):
        yield (
            Code.DEAD_POSITIONS,
            f"draft positions {dead} accept under 1%; try num_speculative_tokens: {max(1, dead[0])}",
        )
