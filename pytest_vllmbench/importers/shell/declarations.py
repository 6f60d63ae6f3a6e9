"""Assignments, `export`, `local` and `unset`."""

from tree_sitter import Node

from .. import marks
from .commands import assignment
from .expansion import Expander
from .journey import Journey
from .scope import Scope, Value
from .syntax import descendants, text_of, word_of, words_of

Frame = dict[
    str, tuple[Value | None, bool, bool]
]  # what a local hides: its value, if it had one, if it was exported


def _name_of(node: Node) -> str:
    return text_of(node.child_by_field_name("name")).partition("[")[0]


def assign(scope: Scope, expander: Expander, node: Node) -> str:
    name, (target, sign, *given) = _name_of(node), node.children
    adds, old = sign.type == "+=", scope.get(name)
    if target.type == "subscript" or (given and given[0].type == "array" and "]=" in text_of(given[0])):
        scope.set(name, [marks.unknown(text_of(node))])
    elif given and given[0].type == "array":
        items = [field for word in words_of(given[0].children[1:-1]) for field in expander.fields(word)]
        scope.set(name, [*([old] if isinstance(old, str) else old or []), *items] if adds else items)
    else:
        text = expander.text(word_of(*given))
        if old is None:  # it extends a variable that is not set here, such as a search path
            text = text.replace(
                marks.reference(name), marks.reference(name, optional=text != marks.reference(name))
            )
        if isinstance(old, list):
            scope.set(name, ["".join(old[:adds]) + text, *old[1:]])
        else:
            scope.set(name, (old or "") + text if adds else text)
    return name


def declare(scope: Scope, expander: Expander, journey: Journey, node: Node, frame: Frame | None) -> bool:
    keyword, parts = node.children[0].type, [part for part in node.children[1:] if part.type != "comment"]
    options = "".join(text_of(part) for part in parts if text_of(part).startswith("-"))
    others = words_of(
        part for part in parts if part.type != "variable_assignment" and not text_of(part).startswith("-")
    )
    given = [field for word in others for field in expander.fields(word)]
    for reason in (reason for word in given if not assignment(word) for reason in marks.reasons(word)):
        journey.puzzled(f"the script takes variables from {reason}")
        scope.clouded_by = f"`{keyword}`"
    assignments = [part for part in parts if part.type == "variable_assignment"]
    names = [*map(_name_of, assignments), *(word.partition("=")[0] for word in given)]
    is_local = frame is not None and keyword not in ("export", "readonly") and "g" not in options
    for name in names:
        if frame is not None and is_local and name not in frame:
            frame[name] = scope.variables.get(name), name in scope.variables, name in scope.exported
            if name in given:
                scope.variables[name] = None
    before, new = scope.copy(), {}
    for part in assignments:  # all are expanded before any is set
        new[_name_of(part)] = scope.variables[assign(scope, expander, part)]
        scope.variables = dict(before.variables)
    scope.variables |= new
    for name, value in filter(None, map(assignment, given)):
        scope.set(name, value)
    for name in names:
        if set(options) & set("Ailun" if keyword != "export" else ""):
            scope.set(name, marks.unknown(f"`{keyword} {options} {name}`"))
        if keyword == "export" and "n" in options:
            scope.exported.discard(name)
        elif keyword == "export" or "x" in options:
            scope.exported.add(name)
    return True


def restore(scope: Scope, frame: Frame) -> None:
    for name, (value, was_set, was_exported) in frame.items():
        scope.variables[name] = value
        if not was_set:
            del scope.variables[name]
        (scope.exported.add if was_exported else scope.exported.discard)(name)


def unset(scope: Scope, expander: Expander, node: Node) -> bool:
    for name in (expander.text(word) for word in words_of(node.children[1:])):
        if "[" in name:
            scope.set(name.partition("[")[0], [marks.unknown(text_of(node))])
        else:
            scope.variables[name] = None
            scope.exported.discard(name)
    return True


def cloud(scope: Scope, node: Node, reason: str) -> None:
    """Makes unknown all that a loop assigns."""
    for inner in descendants(node):
        if inner.type == "variable_assignment":
            scope.set(_name_of(inner), marks.unknown(reason))
        elif inner.type == "command_name" and text_of(inner) in ("shift", "set"):
            scope.arguments = [marks.unknown(reason)]
