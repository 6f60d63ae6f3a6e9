"""A plan, in words and as a table."""

from ..records.schedule import GUESS, GUESSED_BOOT, GUESSED_TEST, Schedule, spoken
from .tables import aligned, short


def forecast(plan: Schedule, recording: bool) -> str:
    tests = spoken(plan.seconds(recording=recording) - plan.boot_seconds)
    boot = f" after a boot of {spoken(plan.boot_seconds)}" if plan.boot_seconds else ""
    return f"the tests should take {tests}{boot}, going by {' and '.join(plan.sources)}"


def plan_table(plan: Schedule) -> list[str]:
    rows = [["test", "prompt tokens", "output tokens", "time", "going by"]]
    if plan.boot_seconds:
        rows.append(["(boot)", "", "", spoken(plan.boot_seconds), plan.boot_source])
    for planned in plan.tests:
        cost = planned.cost
        if cost.shows_work:
            tokens = [f"{count:,}" if count else "" for count in (cost.prompt_tokens, cost.output_tokens)]
            rows.append([short(planned.test), *tokens, spoken(cost.seconds), planned.source])
    lines = aligned(rows, right=(1, 2, 3))
    if GUESS in plan.sources:
        guess = f"{spoken(GUESSED_TEST.seconds)} for a test and {spoken(GUESSED_BOOT)} for a boot"
        lines.append(f"What nothing has timed yet gets a guess: {guess}. The first boot corrects it.")
    return lines
