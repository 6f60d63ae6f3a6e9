"""The verdict on one test: compare, look again at suspects, confirm, and word the failure."""

from contextlib import suppress

from ..errors import InvalidMeasurement, NotApplicable, ServerError
from ..gate import outputs
from ..gate.judge import NO_BASELINE, Problem, missed_thresholds, never_stable
from ..gate.verdict import record_command
from ..presets.expectations import parse_expectations
from ..presets.schema import Gate
from ..quality.rescoring import parting
from ..records.results import Measurement, identity_changes
from .ledger import Ledger
from .run import Run


def _with_verdict(measurement: Measurement, *verdicts: str) -> set[str]:
    return {metric for metric, found in measurement.comparisons.items() if found.verdict in verdicts}


class Referee:
    def __init__(self, ledger: Ledger, gate: Gate, *, strict: bool, needs_baseline: bool) -> None:
        self._ledger, self._gate = ledger, gate
        self._strict, self._needs_baseline = strict, needs_baseline

    def problems(self) -> list[Problem]:
        found: list[Problem] = []
        ledger = self._ledger
        for run in ledger.runs:
            measurement = run.measurement
            if ledger.mode == "gate":
                self._compare(run)
                found += ledger.judge.problems(measurement, self._gate)
                found += self._gaps(measurement)
            texts = measurement.outputs.values()
            if (
                texts
                and self._gate.outputs == "fail"
                and all(t.unstable for t in texts)
                and not measurement.compared_cases
            ):
                found.append(("baseline", never_stable(measurement)))
            if ledger.mode != "measure" or ledger.recording or measurement.quality:
                found += missed_thresholds(measurement, parse_expectations(ledger.preset.expect))
        return list(dict.fromkeys(found))

    def _compare(self, run: Run) -> None:
        judge, measurement = self._ledger.judge, run.measurement
        judge.compare(measurement, self._gate)
        if run.measure_again and _with_verdict(measurement, "regression", "inconclusive"):
            played = max(len(summary.rounds) for summary in measurement.metrics.values())
            workload = self._ledger.preset.workload
            run.measure_again(played * (workload.full_rounds - workload.rounds) // workload.rounds, False)
            judge.compare(measurement, self._gate)
            if self._gate.confirm and _with_verdict(measurement, "regression"):
                self._confirm(run)
        self._explain_changes(measurement)
        for metric in judge.absent_metrics(measurement, self._gate):
            measurement.note("not_measured", "mark", f"the baseline has {metric}, and this run does not")

    def _confirm(self, run: Run) -> None:
        measurement, deployment = run.measurement, self._ledger.deployment
        suspects = _with_verdict(measurement, "regression")
        if deployment.preset.launch.url:
            measurement.note(
                "unconfirmed", "mark", "an attached server is never restarted, so gate.confirm did nothing"
            )
            return
        if deployment.regression_confirmed:  # the run fails already, and a boot can take an hour
            return
        deployment.restart()
        assert run.measure_again
        run.measure_again(max(len(summary.rounds) for summary in measurement.metrics.values()), True)
        self._ledger.judge.compare(measurement, self._gate)
        again = _with_verdict(measurement, "regression")
        for metric in (suspects ^ again) & measurement.comparisons.keys():
            measurement.comparisons[metric].verdict = "inconclusive"
            measurement.comparisons[metric].note = "a regression on one boot, and not on the other"
        deployment.regression_confirmed = bool(suspects & again)

    def _explain_changes(self, measurement: Measurement) -> None:
        ledger, entry = self._ledger, self._ledger.judge.entry(measurement)
        if not entry or not measurement.output_changes:
            return
        changes = outputs.changes(entry.outputs, measurement.outputs)
        for name, change in changes.items():
            old, new = entry.outputs[name].token_ids, measurement.outputs[name].token_ids
            with suppress(NotApplicable, InvalidMeasurement, ServerError):
                change.where += (
                    "\n  "
                    + parting(
                        ledger.session, ledger.prompt_ids[name], old, new, ledger.preset.quality.near_tie
                    )[1]
                )
        measurement.output_changes = list(changes.values())

    def _gaps(self, measurement: Measurement) -> list[Problem]:
        """Comparisons that were not made, or came to no answer."""
        reason, record = (
            measurement.uncompared,
            record_command(self._gate.reference or self._ledger.preset.name),
        )
        if reason not in ("", "void") and (reason != NO_BASELINE or self._needs_baseline):
            return [
                ("baseline", f"not compared: {reason}; record it with `{record}`, or with --vllmbench-update")
            ]
        if not self._strict:
            return []
        doubts = [
            f"{f.code}: {f.message}"
            for f in measurement.findings
            if f.level == "void" or f.code == "not_measured"
        ]
        for metric in sorted(_with_verdict(measurement, "inconclusive")):
            found = measurement.comparisons[metric]
            doubts.append(
                f"{metric} changed by {found.change:+.1%} ({found.low:+.1%} to {found.high:+.1%}) {found.note}"
            )
        return [("invalid", f"inconclusive under --vllmbench-strict: {doubt.strip()}") for doubt in doubts]

    def differences(self) -> list[str]:
        """How the setup differs from the ones that this test's entries were recorded on."""
        baseline, found = self._ledger.judge.baseline, []
        for run in self._ledger.runs:
            if baseline and (entry := baseline.entries.get(run.measurement.key)):
                found += identity_changes(
                    baseline.stacks.get(entry.stack, {}), self._ledger.deployment.identity
                )
        return list(dict.fromkeys(found))
