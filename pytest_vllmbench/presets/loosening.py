"""Which rules of a preset ask for less than those of an earlier version of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from .expectations import Expectation, parse_expectations
from .flags import as_text, nest
from .rules import with_rules
from .schema import Preset

RULE_SECTIONS = {"gate", "expect", "log", "quality"}
_LOWER_IS_STRICTER = ("tolerance", "drift", "max_kl", "max_logprob_change", "max_vector_change", "near_tie")
_HIGHER_IS_STRICTER = ("min_agreement", "min_recall", "min_pass_rate", "min_acceptance", "enabled")
_OUTPUTS_BY_STRICTNESS = ["off", "warn", "ties-ok", "auto", "fail"]


@dataclass(frozen=True)
class Change:
    """One rule in two versions of a preset. None means that it is not set."""

    path: tuple[str, ...]
    old: Any
    new: Any

    def __str__(self) -> str:
        old, new = ("unset" if value is None else as_text(value) for value in (self.old, self.new))
        return f"{'.'.join(self.path)}: {old} -> {new}"


def _changes(old: Any, new: Any, path: tuple[str, ...] = ()) -> Iterator[Change]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _changes(old.get(key), new.get(key), (*path, key))
    elif old != new:
        yield Change(path, old, new)


def _implies(new: Expectation, old: Expectation) -> bool:
    if (new.operator, new.percent) != (old.operator, old.percent):
        return False
    return new.number == old.number or old.holds(new.limit(), "")


def _expects_more(name: str, old: Any, new: Any) -> bool:
    before, after = (parse_expectations({} if side is None else {name: side}) for side in (old, new))
    return all(any(_implies(wanted, earlier) for wanted in after) for earlier in before)


def _is_stricter(change: Change, base: Preset) -> bool:
    """Tells whether a change surely asks for more. One that cannot be ordered does not."""
    old, new = change.old, change.new
    match change.path:
        case ("expect", name):
            return _expects_more(name, old, new)
        case ("log", _) | ("gate", "metrics") if old is not None and new is not None:
            return set(new) >= set(old)
        case ("gate", "waive"):
            return set(new) <= set(old)
        case ("gate", "tolerances", _) if new is not None:
            return bool(new <= (base.gate.tolerance if old is None else old))
        case ("gate", "outputs"):
            return _OUTPUTS_BY_STRICTNESS.index(new) > _OUTPUTS_BY_STRICTNESS.index(old)
        case ("gate", "confirm"):
            return new is False
        case ("quality", *_, name) if name in _HIGHER_IS_STRICTER and old is not None and new is not None:
            return bool(new > old)
        case (*_, name) if name in _LOWER_IS_STRICTER and old is not None and new is not None:
            return bool(new < old)
    return False


def loosened(base: Preset, own: Preset) -> list[Change]:
    before, after = (preset.model_dump(include=RULE_SECTIONS) for preset in (base, own))
    return [change for change in _changes(before, after) if not _is_stricter(change, base)]


def undone(preset: Preset, changes: list[Change]) -> Preset:
    """Gives the preset with the old value of each of these rules."""
    for change in changes:
        preset = with_rules(preset, nest(list(change.path), change.old))
    return preset
