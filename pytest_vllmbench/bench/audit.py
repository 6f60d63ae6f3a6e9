"""The audit, which needs no baseline to find a server that is fluent and wrong."""

from collections.abc import Sequence
from typing import get_args

from msgspec.structs import replace
from typing_extensions import Unpack

from ..errors import InputError, NotApplicable, Unused, suggest
from ..gate.audit import fault_of, is_suspect, is_too_thin
from ..gate.obligations.of_audit import limit_for, metric_of
from ..presets.schema import AuditPath
from ..quality import known_bugs
from ..quality.paths import Paths
from ..records.findings import Code, Flawed
from ..records.results import Measurement, PathTry, Summary
from .call import Call, Overrides
from .limits import audit_sizes, dies_when_sampling, lossy_cache
from .run import Run

PATHS: tuple[str, ...] = get_args(AuditPath)
EXACT = 1e-6  # a floor over this shows that the sums are not really in float32


def audit(call: Call, paths: Sequence[str] | None = None, **overrides: Unpack[Overrides]) -> Run:
    """Scores the server's decoded tokens with its own prefill, on each of the `paths`. Needs no baseline."""
    settings = call.quality.audit
    asked = [paths] if isinstance(paths, str) else list(PATHS if paths is None else paths)
    for path in (path for path in asked if path not in PATHS):
        raise InputError(f"audit: unknown path '{path}'; {suggest(path, PATHS)}")
    if not settings.enabled or (settings.paths is not None and not set(asked) & set(settings.paths)):
        raise Unused("quality.audit turns this off")
    measurement = call.open("audit", [], {}, quality=True)
    if overrides.get("sampling") or overrides.get("extra_body"):
        measurement.note(Code.NOT_SENT, "the audit sets its own sampling, so only `model` is used")
    floor = call.scorer.floor
    if call.scorer.needs_padding:
        measurement.note(Code.KNOWN_BUG, known_bugs.SHORT_SCORING)
    ways = Paths(call.session, call.scorer, audit_sizes(call.deployment, call.preset))
    for path in (path for path in PATHS if path in asked):
        call.notebook.begin(f"path '{path}'")
        try:
            _require_safe(call, path)
            measurement.paths[path] = [_try(call, ways, path, again=False)]
            _try_suspects_again(call, measurement, ways)
        except NotApplicable as why:
            measurement.not_covered[path] = str(why)
    for path, tries in list(measurement.paths.items()):
        if is_too_thin(tries, limit_for(measurement, path, call.references.own, call.preset)):
            del measurement.paths[path]
            measurement.not_covered[path] = (
                f"only {tries[0].tokens} token(s) could be rated; quality.score_limit can allow more"
            )
    reasons = dict.fromkeys(measurement.not_covered.values())
    for reason in reasons:
        untried = ", ".join(f"'{path}'" for path, why in measurement.not_covered.items() if why == reason)
        measurement.note(Code.NOT_COVERED, f"did not try {untried}: {reason}")
    if not measurement.paths:
        raise NotApplicable("; ".join(reasons) or "no path was asked for")
    figures = {
        metric_of(p): t[-1].surprise if t[-1].kl is None else t[-1].kl for p, t in measurement.paths.items()
    }
    if divergences := [tries[-1].kl for tries in measurement.paths.values() if tries[-1].kl is not None]:
        figures = {"audit_kl": max(divergences), "audit_floor": floor, **figures}
    measurement.metrics.update({name: Summary.of(value) for name, value in figures.items()})
    return Run(measurement)


def _require_safe(call: Call, path: str) -> None:
    chosen = call.quality.audit.paths
    if chosen is not None and path not in chosen:
        raise NotApplicable("left out by quality.audit.paths")
    if path == "sampled" and chosen is None and dies_when_sampling(call.deployment):
        raise NotApplicable(f"{known_bugs.CPU_SAMPLING}; quality.audit.paths can ask for it")


def _try(call: Call, ways: Paths, path: str, again: bool) -> PathTry:
    """Tries a path, and adds what the setup says about its result."""
    identity = call.deployment.identity
    has_bug = path == "sampled" and dies_when_sampling(call.deployment)
    try:
        found: PathTry = getattr(ways, path)(again)
    except Flawed as error:
        if not has_bug:
            raise
        detail = f"{error.detail}; {known_bugs.CPU_SAMPLING}"
        raise Flawed(error.code, detail, error.timed_out, error.status) from None
    method = identity.get("server.speculative-config.rejection_sample_method", "")
    cache = lossy_cache(call.deployment)
    return replace(
        found,
        float32=identity.get("server.dtype") in ("float32", "float") and found.floor < EXACT and not cache,
        lossy_cache=cache,
        cache_gap=call.scorer.cache_gap if cache else None,
        known_cause=known_bugs.CPU_SAMPLING if has_bug else known_bugs.wrong_drafts_by_design(method),
    )


def _try_suspects_again(call: Call, measurement: Measurement, ways: Paths) -> None:
    """At once, while the server is in the same state. Each new path may tighten the limit of those before it."""
    for path, tries in measurement.paths.items():
        limit = limit_for(measurement, path, call.references.own, call.preset)
        if len(tries) == 1 and is_suspect(tries[0], limit):
            tries.append(_try(call, ways, path, again=True))
        if path == "alone" and fault_of(tries, limit):
            return  # then the others are wrong as a matter of course
