"""What every report of a run begins with: what happened, where, why, and what to do next."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import TOLD_BEFORE
from ..gate.attempts import COMES_WITH_USE
from ..gate.obligations.base import MISSED_BEFORE
from ..records import catalog
from ..records.findings import Code
from ..records.identity import may_be_a_cause
from ..records.results import Measurement, PresetResult, Ruling
from ..records.verdicts import Cause, Check, Status, Verdict
from ..redact import pastable
from .tables import change_in_words, figure, percent, short
from .timing import time_went
from .words import count, named

_LABELS = {Status.BROKEN: "Failed", Status.UNSURE: "In doubt", Status.UNCHECKED: "Not checked"}
_OF_THE_SETUP = (Cause.UNSTABLE, Cause.QUALITY, Cause.REGRESSION, Cause.CHANGED, Cause.THRESHOLD)
_LAST_COMMAND = re.compile(r"(.*) `((?:vllmbench|pytest) [^`]+)`\.", re.DOTALL)


class Problem(NamedTuple):
    """Something that failed, is in doubt or was not checked, with all the tests that it concerns."""

    status: Status
    line: str
    details: list[str]


class Explanation(NamedTuple):
    """A sentence on the cause, the changes to the setup that it leads into, and where the time went."""

    lead: str
    changes: list[str]
    timing: str = ""


class NextStep(NamedTuple):
    """What to do, and the words that lead into the one command."""

    advice: str
    lead: str
    command: str


def colour(verdict: Verdict) -> str:
    if verdict.clean:
        return "green"
    return "yellow" if verdict.warns else "red"


def _never_started(result: PresetResult) -> bool:
    return result.verdict is Verdict.UNSTABLE and not any(boot.identity for boot in result.servers)


def _share(result: PresetResult, rulings: Sequence[Ruling]) -> str:
    """Counts the tests of some rulings, as in "3 of 14 tests"."""
    tests = {ruling.test for ruling in rulings if ruling.key}
    ran = {case.key for case in result.cases if case.outcome != "skipped"}
    return f"{len(tests)} of {count(len(ran | tests), 'test')}" if tests else ""


def _is_only_the_drafter(result: PresetResult) -> bool:
    wrong = [ruling for ruling in result.decision.failures if ruling.cause is Cause.QUALITY]
    return all(_reason(result, ruling).startswith(Code.DEAD_DRAFTER) for ruling in wrong)


def _after_a_failure(result: PresetResult) -> str:
    failures = result.decision.failures
    if not failures:  # an older result, which kept no rulings
        return ""
    worst = failures[0]
    share = _share(result, [r for r in failures if (r.status, r.cause) == (worst.status, worst.cause)])
    if _never_started(result):
        return "The server did not start, so nothing was tested."
    if result.verdict is Verdict.UNSTABLE and not all(boot.identity for boot in result.servers):
        return "One of the servers did not start, so not everything was tested."
    if result.verdict is Verdict.UNSTABLE:
        return "The server stopped working, so not everything was tested."
    if result.verdict is Verdict.FAST_BUT_INVALID and _is_only_the_drafter(result):
        return "The drafter does not work, so no speed counts."
    if result.verdict is Verdict.FAST_BUT_INVALID:
        return f"Answers are wrong in {share or 'this run'}, so no speed counts."
    if result.verdict is Verdict.REGRESSION:
        return f"{share or 'The server'} got worse than the baseline, so the run fails."
    if result.verdict is Verdict.CHANGED_OUTPUT:
        return "Some answers have new text, which fails the run until you accept it."
    if worst.status is Status.BROKEN:
        broken = [ruling for ruling in failures if ruling.status is Status.BROKEN]
        return f"{_share(result, broken) or 'Something other than a benchmark'} failed."
    if any(ruling.status is Status.UNSURE for ruling in failures):
        share = _share(result, result.decision.doubts)
        return f"{share or 'The server'} may have got worse, and in a strict or CI run that doubt fails."
    return "Something was not checked, and in a strict or CI run that fails."


def headline(result: PresetResult) -> str:
    """Says what the verdict means for this run."""
    verdict = result.verdict
    kind = "selected test" if result.selection else "test"
    passed = f"{count(sum(case.outcome == 'passed' for case in result.cases), kind)} passed"
    if verdict is Verdict.INTERRUPTED:
        return f"The run ended early, after {passed}."
    if verdict.fails:
        return _after_a_failure(result)
    if verdict is Verdict.INCONCLUSIVE:
        share = _share(result, result.decision.doubts)
        return f"{share or 'The server'} may have got worse, or it may be noise. This run does not fail."
    if verdict is Verdict.UNCHECKED:
        return "Nothing failed, but not everything was checked."
    if verdict is Verdict.UNCOMPARED:
        return f"{passed}, but nothing was compared with a baseline."
    if verdict is Verdict.SKIPPED:
        return "Every test was skipped, so nothing is known about this server."
    if verdict is Verdict.PASS and result.baseline_boots:
        return f"{passed}, within tolerance of the baseline."
    return f"{passed}."


def _is_of_a_number(ruling: Ruling) -> bool:
    return ruling.check is Check.METRIC and ruling.comparison is not None


def worse_numbers(result: PresetResult) -> list[Ruling]:
    """Gives the numbers that got worse, or if nothing else is broken those in doubt. The worst is first."""
    decision = result.decision
    broken = [ruling for ruling in decision.failures if ruling.status is Status.BROKEN]
    if decision.wrong_answers:
        broken = [ruling for ruling in broken if ruling.cause is Cause.QUALITY]
    return [ruling for ruling in broken or decision.doubts if _is_of_a_number(ruling)]


def _row(measurement: Measurement, rulings: Sequence[Ruling]) -> list[str]:
    """Gives a test's row. It shows decode speed before its parts, which say the same less plainly."""
    worst = min(rulings, key=lambda ruling: (ruling.is_erratic, ruling.metric in catalog.PARTS))
    found = worst.comparison
    now = measurement.summary(worst.metric)
    assert found and now
    others = list(dict.fromkeys(ruling.metric for ruling in rulings if ruling.metric != worst.metric))
    if worst.is_erratic:
        remark = "erratic rounds"
    elif worst.status is Status.UNSURE:
        remark = f"could be {percent(found.low)} to {percent(found.high)}"
    else:
        remark = f"also worse: {', '.join(others)}" if others else ""
    values = [figure(measurement, worst.metric, value) for value in (found.baseline, now.value)]
    return [short(worst.key), worst.metric, *values, change_in_words(found), remark]


