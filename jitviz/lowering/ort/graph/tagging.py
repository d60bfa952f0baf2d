"""From a translation to a net whose ops have handles, and whose names hide the source."""

from dataclasses import replace
from itertools import count

import numpy as np
import onnx_ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer

from jitviz.dialects.onnx.model import element_from
from jitviz.ir import Value
from jitviz.lite.values import is_container
from jitviz.lowering.core.program import Program, is_native, is_portable, numpy_dtype
from jitviz.lowering.ort.graph.net import Net, Op, described, element_type
from jitviz.lowering.ort.quiet import quietly
from jitviz.lowering.ort.translation import Translation


def tagged_net(program: Program, translation: Translation) -> Net:
    model, graph = translation.model, translation.model.graph
    marks = [(value.node, made) for value, made in translation.values.items()] + translation.effects
    output_count = len(graph.outputs)
    # As outputs, the marked values can be found again after passes that replace nodes.
    marked = [*graph.outputs, *(made for _, made in marks)]
    graph.outputs.clear()
    for index, value in enumerate(marked):
        alias = onnx_ir.Value(name=f"jitviz_mark_{index}", type=value.type, shape=value.shape)
        graph.append(onnx_ir.Node("", "Identity", [value], outputs=[alias]))
        graph.outputs.append(alias)
    passes.InlinePass()(model)
    if translation.trusts_shapes:
        with quietly("onnxscript"):
            optimizer.fold_constants(model)
    _remove_unused(model)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    _anonymise(graph)
    net = _without_identities(_read(program, model))
    outputs, names = net.outputs[:output_count], net.outputs[output_count:]
    sources: dict[str, list[Value]] = {}
    for source, name in zip(translation.values, names, strict=False):
        sources.setdefault(name, []).append(source)
    owners = sorted((node, name) for (node, _), name in zip(marks, names, strict=True))
    net = replace(net, outputs=outputs, sources=sources).pruned()
    inner = {str(made.name): value for value, made in translation.inner.items()}
    return _typed(program, _with_inner_handles(program, _with_handles(program, net, owners), inner))


def _remove_unused(model: onnx_ir.Model) -> None:
    """In one go first: with our many outputs, onnx_ir's pass alone takes quadratic time."""
    graph, unused = model.graph, set[onnx_ir.Node]()
    for node in reversed(graph):
        readers = (reader for value in node.outputs for reader in value.consumers())
        if unused.issuperset(readers) and not any(v.is_graph_output() for v in node.outputs):
            unused.add(node)
    graph.remove(unused, safe=True)
    passes.RemoveUnusedNodesPass()(model)


def _anonymise(graph: onnx_ir.Graph) -> None:
    """A saved module must not give away the source's names."""
    numbers = count()
    for inner in (graph, *graph.subgraphs()):
        inner.name, inner.doc_string = "graph", None
        inner.metadata_props.clear()
        values = [*inner.inputs, *inner.initializers.values()]
        for node in inner:
            node.name, node.doc_string = None, None
            node.metadata_props.clear()
            values += [value for value in node.outputs if value.name != ""]
            for attribute in node.attributes.values():
                if attribute.type is onnx_ir.AttributeType.TENSOR:
                    attribute.value.name = None
        inner.initializers.clear()
        for value in dict.fromkeys(values):
            value.name, value.doc_string = f"jv{next(numbers)}", None
            value.metadata_props.clear()
            if value.const_value is not None and not (value.producer() or value.is_graph_input()):
                inner.register_initializer(value)


def _read(program: Program, model: onnx_ir.Model) -> Net:
    graph = model.graph
    traced = [node.outputs[0] for node in program.graph.inputs]
    pairs = zip(graph.inputs, traced, strict=True)
    inputs = [described(str(made.name), numpy_dtype(v), v.type.shape) for made, v in pairs]
    ops = [Op.of(onnx_ir.serde.serialize_node(node)) for node in graph]
    given = {name: value.const_value for name, value in graph.initializers.items()}
    weights = {name: array_of(tensor) for name, tensor in given.items() if tensor is not None}
    domains = {node.domain for node in graph.all_nodes()} | {""}
    opsets = {name: version for name, version in graph.opset_imports.items() if name in domains}
    kinds = {str(value.name): value.type for node in graph.all_nodes() for value in node.outputs}
    types = {name: int(t.dtype) for name, t in kinds.items() if isinstance(t, onnx_ir.TensorType)}
    return Net(ops, weights, inputs, [str(value.name) for value in graph.outputs], opsets, types)


