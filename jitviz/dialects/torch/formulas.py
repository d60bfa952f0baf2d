"""PyTorch's symbolic sizes as the formulas of `jitviz.lite.formulas`, and back."""

import ast
from collections.abc import Mapping
from functools import reduce
from typing import Any

import sympy
import torch

from jitviz.lite import formulas

Expression = Any  # sympy's
Names = Mapping[Expression, str]

SYMBOLIC_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
# It asks whether its target's elements overlap, and copies alike whatever the answer.
COPY = "aten.copy_.default"
_SYMBOLIC_FUNCTIONS: dict[str, Any] = {
    **formulas.FUNCTIONS,
    **{"min": torch.sym_min, "max": torch.sym_max, "int": torch.sym_int, "float": torch.sym_float},
}
# By the name of the class, in sympy or among PyTorch's additions to it.
_OPERATORS = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), ast.FloorDiv),
    **dict.fromkeys(("Mod", "PythonMod"), ast.Mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), ast.Div),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), ast.Pow),
    "Mul": ast.Mult,
}
_CALLS = {
    **{"Min": "min", "Max": "max", "Abs": "abs", "ToFloat": "float", "TruncToInt": "int"},
    **{"FloorToInt": "floor", "CeilToInt": "ceil", "RoundToInt": "round"},
    **{"floor": "floor", "ceiling": "ceil"},
}
_COMPARISONS = {"==": ast.Eq, "!=": ast.NotEq, "<": ast.Lt, "<=": ast.LtE}
_COMPARISONS |= {">": ast.Gt, ">=": ast.GtE}


def on_symbols(formula: str, sizes: Mapping[str, Any]) -> Any:
    """The formula's value where the sizes may be symbolic."""
    return formulas.evaluate(formula, sizes, _SYMBOLIC_FUNCTIONS)


def formula_of(expression: Expression, names: Names) -> str | None:
    """None if it has a symbol without a name, or a function that formulas lack."""
    try:
        return ast.unparse(_syntax(sympy.sympify(expression), names))
    except KeyError:
        return None


def _syntax(expression: Expression, names: Names) -> ast.expr:
    kind = type(expression).__name__
    if expression.is_Symbol:
        return ast.parse(names[expression], mode="eval").body
    if expression.is_Number:
        number = int(expression) if expression.is_Integer else float(expression)
        return ast.parse(repr(number), mode="eval").body
    if expression.is_Add:
        return _sum(expression, names)
    if expression.is_Relational and expression.lhs.is_number:
        expression = expression.reversed
    parts = [_syntax(part, names) for part in expression.args]
    if expression.is_Relational:
        return ast.Compare(parts[0], [_COMPARISONS[expression.rel_op]()], parts[1:])
    if kind in ("And", "Or"):
        return ast.BoolOp(getattr(ast, kind)(), parts)
    if kind == "Not":
        return ast.UnaryOp(ast.Not(), parts[0])
    if kind == "OpaqueUnaryFn_sqrt":
        return ast.BinOp(parts[0], ast.Pow(), ast.Constant(0.5))
    if kind in _CALLS:
        return ast.Call(ast.Name(_CALLS[kind]), parts, [])
    operator = _OPERATORS[kind]()
    return reduce(lambda left, right: ast.BinOp(left, operator, right), parts)


def _sum(expression: Expression, names: Names) -> ast.expr:
    """In an order that no symbol's inner name decides: `length - 1`, not `-1 + length`."""
    terms = []
    for term in expression.args:
        is_taken = term.could_extract_minus_sign()
        syntax = _syntax(-term if is_taken else term, names)
        terms.append(((is_taken, term.is_number, ast.unparse(syntax)), syntax))
    (key, total), *rest = sorted(terms, key=lambda pair: pair[0])
    total = ast.UnaryOp(ast.USub(), total) if key[0] else total
    for (is_taken, *_), syntax in rest:
        total = ast.BinOp(total, ast.Sub() if is_taken else ast.Add(), syntax)
    return total


def is_shortcut(condition: Expression) -> bool:
    """Whether it says only that some size is not 0, or is not 1.

    Inside PyTorch such a test picks strides or a quicker way, and the usual way is right too.
    """
    if isinstance(condition, sympy.And):
        return all(map(is_shortcut, condition.args))
    if isinstance(condition, sympy.Or):
        return any(map(is_shortcut, condition.args))
    if "IsNonOverlappingAndDense" in str(condition):
        return True
    return isinstance(condition, sympy.Ne) and bool({0, 1} & set(condition.args))


def excludes_only_ones(condition: Expression) -> bool:
    """Whether it holds wherever all its sizes, which are positive, are at least 2."""
    from_two = condition.xreplace({symbol: symbol + 1 for symbol in condition.free_symbols})
    return from_two.expand() is sympy.true if from_two.is_Relational else from_two is sympy.true


def unclamped(condition: Expression) -> tuple[Expression, dict[Expression, Expression]]:
    """`min(512, n) == n` as `n <= 512`, and what may stand for the `min` from then on."""
    if isinstance(condition, sympy.Eq):
        for clamped, plain in (condition.args, condition.args[::-1]):
            relation = {"Min": sympy.Le, "Max": sympy.Ge}.get(type(clamped).__name__)
            if relation and plain in clamped.args:
                bounds = [relation(plain, bound) for bound in clamped.args if bound != plain]
                return sympy.And(*bounds), {clamped: plain}
    return condition, {}
