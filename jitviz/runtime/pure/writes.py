"""The pass that takes the writes out of a NumPy graph.

A write makes a new version of the array. A write through a view is carried up to the array that
owns the memory, and any other view is taken again from the new version when it is next read.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitviz.dialects.numpy import effects
from jitviz.dialects.numpy.ops import function_named
from jitviz.ir import NO_KWARGS, ArrayType, Form, Graph, Kind, Node, Value, map_values
from jitviz.runtime.pure.builder import COPYING, Builder, Pure, arguments_of, shape_of

_RETURNING = {
    "numpy.ipow": "numpy.pow",
    "numpy.imatmul": "numpy.matmul",
    "numpy.ndarray.sort": "numpy.sort",
    "numpy.ndarray.partition": "numpy.partition",
}
_RESHAPING = {"reshape", "ravel", "squeeze", "expand_dims", "asarray", "asanyarray", "astype"}
_PARENT = object()


class _Unsupported(Exception):
    pass


@dataclass(eq=False, slots=True)
class _Place:
    """An array, through all its versions. A view keeps the call that takes it from its parent."""

    value: Value
    root: _Place | None = None
    parent: _Place | None = None
    call: tuple[str, tuple[Any, ...], Mapping[str, Any]] = ("", (), NO_KWARGS)
    siblings: tuple[ArrayType, ...] = ()
    index: int = 0
    version: int = 0  # how many writes to the root `value` has seen
    obstacle: str = ""


def remove_writes(graph: Graph, arrays: Mapping[Value, Any] | None = None) -> Pure:
    """`arrays` are those of the inputs and weights, and show which really share memory."""
    return _Remover(graph, arrays or {}).run()


class _Remover:
    def __init__(self, graph: Graph, arrays: Mapping[Value, Any]) -> None:
        self._graph = graph
        self._arrays = arrays
        self._builder = Builder(graph)
        self._places: dict[Value, _Place] = {}
        self._externals: dict[Value, list[Value]] = {}
        self._written = {value.buffer for node in graph.nodes for value in node.writes}

    def run(self) -> Pure:
        builder, pure = self._builder, self._builder.pure
        for node in list(self._graph.nodes):
            if node.error or (node.kind is Kind.OP and not node.outputs):
                continue
            self._node = node
            builder.begin(node, node.id)
            try:
                self._visit(node)
            except _Unsupported as error:
                pure.problems.append((node.id, str(error)))
                unknown = builder.add("unknown", (), types=[value.type for value in node.outputs])
                self._places.update(zip(node.outputs, map(_Place, unknown), strict=True))
            pure.values.update({value: self._places[value].value for value in node.outputs})
        writers = {value.buffer: node for node in self._graph.nodes for value in node.writes}
        for value in self._graph.outputs:
            node = writers.get(value.buffer, self._graph.nodes[value.node])
            builder.begin(node, node.id)
            try:
                pure.final[value] = self._read(value)
            except _Unsupported as error:
                pure.problems.append((node.id, str(error)))
                pure.final[value] = self._places[value].value
        return builder.finish()

    def _visit(self, node: Node) -> None:
        written = [value for value in node.writes if value.type.form is not Form.GENERATOR]
        if node.op == "numpy.setshape":
            args = (_PARENT, shape_of(node.outputs[0]))
            self._add_view(node.outputs[0], node.args[0], ("numpy.reshape", args, NO_KWARGS))
        elif written:
            self._visit_write(node, written)
        else:
            made = self._builder.copy(node, self._graph, self._read)
            for value, new in zip(node.outputs, made, strict=True):
                self._places[value] = _Place(new)
                if value.buffer in self._written and value.type.form is Form.ARRAY:
                    self._note_aliasing(node, value, new)

    def _note_aliasing(self, node: Node, value: Value, new: Value) -> None:
        if node.kind is not Kind.OP:
            self._note_external(node, value)
        elif value.base:
            parents = [operand for operand in node.operands if operand.buffer is value.base]
            call = arguments_of(node, lambda v: _PARENT if v is parents[0] else self._read(v))
            place = self._add_view(value, parents[0], (node.op, *call), new)
            place.siblings, place.index = tuple(item.type for item in node.outputs), value.index
            if len(set(parents)) > 1 or _depends_on_layout(node, parents[0]):
                place.obstacle = f"memory that is written is viewed through {node.op}"

    def _note_external(self, node: Node, value: Value) -> None:
        layout = self._graph.layouts.get(node.id)
        earlier = self._externals.setdefault(value.buffer, [])
        if layout and layout.repeats is not None:
            self._places[value] = self._places[self._graph.nodes[layout.repeats].outputs[0]]
            return
        for other in earlier:
            if self._may_overlap(value, other):
                reason = "an array that is written shares memory with another input or weight"
                self._places[value].obstacle = self._places[other].obstacle = reason
        earlier.append(value)

    def _may_overlap(self, value: Value, other: Value) -> bool:
        first, second = (
            self._arrays.get(item, self._graph.arrays.get(item.node)) for item in (value, other)
        )
        if first is not None and second is not None:
            return np.shares_memory(first, second)
        layout = self._graph.layouts.get(value.node)
        are_inputs = first is None and second is None
        return not (are_inputs and layout and layout.overlaps is None)

    def _add_view(self, value: Value, of: Value, call: Any, made: Value | None = None) -> _Place:
        parent = self._places[of]
        root = parent.root or parent
        place = _Place(value, root, parent, call, (value.type,))
        place.value = made or self._take(place, self._read(of))
        place.version = root.version
        self._places[value] = place
        return place

    def _take(self, view: _Place, parent: Value, dtype: str | None = None) -> Value:
        op, args, kwargs = view.call
        args = tuple(_with_parent(item, parent) for item in args)
        kwargs = {name: _with_parent(item, parent) for name, item in kwargs.items()}
        types = [
            item._replace(dtype=dtype, itemsize=8) if dtype else item for item in view.siblings
        ]
        return self._builder.add(op, args, kwargs, types)[view.index]

    def _read(self, value: Value) -> Value:
        return self._current(self._places[value])

    def _current(self, place: _Place) -> Value:
        stale, upper = [], place
        while upper.parent and upper.root and upper.version != upper.root.version:
            stale.append(upper)
            upper = upper.parent
        for view in reversed(stale):
            if view.obstacle:
                raise _Unsupported(view.obstacle)
            view.value, view.version = self._take(view, upper.value), upper.version
            upper = view
        return place.value

    def _visit_write(self, node: Node, written: list[Value]) -> None:
        if any(value.type.library != "numpy" for value in written):
            raise _Unsupported("it writes to an array that is not NumPy's")
        if self._assigns_view_to_itself(node):
            results = [self._read(written[0])]
        else:
            args, kwargs = arguments_of(node, self._read)
            results = self._results_of(node, args, kwargs, [self._read(v) for v in written])
            for value, result in zip(written, results, strict=True):
                self._write(self._places[value], self._fitted(result, self._read(value)))
        targets = iter(written)
        for value in node.outputs:
            if value.type.form is Form.GENERATOR:
                self._places[value] = self._places[node.args[0]]
            elif value.base and (target := next(targets, None)):
                self._places[value] = self._places[target]
            else:
                raise _Unsupported("it leaves an operand in an undefined state")

    def _assigns_view_to_itself(self, node: Node) -> bool:
        """`a[i] += b` adds to a view, and then assigns that view to where it is already."""
        if node.op != "numpy.setitem" or type(node.args[2]) is not Value:
            return False
        view = self._places[node.args[2]]
        if view.parent is not self._places[node.args[0]] or view.call[0] != "numpy.getitem":
            return False
        return repr(view.call[1][1]) == repr(map_values(node.args[1], self._read))

    def _results_of(
        self, node: Node, args: tuple[Any, ...], kwargs: dict[str, Any], targets: list[Value]
    ) -> list[Value]:
        """What the call would leave in each of `targets`."""
        add, op = self._builder.add, node.op
        same = [value.type for value in targets]
        name = op.removeprefix("numpy.").removeprefix("ndarray.")
        if name in COPYING and args:
            return list(add(f"pure.{name}", args, kwargs, same))
        if name == "fill":
            return list(add("pure.setitem", (args[0], ..., *args[1:]), types=same))
        if op in _RETURNING:
            return list(add(_RETURNING[op], args, kwargs))
        if name == "copyto":
            named = dict(zip(("dst", "src", "casting", "where"), args, strict=False)) | kwargs
            (whole,) = add("pure.setitem", (targets[0], ..., named["src"]), types=same)
            if named.get("where", True) is True:
                return [whole]
            return list(add("numpy.where", (named["where"], whole, targets[0]), types=same))
        if name == "nan_to_num":
            return list(add(op, (*args[:1], True, *args[2:]), _without(kwargs, "copy"), same))
        if op.endswith(".shuffle"):
            return [self._draw(op.replace("shuffle", "permutation"), args, kwargs, same[0])]
        return self._without_out(op, args, kwargs, targets)

    def _draw(self, op: str, args: Any, kwargs: Any, observed: ArrayType) -> Value:
        return self._builder.add(op, args, kwargs, [observed])[0]

    def _without_out(
        self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any], targets: list[Value]
    ) -> list[Value]:
        add, parameters = self._builder.add, effects._parameters(op)
        if "out" in parameters[: len(args)]:
            at = parameters.index("out")
            args = (*args[:at], None, *args[at + 1 :])
        elif kwargs.pop("out", None) is None:
            raise _Unsupported("its write has no counterpart that returns a new array")
        if op.startswith("numpy.random."):
            sized = kwargs if op.endswith("permuted") else kwargs | {"size": shape_of(targets[0])}
            return [self._draw(op, args, sized, targets[0].type)]
        function = function_named(op)
        mask = kwargs.pop("where", True) if isinstance(function, np.ufunc) else True
        if mask is not True:
            # What is masked out must not put NaN into a gradient.
            args = tuple(
                add("numpy.where", (mask, item, 1))[0] if _is_float(item) else item for item in args
            )
        results = add(op, args, kwargs)
        if len(results) != len(targets):
            raise _Unsupported("it writes some of its results in place, and not others")
        if mask is True:
            return list(results)
        return [
            add("numpy.where", (mask, self._fitted(result, target), target), types=[target.type])[0]
            for result, target in zip(results, targets, strict=True)
        ]

    def _fitted(self, result: Value, target: Value) -> Value:
        """`result`, cast and broadcast as an assignment to `target` would."""
        if result.type._replace(dynamic=target.type.dynamic) == target.type:
            result.type = target.type
            return result
        return self._builder.add("pure.setitem", (target, ..., result), types=[target.type])[0]

    def _write(self, place: _Place, new: Value) -> None:
        changes = [(place, new)]
        while place.parent and not place.obstacle:
            new = self._put_back(place, self._current(place.parent), new)
            place = place.parent
            changes.append((place, new))
        if place.obstacle:
            raise _Unsupported(place.obstacle)
        version = place.version + 1
        for changed, value in changes:
            changed.value, changed.version = value, version
        if len(changes) > 1:
            self._builder.pure.effects.append((self._node.id, new))

    def _put_back(self, view: _Place, parent: Value, new: Value) -> Value:
        """The parent, with `new` where the view lies."""
        add, (op, args, kwargs) = self._builder.add, view.call
        name, types = op.rpartition(".")[2], [parent.type]
        if op == "numpy.getitem":
            return add("pure.setitem", (parent, args[1], new), types=types)[0]
        if parent.type.dynamic:
            raise _Unsupported(f"it writes through {op} to an array whose shape depends on data")
        if name in _RESHAPING and "F" not in (*args[1:], *kwargs.values()):
            return add("numpy.reshape", (new, shape_of(parent)), types=types)[0]
        if name in ("swapaxes", "matrix_transpose") or (name, len(args), kwargs) == (
            "transpose",
            1,
            {},
        ):
            return add(op, (new, *args[1:]), kwargs, types)[0]
        # Any other view shows where it lies when it is taken of the elements' positions.
        (positions,) = add("numpy.arange", (parent.type.size,))
        (positions,) = add("numpy.reshape", (positions, shape_of(parent)))
        positions = self._take(view, positions, "int64")
        return add("pure.setflat", (parent, positions, new), types=types)[0]


def _depends_on_layout(node: Node, parent: Value) -> bool:
    texts = [item for item in (*node.args, *node.kwargs.values()) if isinstance(item, str)]
    ordered = node.op.endswith(("reshape", "ravel")) and not {"K", "A"}.isdisjoint(texts)
    retyped = any(value.type.dtype != parent.type.dtype for value in node.outputs)
    return ordered or retyped or node.op.endswith("as_strided") or parent.type.library != "numpy"


def _with_parent(item: Any, parent: Value) -> Any:
    return parent if item is _PARENT else item


def _without(kwargs: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key: item for key, item in kwargs.items() if key != name}


def _is_float(item: Any) -> bool:
    return type(item) is Value and "float" in item.type.dtype
