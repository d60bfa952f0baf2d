"""Formulas in the sizes of dynamic axes, such as `past + length` or `length <= 512`.

They are a small part of Python's syntax, which is walked here and never run, so a file may hold
them.
"""

import ast
import math
import operator
import reprlib
from collections.abc import Callable, Mapping
from functools import lru_cache, reduce
from typing import Any

Functions = Mapping[str, Callable[..., Any]]

_LONGEST = 10_000  # characters
_MOST_BITS = 4096


def _power(base: Any, exponent: Any) -> Any:
    if type(base) is type(exponent) is int and base.bit_length() * exponent > _MOST_BITS:
        raise OverflowError("a power is too large")
    return base**exponent


_OPERATORS: dict[type, Callable[..., Any]] = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Pow: _power},
    **{ast.FloorDiv: operator.floordiv, ast.Div: operator.truediv, ast.Mod: operator.mod},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le},
    **{ast.Gt: operator.gt, ast.GtE: operator.ge},
    ast.USub: operator.neg,
    ast.Not: operator.not_,
}
FUNCTIONS: Functions = {
    function.__name__: function
    for function in (min, max, abs, int, float, round, math.floor, math.ceil)
}


@lru_cache(maxsize=4096)
def _parsed(formula: str) -> ast.expr:
    try:
        if len(formula) <= _LONGEST:
            return ast.parse(formula.strip(), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError):
        pass
    raise ValueError(f"{reprlib.repr(formula)} is no formula of sizes")


@lru_cache(maxsize=4096)
def names_in(formula: str) -> tuple[str, ...]:
    """The sizes that it reads. Raises `ValueError` if it is no formula."""
    found: dict[str, None] = {}
    pending: list[ast.expr] = [_parsed(formula)]
    while pending:
        match pending.pop():
            case ast.Name(id=name):
                found[name] = None
            case ast.Constant(value=int() | float()):
                pass
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                pending.append(operand)
            case (
                ast.BinOp(left=left, op=op, right=right)
                | ast.Compare(left=left, ops=[op], comparators=[right])
            ) if type(op) in _OPERATORS:
                pending += [right, left]
            case ast.BoolOp(values=operands):
                pending += reversed(operands)
            case ast.Call(func=ast.Name(id=name), args=operands, keywords=[]) if (
                name in FUNCTIONS and operands and (len(operands) == 1) != (name in ("min", "max"))
            ):
                pending += reversed(operands)
            case _:
                raise ValueError(f"{reprlib.repr(formula)} is no formula of sizes")
    return tuple(found)


def evaluate(formula: str, sizes: Mapping[str, Any], functions: Functions = FUNCTIONS) -> Any:
    """With other `functions`, the sizes may be a library's symbols."""

    def walk(node: Any) -> Any:
        match node:
            case ast.Name(id=name):
                return sizes[name]
            case ast.Constant(value=number):
                return number
            case ast.UnaryOp():
                return _OPERATORS[type(node.op)](walk(node.operand))
            case ast.BinOp():
                return _OPERATORS[type(node.op)](walk(node.left), walk(node.right))
            case ast.Compare():
                return _OPERATORS[type(node.ops[0])](walk(node.left), walk(node.comparators[0]))
            case ast.BoolOp():
                return (all if type(node.op) is ast.And else any)(map(walk, node.values))
        function, operands = functions[node.func.id], list(map(walk, node.args))
        return reduce(function, operands) if operands[1:] else function(*operands)

    names_in(formula)
    return walk(_parsed(formula))


def holds(condition: str, sizes: Mapping[str, int]) -> bool:
    """One that cannot be worked out, as after a division by zero, does not hold."""
    try:
        return bool(evaluate(condition, sizes))
    except (ArithmeticError, TypeError, RecursionError):
        return False


def rewritten(formula: str, names: Mapping[str, str]) -> str:
    """With other names or formulas in the place of these names."""

    class Renaming(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return _parsed(names[node.id]) if node.id in names else node

        def visit_Call(self, node: ast.Call) -> ast.expr:
            return ast.Call(node.func, list(map(self.visit, node.args)), [])

    return ast.unparse(Renaming().visit(ast.parse(formula.strip(), mode="eval")))
