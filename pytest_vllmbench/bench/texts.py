"""The checks that compare texts: with the baseline's, or one way of serving with another."""

from collections.abc import Sequence
from contextlib import suppress
from weakref import WeakKeyDictionary

from typing_extensions import Unpack

from ..errors import InvalidMeasurement, NotApplicable, Unused
from ..gate import outputs
from ..gate.price import drift_figures
from ..importers.prompts import names_a_file
from ..quality import cases, texts
from ..quality.cases import Graded
from ..quality.rescoring import parting, rate_fixed_texts, score
from ..quality.scorer import require_ratings
from ..records.description import Task
from ..records.findings import Code, NothingCached
from ..records.raw import Prompt, Reply, digest
from ..records.results import Measurement, Output, Parting, Summary
from ..records.verdicts import Grade
from ..servers.deployment import Deployment
from ..workloads.plans import repeated
from .base import BenchBase, Overrides, Prompts, measuring
from .limits import price_depth
from .run import Run

# For each boot, the answers that were made alone and cold, by what was asked.
_ANSWERS: WeakKeyDictionary[Deployment, dict[str, list[Reply]]] = WeakKeyDictionary()
MOST_TOGETHER = 8


class TextBench(BenchBase):
    """What is left as None comes from the preset's `quality`."""

    def _preset_prompts(self) -> list[Prompt]:
        """Gives those of `quality.prompts`, in which each is a text or the name of a file."""
        chosen = []
        for given in self._quality.prompts or texts.PROMPTS:
            chosen += self._prompts(given if names_a_file(given, self._path(".")) else [given])
        return chosen

    def _texts(
        self, kind: str, prompts: Prompts | None, output_tokens: int | None
    ) -> tuple[Measurement, list[Prompt], int]:
        self._session.require_task(Task.GENERATE)
        chosen = self._preset_prompts() if prompts is None else self._prompts(prompts)
        chosen, tokens = repeated(chosen, len(chosen)), output_tokens or self._quality.output_tokens
        timeouts = self._preset.timeouts
        measurement = self._open(
            kind,
            chosen,
            {"output_tokens": tokens},
            quality=True,
            api=self._session.api_for(self._workload.api),
        )
        self._session.wait_until_idle(timeouts.idle, timeouts.idle_poll)  # a shared batch changes the text
        return measurement, chosen, tokens

    def _generate(
        self,
        measurement: Measurement,
        prompts: Sequence[Prompt],
        tokens: int,
        concurrency: int = 1,
        reuse: bool = False,
    ) -> list[Reply]:
        requests = texts.requests_for(self._session, prompts, tokens, self._workload.api)
        answers = _ANSWERS.setdefault(self._deployment, {})
        asked = digest([[self._session.model, tokens, concurrency], measurement.workload | {"kind": ""}])
        replies = answers[asked] = (reuse and answers.get(asked)) or self._session.ask(requests, concurrency)
        if found := self._collapse_check().first_in(zip(requests, replies, strict=True)):
            self._notebook.report(measurement, [(Code.COLLAPSED, found)])
        return replies

    @measuring
    def outputs(
        self, prompts: Prompts | None = None, output_tokens: int | None = None, **overrides: Unpack[Overrides]
    ) -> Run:
        """Hashes the answers. One that was stable in the baseline and is now another fails, with a diff."""
        measurement, chosen, tokens = self._texts("outputs", prompts, output_tokens)
        recorded, now = entry.outputs if (entry := self._entry(measurement)) else {}, measurement.outputs
        passes: list[list[Reply]] = []
        while len(passes) < self._quality.repeats and not self._is_as_recorded(chosen, passes, recorded):
            passes.append(self._generate(measurement, chosen, tokens))
        for prompt, *replies in zip(chosen, *passes, strict=True):
            now[name := texts.prompt_id(prompt)] = texts.to_output(prompt, replies)
            if name in recorded and not recorded[name].unstable and self._preset.gate.outputs != "off":
                self._find_partings(measurement, prompt, recorded[name], replies)
        measurement.metrics["stable_share"] = Summary.of(sum(not o.unstable for o in now.values()) / len(now))
        return Run(measurement, [reply for replies in passes for reply in replies])

    def _is_as_recorded(
        self, prompts: list[Prompt], passes: list[list[Reply]], recorded: dict[str, Output]
    ) -> bool:
        """Two passes that give the baseline's own answers leave nothing for a third to find out."""
        if len(passes) < 2 or self._quality.states("repeats") or self._references.recording:
            return False
        for prompt, *replies in zip(prompts, *passes, strict=True):
            old = recorded.get(texts.prompt_id(prompt))
            if not old or not (
                old.unstable or outputs.hashes(texts.to_output(prompt, replies)) == {old.hash}
            ):
                return False
        return True

    def _parting(self, reply: Reply, old: Output, new: Output) -> Parting | None:
        if not self._session.greedy:
            return None
        return parting(
            self._scorer, reply.prompt_token_ids, old.token_ids, new.token_ids, self._quality.near_tie
        )

    def _find_partings(
        self, measurement: Measurement, prompt: Prompt, old: Output, replies: Sequence[Reply]
    ) -> None:
        for reply, new in ((reply, texts.to_output(prompt, [reply])) for reply in replies):
            with suppress(NotApplicable):
                if (
                    not outputs.prompt_changed(old, new)
                    and (pair := outputs.pair(old, new.hash)) not in measurement.partings
                    and (found := self._parting(reply, old, new))
                ):
                    measurement.partings[pair] = found

    @measuring
    def drift(
        self,
        prompts: Prompts | None = None,
        output_tokens: int | None = None,
        *,
        reuse: bool = False,
        **overrides: Unpack[Overrides],
    ) -> Run:
        """Scores the baseline's text, and fixed ones, on this server. Gives `top1_agreement` and `price_kl`."""
        if not self._quality.drift:
            raise Unused("quality.drift is off")
        require_ratings(self._session)
        measurement, chosen, tokens = self._texts("drift", prompts, output_tokens)
        entry, scorer, replies = self._entry(measurement), self._scorer, []
        rated, again = rate_fixed_texts(self._session, scorer, price_depth(self._deployment, self._preset))
        measurement.rated.extend(rated)
        measurement.rated_again.extend(again)
        if entry is None and scorer.rates_whole_texts:
            replies = self._generate(measurement, chosen, tokens, reuse=reuse)
        ids = [(text.prompt_ids, text.token_ids) for text in entry.scored] if entry else []
        scored = [
            score(scorer, *pair) for pair in ids or [(r.prompt_token_ids, r.token_ids) for r in replies]
        ]
        measurement.scored.extend(filter(None, scored) if all(scored) else ())
        figures = drift_figures(entry, measurement) if entry else {}
        measurement.metrics.update({name: Summary.of(value) for name, value in figures.items()})
        return Run(measurement, replies)

    @measuring
    def consistency(
        self,
        against: str,
        prompts: Prompts | None = None,
        output_tokens: int | None = None,
        *,
        reuse: bool = False,
        **overrides: Unpack[Overrides],
    ) -> Run:
        """Answers alone and cold, against "batched", "cached", or another preset's recorded outputs.

        With `reuse` it takes the answers that `outputs()` got on this boot, and sends the cached ones together.
        """
        if not self._session.greedy:
            raise NotApplicable("with sampling on, a near tie cannot be told from a real difference")
        recorded = {} if against in ("batched", "cached") else self._recorded_outputs(against)
        measurement, chosen, tokens = self._texts(f"consistency {against}", prompts, output_tokens)
        if any(prompt.fields.get("temperature") for prompt in chosen):
            raise NotApplicable("with sampling on, a near tie cannot be told from a real difference")
        if against == "cached":
            block = self._session.description.block or 0
            ours, others, hits = texts.cold_and_cached(
                self._session,
                chosen,
                tokens,
                self._workload.api,
                block,
                reuse and len(chosen) <= MOST_TOGETHER,
            )
            if hits is None:
                raise NotApplicable("the server does not say what came from its cache, so no hit is proven")
            if hits == 0:
                raise NothingCached("nothing came from the prefix cache")
        else:
            ours = self._generate(measurement, chosen, tokens, reuse=reuse)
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
        if (found := self._parting(reply, other, own)) is None:
            raise NotApplicable(
                "the texts differ, and without logprobs a near tie cannot be told from a fault"
            )
        return Graded(
            Grade.OK if found.is_tie else Grade.DIFFERS,
            reply,
            f"{found}; {other.text[:70]!r} / {own.text[:70]!r}",
        )
