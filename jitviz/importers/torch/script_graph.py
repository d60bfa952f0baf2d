"""A TorchScript method's graph as ours, with each call of a method or function as a scope."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from inspect import Parameter, Signature
from typing import Any

import torch
from torch.jit import ScriptModule

from jitviz.importers.builder import ImportBuilder
from jitviz.importers.provenance import FrameInfo, Stacks
from jitviz.importers.torch import stored
from jitviz.ir import INPUT, ArrayType, Form, Graph, Scope, ScopeKind, Stack, Value
from jitviz.ir.node import map_values, values_in
from jitviz.ir.scope import join_path
from jitviz.ir.tree import parameter_named

# The file, and the number and text of the first underlined line. An `if` or a loop has several.
_HIGHLIGHT = re.compile(r'File "(.+)", line (\d+)\n(?:.*\n)*?(.*)\n[ ~]*~(?: <--- HERE|\n)')
_Block = torch.Block | torch.Graph
_COLLECTIONS = {"prim::ListConstruct": list, "prim::TupleConstruct": tuple}


@dataclass(frozen=True)
class ModuleValue:
    """A module, where the graph has it as a value."""

    module: ScriptModule
    path: str

    def __repr__(self) -> str:
        return self.path or "self"


@dataclass(frozen=True)
class ScriptFrame:
    """Where the nodes of a function's body go. `known` has what each of its values stands for."""

    function: str
    scope: Scope
    caller: Stack | None
    known: dict[int, object] = field(default_factory=dict)


def graph_of(module: ScriptModule, method: Any, stacks: Stacks) -> Graph:
    converter = ScriptConverter(method.name, stacks)
    graph, parameters = converter.graph, []
    arguments = zip(method.schema.arguments[1:], list(method.graph.inputs())[1:], strict=True)
    for argument, value in arguments:
        graph.arguments[argument.name] = converter.leaf(INPUT, type_of(value), argument.name)
        kind = Parameter.KEYWORD_ONLY if argument.kwarg_only else Parameter.POSITIONAL_OR_KEYWORD
        default = argument.default_value if argument.has_default_value() else Parameter.empty
        parameters.append(parameter_named(argument.name, kind, default))
    graph.signature = Signature(parameters)
    operands = [ModuleValue(module, ""), *graph.arguments.values()]
    (result,) = converter.run(method.graph, operands, ScriptFrame(method.name, graph.root, None))
    if not isinstance(result, Value):
        return converter.finish_as_tuple(values_in(result))
    graph.result = result
    return converter.finish()


def type_of(value: torch.Value) -> ArrayType:
    """A scripted or loaded graph knows nothing of a tensor but that it is one."""
    kind = value.type()
    if not isinstance(kind, torch.TensorType):
        is_number = str(kind) in ("int", "float", "bool")
        form = Form.SCALAR if is_number else Form.IRREGULAR
        return ArrayType("torch", str(kind), () if is_number else None, form=form)
    dtype, sizes = kind.dtype(), kind.varyingSizes()
    name = "Tensor" if dtype is None else str(dtype).removeprefix("torch.")
    shape = None if sizes is None else tuple(sizes)
    return ArrayType("torch", name, shape, getattr(dtype, "itemsize", 0))


