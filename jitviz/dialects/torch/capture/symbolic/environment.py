"""The symbols of one run, and each question that is asked of them."""

from collections.abc import Callable
from typing import Any

import sympy

from jitviz.dialects.torch.formulas import Expression, unclamped
from jitviz.dialects.torch.private import symbolic


class Environment(symbolic.ShapeEnv):
    """Answers by the example sizes, and tells `assume` the condition and whether it is required.

    PyTorch's own learns from each answer. Once an op has asked whether a size is 1, it would
    answer the program's `if size == 1` in silence. This one learns nothing that could hide a
    question. Sizes that depend on the data have no example, and are left to PyTorch.
    """

    def __init__(self, assume: Callable[[Expression, bool], None]) -> None:
        super().__init__(
            specialize_zero_one=False, prefer_deferred_runtime_asserts_over_guards=True
        )
        self._assume = assume
        self.examples: dict[Expression, Expression] = {}
        self._equals: dict[Expression, Expression] = {}
        self._settled: dict[Expression, bool] = {}

    def replace(self, expression: Expression) -> Expression:
        return super().replace(expression).xreplace(self._equals)

    def evaluate_expr(self, expression: Expression, *args: Any, **kwargs: Any) -> Expression:
        answer = expression.xreplace(self.examples)
        if answer.free_symbols:
            return super().evaluate_expr(expression, *args, **kwargs)
        if answer is sympy.true or answer is sympy.false:
            self._note(expression if answer else sympy.Not(expression), is_required=False)
        else:
            self._note(sympy.Eq(expression, answer), is_required=False)
            if expression.is_Symbol:
                self._learn({expression: answer})
        return answer

    def guard_or_defer_runtime_assert(self, condition: Expression, *args: Any, **kw: Any) -> bool:
        answer = condition.xreplace(self.examples)
        if answer.free_symbols:
            return super().guard_or_defer_runtime_assert(condition, *args, **kw)
        if not answer:  # the caller may have another way to go
            self._note(sympy.Not(condition), is_required=False)
            return False
        condition, plain = unclamped(self.replace(condition))
        self._note(condition, is_required=True)
        self._learn(plain)
        return True

    def _learn(self, equals: dict[Expression, Expression]) -> None:
        """Only from a condition that every call is checked for."""
        if equals:
            self._equals |= equals
            symbolic.note_replacement(self)

    def _note(self, condition: Expression, *, is_required: bool) -> None:
        if condition not in self._settled:
            is_plain = not condition.free_symbols
            self._settled[condition] = is_plain or symbolic.is_settled(self, condition)
        if not self._settled[condition]:
            self._assume(condition, is_required)
