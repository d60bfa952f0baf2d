"""A TorchScript method's graph as ours, with each call of a method or function as a scope."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

import torch

from jitviz.dialects.torch import DIALECT
from jitviz.importers.provenance import Place, Stacks
from jitviz.ir import (
    CONSTANT,
    INPUT,
    NO_KWARGS,
    PARAMETER,
    ArrayType,
    Form,
    Graph,
    Kind,
    Node,
    Scope,
    ScopeKind,
    Stack,
    Value,
    map_values,
    values_in,
)
from jitviz.ir.scope import join_path
from jitviz.ir.tree import Branch, BranchKind

# The line above the marker is the one that it marks.
_HIGHLIGHT = re.compile(r'File "([^\n]+)", line (\d+)\n(?:[^\n]*\n)*?([^\n]*)\n[ ~]*~ <--- HERE')
_COLLECTIONS = {"prim::ListConstruct": list, "prim::TupleConstruct": tuple}


@dataclass(frozen=True)
class Owner:
    """A module, where the graph has it as a value."""

    module: Any
    path: str

    def __repr__(self) -> str:
        return self.path or "self"


@dataclass(frozen=True)
class Call:
    """Where the nodes of a function's body go. `known` has what each of its values stands for."""

    known: dict[int, Any]
    function: str
    scope: Scope
    caller: Stack | None


def type_of(value: Any) -> ArrayType:
    """A scripted or loaded graph knows nothing of a tensor but that it is one."""
    kind = value.type()
    if not isinstance(kind, torch.TensorType):
        is_number = str(kind) in ("int", "float", "bool")
        form = Form.SCALAR if is_number else Form.IRREGULAR
        return ArrayType("torch", str(kind), () if is_number else None, form=form)
    dtype, sizes = kind.dtype(), kind.varyingSizes()
    name = "Tensor" if dtype is None else str(dtype).removeprefix("torch.")
    return ArrayType(
        "torch", name, None if sizes is None else tuple(sizes), getattr(dtype, "itemsize", 0)
    )


