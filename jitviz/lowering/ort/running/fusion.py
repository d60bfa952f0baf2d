"""Reading a session's optimised graph back, to learn which handles each of its kernels covers.

The session keeps the name of every value that it keeps. So a kernel covers the ops that lie
between the names that it makes and the names that survive before it.
"""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import onnx
from onnx import helper, numpy_helper

from jitviz.ir import Value
from jitviz.lite.engine import NODE_NAME
from jitviz.lite.values import unpacked
from jitviz.lowering.core.backend import Kernel
from jitviz.lowering.ort.graph.net import MOVERS, Body, Net, Op, Role
from jitviz.lowering.ort.running.precisions import arithmetic_of, as_they_run


@dataclass(eq=False)
class Stage:
    """A kernel: one node of the optimised graph, with the casts that simulate its rounding."""

    main: Op
    ops: list[Op]
    inputs: list[str]
    outputs: list[str]
    kernel: Kernel
    net: Net  # the graph that it lies in
    body: Body | None = None  # that graph, unless it is the main one


def read_optimised(path: Path, net: Net) -> Net:
    model = onnx.load(path, load_external_data=False)
    mapped = cache(lambda location: _take_mapped(path.parent / location))

    def array_of(tensor: onnx.TensorProto) -> np.ndarray:
        place = {entry.key: entry.value for entry in tensor.external_data}
        if "location" not in place:
            return numpy_helper.to_array(tensor)
        data = mapped(place["location"])[int(place.get("offset", 0)) :][: int(place["length"])]
        return unpacked(data, helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims))

    for tensor in _inner_weights(model.graph):
        tensor.CopyFrom(numpy_helper.from_array(array_of(tensor), tensor.name))
    weights = {tensor.name: array_of(tensor) for tensor in model.graph.initializer}
    opsets = {item.domain: item.version for item in model.opset_import}
    ops = [Op.of(node) for node in model.graph.node]
    return _traced_back(replace(net, ops=ops, weights=weights, opsets=opsets), net)


