"""The sums of $((...)), as far as they assign nothing."""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.USub: operator.neg,
    ast.Div: lambda a, b: abs(a) // abs(b) * (1 if a * b >= 0 else -1),
    ast.Mod: lambda a, b: abs(a) % abs(b) * (1 if a >= 0 else -1),
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne,
}  # fmt: skip
ASSIGNS = re.compile(r"\+\+|--|(?<![<>=!])=(?!=)")


def _value(node: ast.expr, variable: Callable[[str], str | None]) -> int:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.Name(name):
            text = variable(name)
            return 0 if text == "" else int(str(text), 0)
        case ast.UnaryOp(op, operand):
            return int(_OPERATORS[type(op)](_value(operand, variable)))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            return int(_OPERATORS[type(op)](_value(left, variable), _value(right, variable)))
        case ast.BoolOp(op, values):
            return int((all if isinstance(op, ast.And) else any)(_value(one, variable) for one in values))
    raise ValueError


def calculate(text: str, variable: Callable[[str], str | None]) -> int | None:
    if ASSIGNS.search(text) or len(text) > 200:
        return None
    try:
        found = _value(
            ast.parse(text.replace("&&", " and ").replace("||", " or ").strip(), mode="eval").body, variable
        )
    except (SyntaxError, ValueError, LookupError, ArithmeticError):
        return None
    return found if abs(found) < 1 << 63 else None
