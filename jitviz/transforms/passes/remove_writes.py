"""The pass that takes the writes out of a NumPy graph.

A write makes a new version of the array. A write through a view is carried up to the array that
owns the memory, and any other view is taken again from the new version when it is next read.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitviz.dialects.numpy import effects
from jitviz.dialects.numpy.ops import function_named
from jitviz.ir import Array, ArrayType, Form, Graph, Kind, Node, Value, map_leaves, map_values
from jitviz.ir.passes import last_writers
from jitviz.transforms.functional import (
    COPYING,
    Args,
    FunctionalBuilder,
    FunctionalGraph,
    Kwargs,
    arguments_of,
    shape_of,
)

_RETURNING = {"ipow": "pow", "imatmul": "matmul", "sort": "sort", "partition": "partition"}
_RESHAPING = {"reshape", "ravel", "squeeze", "expand_dims", "asarray", "asanyarray", "astype"}
_PARENT = object()
_Values = Sequence[Value]


class _Unsupported(Exception):
    pass


@dataclass(eq=False, slots=True)
class _Tracked:
    """An array, through all its versions. A view keeps the call that takes it from its parent."""

    value: Value
    root: _Tracked | None = None
    parent: _Tracked | None = None
    call: tuple[str, Args, Kwargs] = ("", (), {})
    siblings: tuple[ArrayType, ...] = ()
    index: int = 0
    version: int = 0  # how many writes to the root `value` has seen
    obstacle: str = ""


def remove_writes(
    graph: Graph, arrays: Mapping[Value, Array] | None = None, outputs: Sequence[Value] = ()
) -> FunctionalGraph:
    """`arrays` are those of the inputs and weights, and show which really share memory.

    `outputs` stand for the graph's own, which it lacks while it is being recorded.
    """
    return _Remover(graph, arrays or {}).run(outputs or graph.outputs)


class _Remover(FunctionalBuilder):
    def __init__(self, graph: Graph, arrays: Mapping[Value, Array]) -> None:
        super().__init__(graph)
        self._arrays = arrays
        self._tracked: dict[Value, _Tracked] = {}
        self._externals: dict[Value, list[Value]] = {}
        self._writers = last_writers(graph)

    def run(self, outputs: Sequence[Value]) -> FunctionalGraph:
        functional = self.functional
        for node in list(self.source.nodes):
            if node.error or (node.kind is Kind.OP and not node.outputs):
                continue
            self.move_to(node)
            try:
                self._visit(node)
            except _Unsupported as error:
                functional.problems.append((node.id, str(error)))
                unknown = self.call("unknown", (), {}, [value.type for value in node.outputs])
                self._tracked.update(zip(node.outputs, map(_Tracked, unknown), strict=True))
            functional.values.update({value: self._tracked[value].value for value in node.outputs})
        for value in outputs:
            node = self._writers.get(value.buffer, self.source.nodes[value.node])
            self.move_to(node)
            try:
                functional.final[value] = self._read(value)
            except _Unsupported as error:
                functional.problems.append((node.id, str(error)))
                functional.final[value] = self._tracked[value].value
        self.finish(functional.final.values())
        return functional

    def _visit(self, node: Node) -> None:
        written = [value for value in node.writes if value.type.form is not Form.GENERATOR]
        if node.op == "numpy.setshape":
            args = (_PARENT, shape_of(node.outputs[0]))
            self._add_view(node.outputs[0], node.args[0], ("numpy.reshape", args, {}))
        elif written:
            self._visit_write(node, written)
        else:
            made = self.repeat(node, self._read)
            for value, new in zip(node.outputs, made, strict=True):
                self._tracked[value] = _Tracked(new)
                if value.buffer in self._writers and value.type.form is Form.ARRAY:
                    self._note_aliasing(node, value, new)

    def _note_aliasing(self, node: Node, value: Value, new: Value) -> None:
        if node.kind is not Kind.OP:
            self._note_external(node, value)
        elif value.base:
            parents = [operand for operand in node.operands if operand.buffer is value.base]
            arguments = arguments_of(node, lambda v: _PARENT if v is parents[0] else self._read(v))
            array = self._add_view(value, parents[0], (node.op, *arguments), new)
            array.siblings, array.index = tuple(item.type for item in node.outputs), value.index
            if len(set(parents)) > 1 or _depends_on_layout(node, parents[0]):
                array.obstacle = f"memory that is written is viewed through {node.op}"

    def _note_external(self, node: Node, value: Value) -> None:
        layout = self.source.layouts.get(node.id)
        earlier = self._externals.setdefault(value.buffer, [])
        if layout and layout.repeats is not None:
            self._tracked[value] = self._tracked[self.source.nodes[layout.repeats].outputs[0]]
            return
        for other in earlier:
            if self._may_overlap(value, other):
                reason = "an array that is written shares memory with another input or weight"
                self._tracked[value].obstacle = self._tracked[other].obstacle = reason
        earlier.append(value)

    def _may_overlap(self, value: Value, other: Value) -> bool:
        first = self._arrays.get(value, self.source.arrays.get(value.node))
        second = self._arrays.get(other, self.source.arrays.get(other.node))
        if first is not None and second is not None:
            return np.shares_memory(first, second)
        layout = self.source.layouts.get(value.node)
        are_inputs = first is None and second is None
        return not (are_inputs and layout and layout.overlaps is None)

    def _add_view(self, value: Value, of: Value, call: Any, made: Value | None = None) -> _Tracked:
        parent = self._tracked[of]
        root = parent.root or parent
        array = self._tracked[value] = _Tracked(value, root, parent, call, (value.type,))
        array.value = made or self._take(array, self._read(of))
        array.version = root.version
        return array

    def _take(self, view: _Tracked, parent: Value, **retyped: Any) -> Value:
        op, args, kwargs = map_leaves(view.call, lambda item: parent if item is _PARENT else item)
        types = [item._replace(**retyped) for item in view.siblings]
        return self.call(op, args, kwargs, types)[view.index]

    def _read(self, value: Value) -> Value:
        return self._current(self._tracked[value])

    def _current(self, array: _Tracked) -> Value:
        stale, upper = [], array
        while upper.parent and upper.root and upper.version != upper.root.version:
            stale.append(upper)
            upper = upper.parent
        for view in reversed(stale):
            if view.obstacle:
                raise _Unsupported(view.obstacle)
            view.value, view.version = self._take(view, upper.value), upper.version
            upper = view
        return array.value

    def _visit_write(self, node: Node, written: list[Value]) -> None:
        if any(value.type.library != "numpy" for value in written):
            raise _Unsupported("it writes to an array that is not NumPy's")
        if self._assigns_view_to_itself(node):
            self._read(written[0])  # brings it up to date
        else:
            args, kwargs = arguments_of(node, self._read)
            results = self._results_of(node.op, args, kwargs, [self._read(v) for v in written])
            for value, result in zip(written, results, strict=True):
                self._write(self._tracked[value], self._fitted(result, self._read(value)))
        targets = iter(written)
        for value in node.outputs:
            if value.type.form is Form.GENERATOR:
                self._tracked[value] = self._tracked[node.args[0]]
            elif value.base and (target := next(targets, None)):
                self._tracked[value] = self._tracked[target]
            else:
                raise _Unsupported("it leaves an operand in an undefined state")

    def _assigns_view_to_itself(self, node: Node) -> bool:
        """`a[i] += b` adds to a view, and then assigns that view to where it is already."""
        if node.op != "numpy.setitem" or type(node.args[2]) is not Value:
            return False
        view = self._tracked[node.args[2]]
        if view.parent is not self._tracked[node.args[0]] or view.call[0] != "numpy.getitem":
            return False
        return repr(view.call[1][1]) == repr(map_values(node.args[1], self._read))

    def _results_of(self, op: str, args: Args, kwargs: Kwargs, targets: _Values) -> _Values:
        """What the call would leave in each of `targets`."""
        same = [value.type for value in targets]
        name = op.removeprefix("numpy.").removeprefix("ndarray.")
        if name in COPYING and args:
            return self.call(f"pure.{name}", args, kwargs, same)
        if name == "fill":
            return self.call("pure.setitem", (args[0], ..., *args[1:]), {}, same)
        if name in _RETURNING:
            return self.call(f"numpy.{_RETURNING[name]}", args, kwargs)
        if name == "copyto":
            named = dict(zip(("dst", "src", "casting", "where"), args, strict=False)) | kwargs
            whole = self._updated("pure.setitem", targets[0], ..., named["src"])
            return [self._masked(named.get("where", True), whole, targets[0])]
        if name == "nan_to_num":
            kwargs.pop("copy", None)
            return self.call(op, (*args[:1], True, *args[2:]), kwargs, same)
        if op.endswith(".shuffle"):
            return self.call(op.replace("shuffle", "permutation"), args, kwargs, same[:1])
        return self._without_out(op, args, kwargs, targets)

    def _without_out(self, op: str, args: Args, kwargs: Kwargs, targets: _Values) -> _Values:
        parameters = effects.parameter_names(op)
        if "out" in parameters[: len(args)]:
            at = parameters.index("out")
            args = (*args[:at], None, *args[at + 1 :])
        elif kwargs.pop("out", None) is None:
            raise _Unsupported("its write has no counterpart that returns a new array")
        if op.startswith("numpy.random."):
            sized = kwargs if op.endswith("permuted") else kwargs | {"size": shape_of(targets[0])}
            return self.call(op, args, sized, [targets[0].type])
        mask = kwargs.pop("where", True) if isinstance(function_named(op), np.ufunc) else True
        if mask is not True:
            # What is masked out must not put NaN into a gradient.
            args = tuple(
                self.call("numpy.where", (mask, item, 1), {})[0] if _is_float(item) else item
                for item in args
            )
        results = self.call(op, args, kwargs)
        if len(results) != len(targets):
            raise _Unsupported("it writes some of its results in place, and not others")
        return [self._masked(mask, *pair) for pair in zip(results, targets, strict=True)]

    def _masked(self, mask: object, result: Value, target: Value) -> Value:
        """What a write of `result` with `where=mask` leaves in `target`."""
        if mask is True:
            return result
        args = (mask, self._fitted(result, target), target)
        return self.call("numpy.where", args, {}, [target.type])[0]

    def _fitted(self, result: Value, target: Value) -> Value:
        """`result`, cast and broadcast as an assignment to `target` would."""
        if result.type._replace(dynamic=target.type.dynamic) == target.type:
            result.type = target.type
            return result
        return self._updated("pure.setitem", target, ..., result)

    def _updated(self, op: str, target: Value, index: object, new: object) -> Value:
        return self.call(op, (target, index, new), {}, [target.type])[0]

    def _write(self, array: _Tracked, new: Value) -> None:
        changes = [(array, new)]
        while array.parent and not array.obstacle:
            new = self._put_back(array, self._current(array.parent), new)
            array = array.parent
            changes.append((array, new))
        if array.obstacle:
            raise _Unsupported(array.obstacle)
        version = array.version + 1
        for changed, value in changes:
            changed.value, changed.version = value, version
        if len(changes) > 1:
            self.functional.effects.append((self.origin, new))

    def _put_back(self, view: _Tracked, parent: Value, new: Value) -> Value:
        """The parent, with `new` where the view lies."""
        op, args, kwargs = view.call
        name, types = op.rpartition(".")[2], [parent.type]
        if op == "numpy.getitem":
            return self._updated("pure.setitem", parent, args[1], new)
        if parent.type.dynamic:
            raise _Unsupported(f"it writes through {op} to an array whose shape depends on data")
        if name in _RESHAPING and "F" not in (*args[1:], *kwargs.values()):
            return self.call("numpy.reshape", (new, shape_of(parent)), {}, types)[0]
        reverses_axes = name == "transpose" and len(args) == 1 and not kwargs
        if reverses_axes or name in ("swapaxes", "matrix_transpose"):
            return self.call(op, (new, *args[1:]), kwargs, types)[0]
        # Any other view shows where it lies when it is taken of the elements' positions.
        (positions,) = self.call("numpy.arange", (parent.type.size,), {})
        (positions,) = self.call("numpy.reshape", (positions, shape_of(parent)), {})
        index = self._take(view, positions, dtype="int64", itemsize=8)
        return self._updated("pure.setflat", parent, index, new)


def _depends_on_layout(node: Node, parent: Value) -> bool:
    texts = [item for item in (*node.args, *node.kwargs.values()) if isinstance(item, str)]
    ordered = node.op.endswith(("reshape", "ravel")) and not {"K", "A"}.isdisjoint(texts)
    retyped = any(value.type.dtype != parent.type.dtype for value in node.outputs)
    return ordered or retyped or node.op.endswith("as_strided") or parent.type.library != "numpy"


def _is_float(item: object) -> bool:
    return type(item) is Value and "float" in item.type.dtype