def _inner_weights(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    for body in (item.g for node in graph.node for item in node.attribute if item.HasField("g")):
        yield from body.initializer
        yield from _inner_weights(body)


def _traced_back(optimised: Net, net: Net) -> Net:
    """One graph of the session's, with the handles of that graph of `net`, and then its bodies."""
    twins = _twins(optimised.ops, net)
    sources, ops = _sources(net, twins), []
    with_handles = _with_handles(optimised, net.producers(), twins)
    for op, tagged in zip(optimised.ops, with_handles, strict=True):
        if op in twins and twins[op].bodies:
            opened, bodies = op.opened(), []
            for body, own in zip(opened.bodies, twins[op].bodies, strict=True):
                part = _traced_back(optimised.inside(body), net.inside(own))
                sources = part.sources | sources
                inner = [replace(each, handles=each.handles or tagged.handles) for each in part.ops]
                bodies.append(replace(body, ops=inner))
            tagged = replace(tagged, attributes=opened.attributes).holding(bodies)
        ops.append(tagged)
    return replace(optimised, ops=ops, sources=sources)


def _take_mapped(path: Path) -> np.ndarray:
    """Mapped, since only stepping and profiling ever read weights. The file is free to delete."""
    data = np.memmap(path, mode="r")
    try:
        path.unlink()
    except PermissionError:  # Windows keeps a mapped file, but drops a temporary one with its map
        with TemporaryFile(prefix="jitviz-") as copy:
            copy.write(data.data)
            data = np.memmap(copy, mode="r")
    return data


def _twins(ops: list[Op], net: Net) -> dict[Op, Op]:
    """For each op that the optimiser left unchanged, or only duplicated: the op of `net`."""
    by_name = {op.name: op for op in net.ops}
    namesakes = {op: by_name.get(named[0]) for op in ops if (named := NODE_NAME.match(op.name))}
    return {op: twin for op, twin in namesakes.items() if twin and twin.op_type == op.op_type}


def _sources(net: Net, twins: dict[Op, Op]) -> dict[str, list[Value]]:
    """Moving a transpose renames values, but the same op on the same inputs gives the same."""
    sources = dict(net.sources)
    for op, twin in twins.items():
        if twin.inputs == op.inputs and all(a in op.attributes for a in twin.attributes):
            for old, new in zip(twin.outputs, op.outputs, strict=False):
                if old in net.sources:
                    sources.setdefault(new, net.sources[old])
    return sources


def _with_handles(optimised: Net, producers: dict[str, Op], twins: dict[Op, Op]) -> list[Op]:
    surviving = optimised.producers().keys() | optimised.weights.keys()
    tagged: dict[Op, Op] = {}
    for region in _regions(optimised, producers):
        covered = _covered(region, producers, surviving)
        unchanged = {twins[op] for op in region if op in twins}
        work = [op for op in covered if op.role is Role.WORK]
        left_over = [op for op in work if op not in unchanged]
        fresh = [op for op in region if op not in twins]
        heirs = fresh or [op for op in region if twins[op].role is Role.WORK][-1:] or region[-1:]
        for op in region:
            own = [twins[op]] if op in twins else []
            parts = own + left_over if op in heirs else own
            alike = [part for part in covered if part.op_type == op.op_type]
            tagged[op] = _covering(op, parts or alike or work or covered)
    return as_they_run([tagged[op] for op in optimised.ops], optimised)


def _regions(optimised: Net, known: dict[str, Op]) -> list[list[Op]]:
    """Nodes joined by values that the optimiser made up can only be judged together."""
    makers = optimised.producers()
    regions: dict[Op, list[Op]] = {}
    for op in optimised.ops:
        region = regions[op] = [op]
        for name in op.reads:
            if name in makers and name not in known and regions[makers[name]] is not region:
                earlier = regions[makers[name]]
                earlier += region
                regions.update(dict.fromkeys(region, earlier))
                region = earlier
    return list({id(region): region for region in regions.values()}.values())


def _covered(region: list[Op], producers: dict[str, Op], surviving: set[str]) -> list[Op]:
    found: dict[Op, None] = {}
    pending = [name for op in region for name in op.outputs]
    while pending:
        op = producers.get(pending.pop())
        if op and op not in found:
            found[op] = None
            pending += [name for name in op.reads if name not in surviving]
    return list(found)


def _covering(op: Op, parts: list[Op]) -> Op:
    handles = tuple(sorted({handle for part in parts for handle in part.handles}))
    computing = [part for part in parts if part.op_type not in MOVERS] or parts
    precision = next((part.precision for part in computing if part.precision != "fp32"), "fp32")
    role = parts[0].role if len(parts) == 1 and parts[0].op_type == op.op_type else Role.WORK
    return replace(op, handles=handles, precision=precision, role=role)


def stages_of(optimised: Net) -> list[Stage]:
    """The kernels, as near to the source's order as can be. A body's come before its holder."""
    stages: list[Stage] = []
    _add_stages(optimised, None, {}, stages)
    return stages


def _add_stages(
    optimised: Net, body: Body | None, outer: Mapping[str, int], stages: list[Stage]
) -> dict[str, int]:
    """Returns `outer`, the position of the kernel that makes each value, with this graph's."""
    groups = _groups(optimised)
    makers = {name: main for main, ops in groups.items() for op in ops for name in op.outputs}
    inputs = {
        main: list(dict.fromkeys(n for op in ops for n in op.reads if makers.get(n) is not main))
        for main, ops in groups.items()
    }
    needs = {main: {makers[name] for name in inputs[main] if name in makers} for main in groups}
    wanted = {name for names in inputs.values() for name in names} | set(optimised.outputs)
    positions = dict(outer)
    for main in _in_source_order(needs):
        ops = groups[main]
        earlier = {positions[name] for name in inputs[main] if name in positions}
        for inner in main.bodies:
            made = _add_stages(optimised.inside(inner), inner, positions, stages)
            earlier.update(made[item.name] for item in inner.outputs if item.name in made)
        reads = tuple(sorted(earlier))
        fed = [name for name in inputs[main] if name not in optimised.weights]
        outputs = [name for op in ops for name in op.outputs if name in wanted]
        handles, dtype = tuple(sorted(set(main.handles))), arithmetic_of(main, optimised)
        kernel = Kernel(main.op_type, handles, main.precision, reads, dtype)
        positions.update(dict.fromkeys(outputs, len(stages)))
        stages.append(Stage(main, ops, fed, outputs, kernel, optimised, body))
    return positions


def _groups(optimised: Net) -> dict[Op, list[Op]]:
    makers = optimised.producers()
    first_readers = {name: op for op in reversed(optimised.ops) for name in op.reads}
    groups: dict[Op, list[Op]] = {}
    for op in optimised.ops:
        main = op
        while main.role is Role.AFTER and main.inputs[0] in makers:
            main = makers[main.inputs[0]]
        while op.role is main.role is Role.BEFORE and main.outputs[0] in first_readers:
            main = first_readers[main.outputs[0]]
        if main.bodies:  # its bodies' kernels come first, and read what this op makes
            main = op
        groups.setdefault(main, []).append(replace(op, handles=main.handles))
    return groups


def _in_source_order(needs: dict[Op, set[Op]]) -> list[Op]:
    """A kernel that many ops share is due with the first of its readers."""
    ops, sorter = list(needs), TopologicalSorter(needs)
    due = {op: op.handles[-1:] for op in ops}
    for reader in reversed(list(TopologicalSorter(needs).static_order())):
        for op in needs[reader] if due[reader] else ():
            due[op] = min(due[op], due[reader])
    positions = {op: index for index, op in enumerate(ops)}
    ready: list[tuple[tuple[int, ...], int]] = []
    order = []
    sorter.prepare()
    while sorter.is_active():
        for op in sorter.get_ready():
            heapq.heappush(ready, (due[op], positions[op]))
        order.append(ops[heapq.heappop(ready)[1]])
        sorter.done(order[-1])
    return order
