"""A calculator for word problems. It reads arithmetic, and runs no code."""

import ast
import math
import operator

MOST_CHARACTERS = 500
OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}


def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers, parentheses and + - * / // % **, such as (48 + 24) / 3
    """
    if len(expression) > MOST_CHARACTERS:
        raise ValueError(f"an expression may have {MOST_CHARACTERS} characters")
    value = _value(ast.parse(expression.strip(), "expression", "eval").body)
    if not math.isfinite(value):
        raise OverflowError("the result is too large")
    return f"{value + 0.0:.15g}"  # Adding turns -0 into 0.


def _value(node: ast.expr) -> float:
    """In floats, so that no power can take long."""
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            return float(number)
        case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
            return OPERATORS[type(op)](_value(operand))
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            return OPERATORS[type(op)](_value(left), _value(right))
    raise ValueError(f"{ast.unparse(node)} is not made of numbers and + - * / // % **")
