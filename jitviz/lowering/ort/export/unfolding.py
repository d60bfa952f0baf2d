"""Writing a folded constant as the ops that made it, where those take less room.

Every pass has seen the constant as a weight, and a session folds it again as it loads the file.
Ops take a weight's place only once they have been seen to give its very bits.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx_ir
from onnx import TensorProto

from jitviz.dialects.onnx.model import to_model
from jitviz.errors import BackendError, ReplayError
from jitviz.ir import Graph
from jitviz.lite.engine import checked_providers
from jitviz.lowering.core.accuracy import HALF_MAX
from jitviz.lowering.ort.graph.net import Net, Op
from jitviz.lowering.ort.graph.sessions import kernel_engine
from jitviz.lowering.ort.graph.tagging import array_of
from jitviz.lowering.ort.passes.simplifying import may_fold

_OP_BYTES = 100  # about what an op takes in a file, apart from its attributes


def unfolded(net: Net, source: Graph) -> Net:
    """`source` is the imported model that `net` was lowered from."""
    large, weights = net.large_weights(), dict(net.weights)
    ops: dict[str, Op] = {}  # by name, since recipes may share their first steps
    for recipe, shape in _recipes(source, net) if large else ():
        size = sum(array.nbytes for array in recipe.weights.values())
        size += sum(_OP_BYTES + sum(a.ByteSize() for a in op.attributes) for op in recipe.ops)
        names = [n for n, w in large.items() if w.nbytes > size and shape in (None, w.shape)]
        has_halves = any(large[name].dtype == np.float16 for name in names)
        for form in [recipe, *_in_half(recipe)] if has_halves else [recipe]:
            if (made := _result(form) if names else None) is None:
                break
            for name in [name for name in names if _is_same(made, large[name])]:
                names.remove(name)
                del large[name], weights[name]
                weights |= form.weights
                last = Op(f"to {name}", "Identity", (*form.outputs,), (name,))
                ops |= {op.name: op for op in (*form.ops, last)}
    return replace(net, ops=[*ops.values(), *net.ops], weights=weights)


def _recipes(source: Graph, net: Net) -> Iterator[tuple[Net, tuple[int, ...] | None]]:
    """For each constant that the source computes, at any depth: a net for it, and its shape."""
    try:
        graph = to_model(source)[0].graph
    except ReplayError:  # a weight that no output needs is not at hand
        return
    given = [value for part in (graph, *graph.subgraphs()) for value in part.initializers.values()]
    names = {value: f"jv_constant{at}" for at, value in enumerate(given)}
    weights = {names[v]: array_of(v.const_value) for v in given if v.const_value is not None}
    ops: dict[onnx_ir.Node, Op] = {}
    for node in graph.all_nodes():
        is_known = all(value is None or value in names for value in node.inputs)
        holds_graphs = any(a.type is onnx_ir.AttributeType.GRAPH for a in node.attributes.values())
        if is_known and not (holds_graphs or node.domain) and may_fold(node.op_type, node.inputs):
            for value in node.outputs:
                names[value] = f"jv_constant{len(names)}"
            op = Op.of(onnx_ir.serde.serialize_node(node))
            op = op.renamed(
                {v.name: names[v] for v in (*node.inputs, *node.outputs) if v and v.name}
            )
            ops[node] = replace(op, name=f"to {names[node.outputs[0]]}")
    constants = Net(list(ops.values()), weights, [], [], net.opsets)
    for value in (value for node in ops for value in node.outputs):
        if value.is_graph_output() or any(reader not in ops for reader in value.consumers()):
            known = value.shape
            shape = known.numpy() if known is not None and known.is_static() else None
            yield constants.giving([names[value]]), shape


def _in_half(recipe: Net) -> Iterator[Net]:
    """Plainly rounded, and with the lowest float32 turned into the lowest float16."""
    (name,) = recipe.outputs
    limit, clipped = f"{name}_limit", f"{name}_clipped"
    floor = Op(f"to {clipped}", "Max", (name, limit), (clipped,))
    weights = recipe.weights | {limit: np.array(-HALF_MAX, np.float32)}
    for wide in (recipe, Net([*recipe.ops, floor], weights, [], [clipped], recipe.opsets)):
        half = f"{wide.outputs[0]}_half"
        cast = Op(f"to {half}", "Cast", (*wide.outputs,), (half,))
        ops = [*wide.ops, cast.with_attribute("to", TensorProto.FLOAT16)]
        yield replace(wide, ops=ops, outputs=[half])


def _result(recipe: Net) -> np.ndarray | None:
    try:
        return kernel_engine(recipe, checked_providers(None)).run(recipe.outputs, {})[0]
    except BackendError:  # such as an op that has changed in the opset of the lowered net
        return None


def _is_same(made: np.ndarray, weight: np.ndarray) -> bool:
    """Small types are left out, since `Identity` may not take them."""
    is_alike = isinstance(made, np.ndarray) and (made.dtype, made.shape) == (
        weight.dtype,
        weight.shape,
    )
    return is_alike and weight.dtype.isbuiltin == 1 and made.tobytes() == weight.tobytes()
