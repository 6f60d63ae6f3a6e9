"""The checks that compare texts: with the baseline's, or one way of serving with another."""

from collections.abc import Sequence
from contextlib import suppress

from ..errors import InvalidMeasurement, NotApplicable, ServerError
from ..gate import outputs
from ..gate.baseline import Entry
from ..quality import cases, texts
from ..quality.cases import Graded
from ..quality.rescoring import parting, score
from ..records.findings import Code, NothingCached
from ..records.raw import Prompt, Reply
from ..records.results import Measurement, Output, Summary
from ..records.verdicts import Grade
from ..workloads.formulas import rescoring_figures
from ..workloads.plans import repeated
from .base import BenchBase, Prompts, measuring
from .run import Run


class TextBench(BenchBase):
    """What is left as None comes from the preset's `quality`."""

    def _texts(
        self, kind: str, prompts: Prompts | None, output_tokens: int | None
    ) -> tuple[Measurement, list[Prompt], int]:
        chosen = self._prompts((self._quality.prompts or texts.PROMPTS) if prompts is None else prompts)
        chosen, tokens = repeated(chosen, len(chosen)), output_tokens or self._quality.output_tokens
        timeouts = self._preset.timeouts
        measurement = self._open(
            kind, chosen, {"output_tokens": tokens}, quality=True, api=self._workload.api
        )
        self._session.wait_until_idle(timeouts.idle, timeouts.idle_poll)  # a shared batch changes the text
        return measurement, chosen, tokens

    def _generate(
        self, measurement: Measurement, prompts: Sequence[Prompt], tokens: int, concurrency: int = 1
    ) -> list[Reply]:
        requests = texts.requests_for(self._session, prompts, tokens, self._workload.api)
        replies = self._session.ask(requests, concurrency)
        found = (
            cases.collapse_of(*pair, self._quality.collapse) for pair in zip(requests, replies, strict=True)
        )
        self._notebook.report(measurement, [(Code.COLLAPSED, flaw) for flaw in found if flaw])
        return replies

    def _entry(self, measurement: Measurement) -> Entry | None:
        return self._references.own.entry_for(measurement) if self._references.own else None

    @measuring
    def outputs(self, prompts: Prompts | None = None, output_tokens: int | None = None) -> Run:
        """Hashes the answers. One that was stable in the baseline and is now another fails, with a diff."""
        measurement, chosen, tokens = self._texts("outputs", prompts, output_tokens)
        passes = [self._generate(measurement, chosen, tokens) for _ in range(self._quality.repeats)]
        now, prompt_ids = measurement.outputs, {}
        for prompt, *replies in zip(chosen, *passes, strict=True):
            now[texts.prompt_id(prompt)] = texts.to_output(prompt, replies)
            prompt_ids[texts.prompt_id(prompt)] = replies[0].prompt_token_ids
        measurement.metrics["stable_share"] = Summary.of(sum(not o.unstable for o in now.values()) / len(now))
        recorded = entry.outputs if (entry := self._entry(measurement)) else {}
        for name in outputs.changed(recorded, now) if self._preset.gate.outputs != "off" else ():
            old, new = recorded[name], now[name]
            with suppress(NotApplicable, InvalidMeasurement, ServerError):
                found = parting(
                    self._session, prompt_ids[name], old.token_ids, new.token_ids, self._quality.near_tie
                )
                measurement.partings[outputs.pair(old, new)] = found[1]
        return Run(measurement, [reply for replies in passes for reply in replies])

    @measuring
    def drift(self, prompts: Prompts | None = None, output_tokens: int | None = None) -> Run:
        """Scores the baseline's text on this server. Gives `top1_agreement` and `logprob_change`."""
        if self._session.engine != "vllm":
            raise NotApplicable("the drift score needs vLLM's prompt logprobs")
        measurement, chosen, tokens = self._texts("drift", prompts, output_tokens)
        recorded = entry.scored if (entry := self._entry(measurement)) else []
        replies = [] if recorded else self._generate(measurement, chosen, tokens)
        ids = [(t.prompt_ids, t.token_ids) for t in recorded] + [
            (r.prompt_token_ids, r.token_ids) for r in replies
        ]
        measurement.scored.extend(score(self._session, *pair) for pair in ids)
        figures = rescoring_figures(recorded, measurement.scored)
        measurement.metrics.update({name: Summary.of(value) for name, value in figures.items()})
        return Run(measurement, replies)

    @measuring
    def consistency(
        self, against: str, prompts: Prompts | None = None, output_tokens: int | None = None
    ) -> Run:
        """Answers alone and cold, against "batched", "cached", or another preset's recorded outputs."""
        if not self._session.greedy:
            raise NotApplicable("with sampling on, a near tie cannot be told from a real difference")
        recorded = {} if against in ("batched", "cached") else self._recorded_outputs(against)
        measurement, chosen, tokens = self._texts(f"consistency {against}", prompts, output_tokens)
        if against == "cached":
            ours, others, hits = texts.cold_and_cached(self._session, chosen, tokens, self._workload.api)
            if hits == 0:
                raise NothingCached("nothing came from the prefix cache")
        else:
            ours = self._generate(measurement, chosen, tokens)
            others = self._generate(measurement, chosen, tokens, len(chosen)) if against == "batched" else []
        theirs = recorded or {
            texts.prompt_id(p): texts.to_output(p, [r]) for p, r in zip(chosen, others, strict=True)
        }
        graded = {
            f"prompt {number}": self._agreement(prompt, reply, theirs[texts.prompt_id(prompt)])
            for number, (prompt, reply) in enumerate(zip(chosen, ours, strict=True), 1)
            if texts.prompt_id(prompt) in theirs
        }
        if not graded:
            raise InvalidMeasurement(f"the baseline of {against} has no stable output for these prompts")
        cases.tally(measurement, "consistency_rate", graded)
        return Run(measurement, [*ours, *others])

    def _recorded_outputs(self, preset: str) -> dict[str, Output]:
        if (baseline := self._references.baselines.get(preset)) is None:
            raise InvalidMeasurement(
                f"{preset} has no baseline on this machine; name it in quality.reference, "
                f"and run `vllmbench record {preset}`"
            )
        recorded = (pair for entry in baseline.entries.values() for pair in entry.outputs.items())
        if not (stable := {name: output for name, output in recorded if not output.unstable}):
            raise InvalidMeasurement(f"the baseline of {preset} has no stable output")
        return stable

    def _agreement(self, prompt: Prompt, reply: Reply, other: Output) -> Graded:
        own = texts.to_output(prompt, [reply])
        shared = min(len(own.token_ids), len(other.token_ids))  # the two may have had different budgets
        if own.hash == other.hash or (shared and own.token_ids[:shared] == other.token_ids[:shared]):
            return Graded(Grade.OK, reply)
        if not shared:
            raise NotApplicable(
                "the texts differ, and without token ids a near tie cannot be told from a fault"
            )
        tie, phrase = parting(
            self._session, reply.prompt_token_ids, other.token_ids, own.token_ids, self._quality.near_tie
        )
        return Graded(
            Grade.OK if tie else Grade.DIFFERS, reply, f"{phrase}; {other.text[:70]!r} / {own.text[:70]!r}"
        )