def array_of(tensor: onnx_ir.TensorProtocol) -> np.ndarray:
    array = np.asarray(tensor.numpy(), order="C")
    return np.char.decode(array).astype(object) if array.dtype.kind == "S" else array


def _without_identities(net: Net) -> Net:
    captured = net.captured()
    same: dict[str, str] = {}
    ops = []
    for op in net.ops:
        inputs = tuple(same.get(name, name) for name in op.inputs)
        is_idle = op.op_type == "Dropout" and not any((*op.inputs[2:], *op.outputs[1:]))
        if (op.op_type == "Identity" or is_idle) and op.outputs[0] not in captured:
            same[op.outputs[0]] = inputs[0]
        else:
            ops.append(replace(op, inputs=inputs))
    return replace(net, ops=ops, outputs=[same.get(name, name) for name in net.outputs])


def _with_handles(program: Program, net: Net, owners: list[tuple[int, str]]) -> Net:
    """An ONNX node belongs to the first source op that needs it."""
    results = program.graph.outputs
    ops, outputs, sources = list(net.ops), list(net.outputs), dict(net.sources)
    producers = net.producers()
    for position, name in enumerate(net.outputs):
        if name not in producers:  # an input or a constant
            outputs[position] = f"{name}_{position}"
            ops.append(Op("", "Identity", (name,), (outputs[position],)))
            producers[outputs[position]] = ops[-1]
            if results[position] in sources.get(name, ()):  # else nothing would measure it
                sources[outputs[position]] = [results[position]]
    handles: dict[Op, tuple[int, ...]] = {}
    endings = [(value.node, name) for value, name in zip(results, outputs, strict=True)]
    for node, name in [*owners, *endings]:
        pending = [name]
        while pending:
            op = producers.get(pending.pop())
            if op and op not in handles:
                handles[op] = (program.handles[node],)
                pending += op.reads
    for check in program.checks:
        for op in (producers[outputs[position]] for position in check.outputs):
            handles[op] = tuple(dict.fromkeys((*handles[op], check.handle)))
    for index, op in enumerate(ops):
        ops[index] = replace(op, name=f"h{handles[op][0]}_{index}", handles=handles[op])
    return replace(net, ops=ops, outputs=outputs, sources=sources)


def _with_inner_handles(program: Program, net: Net, values: dict[str, Value]) -> Net:
    """An op in a body has its own handle. One that only hands a value out has its holder's."""
    if not values:
        return net
    numbers = count(len(net.ops))

    def tagged(op: Op) -> Op:
        op = op.opened()
        bodies = [replace(b, ops=[tagged(own(inner, op)) for inner in b.ops]) for b in op.bodies]
        return replace(op, bodies=tuple(bodies))

    def own(op: Op, holder: Op) -> Op:
        found = [program.handle_of(values[name]) for name in op.outputs if name in values]
        handles = tuple(found[:1]) or holder.handles
        return replace(op, name=f"h{handles[0]}_{next(numbers)}", handles=handles)

    sources = net.sources | {name: [value] for name, value in values.items()}
    return replace(net, ops=list(map(tagged, net.ops)), sources=sources)


def _typed(program: Program, net: Net) -> Net:
    inferred = {name: t.elem_type for name, t in net.inferred_types().items() if t.elem_type}
    traced = {name: values[0] for name, values in net.sources.items()}
    seen = {n: element_type(numpy_dtype(v)) for n, v in traced.items() if is_portable(v)}
    weights = {name: element_type(array.dtype) for name, array in net.weights.items()}
    given = (node.outputs[0] for node in program.graph.inputs)
    traced |= zip((item.name for item in net.inputs), given, strict=True)
    traced |= zip(net.outputs, program.graph.outputs, strict=True)
    dtypes = {name: value.type.dtype for name, value in traced.items() if is_native(value)}
    containers = {
        name: dtype for name, dtype in dtypes.items() if is_container(dtype) and "?" not in dtype
    }
    seen |= {n: element_from(t) for n, t in dtypes.items() if t != "?" and not is_container(t)}
    return replace(net, types=seen | net.types | inferred | weights, containers=containers)
