"""The forward pass's values, as traced arrays that a backward pass can read."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np

from jitviz.capture.numpy.calls import apply
from jitviz.capture.numpy.traced import wrap
from jitviz.capture.recorder import Recorder
from jitviz.dialects.numpy import effects
from jitviz.errors import UsageError
from jitviz.ir import CONSTANT, Kind, Node, Value
from jitviz.runtime.pure import Pure
from jitviz.runtime.pure.builder import arguments_of, function_of


def refusal(node: Node, reason: str, mend: str = "") -> UsageError:
    lines = [f"backward=True cannot differentiate this: {reason}.", str(node.stack or ""), mend]
    return UsageError("\n".join(filter(None, lines)))


def call(recorder: Recorder, op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Record an op of a graph without writes, whether or not an argument is traced."""
    if not op.startswith("pure."):
        return apply(op, function_of(op), args, kwargs, recorder=recorder)
    op = op.replace("pure", "numpy", 1)
    args = (call(recorder, "numpy.copy", args[:1], {}), *args[1:])
    written = effects.written_by(op, args, kwargs)
    apply(op, function_of(op), args, kwargs, written=written, recorder=recorder)
    return args[0]


def primals(recorder: Recorder, pure: Pure, wanted: Iterable[Value]) -> dict[Value, Any]:
    """A value that the program left intact is read where it is. Any other is computed again."""
    copies = getattr(recorder.before_write, "copies", {})
    intact = {new: copies[old] for old, new in pure.values.items() if old in copies}
    intact |= {
        new: old
        for old, new in pure.values.items()
        if not recorder.is_stale(old) and old.type[1:3] == new.type[1:3]
    }
    wanted = set(wanted)
    nodes, reached, pending = {}, set(wanted), list(wanted)
    while pending:
        value = pending.pop()
        if value not in intact and value.node not in nodes:
            node = nodes[value.node] = pure.graph.nodes[value.node]
            pending += node.operands
            reached.update(node.operands)
    found = {value: intact[value] for value in reached if value in intact}
    data = recorder.recall._recompute(list(found.values()), _end_of(recorder))
    arrays = {value: wrap(recorder, data[old], old) for value, old in found.items()}
    readers = Counter(value for node in nodes.values() for value in node.operands)
    for node in sorted(nodes.values(), key=lambda node: node.id):
        with recorder.backward_of(recorder.graph.nodes[pure.sources[node.id]]):
            arrays.update(zip(node.outputs, _again(recorder, pure, node, arrays), strict=True))
        for value in node.operands:
            readers[value] -= 1
            if not readers[value] and value not in wanted:
                del arrays[value]
    return arrays


def _end_of(recorder: Recorder) -> Node:
    last = recorder.graph.nodes[-1]
    return Node(last.id + 1, Kind.OP, "", (), {}, (), last.scope, last.stack)


def _again(recorder: Recorder, pure: Pure, node: Node, arrays: dict[Value, Any]) -> list[Any]:
    if node.op == CONSTANT:
        array = np.array(pure.graph.arrays[node.id])
        return [wrap(recorder, array, recorder.constant(array))]
    if node.kind is not Kind.OP or node.op.startswith("numpy.random."):
        raise refusal(node, f"{node.label or node.op} was overwritten", "Write to a copy of it.")
    result = call(recorder, node.op, *arguments_of(node, arrays.__getitem__))
    results = list(result) if isinstance(result, tuple | list) else [result]
    if (
        node.op == "numpy.getitem"
        and result._value.base
        and 4 * result.size < node.args[0].type.size
    ):
        return [np.copy(result)]  # a small view would keep a whole version alive
    return results
