"""The FX graphs of torch.export and ExecuTorch as ours."""

import math
import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from jitviz.dialects import flow_of
from jitviz.dialects.torch import private
from jitviz.dialects.torch.ops import facts_of
from jitviz.importers.builder import ImportBuilder
from jitviz.importers.provenance import Stacks, levels_of_modules
from jitviz.importers.torch import stored
from jitviz.importers.torch.autocast import with_casts
from jitviz.ir import INPUT, ArrayType, Form, Graph, Kind, Node, Obstacle, Value, values_in

# Of an FX node, with our values in place of its nodes: values, literals and bodies.
_Args = tuple[Any, ...]
_Kwargs = dict[str, Any]
_Types = list[ArrayType]

# The module that export names for a node of its own making, such as a read of a length.
_NO_MODULE = "_empty_nn_module_stack_from_metadata_hook"
# A strict export wraps the model, and takes that out of the paths again only outside bodies.
# Older releases leave in their wrapper of one of PyTorch's own modules.
_WRAPPER = re.compile(r"^(_export_root|L\['fn'\])(\.|$)")
_UNKNOWN = ArrayType("torch", "?", None, form=Form.IRREGULAR)
_BODY_NAMES = {"cond": ("then", "else"), "while_loop": ("condition", "body")}
_SYMBOLIC = {bool: torch.SymBool, int: torch.SymInt, float: torch.SymFloat}
_CASTS: dict[object, str] = {torch.sym_float: "float", torch.sym_int: "int", math.trunc: "int"}
# NumPy computes these, and its scalar is then made a Python number again.
_THROUGH_NUMPY: dict[object, str] = {
    **{torch.sym_max: "maximum", torch.sym_min: "minimum", torch.sym_not: "logical_not"},
    **{math.floor: "floor", math.ceil: "ceil"},
}


def number_type(name: str) -> ArrayType:
    return ArrayType("numpy", name, (), form=Form.SCALAR)


def type_of(example: object) -> ArrayType | None:
    """Of a real or fake tensor, or of a number that may be symbolic."""
    if not isinstance(example, torch.Tensor):
        kinds = (kind for kind in _SYMBOLIC if isinstance(example, (kind, _SYMBOLIC[kind])))
        return next((number_type(kind.__name__) for kind in kinds), None)
    shape = tuple(int(text) if text.isdecimal() else text for text in map(str, example.shape))
    dtype, dynamic = str(example.dtype).removeprefix("torch."), str in map(type, shape)
    form = Form.ARRAY if example.layout is torch.strided else Form.IRREGULAR
    return ArrayType("torch", dtype, shape, example.itemsize, str(example.device), form, dynamic)


