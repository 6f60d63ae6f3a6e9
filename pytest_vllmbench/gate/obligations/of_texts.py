"""What a reference asks of texts: that they are the same, or are rated alike."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...records.description import differs_by_date
from ...records.identity import is_alike
from ...records.results import Measurement, Output, OutputChange, Ruling
from ...records.verdicts import Cause, Check
from ...workloads.divergence import price_between
from ...workloads.formulas import rescoring_figures
from ...workloads.vectors import largest_change
from .. import audit, outputs, price
from ..baseline import Entry
from ..evidence import Evidence
from .base import NOT_GATED
from .of_reference import Compared

_SHARE = "stable_share"
SHOWN_PROMPT = 48


def _lines(changes: list[OutputChange], compared: int) -> str:
    lines = [f"the output changed for {len(changes)} of {compared} prompt(s)"] if changes else []
    for change in changes:
        more = "..." if change.prompt[SHOWN_PROMPT:] else ""
        lines.append(f"  {change.prompt[:SHOWN_PROMPT] + more!r} {change.where}")
    return "\n".join(lines)


@dataclass(frozen=True)
class SameText(Compared):
    """Each answer that was always the same still is, as far as `gate.outputs` asks."""

    check = Check.OUTPUTS
    identity: dict[str, str]

    def rule(self, evidence: Evidence) -> Iterator[Ruling]:
        """Other tests can excuse a change, or stand in. Where they are not at hand, the whole run decides."""
        for measurement in self.valid(evidence):
            stable = {
                name: old
                for name, old in self.entry.outputs.items()
                if not old.unstable and name in measurement.outputs
            }
            dated = differs_by_date(self.reference.setup_of(self.entry), self.identity)
            moved = [
                name
                for name in outputs.changed(stable, measurement.outputs)
                if dated and outputs.prompt_changed(stable[name], measurement.outputs[name])
            ]
            if moved:
                yield from self._on_another_day(len(moved), evidence)
            elif not stable:
                yield from self._without_hashes(measurement, evidence)
            if stable and (ungated := sum(bool(old.unstable) for old in self.entry.outputs.values())):
                why = f"{ungated} of {len(self.entry.outputs)} answers {NOT_GATED}, as they varied in the baseline"
                yield self.held(self.key, _SHARE, f"{self.key}: {why}")
            rest = {name: old for name, old in stable.items() if name not in moved}
            if rest and (ruling := self._on_hashes(measurement, rest, evidence)) is not None:
                yield ruling

    def _priced(self, evidence: Evidence) -> list[tuple[Entry, Measurement]]:
        pairs = (
            (self.reference.entry_for(m), m)
            for m in evidence.measurements.values()
            if m.kind == "drift" and not m.void
        )
        return [(entry, found) for entry, found in pairs if entry and price.drift_figures(entry, found)]

    def _has_stand_ins(self, evidence: Evidence) -> bool:
        return bool(self._priced(evidence)) and any(
            m.paths and not m.void for m in evidence.measurements.values()
        )

    def _gap_of_a_new_cache(self, evidence: Evidence) -> float | None:
        """Gives the nats by which a new and accepted lossy KV cache can move a choice. drift() cannot see that."""
        is_new = self.reference.setup_of(self.entry).get(audit.CACHE_FLAG) != self.identity.get(
            audit.CACHE_FLAG
        )
        audits = (m for m in evidence.measurements.values() if len(m.paths) > 2 and not m.void)
        found = next(filter(None, (audit.cache_price(m.paths) for m in audits)), None)
        return price.widest_parting(found) if found and is_new and self.preset.gate.max_kl else None

    def _on_another_day(self, count: int, evidence: Evidence) -> Iterator[Ruling]:
        why = f"{count} answer(s) changed, but so did the rendered prompt, which holds the date"
        if self.preset.gate.outputs == "warn":
            yield self.held(self.key, _SHARE, why)
        elif self._has_stand_ins(evidence) and self.preset.gate.outputs != "fail":
            yield self.held(self.key, _SHARE, f"{why}; the audit and the drift score stand in")
        elif evidence.whole:
            fix = "pin it in the chat template, or in client.extra_body.chat_template_kwargs"
            yield self.unchecked(f"{why}; {fix}", self.key, _SHARE, Cause.OTHER)

    def _without_hashes(self, measurement: Measurement, evidence: Evidence) -> Iterator[Ruling]:
        policy, none = (
            self.preset.gate.outputs,
            f"none of the {len(measurement.outputs)} prompts has stable output",
        )
        if policy == "fail":
            yield self.broken(
                Cause.BASELINE, outputs.never_stable(len(measurement.outputs)), self.key, _SHARE
            )
        elif self._has_stand_ins(evidence):
            yield self.held(self.key, _SHARE, f"{none}, so the audit and the drift score stand in")
        elif policy == "warn" or self.is_waived(_SHARE):
            yield self.held(self.key, _SHARE, f"{none}, so no hash is compared")
        elif evidence.whole:
            why = f"{none}, and the audit and the drift score did not both run"
            yield self.unchecked(
                f"{why}; run them, or add {_SHARE} to gate.waive", self.key, _SHARE, Cause.OTHER
            )

    def _on_hashes(
        self, measurement: Measurement, stable: dict[str, Output], evidence: Evidence
    ) -> Ruling | None:
        gate, new, partings = self.preset.gate, measurement.outputs, measurement.partings
        ties = {name: outputs.parts_at_ties(old, new[name], partings) for name, old in stable.items()}
        changed = outputs.changed(stable, new)
        changes = {name: outputs.change(stable[name], new[name], partings) for name in changed}
        more: dict[str, Any] = {"compared": len(stable), "changes": list(changes.values())}
        same_setup = is_alike(self.reference.setup_of(self.entry), self.identity)
        paid = [pair for pair in self._priced(evidence) if price.is_accepted(*pair, self.preset)]
        ties_ok = gate.outputs != "fail" and (gate.outputs == "ties-ok" or same_setup or bool(paid))
        faults = [name for name in changed if not (ties_ok and ties[name])]
        is_paid = any(price.explains_new_text(*pair) for pair in paid)
        if (gap := self._gap_of_a_new_cache(evidence)) is not None:
            is_paid |= all(outputs.parts_at_ties(stable[name], new[name], partings, gap) for name in faults)
        if gate.outputs == "warn" or (gate.outputs != "fail" and is_paid):
            return self.held(self.key, _SHARE, _lines(list(changes.values()), len(stable)), **more)
        untold = (
            bool(faults)
            and not any(outputs.prompt_changed(stable[name], new[name]) for name in faults)
            and gate.outputs == "auto"
            and same_setup
            and all(ties[name] is None for name in faults)
        )
        if faults and not evidence.whole and gate.outputs != "fail" and (gate.max_kl or untold):
            return None
        if untold and self._has_stand_ins(evidence):
            reason = (
                f"{len(faults)} answer(s) changed with no change of setup, and a near tie cannot be told here"
            )
            return self.unsure(reason, self.key, _SHARE, **more)
        if faults:
            reason = _lines([changes[name] for name in faults], len(stable))
            return self.broken(Cause.CHANGED, reason, self.key, _SHARE, **more)
        if wavering := [
            n
            for n in stable
            if new[n].unstable and n not in changed and not (ties[n] and gate.outputs != "fail")
        ]:
            return self.unsure(
                f"{len(wavering)} answer(s) that were stable now differ between repeats",
                self.key,
                _SHARE,
                **more,
            )
        return self.held(
            self.key, _SHARE, f"{len(changed)} answer(s) changed at a near tie" * bool(changed), **more
        )


class RatedAlike(Compared):
    """The server rates the reference's own answers as the reference did: the drift score."""

    check = Check.RESCORING

    def against(self, measurement: Measurement) -> Iterator[Ruling]:
        quality, count, noise = self.preset.quality, len(self.entry.scored), price.own_noise(self.entry)
        if not (figures := rescoring_figures(self.entry.scored, measurement.scored)):
            if not price_between(self.entry.rated, measurement.rated):  # or the fixed texts stand in
                yield self.unchecked("the two runs did not score the same text", self.key)
            return
        least = min(quality.min_agreement, 1 - price.NOISES * (1 - noise.agreement))
        most = max(quality.max_logprob_change, price.NOISES * noise.logprob_change)
        for metric, is_past, words in (
            (
                "top1_agreement",
                figures["top1_agreement"] < least,
                f"under quality.min_agreement ({least:.3g})",
            ),
            (
                "logprob_change",
                figures["logprob_change"] > most,
                f"over quality.max_logprob_change ({most:.3g})",
            ),
        ):
            if is_past and not price.is_accepted(self.entry, measurement, self.preset):
                reason = f"drift: {metric} is {figures[metric]:.3f}, {words}"
                yield self.broken(Cause.QUALITY, reason, self.key, metric, compared=count)
            else:
                yield self.held(self.key, metric, compared=count)


