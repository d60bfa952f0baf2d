"""Checking the sizes of a call's dynamic axes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jitviz.errors import ReplayError, warn_caller
from jitviz.lite.formulas import evaluate, holds, names_in
from jitviz.lite.manifest import Condition, SizeLimits

Sizes = dict[str, int]
Shape = Sequence[int | str | None] | None

# torch.export takes each dynamic size for at least this, and its programs take less all the same.
LEAST_EXPORTED = 2
UNSEEN_BRANCH = (
    "torch.export takes a dynamic size for at least 2, and drops a branch such as "
    "`if size == 1` with no guard"
)
TRACE_THE_MODEL = "To have that checked, use jv.lower(jv.trace(model, sample), dynamic=...)."


class _Axis(NamedTuple):
    """A dynamic axis of an input, in one call."""

    label: str
    axis: int
    formula: str
    size: int

    def __str__(self) -> str:
        return f"axis {self.axis} of {self.label}"


def of_inputs(inputs: Sequence[tuple[str | None, Shape]], arrays: Sequence[np.ndarray]) -> Sizes:
    """The size of each name, given the inputs' labels and shapes.

    Raises `ReplayError` unless all axes agree on those.
    """
    axes = _dynamic_axes(inputs, arrays)
    sizes: Sizes = {}
    sources: dict[str, _Axis] = {}
    for axis in sorted(axes, key=lambda axis: not axis.formula.isidentifier()):
        names = names_in(axis.formula)
        for name in (name for name in names if name not in sizes):
            sizes[name], sources[name] = _solved(axis, name), axis
        if not holds(f"{axis.formula} == {axis.size}", sizes):
            others = [name for name in names if sources[name] is not axis]
            given = "".join(f", and {n} is {sizes[n]} on {sources[n]}" for n in others)
            raise ReplayError(f"{axis} has the size {axis.size}. It must be {axis.formula}{given}.")
    return sizes


def _dynamic_axes(inputs: Sequence[tuple[str | None, Shape]], arrays: Sequence[Any]) -> list[_Axis]:
    return [
        _Axis(str(label), axis, formula, array.shape[axis])
        for (label, shape), array in zip(inputs, arrays, strict=True)
        for axis, formula in enumerate(shape or ())
        if isinstance(formula, str)
    ]


def warn_if_unexamined(inputs: Sequence[tuple[str | None, Shape]], arrays: Sequence[Any]) -> None:
    """After a call of a torch.export program, which cannot tell what its model does at 1 or 0."""
    for axis in _dynamic_axes(inputs, arrays):
        if axis.size < LEAST_EXPORTED:
            warn_caller(
                f"{axis} has the size {axis.size}, which was never looked at: {UNSEEN_BRANCH}. "
                "This is the exported program's result, and the model's may differ. "
                + TRACE_THE_MODEL
            )
            return


def _solved(axis: _Axis, name: str) -> int:
    """A name that stands alone on no axis is in a formula such as `2 * half + 1`."""
    if axis.formula == name:
        return axis.size
    try:
        offset, at_one = (evaluate(axis.formula, {name: size}) for size in (0, 1))
        return int((axis.size - offset) // (at_one - offset))
    except (ArithmeticError, KeyError, TypeError, RecursionError):
        raise ReplayError(f"{name} cannot be worked out from {axis}: {axis.formula}") from None


def first_broken(limits: SizeLimits, sizes: Sizes) -> Condition | None:
    """Raises `ReplayError` for an axis that is empty and must not be."""
    for name, size in sizes.items():
        if size < 1 and (size or name not in limits.may_be_empty):
            raise ReplayError(f"{name} is {size}, and this module holds only where {name} >= 1.")
    return next((item for item in limits.conditions if not holds(item.formula, sizes)), None)


def refusal(condition: Condition, sizes: Sizes, place: str) -> str:
    found = " and ".join(f"{name} is {sizes[name]}" for name in names_in(condition.formula))
    fault = f"{found}, and this module holds only where {condition.formula}. {condition.cause}"
    return "\n".join(filter(None, [fault, place]))


def verify(limits: SizeLimits, shapes: Sequence[Shape]) -> None:
    """Raise `ValueError` unless a file's formulas read only the sizes of its inputs."""
    formulas = [size for shape in shapes for size in shape or () if isinstance(size, str)]
    known = {name for formula in formulas for name in names_in(formula)}
    if not all(known.issuperset(names_in(item.formula)) for item in limits.conditions):
        raise ValueError("a condition reads a size that no input has")
