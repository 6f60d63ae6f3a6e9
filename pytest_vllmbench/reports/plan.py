"""A plan, in words and as a table."""

from ..records.schedule import Schedule, spoken
from ..workloads.estimates import Speeds
from .tables import aligned, short

_SOURCES = {False: "baseline", True: "guess"}


def forecast(plan: Schedule, recording: bool) -> str:
    tests = spoken(plan.seconds(recording=recording) - plan.boot_seconds)
    boot = f" after a boot of {spoken(plan.boot_seconds)}" if plan.boot_seconds else ""
    is_new = all(cell.guessed for cell in plan.cells)
    source = "no baseline has timed them, so this assumes a 27B model" if is_new else "partly a guess"
    unknown = sum(cell.cost is None for cell in plan.cells)
    more = f", without {unknown} whose time is not known" if unknown else ""
    return f"the tests should take {tests}{boot}{more} ({source if plan.guessed else 'as in the baseline'})"


def plan_table(plan: Schedule) -> list[str]:
    rows = [["test", "prompt tokens", "output tokens", "time", "from"]]
    if plan.boot_seconds:
        rows.append(["(boot)", "", "", spoken(plan.boot_seconds), _SOURCES[plan.boot_guessed]])
    for cell in plan.cells:
        if (cost := cell.cost) is None:
            rows.append([short(cell.test), "", "", "not known", ""])
        elif cost.output_tokens or cost.prompt_tokens or cost.seconds >= 1:
            tokens = f"{cost.prompt_tokens:,}", f"{cost.output_tokens:,}"
            rows.append([short(cell.test), *tokens, spoken(cost.seconds), _SOURCES[cell.guessed]])
    speeds = Speeds()
    guesses = (
        f"A guess is for a 27B model: {speeds.decode:g} tok/s for each stream, {speeds.prefill:,.0f} tok/s of prefill, "
        f"and a boot of {spoken(speeds.boot)}."
    )
    return [*aligned(rows, right=(1, 2, 3)), *[guesses] * plan.guessed]
