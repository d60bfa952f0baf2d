"""Taking a pass, which sees one graph, into the bodies of `If`, `Loop` and `Scan`."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from jitviz.lite.values import is_small
from jitviz.lowering.ort.graph.net import Body, Net, Op, all_ops

_Item = TypeVar("_Item")
# From the handles to keep in fp32 to a net.
Variants = Callable[[frozenset[int]], Net]


class Entry(NamedTuple):
    """One step inwards: from `net` into a body of one of its ops."""

    net: Net
    op: Op
    body: Body


Path = tuple[Entry, ...]


def everywhere(net: Net, rewrite: Callable[[Net], Net]) -> Net:
    return variants_of(net, lambda part, path: lambda keep: rewrite(part))(frozenset())


def variants_of(net: Net, prepare: Callable[[Net, Path], Variants], path: Path = ()) -> Variants:
    """`prepare` is shown each graph once. Keeping an op keeps all that its bodies hold."""
    entries = [Entry(net, op, body) for op in net.ops for body in op.bodies]
    if not entries and not path:
        return prepare(net, path)
    own = prepare(replace(net, shares_opsets=True), path)
    inner = [(e, variants_of(net.inside(e.body), prepare, (*path, e))) for e in entries]

    def variant(keep: frozenset[int]) -> Net:
        parts = {}
        for (_, op, body), variants in inner:
            is_kept = not keep.isdisjoint(op.handles)
            held = (handle for each in all_ops(body.ops) for handle in each.handles if is_kept)
            parts[body] = variants(keep.union(held))
        new = _with_own_names(own(keep), net) if path else own(keep)
        return replace(_grafted(new, parts), shares_opsets=net.shares_opsets)

    return variant


def _with_own_names(new: Net, old: Net) -> Net:
    """Passes name what they add after what it is made from, which other graphs may read too."""
    added = (
        (new.producers().keys() | new.weights.keys()) - old.producers().keys() - old.weights.keys()
    )
    names = {name: f"{name}_in_{old.outputs[0]}" for name in added}
    ops = [op.renamed(names) for op in new.ops]

    def renamed(table: dict[str, _Item]) -> dict[str, _Item]:
        return {names.get(name, name): item for name, item in table.items()}

    encodings = {n: e._replace(name=names.get(e.name, e.name)) for n, e in new.encodings.items()}
    new = replace(new, ops=ops, weights=renamed(new.weights), types=renamed(new.types))
    return replace(new, sources=renamed(new.sources), encodings=renamed(encodings))


def _grafted(net: Net, parts: dict[Body, Net]) -> Net:
    if not parts:
        return net
    weights, types = net.weights.copy(), net.types
    sources, encodings = net.sources.copy(), net.encodings.copy()
    for part in parts.values():
        weights |= part.weights
        types = part.types | types
        encodings |= part.encodings
        outer = {item.name for item in part.inputs}
        sources |= {name: values for name, values in part.sources.items() if name not in outer}
    ops = [_holding(op, parts) if op.bodies else op for op in net.ops]
    folded = net.folded.union(*(part.folded for part in parts.values()))
    net = replace(net, ops=ops, weights=weights, types=types, sources=sources, encodings=encodings)
    return replace(net, folded=folded).pruned()


def _holding(op: Op, parts: dict[Body, Net]) -> Op:
    bodies = []
    for body in op.bodies:
        part, outputs = parts[body], deepcopy(body.outputs)
        for item in outputs:
            if item.name in part.types:
                item.type.tensor_type.elem_type = part.types[item.name]
        inputs = part.inputs[: len(body.inputs)]
        bodies.append(replace(body, ops=part.ops, inputs=inputs, outputs=outputs))
    return op.holding(bodies)


def with_local_integers(net: Net) -> Net:
    """A session fails to load a body that multiplies by quantised weights from outside it.

    So it is made to copy the large ones in, by folding a `Reshape`, and a file still has them once.
    """
    large = net.large_weights()

    def localised(body: Body) -> Body:
        ops, weights = [], dict(body.weights)
        for op in body.ops:
            is_weight = op.op_type == "DequantizeLinear" and op.inputs[0] in net.weights
            outer = [name for name in op.inputs if name in net.weights] if is_weight else []
            names = {name: f"{op.outputs[0]}_local{at}" for at, name in enumerate(outer)}
            for name, local in names.items():
                if name in large and not is_small(large[name]):
                    weights[f"{local}_shape"] = np.array(large[name].shape, np.int64)
                    ops.append(Op(local, "Reshape", (name, f"{local}_shape"), (local,), op.handles))
                else:
                    weights[local] = net.weights[name]
            ops.append(op.renamed(names))
        return replace(body, ops=ops, weights=weights)

    if not any(op.bodies for op in net.ops):
        return net
    ops = [
        op.changed(lambda o: replace(o, bodies=tuple(map(localised, o.bodies)))) for op in net.ops
    ]
    return replace(net, ops=ops).pruned()