def worse_rows(result: PresetResult) -> list[list[str]]:
    """Gives a table with a row for each test that has worse numbers, or nothing."""
    # A number that the confirming boot lacks is still in the attempt before it.
    attempts = [attempt for case in result.cases for attempt in (*case.earlier, case)]
    by_key = defaultdict[str, list[Ruling]](list)
    for ruling in worse_numbers(result):
        by_key[ruling.key].append(ruling)
    rows = []
    for key, rulings in by_key.items():
        own = (found for attempt in reversed(attempts) for found in attempt.measurements if found.key == key)
        for measurement in own:
            if measured := [ruling for ruling in rulings if measurement.summary(ruling.metric)]:
                rows.append(_row(measurement, measured))
                break
    return [["test", "metric", "baseline", "now", "change", ""], *rows] if rows else []


def _reason(result: PresetResult, ruling: Ruling) -> str:
    """Gives a ruling's reason without what the verdict or its test's name says already."""
    reason = ruling.reason.replace("\nregression: ", "\n").removesuffix(TOLD_BEFORE)
    prefixes = ("fast-but-invalid: ", "regression: ", "unstable: ", "not cleared: ", "not compared: ")
    for prefix in (*prefixes, f"{result.name} cannot be used: ", f"{short(ruling.key)}: "):
        reason = reason.removeprefix(prefix)
    if reason.startswith("AssertionError: "):  # it has a message, which says more than pytest's working
        return reason.removeprefix("AssertionError: ").partition("\nassert ")[0]
    return reason


def _untold(result: PresetResult) -> list[Ruling]:
    """Gives the rulings that the table does not show, less those that only follow from another."""
    decision = result.decision
    broken = [ruling for ruling in decision.failures if ruling.status is Status.BROKEN]
    failed_tests = {ruling.test for ruling in broken if not ruling.is_slowdown}
    unchecked = [ruling for ruling in decision.that_are(Status.UNCHECKED) if ruling.test not in failed_tests]
    if result.verdict in (Verdict.UNSTABLE, Verdict.INTERRUPTED):
        unchecked = []
        died_in = {ruling.test for ruling in broken if ruling.cause is Cause.UNSTABLE}
        broken = [r for r in broken if r.cause is not Cause.INVALID or r.test not in died_in]
    elif not result.baseline_boots and result.verdict is not Verdict.FAILED:
        unchecked = [ruling for ruling in unchecked if ruling.check is not Check.BASELINE]
    rulings = [*broken, *(ruling for ruling in decision.doubts if ruling.reason), *unchecked]
    return [ruling for ruling in rulings if not _is_of_a_number(ruling)]


def problems(result: PresetResult) -> list[Problem]:
    """Lists what is wrong besides the worse numbers, worst first. A reason that tests share is given once."""
    alike = defaultdict[tuple[Status, str], list[Ruling]](list)
    for ruling in _untold(result):
        reason = _reason(result, ruling)
        gist = reason.partition("\n")[0] if ruling.cause is Cause.UNSTABLE else reason
        alike[ruling.status, gist].append(ruling)
    found = []
    for (status, _), rulings in alike.items():
        first, *details = max((_reason(result, ruling) for ruling in rulings), key=len).split("\n")
        keys = [ruling.key for ruling in rulings if ruling.key]
        if rulings[0].cause is Cause.UNSTABLE:  # the later tests only found it dead
            keys = [] if _never_started(result) else keys[:1]
        where = f"{named(keys)}: " if keys else ""
        found.append(Problem(status, f"{_LABELS[status]}: {where}{first}", details))
    return found