class WithinPrice(Compared):
    """The server rates the fixed texts as the reference did, or within the price that the preset accepts."""

    check = Check.PRICE

    def against(self, measurement: Measurement) -> Iterator[Ruling]:
        key, metric, rated = self.key, "price_kl", {text.digest for text in measurement.rated}
        for name in dict.fromkeys(text.name for text in self.entry.rated if text.digest not in rated):
            yield self.unchecked(f"the baseline rated a text ({name}) that this run did not", key, metric)
        if found := price_between(self.entry.rated, measurement.rated):
            more: dict[str, Any] = {"compared": 1, "price": found}
            if found.kl <= (limit := price.most_kl(self.entry, self.preset)):
                yield self.held(key, metric, **more)
            else:
                whose = "gate.max_kl" if self.preset.gate.max_kl else "what any healthy change costs"
                yield self.broken(
                    Cause.QUALITY, f"drift: {found} is over {whose} ({limit:.2g})", key, metric, **more
                )
        elif self.preset.gate.max_kl and not self.entry.rated:
            yield self.unchecked("gate.max_kl needs ratings that this baseline lacks", key, metric)


class SameVectors(Compared):
    """A pooling server embeds or scores each text as the reference did."""

    check = Check.VECTORS

    def against(self, measurement: Measurement) -> Iterator[Ruling]:
        old, new, limit = self.entry.vectors, measurement.vectors, self.preset.quality.max_vector_change
        moved, number = largest_change(old, new)
        if moved <= limit:
            yield self.held(self.key, "vector_change", compared=len(new))
            return
        reason = (
            f"the result for text {number} moved by {moved:.2g}, over quality.max_vector_change ({limit:g})"
        )
        if len(old[0]) != len(new[0]):
            reason = f"the vectors went from {len(old[0])} numbers to {len(new[0])}"
        yield self.broken(Cause.QUALITY, reason, self.key, "vector_change", compared=len(new))