class ScriptConverter:
    def __init__(self, name: str, stacks: Stacks, path: str = "") -> None:
        self.graph = Graph(name)
        self.graph.root.path = path
        self._stacks = stacks
        self._weights: dict[str, Value] = {}
        # In a block: its input for each value that it reads from the graph around it.
        self.captured: dict[Value, Value] = {}

    def add_input(self, label: str, observed: ArrayType) -> Value:
        node = self._add(Kind.INPUT, INPUT, (), [observed], self.graph.root, None)
        node.label = label
        return node.outputs[0]

    def run(self, block: Any, operands: list[Any], call: Call) -> list[Any]:
        """Add the nodes of a graph or block, and return what it gives."""
        call.known.update(zip((value.unique() for value in block.inputs()), operands, strict=True))
        for node in block.nodes():
            stack = self._stack(node, call)
            args = [self._read(value, call, stack) for value in node.inputs()]
            results = self._convert(node, args, call, stack)
            call.known.update(zip((v.unique() for v in node.outputs()), results, strict=True))
        return [self._read(value, call, call.caller) for value in block.outputs()]

    def _add(
        self, kind: Kind, op: str, args: Any, types: list[ArrayType], scope: Scope, stack: Any
    ) -> Node:
        node_id = len(self.graph)
        outputs = tuple(Value(node_id, index, item) for index, item in enumerate(types))
        self.graph.nodes.append(Node(node_id, kind, op, args, NO_KWARGS, outputs, scope, stack))
        return self.graph.nodes[-1]

    def _read(self, value: Any, call: Call, stack: Stack | None) -> Any:
        item = call.known[value.unique()]
        if not isinstance(item, _Stored):
            return map_values(item, self._own)
        if item.label not in self._weights:
            op, observed = PARAMETER if item.is_weight else CONSTANT, DIALECT.type_of(item.array)
            node = self._add(Kind.CONSTANT, op, (), [observed], call.scope, stack)
            node.label = item.label if item.is_weight else None
            self.graph.arrays[node.id] = item.array
            self._weights[item.label] = node.outputs[0]
        return self._weights[item.label]

    def _own(self, value: Value) -> Value:
        nodes = self.graph.nodes
        if value.node < len(nodes) and value in nodes[value.node].outputs:
            return value
        if value not in self.captured:
            self.captured[value] = self.add_input(repr(value), value.type)
        return self.captured[value]

    def _stack(self, node: Any, call: Call) -> Stack | None:
        text = node.sourceRange().partition("\nSerialized ")[0]
        if found := _HIGHLIGHT.search(text):
            place = Place(found[1], int(found[2]), call.function, found[3])
            return self._stacks.of([place], call.caller)
        return self._stacks.parse(text) or call.caller

    def _convert(self, node: Any, args: list[Any], call: Call, stack: Stack | None) -> list[Any]:
        kind, first = node.kind(), args[0] if args else None
        if kind == "prim::Constant":
            return [_constant(node.output())]
        if kind in _COLLECTIONS and not _is_changed(node.output()):
            return [_COLLECTIONS[kind](args)]
        if kind in ("prim::TupleUnpack", "prim::ListUnpack") and isinstance(first, list | tuple):
            return list(first)
        if kind == "prim::GetAttr" and isinstance(first, Owner):
            return [_attribute(first, node.s("name"))]
        if kind == "prim::CallMethod" and isinstance(first, Owner):
            body = first.module._c._get_method(node.s("name")).graph
            scope = self._scope_of(first, call.scope, stack)
            return self.run(body, args, Call({}, node.s("name"), scope, stack))
        if kind == "prim::CallFunction":
            return self.run(_inlined(node), args[1:], Call({}, str(first), call.scope, stack))
        subgraphs = [self._block(node, at, block, call) for at, block in enumerate(node.blocks())]
        args += [self._own(value) for inner in subgraphs for value in inner.captured]
        plain = tuple(repr(item) if isinstance(item, Owner) else item for item in args)
        types = [type_of(value) for value in node.outputs()]
        made = self._add(Kind.OP, _op_name(node), plain, types, call.scope, stack)
        made.subgraphs = tuple(inner.graph for inner in subgraphs)
        return list(made.outputs)

    def _scope_of(self, owner: Owner, outer: Scope, site: Stack | None) -> Scope:
        if owner.path == outer.path:
            return outer
        name = owner.path.removeprefix(outer.path + ".")
        type_name = owner.module.original_name
        return self.graph.add_scope(outer, name, ScopeKind.MODULE, type_name, site, owner.path)

    def _block(self, node: Any, index: int, block: Any, call: Call) -> ScriptConverter:
        name = ("then", "else")[index] if node.kind() == "prim::If" else "body"
        inner = ScriptConverter(name, self._stacks, call.scope.path)
        inputs = [inner.add_input(value.debugName(), type_of(value)) for value in block.inputs()]
        results = inner.run(
            block, inputs, Call(call.known, call.function, inner.graph.root, call.caller)
        )
        inner.graph.result = tuple_of(results)
        return inner


@dataclass(frozen=True)
class _Stored:
    """A tensor that gets its node at its first reader."""

    label: str
    array: Any
    is_weight: bool


def tuple_of(results: list[Any]) -> Branch:
    return Branch(0, BranchKind.TUPLE, tuple, dict(enumerate(values_in(results))))


def _constant(value: Any) -> Any:
    if value.type().kind() == "FunctionType":
        return value.node().s("name")
    item = value.toIValue()
    return _Stored(f"#{id(item)}", item, False) if torch.is_tensor(item) else item


def _attribute(owner: Owner, name: str) -> Any:
    item, path = getattr(owner.module, name), join_path(owner.path, name)
    if isinstance(item, torch.jit.ScriptModule):
        return Owner(item, path)
    return _Stored(path, item, True) if torch.is_tensor(item) else item


def _is_changed(collection: Any) -> bool:
    """Whether the code goes on to write to this list, which must then be a node."""
    return any("!" in use.user.schema().partition(",")[0] for use in collection.uses())


def _inlined(call: Any) -> Any:
    """The graph of a called function, which Python can reach only by having it inlined."""
    graph: Any = torch._C.Graph()
    function, *operands = call.inputs()
    clones = {
        function.unique(): graph.appendNode(graph.createClone(function.node(), None)).output()
    }
    for value in operands:
        clones[value.unique()] = graph.addInput().setType(value.type())
    clone = graph.appendNode(graph.createClone(call, lambda value: clones[value.unique()]))
    for value in clone.outputs():
        graph.registerOutput(value)
    torch._C._jit_pass_inline(graph)
    return graph


def _op_name(node: Any) -> str:
    name, schema = node.kind().replace("::", "."), node.schema()
    if name.startswith("prim.") or not schema.startswith(node.kind()):
        return name
    return f"{name}.{schema.partition('(')[0].partition('.')[2] or 'default'}"