def changes(result: PresetResult) -> list[str]:
    """Lists the changes to the setup. After an `accept`, some may concern only the entries that it left alone."""
    compared = [case for case in result.cases if any(not found.uncompared for found in case.measurements)]
    counts = Counter(change for case in compared for change in case.changes)
    return [
        f"{change} (for {counts[change]} of {len(compared)} tests)"
        if 0 < counts[change] < len(compared)
        else change
        for change in result.changes
    ]


def _timing(result: PresetResult, ruling: Ruling) -> str:
    if not (ruling.comparison and ruling.check is Check.METRIC):
        return ""
    has_improved = (ruling.comparison.change < 0) == catalog.lower_is_better(ruling.metric)
    took_longer = catalog.is_timing(ruling.metric) and not (ruling.status is Status.UNSURE and has_improved)
    note = ruling.comparison.note
    went = time_went(result, ruling, with_steps=not note) if took_longer else ""
    said = "; ".join(filter(None, [went, note]))
    return f"In {short(ruling.key)}: {said}." if said else ""


def _without_a_change(result: PresetResult, worst: Ruling) -> str:
    if not result.baseline_boots or _never_started(result):
        return ""
    seen = "as far as it could be compared" if result.unseen else "as far as can be seen"
    comes_with_use = worst.comparison is not None and worst.comparison.note == COMES_WITH_USE
    if comes_with_use or not catalog.is_timing(worst.metric):
        return f"The setup is the baseline's, {seen}."
    if any(found.has(Code.BUSY_HOST) for found in result.measurements() if found.key == worst.key):
        return "Likely cause: other work on the host, since the setup is the baseline's."
    return f"Likely cause: the machine, since the setup is the baseline's, {seen}."


def _may_be_of_the_setup(ruling: Ruling) -> bool:
    is_new = not ruling.reason.endswith(MISSED_BEFORE)
    return ruling.status is Status.BROKEN and ruling.cause in _OF_THE_SETUP and is_new


def explanation(result: PresetResult) -> Explanation:
    """Blames the worst failure on the changes to the setup, or just lists them if there is none to blame."""
    listed = changes(result)
    failures = result.decision.failures
    worst = next(iter(failures or worse_numbers(result)), None)
    timing = _timing(result, worst) if worst else ""
    if not (worst and _may_be_of_the_setup(worst)):
        return Explanation("Changed since the baseline:" if listed else "", listed, timing)
    differing = result.changes
    if any(case.changes for case in result.cases):  # an older result has them for the whole run alone
        differing = next((case.changes for case in result.cases if case.key == worst.test), differing)
    suspects = list(filter(may_be_a_cause, differing))
    if differing and not suspects:
        return Explanation("The settings are the baseline's, but this was seen to differ:", listed, timing)
    if not suspects:
        lead = _without_a_change(result, worst)
        return Explanation(f"{lead} For other tests it changed:" if listed else lead, listed, timing)
    if suspects[1:]:
        return Explanation("Likely cause: one of these changes since the baseline:", listed, timing)
    others = [line for change, line in zip(result.changes, listed, strict=True) if change != suspects[0]]
    lead = f"Likely cause: the one change to the setup, {suspects[0]}"
    if others:
        lead += ". Also different:" if any(map(may_be_a_cause, others)) else ". Perhaps as a result:"
    return Explanation(lead, others, timing)


def has_a_cause_to_find(result: PresetResult) -> bool:
    has_fault = any(ruling.fails and ruling.is_fault for ruling in result.rulings)
    return bool(result.verdict.fails and result.servers and has_fault)


def next_step(
    result: PresetResult, folder: str, among_others: bool = False, places: Sequence[str] = ()
) -> NextStep:
    """Gives the advice with its one command.

    `folder` is the run's, as the user would type it. `places` are the arguments that locate the project.
    """
    advice = result.advice
    if has_a_cause_to_find(result):
        which = ["--preset", result.name] if among_others else []
        which += ["--", *places] if places else []
        has_a_suspect = sum(map(may_be_a_cause, result.changes)) == 1
        lead = f"To {'confirm' if has_a_suspect else 'find'} the cause, run:"
        return NextStep(advice, lead, pastable(["vllmbench", "why", folder, *which]))
    if last := _LAST_COMMAND.fullmatch(advice):
        return NextStep("", f"{last[1]}:", last[2])
    return NextStep(advice, "For the details, run:", pastable(["vllmbench", "report", folder]))
