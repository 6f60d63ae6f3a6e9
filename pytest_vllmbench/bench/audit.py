"""The checks that need no baseline to find a server that is fluent and wrong."""

from collections.abc import Sequence
from typing import get_args

from msgspec.structs import replace
from typing_extensions import Unpack

from ..errors import InputError, NotApplicable, Unused, suggest
from ..gate.audit import fault_of, is_suspect, is_too_thin
from ..gate.obligations.of_audit import limit_for, metric_of
from ..presets.schema import AuditPath
from ..quality import agent, known_bugs, thinking
from ..quality.paths import Paths
from ..records.findings import Code, Flawed
from ..records.results import Measurement, PathTry, Summary
from .answers import ANSWER_BUDGET, QualityBench
from .base import Overrides, measuring
from .limits import audit_sizes, dies_when_sampling, lossy_cache
from .run import Run

PATHS: tuple[str, ...] = get_args(AuditPath)
THINKING_BUDGET = 1024
EXACT = 1e-6  # a floor over this shows that the sums are not really in float32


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
        floor = self._scorer.floor
        if self._scorer.needs_padding:
            measurement.note(Code.KNOWN_BUG, known_bugs.SHORT_SCORING)
        ways = Paths(self._session, self._scorer, audit_sizes(self._deployment, self._preset))
        for path in (path for path in PATHS if path in asked):
            self._notebook.begin(f"path '{path}'")
            try:
                self._require_safe(path)
                measurement.paths[path] = [self._try(ways, path, again=False)]
                self._try_suspects_again(measurement, ways)
            except NotApplicable as why:
                measurement.not_covered[path] = str(why)
        for path, tries in list(measurement.paths.items()):
            if is_too_thin(tries, limit_for(measurement, path, self._references.own, self._preset)):
                del measurement.paths[path]
                measurement.not_covered[path] = (
                    f"only {tries[0].tokens} token(s) could be rated; quality.score_limit can allow more"
                )
        for path, reason in measurement.not_covered.items():
            measurement.note(Code.NOT_COVERED, f"the audit's path '{path}': {reason}")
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
            raise NotApplicable(f"{known_bugs.CPU_SAMPLING}; quality.audit.paths can ask for it")

    def _try(self, ways: Paths, path: str, again: bool) -> PathTry:
        """Tries a path, and adds what the setup says about its result."""
        identity = self._deployment.identity
        has_bug = path == "sampled" and dies_when_sampling(self._deployment)
        try:
            found: PathTry = getattr(ways, path)(again)
        except Flawed as error:
            if not has_bug:
                raise
            detail = f"{error.detail}; {known_bugs.CPU_SAMPLING}"
            raise Flawed(error.code, detail, error.timed_out, error.status) from None
        method = identity.get("server.speculative-config.rejection_sample_method", "")
        cache = lossy_cache(self._deployment)
        return replace(
            found,
            float32=identity.get("server.dtype") in ("float32", "float")
            and found.floor < EXACT
            and not cache,
            lossy_cache=cache,
            cache_gap=self._scorer.cache_gap if cache else None,
            known_cause=known_bugs.CPU_SAMPLING if has_bug else known_bugs.wrong_drafts_by_design(method),
        )

    def _try_suspects_again(self, measurement: Measurement, ways: Paths) -> None:
        """At once, while the server is in the same state. Each new path may tighten the limit of those before it."""
        for path, tries in measurement.paths.items():
            limit = limit_for(measurement, path, self._references.own, self._preset)
            if len(tries) == 1 and is_suspect(tries[0], limit):
                tries.append(self._try(ways, path, again=True))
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
