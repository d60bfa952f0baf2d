"""The FX graphs of torch.export and ExecuTorch as ours."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from jitviz.dialects.torch import DIALECT, private
from jitviz.dialects.torch.ops import facts_of
from jitviz.importers.provenance import Scopes, Stacks, levels_of_modules
from jitviz.ir import (
    INPUT,
    NO_KWARGS,
    PARAMETER,
    ArrayType,
    Form,
    Graph,
    Kind,
    Node,
    Obstacle,
    Value,
    values_in,
)
from jitviz.ir.tree import Branch, BranchKind
from jitviz.runtime.exported_ops import EXPORTED_OPS

# The module that export names for a node of its own making, such as a read of a length.
_NO_MODULE = "_empty_nn_module_stack_from_metadata_hook"
_UNKNOWN = ArrayType("torch", "?", None, form=Form.IRREGULAR)
_BODY_NAMES = {"cond": ("then", "else"), "while_loop": ("condition", "body")}
_NUMBERS = {
    "bool": (bool, torch.SymBool),
    "int": (int, torch.SymInt),
    "float": (float, torch.SymFloat),
}
_CONVERSIONS = {
    torch.sym_float: "python.float",
    torch.sym_int: "python.int",
    math.trunc: "python.int",
}
# NumPy computes these, and its scalar is then made a Python number again.
_THROUGH_NUMPY: dict[Any, str] = {
    **{torch.sym_max: "maximum", torch.sym_min: "minimum", torch.sym_not: "logical_not"},
    **{math.floor: "floor", math.ceil: "ceil"},
}


def number_type(name: str) -> ArrayType:
    return ArrayType("numpy", name, (), form=Form.SCALAR)


def type_of(example: Any) -> ArrayType | None:
    """Of a real or fake tensor, or of a number that may be symbolic."""
    if not isinstance(example, torch.Tensor):
        names = (name for name, kinds in _NUMBERS.items() if isinstance(example, kinds))
        return next(map(number_type, names), None)
    shape = tuple(int(text) if text.isdecimal() else text for text in map(str, example.shape))
    dtype, dynamic = str(example.dtype).removeprefix("torch."), str in map(type, shape)
    form = Form.ARRAY if example.layout is torch.strided else Form.IRREGULAR
    return ArrayType("torch", dtype, shape, example.itemsize, str(example.device), form, dynamic)


class Weight:
    """It gets its node at its first reader, whose scope and line it takes."""

    def __init__(self, label: str, array: Any) -> None:
        self.label, self.array = label, array
        self.value: Value | None = None


class FxConverter:
    def __init__(self, name: str, stacks: Stacks | None = None) -> None:
        self.graph = Graph(name)
        self.made: dict[fx.Node, Node] = {}
        self.random_nodes: list[int] = []
        self._is_body = stacks is not None
        self.stacks = stacks or Stacks()
        self._scopes = Scopes(self.graph)
        self._place: tuple[Any, Any] = (self.graph.root, None)
        self._last_writer: dict[Value, int] = {}

    def add_input(self, label: str, observed: ArrayType) -> Value:
        return self.add(INPUT, (), [observed], kind=Kind.INPUT, label=label).outputs[0]

    def add(
        self,
        op: str,
        args: tuple[Any, ...],
        types: Sequence[ArrayType],
        *,
        kind: Kind = Kind.OP,
        kwargs: Any = NO_KWARGS,
        **details: Any,
    ) -> Node:
        node_id = len(self.graph)
        outputs = tuple(Value(node_id, index, item) for index, item in enumerate(types))
        node = Node(node_id, kind, op, args, kwargs, outputs, *self._place, **details)
        writers = ((self._last_writer.get(value.buffer, -1), value) for value in node.operands)
        node.after = tuple(dict.fromkeys(at for at, value in writers if at > value.node))
        self._last_writer.update((value.buffer, node_id) for value in node.writes)
        self.graph.nodes.append(node)
        return node

    def add_copy(self, target: Value, source: Value) -> None:
        node = self.add("aten.copy_.default", (target, source), [target.type], writes=(target,))
        node.outputs[0].base = target.buffer

    def resolve(self, item: Any) -> Any:
        if not isinstance(item, Weight):
            return item
        if item.value is None:
            observed = DIALECT.type_of(item.array)
            node = self.add(PARAMETER, (), [observed], kind=Kind.CONSTANT, label=item.label)
            self.graph.arrays[node.id] = item.array
            item.value = node.outputs[0]
        return item.value

    def run(self, module: fx.GraphModule, operands: Sequence[Any]) -> Any:
        """Add the nodes of `module`, and return what it gives."""
        placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        known: dict[fx.Node, Any] = dict(zip(placeholders, operands, strict=True))

        def convert(item: Any) -> Any:
            if isinstance(item, list | tuple):
                return (list if isinstance(item, list) else tuple)(map(convert, item))
            return self.resolve(known[item]) if isinstance(item, fx.Node) else item

        for node in module.graph.nodes:
            if node.op == "output":
                return convert(node.args[0])
            if node.op == "get_attr":
                found = operator.attrgetter(node.target)(module)
                known[node] = Weight(node.target, found) if torch.is_tensor(found) else found
            elif node.op != "placeholder":
                self._move_to(node)
                kwargs = {name: convert(item) for name, item in node.kwargs.items()}
                known[node] = self._call(node, convert(node.args), kwargs)
        return ()

    def _move_to(self, node: fx.Node) -> None:
        """A node that export added has no place of its own, and stays in the one before it."""
        modules = node.meta.get("nn_module_stack") or {}
        calls = [(path, str(cls), key) for key, (path, cls) in modules.items()]
        if any(path == _NO_MODULE for path, _, _ in calls):
            return
        scope = self._scopes.enter(levels_of_modules(calls)) if calls else self._place[0]
        self._place = scope, self.stacks.parse(node.meta.get("stack_trace"))

    def _call(self, source: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        target: Any = source.target
        if target is operator.getitem and isinstance(args[0], list | tuple):
            return args[0][args[1]]
        name = getattr(target, "__name__", str(target))
        # These only switch settings off that a replay has off anyway.
        if name == "wrap_with_set_grad_enabled":
            return self.run(args[1], args[2:])
        if name == "wrap_with_autocast" and not args[2] and not self._is_body:
            return self.run(args[4], args[5:])
        example = source.meta.get("val")
        several = isinstance(example, list | tuple)
        types = [type_of(item) for item in (example if several else [example])]  # type: ignore[union-attr]
        given = [item for item in types if item]
        # ExecuTorch wraps each op.
        overload = (
            target if isinstance(target, private.OpOverload) else getattr(target, "_op", None)
        )
        if isinstance(overload, private.OpOverload):
            node = self._add_op(overload, args, kwargs, given)
        elif any(isinstance(item, torch.nn.Module) for item in args):
            node = self._add_higher_order(name, args, given)
        else:
            node = self._add_arithmetic(target, name, args, given)
        self.made[source] = node
        values = iter(node.outputs)
        results = [item and next(values) for item in types]
        return results if several else results[0]

    def _add_op(self, op: Any, args: Any, kwargs: Any, types: list[ArrayType]) -> Node:
        facts, schema = facts_of(op), private.schema_of(op)
        named = dict(zip((item.name for item in schema.arguments), args, strict=False)) | kwargs
        writes = tuple(dict.fromkeys(values_in(facts.written_by(args, kwargs))))
        aliased = [named.get(item.name) for item in schema.arguments if item.alias_info]
        if any(item.alias_info and item.alias_info.is_write for item in schema.returns):
            bases: list[Any] = list(writes)
        else:
            viewed = None if writes else next(values_in(aliased), None)
            bases = [*[viewed] * len(types), *writes]
            types = [*types, *(value.type for value in writes)]
        node = self.add(facts.name, args, types, kwargs=kwargs or NO_KWARGS, writes=writes)
        for value, base in zip(node.outputs, bases, strict=False):
            value.base = base and base.buffer
        if facts.draws(args) and named.get("train", True) and named.get("p") != 0:
            self.random_nodes.append(node.id)
        return node

    def _add_arithmetic(self, target: Any, name: str, args: Any, types: list[ArrayType]) -> Node:
        if target in _THROUGH_NUMPY and types:
            function = f"numpy.{_THROUGH_NUMPY[target]}"
            floats = "float" in [value.type.dtype for value in values_in(args)]
            dtype = "bool" if target is torch.sym_not else "float64" if floats else "int64"
            scalar = number_type(dtype)._replace(dynamic=True)
            inner = self.add(function, args, [scalar]).outputs[0]
            return self.add(f"python.{types[0].dtype}", (inner,), types)
        if getattr(target, "__module__", None) == "_operator":
            return self.add(f"numpy.operator.{name.rstrip('_')}", args, types)
        return self.add(_CONVERSIONS.get(target, f"python.{name}"), args, types)

    def _add_higher_order(self, name: str, args: Any, types: list[ArrayType]) -> Node:
        bodies = [item for item in args if isinstance(item, fx.GraphModule)]
        operands = tuple(item for item in args if not isinstance(item, torch.nn.Module))
        names = _BODY_NAMES.get(name) or ["body"] * len(bodies)
        inner = [self._body(*pair) for pair in zip(names, bodies, strict=True)]
        subgraphs = tuple(converter.graph for converter in inner)
        node = self.add(f"higher_order.{name}", operands, types, subgraphs=subgraphs)
        if subgraphs:
            node.stack = node.stack or next(
                (item.stack for item in subgraphs[0] if item.stack), None
            )
        if node.op not in EXPORTED_OPS or any(map(_stops_a_replay, subgraphs)):
            self.graph.obstacles.append(Obstacle(f"only PyTorch runs this {name} op", node.id))
        if any(converter.random_nodes for converter in inner):
            self.random_nodes.append(node.id)
        return node

    def _body(self, name: str, body: fx.GraphModule) -> FxConverter:
        inner = FxConverter(name, self.stacks)
        inputs = [
            inner.add_input(node.name, type_of(node.meta.get("val")) or _UNKNOWN)
            for node in body.graph.nodes
            if node.op == "placeholder"
        ]
        results = inner.run(body, inputs)
        inner.graph.result = Branch(0, BranchKind.TUPLE, tuple, dict(enumerate(values_in(results))))
        return inner


def _stops_a_replay(body: Graph) -> bool:
    """The graph around it knows nothing of a write to one of its operands."""
    written = (body.nodes[value.buffer.node] for node in body for value in node.writes)
    return bool(body.obstacles) or any(node.kind is Kind.INPUT for node in written)
