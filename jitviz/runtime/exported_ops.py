"""The ops that only a program with symbolic sizes has: formulas of those, and promises on them."""

from collections.abc import Callable, Sequence
from typing import Any

from jitviz.errors import ReplayError
from jitviz.ir import Array, ArrayType, Form, Kind, Node
from jitviz.lite.formulas import evaluate, holds
from jitviz.runtime.interpreter import RUNTIME_OPS

CHECK_LENGTHS = "export.check_lengths"
SIZE = "export.size"  # a formula of sizes: a number for other ops to read, or a guard


def _check_lengths(*arrays: Array, lengths: Sequence[Any], ranges: dict[str, Any]) -> bool:
    """Each of `lengths` says that an axis of its array is `scale * symbol + offset` long."""
    known: dict[str, tuple[int, str]] = {}
    for array, (label, axis, symbol, scale, offset) in zip(arrays, lengths, strict=True):
        length, place = array.shape[axis], f"axis {axis} of {label}"
        number, source = known.setdefault(symbol, ((length - offset) // scale, place))
        lower, upper = ranges[symbol]
        if length != (wanted := scale * number + offset):
            need = f"{wanted}, given {source}" if source != place else f"{scale} * n + {offset}"
        elif number < lower:
            need = f"at least {scale * lower + offset}"
        elif upper is not None and number > upper:
            need = f"at most {scale * upper + offset}"
        else:
            continue
        raise ReplayError(f"{place} has length {length}, and the program was exported for {need}.")
    return True


def size_type(kind: type) -> ArrayType:
    return ArrayType("numpy", kind.__name__, (), form=Form.SCALAR)


def named_sizes(
    operands: Sequence[Array], axes: Sequence[tuple[str, int | None]]
) -> dict[str, Any]:
    """Each name stands for an axis of its operand, or with no axis for that number itself."""
    pairs = zip(operands, axes, strict=True)
    return {name: item if axis is None else item.shape[axis] for item, (name, axis) in pairs}


def _size(*operands: Array, formula: str, axes: Sequence[tuple[str, int | None]]) -> Any:
    return evaluate(formula, named_sizes(operands, axes))


def _check_sizes(*operands: Array, formula: str, axes: Sequence[tuple[str, int | None]]) -> bool:
    if not holds(formula, sizes := named_sizes(operands, axes)):
        found = " and ".join(f"{name} is {size}" for name, size in sizes.items())
        raise ReplayError(f"{found}, and the program holds only where {formula}.")
    return True


EXPORTED_OPS: dict[str, Callable[[Node], Callable[..., Any]]] = {
    CHECK_LENGTHS: lambda node: _check_lengths,
    SIZE: lambda node: _check_sizes if node.kind is Kind.GUARD else _size,
}
RUNTIME_OPS.update(EXPORTED_OPS)
