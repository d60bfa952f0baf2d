"""Which bodies a control-flow node runs, and on what. The interpreter runs each of them."""

from collections.abc import Callable, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np

from jitviz.dialects import Dialect, dialect_named, library_of_op, plain
from jitviz.dialects.flow import Branches, Call, Exit, Flow, Loop, Port
from jitviz.ir import Array, ArrayType, Node, Value
from jitviz.ir.nesting import results_of

# Runs the subgraph with an index, in a round if it is a loop's, on its inputs. Gives its results.
RunBody = Callable[[int, int | None, list[Array]], list[Array]]


def run_flow(node: Node, flow: Flow, operands: Mapping[Value, Array], run: RunBody) -> list[Array]:
    """The node's outputs."""

    def read(source: Any) -> Any:
        return operands[source] if type(source) is Value else source

    if isinstance(flow, Loop):
        return _run_loop(node, flow, read, run)
    if isinstance(flow, Branches):
        index = flow.choose(_number(read(flow.selector)))
        results = run(index, None, [read(port.source) for port in flow.ports[index]])
    else:
        assert isinstance(flow, Call)
        with flow.context():
            results = run(0, None, [read(port.source) for port in flow.ports[0]])
    return [results[item.result] for item in flow.exits]


def _run_loop(node: Node, loop: Loop, read: Callable[[Any], Any], run: RunBody) -> list[Array]:
    dialect, last = dialect_of_flow(node), len(node.subgraphs) - 1
    types = [[item.outputs[0].type for item in body.inputs] for body in node.subgraphs]
    state = {result: read(source) for result, source in loop.starts.items()}
    rows: dict[int, list[Array]] = {item.result: [] for item in loop.exits if item.axis is not None}

    def given(port: Port, kind: ArrayType, number: int) -> Array:
        if port.counts:
            return counter(dialect, kind, number)
        if port.carried is not None:
            return state[port.carried]
        source = read(port.source)
        return source if port.axis is None else row_of(dialect, port, source, number)

    def run_round(index: int, number: int) -> list[Array]:
        pairs = zip(loop.ports[index], types[index], strict=True)
        return run(index, number, [given(port, kind, number) for port, kind in pairs])

    most = _most_rounds(loop, read)
    for number in count() if most is None else range(most):
        if loop.goes_on is not None and not _number(state[loop.goes_on]):
            break
        if last and not _number(run_round(0, number)[0]):
            break
        results = run_round(last, number)
        state = {result: results[result] for result in state}
        for result, gathered in rows.items():
            gathered.append(results[result])
    return [
        state[item.result] if item.axis is None else stacked(node, item, rows[item.result])
        for item in loop.exits
    ]


def _most_rounds(loop: Loop, read: Callable[[Any], Any]) -> int | None:
    scanned = (port for port in loop.ports[-1] if port.axis is not None)
    lengths = {plain(read(port.source)).shape[port.axis] for port in scanned}
    if len(lengths) > 1:
        raise ValueError(f"the arrays that it scans have different lengths: {sorted(lengths)}")
    trips = None if loop.trips is None else int(_number(read(loop.trips)))
    return min(lengths if trips is None else {*lengths, trips}, default=None)


def _number(item: Any) -> Any:
    return item.item() if hasattr(item, "item") else item


def dialect_of_flow(node: Node) -> Dialect:
    return dialect_named(library_of_op(node.op))


def counter(dialect: Dialect, kind: ArrayType, number: int) -> Array:
    return dialect.from_numpy(np.full([1] * len(kind.shape or ()), number, np.int64), kind)


def row_of(dialect: Dialect, port: Port, array: Array, number: int) -> Array:
    assert port.axis is not None
    return dialect.take(array, -1 - number if port.reverse else number, port.axis)


def stacked(node: Node, item: Exit, rows: Sequence[Array]) -> Array:
    """One result of every round. With no rounds, a length that is not known counts as 0."""
    assert item.axis is not None
    dialect = dialect_of_flow(node)
    if rows:
        return dialect.stack(rows[::-1] if item.reverse else rows, item.axis)
    kind = results_of(node.subgraphs[-1])[item.result].type
    lengths = [length if isinstance(length, int) else 0 for length in kind.shape or ()]
    return dialect.from_numpy(np.moveaxis(np.zeros((0, *lengths)), 0, item.axis), kind)
