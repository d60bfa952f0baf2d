"""The ops that only a torch.export program has: its control flow, and its promises on lengths.

A control-flow node has PyTorch's arguments, less the bodies, which are its subgraphs in order.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jitviz.errors import ReplayError, require
from jitviz.ir import Array, Graph, Node
from jitviz.runtime.interpreter import RUNTIME_OPS, Interpreter

Operands = Sequence[Array]

CHECK_LENGTHS = "export.check_lengths"


class _Body:
    """A subgraph as a function. It runs in the settings of the replay around it."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._interpreter = Interpreter(graph, nested=True)
        self._inputs = [node.outputs[0] for node in graph.inputs]
        self._weights = graph.parameters

    def __call__(self, *operands: Array) -> list[Array]:
        arrays = dict(zip(self._inputs, operands, strict=True))
        arrays.update({node.outputs[0]: self._graph.arrays[node.id] for node in self._weights})
        self._interpreter.run(arrays)
        result: Any = self._graph.result
        return [arrays[value] for value in result.children.values()]


def _cond(then: _Body, otherwise: _Body, condition: Array, operands: Operands) -> list[Array]:
    return (then if condition else otherwise)(*operands)


def _while_loop(goes_on: _Body, body: _Body, carried: Operands, fixed: Operands) -> list[Array]:
    while goes_on(*carried, *fixed)[0]:
        carried = body(*carried, *fixed)
    return list(carried)


def _scan(body: _Body, carried: Operands, scanned: Operands, fixed: Operands) -> list[Array]:
    rows = []
    for items in zip(*scanned, strict=True):
        results = body(*carried, *items, *fixed)
        carried = results[: len(carried)]
        rows.append(results[len(carried) :])
    return [*carried, *map(require("torch", "torch").stack, zip(*rows, strict=True))]


def _map(body: _Body, mapped: Operands, fixed: Operands) -> list[Array]:
    return _scan(body, (), mapped, fixed)


def _autocast(
    body: _Body, device: str, dtype: Any, on: bool, _: object, *operands: Array
) -> list[Array]:
    with require("torch", "torch").autocast(device, dtype, on, cache_enabled=False):
        return body(*operands)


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


def _with_bodies(function: Callable[..., Any], node: Node) -> Callable[..., Any]:
    return partial(function, *map(_Body, node.subgraphs))


EXPORTED_OPS: dict[str, Callable[[Node], Callable[..., Any]]] = {
    "higher_order.cond": partial(_with_bodies, _cond),
    "higher_order.while_loop": partial(_with_bodies, _while_loop),
    "higher_order.scan": partial(_with_bodies, _scan),
    "higher_order.map_impl": partial(_with_bodies, _map),
    "higher_order.wrap_with_autocast": partial(_with_bodies, _autocast),
    CHECK_LENGTHS: lambda node: _check_lengths,
}
RUNTIME_OPS.update(EXPORTED_OPS)
