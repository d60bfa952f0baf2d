"""The op that only a torch.export program has: its promises on lengths."""

from collections.abc import Callable, Sequence
from typing import Any

from jitviz.errors import ReplayError
from jitviz.ir import Array, Node
from jitviz.runtime.interpreter import RUNTIME_OPS

CHECK_LENGTHS = "export.check_lengths"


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


EXPORTED_OPS: dict[str, Callable[[Node], Callable[..., Any]]] = {
    CHECK_LENGTHS: lambda node: _check_lengths,
}
RUNTIME_OPS.update(EXPORTED_OPS)
