"""One verdict for a preset's run, and one sentence on what to do next."""

from dataclasses import dataclass

from ..records.results import Cause, Mode, PresetResult

_FAILURES: dict[Cause, tuple[str, str]] = {
    "unstable": ("unstable", "Fix the cause quoted under {test}, or look for it in the server's log."),
    "quality": (
        "fast-but-invalid",
        "Answers are wrong in {test}, so no speed here counts: undo the change or fix it.",
    ),
    "regression": ("regression", "Undo the change, or accept the loss in {test} with `{record}`."),
    "changed": (
        "changed-output",
        "Read the diff under {test}, and if the new text is right, accept it with `{record}`.",
    ),
    "threshold": ("failed", "{test} missed a threshold: fix the setup, or change the threshold."),
    "invalid": ("failed", "Remove the cause named under {test}, and run again."),
    "baseline": (
        "failed",
        "{test} could not be compared: see why above, or record a baseline with `{record}`.",
    ),
    "other": ("failed", "See the failure of {test} above."),
}


def record_command(preset: str) -> str:
    return f"vllmbench record {preset} --boots 5"


@dataclass(frozen=True)
class Tally:
    compared: int
    inconclusive: int
    absent: int

    @classmethod
    def of(cls, result: PresetResult) -> "Tally":
        measurements = list(result.measurements())
        verdicts = [
            c.verdict for m in measurements for c in m.comparisons.values() if c.verdict != "reported"
        ]
        absent = sum(
            bool(m.uncompared) + sum(f.code == "not_measured" for f in m.findings) for m in measurements
        )
        compared = len(verdicts) + sum(m.compared_cases for m in measurements)
        return cls(
            compared,
            verdicts.count("inconclusive") + sum(m.void for m in measurements),
            absent + result.unmatched,
        )


def conclude(result: PresetResult, mode: Mode, interrupted: bool) -> tuple[str, str]:
    record, tally = record_command(result.name), Tally.of(result)
    for cause, (verdict, advice) in _FAILURES.items():
        if case := result.failure(cause):
            return verdict, advice.format(test=case.key, record=record)
    if interrupted:
        return "interrupted", "Run again: the finished tests are kept, and nothing was recorded."
    if result.errors:
        return "failed", "Fix the error above, and run again."
    if not any(case.outcome == "passed" for case in result.cases):
        return "skipped", "No test ran; `pytest -rs` gives the reasons."
    if mode == "measure":
        return "measured", "Nothing was compared or recorded."
    if mode != "gate":
        return "recorded", "Commit the baseline."
    if not tally.compared and not any(m.uncompared == "void" for m in result.measurements()):
        return "uncompared", f"Nothing was compared with a baseline; record one with `{record}`."
    if tally.inconclusive:
        return (
            "inconclusive",
            "No loss was shown, and not all were ruled out: quiet the machine, or use `vllmbench ab`.",
        )
    if tally.absent:
        return (
            "pass",
            f"What was compared is fine; `{record}` would cover the {tally.absent} absent comparison(s).",
        )
    return "pass", "Nothing to do."
