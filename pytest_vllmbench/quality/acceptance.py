"""What the draft counters say about the drafter's health."""

from collections.abc import Iterator, Mapping

from ..records.description import LOOKUP_METHODS
from ..records.findings import Code, Flaw

ENOUGH_DRAFTS = 20
ONCE_WORKED = 3  # times the floor


def looks_up(method: str) -> bool:
    return method.startswith(LOOKUP_METHODS)


def _share(counters: Mapping[str, float]) -> float | None:
    """Gives the share of draft tokens that were accepted, if there were enough to tell."""
    if counters.get("drafts", 0) < ENOUGH_DRAFTS or not counters.get("draft_tokens"):
        return None
    return counters.get("accepted", 0) / counters["draft_tokens"]


class DrafterWatch:
    """Follows a draft model through one boot, to tell one that died from one that never worked."""

    def __init__(self, floor: float) -> None:
        self._floor = floor
        self._since: Mapping[str, float] = {}  # the counters when it was last seen to work
        self._test = ""

    def look(self, counters: Mapping[str, float], last: Mapping[str, float], test: str) -> Iterator[Flaw]:
        """Takes the server's counters after a round, and their growth in that round."""
        if (share := _share(last)) is None:
            return
        if share >= self._floor:
            self._since, self._test = counters, test
            return
        earlier = {name: value - last.get(name, 0) for name, value in counters.items()}
        if not self._test and (_share(earlier) or 0) < ONCE_WORKED * self._floor:
            return
        first, now = (found.get("generation_tokens", 0) for found in (self._since, counters))
        worked = f"it last worked in {self._test}" if self._test else "it had worked before this test"
        yield Code.DRAFTER_DIED, (
            f"the drafter died between {first:,.0f} and {now:,.0f} generated tokens of this boot; {worked}, and "
            f"now {last.get('accepted', 0):g} of {last['draft_tokens']:g} draft tokens are accepted"
        )  # fmt: skip


def acceptance_flaws(counters: Mapping[str, float], method: str, floor: float) -> Iterator[Flaw]:
    if (share := _share(counters)) is None:
        return
    drafts, drafted, accepted = (counters.get(name, 0.0) for name in ("drafts", "draft_tokens", "accepted"))
    if share < floor:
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