class FxConverter(ImportBuilder):
    def __init__(self, name: str, stacks: Stacks | None = None) -> None:
        super().__init__(name, stacks)
        self.made: dict[fx.Node, Node] = {}
        self.random_nodes: set[int] = set()
        self.unchecked: list[str] = []  # guards that could not be read
        self._is_body = stacks is not None

    def run(self, module: fx.GraphModule, operands: Sequence[object]) -> Any:
        """Add the nodes of `module`, and return what it gives."""
        placeholders = module.graph.find_nodes(op="placeholder")
        known: dict[fx.Node, object] = dict(zip(placeholders, operands, strict=True))

        def convert(item: object) -> Any:
            if isinstance(item, list | tuple):
                return (list if isinstance(item, list) else tuple)(map(convert, item))
            return self.resolve(known[item]) if isinstance(item, fx.Node) else item

        for node in module.graph.nodes:
            if node.op == "output":
                return convert(node.args[0])
            if node.op == "get_attr":
                known[node] = stored(node.target, operator.attrgetter(node.target)(module))
            elif node.op != "placeholder":
                self._locate(node)
                kwargs = {name: convert(item) for name, item in node.kwargs.items()}
                known[node] = self._call(node, convert(node.args), kwargs)
        return ()

    def _locate(self, node: fx.Node) -> None:
        """A node that export added has no place of its own, and stays in the one before it."""
        modules = node.meta.get("nn_module_stack") or {}
        calls = [(_WRAPPER.sub("", path), str(cls), key) for key, (path, cls) in modules.items()]
        if any(path == _NO_MODULE for path, _, _ in calls):
            return
        if calls:
            self.enter(levels_of_modules(calls))
        self.stack = self.stacks.parse(node.meta.get("stack_trace"))

    def _call(self, source: fx.Node, args: _Args, kwargs: _Kwargs) -> Any:
        target = source.target
        if target is operator.getitem and isinstance(args[0], list | tuple):
            return args[0][args[1]]
        name = getattr(target, "__name__", str(target))
        # These only switch settings off that a replay has off anyway.
        if name == "wrap_with_set_grad_enabled":
            return self.run(args[1], args[2:])
        if name == "wrap_with_autocast" and not args[2] and not self._is_body:
            return self.run(args[4], args[5:])
        if (
            name == "wrap_with_autocast"
            and not self._is_body
            and (body := with_casts(source, args))
        ):
            return self.run(body, args[5:])
        example = source.meta.get("val")
        several = isinstance(example, list | tuple)
        types = [type_of(item) for item in (example if several else [example])]  # type: ignore[union-attr]
        given = [item for item in types if item]
        if (overload := private.overload_of(target)) is not None:
            node = self._add_op(overload, args, kwargs, given)
        elif any(isinstance(item, torch.nn.Module) for item in args):
            node = self._add_higher_order(name, args, given)
        else:
            node = self._add_arithmetic(target, name, args, given)
        self.made[source] = node
        values = iter(node.outputs)
        results = [item and next(values) for item in types]
        return results if several else results[0]

    def _add_op(self, op: private.OpOverload, args: _Args, kwargs: _Kwargs, types: _Types) -> Node:
        facts, schema = facts_of(op), private.schema_of(op)
        named = dict(zip((item.name for item in schema.arguments), args, strict=False)) | kwargs
        writes = tuple(dict.fromkeys(values_in(facts.written_by(args, kwargs))))
        aliased = [named.get(item.name) for item in schema.arguments if item.alias_info]
        if any(item.alias_info and item.alias_info.is_write for item in schema.returns):
            bases: list[Value | None] = list(writes)
        else:
            viewed = None if writes else next(values_in(aliased), None)
            bases = [*[viewed] * len(types), *writes]
            types = [*types, *(value.type for value in writes)]
        node = self.add(facts.name, args, kwargs, types, views=bases, writes=writes)
        if facts.draws(args) and named.get("train", True) and named.get("p") != 0:
            self.random_nodes.add(node.id)
        return node

    def _add_arithmetic(self, target: object, name: str, args: _Args, types: _Types) -> Node:
        if target in _THROUGH_NUMPY and types:
            function = f"numpy.{_THROUGH_NUMPY[target]}"
            floats = "float" in [value.type.dtype for value in values_in(args)]
            dtype = "bool" if target is torch.sym_not else "float64" if floats else "int64"
            scalar = number_type(dtype)._replace(dynamic=True)
            inner = self.add(function, args, types=[scalar]).outputs[0]
            return self.add(f"python.{types[0].dtype}", (inner,), types=types)
        if getattr(target, "__module__", None) == "_operator":
            return self.add(f"numpy.operator.{name.rstrip('_')}", args, types=types)
        return self.add(f"python.{_CASTS.get(target, name)}", args, types=types)

    def _add_higher_order(self, name: str, args: _Args, types: _Types) -> Node:
        bodies = [item for item in args if isinstance(item, fx.GraphModule)]
        operands = tuple(item for item in args if not isinstance(item, torch.nn.Module))
        if name == "scan" and len(operands) == 5:  # PyTorch 2.6 also passes `dim` and `reverse`
            if any(operands[2:4]):
                name = "scan_along_dim"
            else:
                operands = (*operands[:2], operands[4])
        names = _BODY_NAMES.get(name) or ["body"] * len(bodies)
        subgraphs = tuple(self._body(*pair) for pair in zip(names, bodies, strict=True))
        node = self.add(f"higher_order.{name}", operands, types=types, subgraphs=subgraphs)
        if subgraphs and not node.stack:
            node.stack = next((item.stack for item in subgraphs[0] if item.stack), None)
        if not flow_of(node).is_interpreted or any(map(_stops_a_replay, subgraphs)):
            self.graph.obstacles.append(Obstacle(f"only PyTorch runs this {name} op", node.id))
        return node

    def _body(self, name: str, body: fx.GraphModule) -> Graph:
        """A subgraph of the next node, which draws random numbers if this does."""
        inner = FxConverter(name, self.stacks)
        inputs = [
            inner.leaf(INPUT, type_of(node.meta.get("val")) or _UNKNOWN, node.name)
            for node in body.graph.find_nodes(op="placeholder")
        ]
        results = inner.run(body, inputs)
        if inner.random_nodes:
            self.random_nodes.add(len(self.graph))
        return inner.finish_as_tuple(values_in(results))


def _stops_a_replay(body: Graph) -> bool:
    """The graph around it knows nothing of a write to one of its operands."""
    written = (body.nodes[value.buffer.node] for node in body for value in node.writes)
    return bool(body.obstacles) or any(node.kind is Kind.INPUT for node in written)
