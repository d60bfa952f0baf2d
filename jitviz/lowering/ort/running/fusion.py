"""Reading a session's optimised graph back, to learn which handles each of its kernels covers.

The session keeps the name of every value that it keeps. So a kernel covers the ops that lie
between the names that it makes and the names that survive before it.
"""

import heapq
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
from jitviz.lowering.core.backend import Kernel
from jitviz.lowering.ort.graph.net import MOVERS, Net, Op, Role
from jitviz.lowering.ort.running.precisions import arithmetic_of, as_they_run


@dataclass(eq=False)
class Stage:
    """A kernel: one node of the optimised graph, with the casts that simulate its rounding."""

    main: Op
    ops: list[Op]
    inputs: list[str]
    outputs: list[str]
    kernel: Kernel


def read_optimised(path: Path, net: Net) -> Net:
    model = onnx.load(path, load_external_data=False)
    mapped = cache(lambda location: _take_mapped(path.parent / location))
    weights = {}
    for tensor in model.graph.initializer:
        place = {entry.key: entry.value for entry in tensor.external_data}
        if "location" not in place:
            weights[tensor.name] = numpy_helper.to_array(tensor)
            continue
        data = mapped(place["location"])[int(place.get("offset", 0)) :][: int(place["length"])]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        weights[tensor.name] = np.frombuffer(data, dtype).reshape(tensor.dims)
    opsets = {item.domain: item.version for item in model.opset_import}
    ops = [Op.of(node) for node in model.graph.node]
    optimised = replace(net, ops=ops, weights=weights, opsets=opsets)
    twins = _twins(ops, net)
    ops = _with_handles(optimised, net.producers(), twins)
    return replace(optimised, ops=ops, sources=_sources(net, twins))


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
    """The kernels, as near to the source's order as their inputs allow."""
    groups = _groups(optimised)
    makers = {name: main for main, ops in groups.items() for op in ops for name in op.outputs}
    inputs = {
        main: list(dict.fromkeys(n for op in ops for n in op.reads if makers.get(n) is not main))
        for main, ops in groups.items()
    }
    needs = {main: {makers[name] for name in inputs[main] if name in makers} for main in groups}
    wanted = {name for names in inputs.values() for name in names} | set(optimised.outputs)
    positions = {main: position for position, main in enumerate(_in_source_order(needs))}
    stages = []
    for main in positions:
        ops = groups[main]
        reads = tuple(sorted(positions[earlier] for earlier in needs[main]))
        fed = [name for name in inputs[main] if name not in optimised.weights]
        outputs = [name for op in ops for name in op.outputs if name in wanted]
        handles, dtype = tuple(sorted(set(main.handles))), arithmetic_of(main, optimised)
        kernel = Kernel(main.op_type, handles, main.precision, reads, dtype)
        stages.append(Stage(main, ops, fed, outputs, kernel))
    return stages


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
        groups.setdefault(main, []).append(replace(op, handles=main.handles))
    return groups


def _in_source_order(needs: dict[Op, set[Op]]) -> list[Op]:
    ops, sorter = list(needs), TopologicalSorter(needs)
    positions = {op: index for index, op in enumerate(ops)}
    ready: list[tuple[tuple[int, ...], int]] = []
    order = []
    sorter.prepare()
    while sorter.is_active():
        for op in sorter.get_ready():
            heapq.heappush(ready, (op.handles[-1:], positions[op]))
        order.append(ops[heapq.heappop(ready)[1]])
        sorter.done(order[-1])
    return order
