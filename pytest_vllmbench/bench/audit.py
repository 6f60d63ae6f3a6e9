"""The checks that need no baseline to find a server that is fluent and wrong."""

from collections.abc import Sequence
from typing import get_args

from typing_extensions import Unpack

from ..errors import InputError, NotApplicable, Unused, suggest
from ..gate.audit import fault_of, is_suspect
from ..gate.obligations.of_audit import limit_for, metric_of
from ..presets.schema import AuditPath
from ..quality import agent, thinking
from ..quality.paths import Paths
from ..records.findings import Code
from ..records.results import Measurement, Summary
from .answers import ANSWER_BUDGET, QualityBench
from .base import Overrides, measuring
from .limits import audit_sizes, dies_when_sampling
from .run import Run

PATHS: tuple[str, ...] = get_args(AuditPath)
THINKING_BUDGET = 1024


class AuditBench(QualityBench):
    """What is left as None comes from the preset's `quality`."""

    @measuring
    def audit(self, paths: Sequence[str] | None = None, **overrides: Unpack[Overrides]) -> Run:
        """Scores the server's decoded tokens with its own prefill, on each of the `paths`. Needs no baseline."""
        settings = self._quality.audit
        asked = [paths] if isinstance(paths, str) else list(PATHS if paths is None else paths)
        for path in (path for path in asked if path not in PATHS):
            raise InputError(f"audit: unknown path '{path}'; {suggest(path, PATHS)}")
        if not settings.enabled or (settings.paths is not None and not set(asked) & set(settings.paths)):
            raise Unused("quality.audit turns this off")
        measurement = self._open("audit", [], {}, quality=True)
        if overrides.get("sampling") or overrides.get("extra_body"):
            measurement.note(Code.NOT_SENT, "the audit sets its own sampling, so only `model` is used")
        floor, ways = (
            self._scorer.floor,
            Paths(self._session, self._scorer, audit_sizes(self._deployment, self._preset)),
        )
        for path in (path for path in PATHS if path in asked):
            self._notebook.begin(f"path '{path}'")
            try:
                self._require_safe(path)
                measurement.paths[path] = [getattr(ways, path)(False)]
                self._try_suspects_again(measurement, ways)
            except NotApplicable as why:
                measurement.not_covered[path] = str(why)
                measurement.note(Code.NOT_COVERED, f"the audit's path '{path}': {why}")
        if not measurement.paths:
            raise NotApplicable(
                "; ".join(dict.fromkeys(measurement.not_covered.values())) or "no path was asked for"
            )
        figures = {
            metric_of(p): t[-1].surprise if t[-1].kl is None else t[-1].kl
            for p, t in measurement.paths.items()
        }
        if divergences := [tries[-1].kl for tries in measurement.paths.values() if tries[-1].kl is not None]:
            figures = {"audit_kl": max(divergences), "audit_floor": floor, **figures}
        measurement.metrics.update({name: Summary.of(value) for name, value in figures.items()})
        return Run(measurement)

    def _require_safe(self, path: str) -> None:
        chosen = self._quality.audit.paths
        if chosen is not None and path not in chosen:
            raise NotApplicable("quality.audit.paths leaves it out")
        if path == "sampled" and chosen is None and dies_when_sampling(self._deployment):
            raise NotApplicable(
                "vLLM's CPU build can die when it samples under speculation; quality.audit.paths can ask for it"
            )

    def _try_suspects_again(self, measurement: Measurement, ways: Paths) -> None:
        """At once, while the server is in the same state. Each new path may tighten the limit of those before it."""
        for path, tries in measurement.paths.items():
            limit = limit_for(measurement, path, self._references.own, self._quality.audit.max_kl)
            if len(tries) == 1 and is_suspect(tries[0], limit):
                tries.append(getattr(ways, path)(True))
            if path == "alone" and fault_of(tries, limit):
                return  # then the others are wrong as a matter of course

    @measuring
    def agent(self, **overrides: Unpack[Overrides]) -> Run:
        """A session with a dozen tools on a warm cache, then a cold canary. Gives `agent_pass_rate`."""
        if not self._quality.agent:
            raise Unused("quality.agent is off")
        budget, session = self._budget(ANSWER_BUDGET), self._session
        with self._needing_tools():
            measurement = self._open("agent", agent.prompts(), {}, quality=True, budget=budget)
            if session.description.made_a_call is False and not (
                self._quality.tools or self._entry(measurement)
            ):
                raise NotApplicable(
                    "this model made no tool call when it was asked for one; quality.tools: true insists"
                )
            graded, flaws = agent.play(session, self._with_thoughts(budget), self._quality.collapse)
        return self._tally(measurement, "agent_pass_rate", graded, flaws)

    @measuring
    def thinking(self, **overrides: Unpack[Overrides]) -> Run:
        """One request with thinking on, whose content must hold no tag. Skips where no reasoning parser is set."""
        identity = self._deployment.identity
        has_parser = any(key.replace("_", "-").endswith("reasoning-parser") for key in identity)
        if not self._quality.thinking or not (has_parser or self._preset.launch.url):
            raise Unused(
                "no reasoning parser is set" if self._quality.thinking else "quality.thinking is off"
            )
        budget = max(self._preset.sampling.max_tokens or 0, THINKING_BUDGET)
        measurement = self._open("thinking", [], {}, quality=True)
        reply, flaws = thinking.ask(self._session, budget, has_parser)
        self._notebook.report(measurement, flaws)
        return Run(measurement, [reply])
