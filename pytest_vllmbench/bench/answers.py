"""The quality checks that a test can ask for."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from os import environ
from pathlib import Path
from typing import Any, Literal

from ..client.control import Refused
from ..client.session import Session
from ..errors import InputError, InvalidMeasurement, NotApplicable
from ..importers.prompts import to_prompt
from ..importers.rows import read_rows, spelled
from ..presets.library import with_variables
from ..quality import canaries, cases, needle, texts
from ..quality.cases import Question
from ..quality.checks import check_question
from ..quality.rescoring import drift_figures, parting, score
from ..quality.tools import CASES, grade_tools
from ..records.raw import Prompt, Reply, Request
from ..records.results import Output, Summary
from ..servers.server import Server
from ..workloads.plans import repeated
from ..workloads.realistic import class_prompts
from .ledger import Ledger, Prompts
from .run import Run

NEEDLE_BUDGET = 64
ANSWER_BUDGET = 256
Length = int | Literal["max"]


class QualityBench:
    """What is left as None comes from the preset's `quality`."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._quality = ledger.preset.quality

    def _open(self, kind: str, prompts: Sequence[Prompt], params: Mapping[str, Any], **hidden: Any) -> Run:
        self._ledger.phase = kind
        return self._ledger.open(kind, prompts, params, quality=True, **hidden)

    def _budget(self, default: int) -> int:
        return self._ledger.preset.sampling.max_tokens or default

    def _tally(self, run: Run, metric: str, graded: Mapping[str, tuple[str, str]]) -> Run:
        cases.tally(run.measurement, metric, graded)
        collapsed = [name for name, status in run.cells.items() if status == "collapsed"]
        self._ledger.report(
            run.measurement, [("collapsed", f"{n}: {run.measurement.details[n]}") for n in collapsed]
        )
        return run

    def _ask(self, kind: str, metric: str, questions: Sequence[Question]) -> Run:
        budget = self._budget(ANSWER_BUDGET)
        run = self._open(kind, [question.prompt for question in questions], {}, budget=budget)
        return self._tally(
            run, metric, cases.ask(self._ledger.session, questions, budget, self._quality.collapse)
        )

    def needle(
        self,
        length: Length | Sequence[Length],
        depths: Sequence[float] | None = None,
        *,
        needles: int | None = None,
        decoys: int | None = None,
        load: int | None = None,
    ) -> Run:
        """Hides codes in prompts of `length` tokens, or "max". With a `load`, that many requests run beside."""
        quality, session, budget = self._quality, self._ledger.session, self._budget(NEEDLE_BUDGET)
        depths = list(quality.needle_depths if depths is None else depths)
        needles, decoys = needles or quality.needles, quality.decoys if decoys is None else decoys
        load = quality.needle_load if load is None else load
        if not depths or not all(0 <= depth <= 1 for depth in depths) or needles + decoys > 12:
            raise InputError("needle: depths run from 0 to 1, and needles and decoys are 12 at most together")
        asked = [length] if isinstance(length, (int, str)) else list(length)
        if "max" in asked and session.context_limit is None:
            raise NotApplicable("the server does not report its context limit")
        lengths = [(session.context_limit or 0) - budget if size == "max" else int(size) for size in asked]
        session.require_room(max(lengths) + budget)
        seed = self._ledger.preset.workload.seed
        questions = [
            needle.needle_question(session, n, at, needles, decoys, seed) for n in lengths for at in depths
        ]
        questions.append(
            needle.needle_question(session, min(lengths), None, needles, decoys, seed, depths[0])
        )
        params = {"lengths": lengths, "depths": depths, "needles": needles, "decoys": decoys, "load": load}
        run = self._open("needle", [question.prompt for question in questions], params, budget=budget)
        graded = cases.ask(session, questions, budget, quality.collapse, repeated(class_prompts(2), load))
        if graded.pop(needle.CONTROL)[0] == "ok":
            run.measurement.note(
                "leak",
                "fail",
                "the control gave a code that its prompt does not hold, so recall proves nothing",
            )
        return self._tally(run, "recall", graded)

    def canaries(self, kinds: Sequence[str] | None = None) -> Run:
        """Copy a phrase, do arithmetic, fill JSON fields. Gives `canary_pass_rate`."""
        if not (questions := canaries.canary_questions(self._quality.canaries if kinds is None else kinds)):
            raise NotApplicable("no canaries are chosen; the kinds are copy, arithmetic and json")
        return self._ask("canaries", "canary_pass_rate", questions)

    def structured_output(self) -> Run:
        """Answers under a JSON Schema. Gives `structured_pass_rate`."""
        if not self._quality.structured:
            raise NotApplicable("quality.structured is off")
        return self._ask("structured", "structured_pass_rate", canaries.structured_questions())

    def tool_calls(self) -> Run:
        """Gives `tool_pass_rate`. Skips where the server has no tool parser, unless `quality.tools` is true."""
        if self._quality.tools is False:
            raise NotApplicable("quality.tools is off")
        budget = self._budget(ANSWER_BUDGET)
        run = self._open("tools", [Prompt.of(text) for text, _ in CASES.values()], {}, budget=budget)
        try:
            return self._tally(
                run, "tool_pass_rate", grade_tools(self._ledger.session, budget, self._quality.collapse)
            )
        except Refused as refusal:
            if "enable-auto-tool-choice" in str(refusal) and not self._quality.tools:
                raise NotApplicable("the server runs without --enable-auto-tool-choice") from None
            raise

    def checks(
        self, given: str | Path | Sequence[Mapping[str, Any]], check: Callable[[str], object] | None = None
    ) -> Run:
        """Your own prompts, each with exact, contains, regex, schema, judge or a `check` function."""
        if isinstance(given, (str, Path)):
            rows = read_rows(self._ledger.path(given))
        else:
            rows = [(f"checks[{index}]", row) for index, row in enumerate(given)]
        if not rows:
            raise InputError("checks: the list is empty")
        with ExitStack() as cleanup:
            judge, questions = cache(lambda: self._judge(cleanup)), {}
            for number, (where, row) in enumerate(rows, 1):
                fields = {"check": check, **(spelled(row) if isinstance(row, Mapping) else {})}
                name = str(fields.get("name") or fields.get("id") or f"check {number}")
                if name in questions:
                    raise InputError(f"{where}: name: '{name}' is used twice; rename one")
                questions[name] = check_question(name, to_prompt(row, where), fields, where, judge)
            run = self._ask("checks", "check_pass_rate", list(questions.values()))
        if judged := sum(name.endswith("(model-judged)") for name in run.cells):
            run.measurement.note(
                "model_judged", "mark", f"{judged} answer(s) were graded by {self._quality.judge}"
            )
        return run

    def _judge(self, cleanup: ExitStack) -> Session:
        preset = self._ledger.other_presets.get(self._quality.judge or "")
        if preset is None or not preset.launch.url:
            raise InputError("a `judge` check needs quality.judge to name a preset with launch.url")
        server = Server(with_variables(preset, environ))
        cleanup.callback(server.close)
        server.wait_until_ready(self._ledger.deployment.site.say)
        return server.session

    def _texts(
        self, kind: str, prompts: Prompts | None, output_tokens: int | None
    ) -> tuple[Run, list[Prompt], int]:
        chosen = self._ledger.prompts(
            (self._quality.prompts or texts.PROMPTS) if prompts is None else prompts
        )
        chosen, tokens = repeated(chosen, len(chosen)), output_tokens or self._quality.output_tokens
        timeouts = self._ledger.preset.timeouts
        self._ledger.session.wait_until_idle(
            timeouts.idle, timeouts.idle_poll
        )  # a shared batch changes the text
        return (
            self._open(kind, chosen, {"output_tokens": tokens}, api=self._ledger.preset.workload.api),
            chosen,
            tokens,
        )

    def _generate(
        self, run: Run, prompts: Sequence[Prompt], tokens: int, concurrency: int = 1
    ) -> list[Reply]:
        session = self._ledger.session
        requests: list[Request] = texts.requests_for(
            session, prompts, tokens, self._ledger.preset.workload.api
        )
        replies = session.ask(requests, concurrency)
        found = (
            cases.collapse_of(*pair, self._quality.collapse) for pair in zip(requests, replies, strict=True)
        )
        self._ledger.report(run.measurement, [("collapsed", flaw) for flaw in found if flaw])
        run.replies += replies
        return replies

    def outputs(self, prompts: Prompts | None = None, output_tokens: int | None = None) -> Run:
        """Hashes the answers. One that was stable in the baseline and is now another fails, with a diff."""
        run, chosen, tokens = self._texts("outputs", prompts, output_tokens)
        passes = [self._generate(run, chosen, tokens) for _ in range(self._quality.repeats)]
        for prompt, *replies in zip(chosen, *passes, strict=True):
            run.measurement.outputs[texts.prompt_id(prompt)] = texts.to_output(prompt, replies)
            self._ledger.prompt_ids[texts.prompt_id(prompt)] = replies[0].prompt_token_ids
        share = sum(not output.unstable for output in run.outputs) / len(run.outputs)
        run.measurement.metrics["stable_share"] = Summary(share, [share])
        return run

    def drift(self, prompts: Prompts | None = None, output_tokens: int | None = None) -> Run:
        """Scores the baseline's text on this server. Gives `top1_agreement` and `logprob_change`."""
        ledger = self._ledger
        if ledger.session.engine != "vllm":
            raise NotApplicable("the drift score needs vLLM's prompt logprobs")
        run, chosen, tokens = self._texts("drift", prompts, output_tokens)
        entry = ledger.judge.entry(run.measurement)
        if entry and entry.scored and ledger.mode == "gate":
            figures = drift_figures(ledger.session, entry.scored)
            run.measurement.metrics = {name: Summary(value, [value]) for name, value in figures.items()}
        else:
            replies = self._generate(run, chosen, tokens)
            run.measurement.scored = [score(ledger.session, r.prompt_token_ids, r.token_ids) for r in replies]
        return run

    def consistency(
        self, against: str, prompts: Prompts | None = None, output_tokens: int | None = None
    ) -> Run:
        """Answers alone and cold, against "batched", "cached", or another preset's recorded outputs."""
        ledger, session = self._ledger, self._ledger.session
        if not session.greedy:
            raise NotApplicable("with sampling on, a near tie cannot be told from a real difference")
        recorded = {} if against in ("batched", "cached") else self._recorded_outputs(against)
        run, chosen, tokens = self._texts(f"consistency {against}", prompts, output_tokens)
        if against == "cached":
            ours, others = texts.cold_and_cached(session, chosen, tokens, ledger.preset.workload.api)
            if all(reply.cached_tokens == 0 for reply in others):
                raise NotApplicable("nothing came from the prefix cache")
        else:
            ours = self._generate(run, chosen, tokens)
            others = self._generate(run, chosen, tokens, len(chosen)) if against == "batched" else []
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
        return self._tally(run, "consistency_rate", graded)

    def _recorded_outputs(self, preset: str) -> dict[str, Output]:
        if (baseline := self._ledger.other_baselines.get(preset)) is None:
            raise InvalidMeasurement(
                f"{preset} has no baseline on this machine; name it in quality.reference, "
                f"and run `vllmbench record {preset}`"
            )
        found = {
            name: out
            for entry in baseline.entries.values()
            for name, out in entry.outputs.items()
            if not out.unstable
        }
        if not found:
            raise InvalidMeasurement(f"the baseline of {preset} has no stable output")
        return found

    def _agreement(self, prompt: Prompt, reply: Reply, other: Output) -> tuple[str, str]:
        own = texts.to_output(prompt, [reply])
        shared = min(len(own.token_ids), len(other.token_ids))  # the two may have had different budgets
        if own.hash == other.hash or (shared and own.token_ids[:shared] == other.token_ids[:shared]):
            return "ok", ""
        if not shared:
            raise NotApplicable(
                "the texts differ, and without token ids a near tie cannot be told from a fault"
            )
        session = self._ledger.session
        tie, phrase = parting(
            session, reply.prompt_token_ids, other.token_ids, own.token_ids, self._quality.near_tie
        )
        return "ok" if tie else "differs", f"{phrase}; {other.text[:70]} / {own.text[:70]}"
