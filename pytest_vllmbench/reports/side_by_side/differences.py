"""Why two numbers are not comparable. Each function gives the reason, or nothing."""

from collections.abc import Sequence

from ...gate.baseline import Entry
from ...records.identity import identity_changes
from ...redact import scrub_data
from .columns import Column

MOST_NAMED = 3
# These parts of a workload are digests or are long, so their values would say nothing.
_IN_WORDS = {
    "prompts": "other prompts",
    "tokenizer": "another tokenizer",
    "sampling": "other sampling",
    "extra_body": "other request fields",
}


def some_of(reasons: Sequence[str]) -> str:
    named = "; ".join(reasons[:MOST_NAMED])
    if len(reasons) > MOST_NAMED:
        return f"{named}; and {len(reasons) - MOST_NAMED} more"
    return named


def of_machines(first: Column, other: Column) -> str:
    ours = first.machine
    theirs = other.machine
    if not (ours.facts and theirs.facts):
        return "one of the machines is unknown"
    if ours.changes_since(theirs) and theirs.changes_since(ours):
        return f"another machine ({some_of(identity_changes(ours.facts, theirs.facts))})"
    if not set(ours.names) & set(theirs.names):
        return "another machine of the same kind"
    return ""


def of_models(first: Column, other: Column) -> str:
    models = {column.identity.get("model") for column in (first, other)}
    revisions = {column.identity.get("model.revision") for column in (first, other)}
    if None in models:
        return "one of the models is unknown"
    if len(models) > 1:
        return "another model"
    if len(revisions) > 1 and None not in revisions:
        return "another revision of the model"
    return ""


def of_entries(first: Entry, other: Entry) -> str:
    ours = scrub_data(first.workload)
    theirs = scrub_data(other.workload)
    keys = sorted(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key))
    reasons = []
    if "formulas" in keys:
        keys.remove("formulas")
        reasons.append("another version of the metric's formula")
    has_cases = bool(first.grades or first.counts)
    if has_cases and "prompts" in keys:
        keys.remove("prompts")
        reasons.append("other cases")
    elif first.grades.keys() != other.grades.keys() or first.counts != other.counts:
        reasons.append("other cases")
    changes = []
    for key in keys:
        if key not in _IN_WORDS:
            changes.append(f"{key}: {ours.get(key, 'unset')} -> {theirs.get(key, 'unset')}")
    if changes and "prompts" in keys:  # other sizes bring other prompts
        keys.remove("prompts")
    changes += [_IN_WORDS[key] for key in keys if key in _IN_WORDS]
    if changes:
        reasons.append(f"another workload ({some_of(changes)})")
    return ", and ".join(reasons)
