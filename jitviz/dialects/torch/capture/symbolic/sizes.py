"""Symbolic numbers as the formulas, nodes and assumptions of a graph."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sympy
import torch

from jitviz.capture.symbolic import Assumption, Sizes, SymbolicCapture
from jitviz.dialects.torch.capture.symbolic.environment import Environment
from jitviz.dialects.torch.formulas import Expression, excludes_only_ones, formula_of, is_shortcut
from jitviz.dialects.torch.private import symbolic
from jitviz.ir import Value
from jitviz.ir.node import Dimension
from jitviz.lite.formulas import names_in
from jitviz.runtime.exported_ops import SIZE, size_type

KINDS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class SymbolicSizes:
    def __init__(self, capture: SymbolicCapture) -> None:
        self._recorder, self._assumptions = capture.recorder, capture.assumptions
        self.environment = Environment(self._assume)
        self.by_name: dict[str, Any] = dict(capture.fixed)
        self.is_in_op = self._asks_idly = False
        self._names: dict[Expression, str] = {}
        for name, example in capture.sizes.items():
            if name not in capture.fixed:
                size = symbolic.new_size(self.environment, name, example)
                self.by_name[name], self._names[size.node.expr] = size, name
                self.environment.examples[size.node.expr] = sympy.Integer(example)
        self._homes: dict[str, tuple[Value, int]] = {}  # an axis that each name can be read from
        self._expressions: dict[str, Expression] = {}  # by formula
        self._formulas: dict[Expression, str | None] = {}
        self._values: dict[tuple[str, type], Value] = {}
        self._assumed: set[tuple[Expression, bool, bool]] = set()

    @contextmanager
    def in_op(self, *, asks_idly: bool = False) -> Iterator[None]:
        """With `asks_idly`, only what the op requires is assumed."""
        before, self.is_in_op, self._asks_idly = self.is_in_op, True, asks_idly
        try:
            yield
        finally:
            self.is_in_op, self._asks_idly = before, False

    def dimension(self, size: int | torch.SymInt) -> Dimension:
        """For a value's type. A size that depends on the data is unknown."""
        if isinstance(size, int):
            return size
        expression = size.node.expr
        if expression.is_number:
            return int(expression)
        is_known = expression.free_symbols <= self.environment.examples.keys()
        return self._formula(expression) if is_known else None

    def note_shape(self, value: Value, shape: torch.Size) -> None:
        for axis, size in enumerate(shape):
            if isinstance(size, torch.SymInt) and (symbol := size.node.expr).is_Symbol:
                name = self._names.setdefault(symbol, f"_{symbol}")
                self._homes.setdefault(name, (value, axis))

    def operand(self, number: Any) -> Value | int | float:
        """What stands for a symbolic number among an op's arguments."""
        expression, kind = number.node.expr, KINDS[type(number)]
        formula = self._formula(expression) if expression.free_symbols else None
        if formula is None:
            return kind(number)  # which is assumed from here on
        if (formula, kind) not in self._values:
            homes = {name: self._homes[name] for name in names_in(formula)}
            operands = tuple(value for value, _ in homes.values())
            axes = [(name, axis) for name, (_, axis) in homes.items()]
            text = formula if kind is not float else f"float({formula})"
            outputs, settings = [(None, size_type(kind), None)], {"formula": text, "axes": axes}
            self._expressions[text] = expression
            (self._values[formula, kind],) = self._recorder.record(
                SIZE, operands, outputs, settings
            )
        return self._values[formula, kind]

    def given(self, formula: str, fixed: Sizes) -> str | int | float:
        numbers = {s: sympy.Integer(fixed[n]) for s, n in self._names.items() if n in fixed}
        try:
            expression = self._expressions[formula].xreplace(numbers)
        except (ZeroDivisionError, ValueError, AssertionError):
            return formula
        if expression.free_symbols:
            return self._formula(expression) or formula
        return float(expression) if expression.is_number else bool(expression)

    def _formula(self, expression: Expression) -> str | None:
        if expression not in self._formulas:
            formula = self._formulas[expression] = formula_of(expression, self._names)
            self._expressions[formula or ""] = expression
        return self._formulas[expression]

    def _assume(self, condition: Expression, is_required: bool) -> None:
        key = (condition, self.is_in_op, is_required)
        if key in self._assumed or (self._asks_idly and not is_required):
            return
        self._assumed.add(key)
        if self.is_in_op and not is_required and is_shortcut(condition):
            return
        symbols, examples = condition.free_symbols, self.environment.examples
        if self._formula(condition) is None:  # it is sure to hold at the example
            condition = sympy.And(*(sympy.Eq(symbol, examples[symbol]) for symbol in symbols))
        recorder = self._recorder
        scope, stack = recorder.location or recorder.locator.locate(sys._getframe())
        facts = (self.is_in_op, is_required, excludes_only_ones(condition))
        formula = str(self._formula(condition))
        self._assumptions.append(Assumption(formula, len(recorder.graph), scope, stack, *facts))
