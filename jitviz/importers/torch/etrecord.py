"""ExecuTorch's ETRecord, with the timings of an ETDump, as debug info."""

import os
from pathlib import PurePath
from statistics import fmean
from typing import TYPE_CHECKING, Any

from executorch.devtools import Inspector, parse_etrecord

from jitviz import container
from jitviz.errors import FormatError
from jitviz.importers.torch import read_by
from jitviz.importers.torch.exported import convert
from jitviz.ir import Graph
from jitviz.lowering.debug_info import BackendDebugInfo, NamedKernel, Place, describe, is_view

if TYPE_CHECKING:
    import pandas as pd

# One for each instruction. The other events lie inside or around these.
_INSTRUCTION_EVENTS = ("DELEGATE_CALL", "OPERATOR_CALL")


class _RecordedInfo(BackendDebugInfo):
    def to_frame(self) -> "pd.DataFrame":
        """Also each handle's `kernel`, its `delegate` if it is one, and the kernel's `time_us`."""
        frame = super().to_frame()
        kernels = {handle: kernel for kernel in self._kernels for handle in kernel.handles}
        names = {handle: kernel.name for handle, kernel in kernels.items()}
        delegates = {
            h: kernel.op_type for h, kernel in kernels.items() if "." not in kernel.op_type
        }
        frame["kernel"], frame["delegate"] = frame.handle.map(names), frame.handle.map(delegates)
        times: dict[int, float] = {}
        for kernel in self._kernels:  # a decomposed op is several kernels under one handle
            for handle in kernel.handles if kernel.name in self._findings.times else ():
                times[handle] = times.get(handle, 0) + self._findings.times[kernel.name]
        frame["time_us"] = frame.handle.map(times).astype(float)
        return frame


def load(path: container.FilePath, *, etdump: container.FilePath | None = None) -> BackendDebugInfo:
    with read_by("ExecuTorch", path):
        record = parse_etrecord(os.path.expanduser(path))
    programs = record.edge_dialect_program
    if programs is None:
        raise FormatError(f"{os.fspath(path)} is an ETRecord without its edge program")
    graphs: dict[str, Graph] = {}
    places: dict[int, Place] = {}
    kernels: dict[tuple[str, int], NamedKernel] = {}
    for method, program in (
        programs if isinstance(programs, dict) else {"forward": programs}
    ).items():
        converter = convert(program, method)
        graphs[method] = converter.graph
        handles = {}
        for source, node in converter.made.items():
            if (handle := source.meta.get("debug_handle")) is not None:
                handles[node.id] = handle
                # The parts of a decomposed op share its handle, which stands for the last real one.
                if handle not in places or (places[handle].method == method and not is_view(node)):
                    places[handle] = Place(method, node)
        kernels |= _kernels(record, method, converter.graph, handles, places)
    info = _RecordedInfo()
    name = PurePath(path).stem
    vars(info).update(vars(describe(graphs, places, list(kernels.values()), type_name=name)))
    if etdump is not None:
        info._findings.times.update(_times(record, etdump, kernels))
    return info


def _kernels(
    record: Any, method: str, graph: Graph, handles: dict[int, int], places: dict[int, Place]
) -> dict[tuple[str, int], NamedKernel]:
    """By method and instruction."""
    delegates = (record._delegate_map or {}).get(method, {})
    kernels: dict[tuple[str, int], NamedKernel] = {}
    positions: dict[int, int] = {}
    for instruction, listed in (record._debug_handle_map or {}).get(method, {}).items():
        listed = listed if isinstance(listed, list) else [listed]
        own = tuple(h for h in dict.fromkeys(listed) if h in places and places[h].method == method)
        if not own:
            continue
        sources = [source for handle in own for source in places[handle].node.inputs]
        # A view that needs no instruction lies between its kernels.
        reads = set()
        while sources:
            source = sources.pop()
            if handles.get(source) in positions:
                reads.add(positions[handles[source]])
            elif handles.get(source) not in own:
                sources += graph.nodes[source].inputs[:1]
        delegate = delegates.get(instruction, {}).get("name")
        op_type = delegate or places[own[0]].node.op
        positions.update(dict.fromkeys(own, len(kernels)))
        prefix = "" if method == "forward" else f"{method}: "
        name = f"{prefix}{op_type} #{instruction}"
        kernel = NamedKernel(name, op_type, own, "", tuple(sorted(reads)), method)
        kernels[method, int(instruction)] = kernel
    return kernels


def _times(
    record: Any, path: container.FilePath, kernels: dict[tuple[str, int], NamedKernel]
) -> dict[str, float]:
    """Mean microseconds, by kernel name."""
    with container.reading(path) as file:
        data = file.read()
    if data[8:10] != b"ED":
        raise FormatError(f"{os.fspath(path)} is not an ETDump")
    if len(data) - 4 < int.from_bytes(data[:4], "little"):
        raise FormatError(f"{os.fspath(path)} is a truncated ETDump")
    with read_by("ExecuTorch", path):
        blocks = Inspector(etdump_data=data, etrecord=record).event_blocks
    times: dict[str, list[float]] = {}
    for event in (event for block in blocks for event in block.events):
        if event.name not in _INSTRUCTION_EVENTS or event.perf_data is None:
            continue
        kernel = kernels.get(("forward", event._instruction_id))
        is_delegate = event.name == "DELEGATE_CALL"
        if is_delegate != (kernel is not None and "." not in kernel.op_type):
            raise FormatError(f"{os.fspath(path)} is from another program than this ETRecord")
        if kernel is not None:
            times.setdefault(kernel.name, []).extend(event.perf_data.raw)
    return {name: fmean(milliseconds) * 1000 for name, milliseconds in times.items()}