class ScriptConverter(ImportBuilder):
    def __init__(self, name: str, stacks: Stacks, path: str = "") -> None:
        super().__init__(name, stacks)
        self.graph.root.path = path
        # In a block: its input for each value that it reads from the graph around it.
        self.captured: dict[Value, Value] = {}

    def run(self, block: _Block, operands: Sequence[object], call: ScriptFrame) -> list[object]:
        """Add the nodes of a graph or block, and return what it gives."""
        call.known.update(zip((value.unique() for value in block.inputs()), operands, strict=True))
        for node in block.nodes():
            self.scope, self.stack = call.scope, self._stack(node, call)
            results = self._convert(node, [self._read(v, call) for v in node.inputs()], call)
            call.known.update(zip((v.unique() for v in node.outputs()), results, strict=True))
        self.scope, self.stack = call.scope, call.caller
        return [self._read(value, call) for value in block.outputs()]

    def _read(self, value: torch.Value, call: ScriptFrame) -> object:
        return self.resolve(map_values(call.known[value.unique()], self._own))

    def _own(self, value: Value) -> Value:
        nodes = self.graph.nodes
        if value.node < len(nodes) and value in nodes[value.node].outputs:
            return value
        if value not in self.captured:
            self.captured[value] = self.leaf(INPUT, value.type, repr(value))
            nodes[-1].scope, nodes[-1].stack = self.graph.root, None
        return self.captured[value]

    def _stack(self, node: torch.Node, call: ScriptFrame) -> Stack | None:
        text = str(node.sourceRange()).partition("\nSerialized ")[0]
        if found := _HIGHLIGHT.search(text):
            place = FrameInfo(found[1], int(found[2]), call.function, found[3])
            return self.stacks.of([place], call.caller)
        return self.stacks.parse(text) or call.caller

    def _convert(self, node: torch.Node, args: list[object], call: ScriptFrame) -> list[object]:
        kind, first = node.kind(), args[0] if args else None
        if kind == "prim::Constant":
            is_function = node.output().type().kind() == "FunctionType"
            return [node.s("name") if is_function else stored(None, node.output().toIValue())]
        if kind in _COLLECTIONS and not _is_changed(node.output()):
            return [_COLLECTIONS[kind](args)]
        if kind in ("prim::TupleUnpack", "prim::ListUnpack") and isinstance(first, list | tuple):
            return list(first)
        if kind == "prim::GetAttr" and isinstance(first, ModuleValue):
            name = node.s("name")
            item, path = getattr(first.module, name), join_path(first.path, name)
            is_module = isinstance(item, ScriptModule)
            return [ModuleValue(item, path) if is_module else stored(path, item)]
        if kind == "prim::CallMethod" and isinstance(first, ModuleValue):
            frame = ScriptFrame(node.s("name"), self._scope_of(first), self.stack)
            return self.run(first.module._c._get_method(frame.function).graph, args, frame)
        if kind == "prim::CallFunction":
            frame = ScriptFrame(str(first), self.scope, self.stack)
            return self.run(_inlined(node), args[1:], frame)
        bodies = []
        for index, block in enumerate(node.blocks()):
            name = ("then", "else")[index] if kind == "prim::If" else "body"
            inner = ScriptConverter(name, self.stacks, self.scope.path)
            inputs = [inner.leaf(INPUT, type_of(v), v.debugName()) for v in block.inputs()]
            frame = ScriptFrame(call.function, inner.graph.root, call.caller, call.known)
            bodies.append(inner.finish_as_tuple(values_in(inner.run(block, inputs, frame))))
            args += map(self._own, inner.captured)
        plain = tuple(repr(item) if isinstance(item, ModuleValue) else item for item in args)
        types = map(type_of, node.outputs())
        return list(self.add(_op_name(node), plain, types=types, subgraphs=tuple(bodies)).outputs)

    def _scope_of(self, owner: ModuleValue) -> Scope:
        outer, path = self.scope, owner.path
        if path == outer.path:
            return outer
        name, type_name = path.removeprefix(outer.path + "."), owner.module.original_name
        return self.graph.add_scope(outer, name, ScopeKind.MODULE, type_name, self.stack, path)


def _is_changed(collection: torch.Value) -> bool:
    """Whether the code goes on to write to this list, which must then be a node."""
    return any("!" in use.user.schema().partition(",")[0] for use in collection.uses())


def _inlined(call: Any) -> torch.Graph:
    """The graph of a called function, which Python can reach only by having it inlined."""
    graph: Any = torch._C.Graph()
    function, *operands = call.inputs()
    constant = graph.appendNode(graph.createClone(function.node(), None))
    clones = {function.unique(): constant.output()}
    for value in operands:
        clones[value.unique()] = graph.addInput().setType(value.type())
    clone = graph.appendNode(graph.createClone(call, lambda value: clones[value.unique()]))
    for value in clone.outputs():
        graph.registerOutput(value)
    torch._C._jit_pass_inline(graph)
    return graph


def _op_name(node: torch.Node) -> str:
    name, schema = node.kind().replace("::", "."), node.schema()
    if name.startswith("prim.") or not schema.startswith(node.kind()):
        return name
    return f"{name}.{schema.partition('(')[0].partition('.')[2] or 'default'}"
