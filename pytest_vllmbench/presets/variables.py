"""${NAME}, ${NAME:-default} and their relatives, as compose and the shell read them."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import InputError

_START = re.compile(r"\$(?:\$|\{([A-Za-z_]\w*)(:?[-?+])?|([A-Za-z_]\w*))")
_NESTING_LIMIT = 20

# Given a name and its default (None if it has none): the text to use, or None to use the variable.
Override = Callable[[str, str | None], str | None]


def closing_brace(text: str, start: int) -> int:
    depth = 1
    for index in range(start, len(text)):
        depth += {"{": 1, "}": -1}.get(text[index], 0)
        if depth == 0:
            return index
    raise InputError(f"a ${{ is never closed in {text[:60]!r}; add the }}")


def substitute(
    text: str,
    variables: Mapping[str, str],
    unset: Callable[[str], str],
    *,
    bare: bool = True,
    override: Override = lambda name, default: None,
) -> str:
    """`unset` gives the text for a variable with no value. Without `bare`, $NAME is left alone."""

    def expand(text: str, depth: int) -> str:
        if depth > _NESTING_LIMIT:
            raise InputError(f"variables are nested over {_NESTING_LIMIT} deep; simplify them")
        done, position = [], 0
        while match := _START.search(text, position):
            done.append(text[position : match.start()])
            position = match.end()
            name, operator, argument = match[1] or match[3], match[2] or "", ""
            if name is None:
                done.append("$" if bare or text[position : position + 1] == "{" else "$$")
                continue
            if match[1]:
                end = closing_brace(text, position)
                argument, position = text[position:end], end + 1
                if argument and not operator:
                    done.append(unset(name + argument))  # a shell form such as ${NAME%x}
                    continue
            elif not bare:
                done.append(match[0])
                continue
            value = variables.get(name)
            present = bool(value) if operator.startswith(":") else value is not None
            if (chosen := override(name, argument if operator.endswith("-") else None)) is not None:
                done.append(chosen)
            elif operator.endswith("+"):
                done.append(expand(argument, depth + 1) if present else "")
            elif present:
                done.append(value or "")
            else:
                done.append(expand(argument, depth + 1) if operator.endswith("-") else unset(name))
        return "".join(done) + text[position:]

    return expand(text, 0)


def map_strings(data: Any, change: Callable[[str], str]) -> Any:
    if isinstance(data, dict):
        return {key: map_strings(value, change) for key, value in data.items()}
    if isinstance(data, (list, tuple)):
        return [map_strings(item, change) for item in data]
    return change(data) if isinstance(data, str) else data
