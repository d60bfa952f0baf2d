"""ExecuTorch's ETRecord, with the timings of an ETDump, as debug info."""

import os
from pathlib import PurePath
from statistics import fmean
from typing import TYPE_CHECKING
from warnings import warn

from executorch.devtools import ETRecord, Inspector, parse_etrecord
from executorch.devtools.inspector import Event
from torch.export import ExportedProgram

from jitviz.container import FilePath, reading
from jitviz.errors import FormatError, JitvizWarning
from jitviz.importers.torch import read_by
from jitviz.importers.torch.exported import convert
from jitviz.importers.torch.stand_ins import stand_ins
from jitviz.ir import Graph
from jitviz.lowering.core.handles import HandleTable, MethodNode, NamedKernel
from jitviz.lowering.debug.info import BackendDebugInfo, info_of, table_of

if TYPE_CHECKING:
    import pandas as pd

_Kernels = dict[int, NamedKernel]  # a method's, by instruction
_Places = dict[int, MethodNode]  # by handle
# One for each instruction. The other events lie inside or around these.
_INSTRUCTIONS = ("DELEGATE_CALL", "OPERATOR_CALL")


def _is_delegate(kernel: NamedKernel) -> bool:
    return "." not in kernel.op_type


class _RecordedInfo(BackendDebugInfo):
    _shifts: dict[str, int]  # how far each method's handles were moved up

    def to_frame(self) -> "pd.DataFrame":
        """Also each handle's `kernel`, its `delegate` if it is one, and the kernel's `time_us`.

        `method_handle` is ExecuTorch's own number, which is unique only within a method.
        """
        frame, table = super().to_frame(), table_of(self)
        frame["method_handle"] = frame.handle - frame.method.map(self._shifts)
        kernels = {handle: kernel for kernel in table.kernels for handle in kernel.handles}
        names = {handle: kernel.name for handle, kernel in kernels.items()}
        delegates = {h: kernel.op_type for h, kernel in kernels.items() if _is_delegate(kernel)}
        frame["kernel"], frame["delegate"] = frame.handle.map(names), frame.handle.map(delegates)
        times: dict[int, float] = {}
        for kernel in table.kernels:  # a decomposed op is several kernels under one handle
            for handle in kernel.handles if kernel.name in table.findings.times else ():
                times[handle] = times.get(handle, 0) + table.findings.times[kernel.name]
        frame["time_us"] = frame.handle.map(times).astype(float)
        return frame


def load(path: FilePath, *, etdump: FilePath | None = None) -> BackendDebugInfo:
    with stand_ins(path):
        with read_by("ExecuTorch", path):
            record = parse_etrecord(os.path.expanduser(path))
        return _info_of(record, path, etdump)


def _info_of(record: ETRecord, path: FilePath, etdump: FilePath | None) -> BackendDebugInfo:
    graphs: dict[str, Graph] = {}
    places: _Places = {}
    kernels: dict[str, _Kernels] = {}
    info = _RecordedInfo()
    info._shifts = {}
    for method, program in _programs(record, path).items():
        # Each method numbers its handles from the start, so a later one's are moved up.
        shift = info._shifts[method] = max(places, default=-1) + 1
        converter = convert(program, method, path)
        graph = graphs[method] = converter.finish()
        handles = {}
        for source, node in converter.made.items():
            if (own := source.meta.get("debug_handle")) is not None:
                handle = handles[node.id] = own + shift
                # The parts of a decomposed op share its handle, which stands for the last real one.
                is_real = not (node.is_view or node.op.startswith("quantized_decomposed."))
                if handle not in places or is_real:
                    places[handle] = MethodNode(method, node)
        kernels[method] = _kernels(record, graph, handles, places, shift)
    listed = [kernel for own in kernels.values() for kernel in own.values()]
    table = HandleTable(PurePath(path).stem, graphs, places, listed)
    if etdump is not None:
        table.findings.times.update(_times(etdump, kernels))
    return info_of(table, into=info)


def _programs(record: ETRecord, path: FilePath) -> dict[str, ExportedProgram]:
    """By method, with `forward` first."""
    programs = record.edge_dialect_program
    if programs is None:
        raise FormatError(f"{os.fspath(path)} is an ETRecord without its edge program")
    if not isinstance(programs, dict):
        names = list(record._debug_handle_map or ["forward"])
        return {"forward" if "forward" in names else names[0]: programs}
    return dict(sorted(programs.items(), key=lambda item: item[0] != "forward"))


def _kernels(
    record: ETRecord, graph: Graph, handles: dict[int, int], places: _Places, shift: int
) -> _Kernels:
    method = graph.name
    delegates = (record._delegate_map or {}).get(method, {})
    kernels: _Kernels = {}
    positions: dict[int, int] = {}
    known = set(handles.values())
    for at, listed in (record._debug_handle_map or {}).get(method, {}).items():
        shifted = [h + shift for h in (listed if isinstance(listed, list) else [listed])]
        own = tuple(handle for handle in dict.fromkeys(shifted) if handle in known)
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
        delegate = delegates.get(at, {}).get("name")
        op_type = delegate or places[own[0]].node.op
        positions.update(dict.fromkeys(own, len(kernels)))
        prefix = "" if method == "forward" else f"{method}: "
        name = f"{prefix}{op_type} #{at}"
        kernels[int(at)] = NamedKernel(name, op_type, own, "", tuple(sorted(reads)), method)
    return kernels


def _times(path: FilePath, kernels: dict[str, _Kernels]) -> dict[str, float]:
    """Mean microseconds, by kernel name."""
    with reading(path) as file:
        data = file.read()
    if data[8:10] != b"ED":
        raise FormatError(f"{os.fspath(path)} is not an ETDump")
    if len(data) - 4 < int.from_bytes(data[:4], "little"):
        raise FormatError(f"{os.fspath(path)} is a truncated ETDump")
    with read_by("ExecuTorch", path):
        blocks = Inspector(etdump_data=data).event_blocks
    times: dict[str, list[float]] = {}
    for block in blocks:
        events = [item for item in block.events if item.name in _INSTRUCTIONS and item.perf_data]
        ran = _kernels_of_run(events, kernels, os.fspath(path)) if events else {}
        for event in events:
            if kernel := ran.get(event._instruction_id):
                times.setdefault(kernel.name, []).extend(event.perf_data.raw)
    return {name: fmean(milliseconds) * 1000 for name, milliseconds in times.items()}


def _kernels_of_run(events: list[Event], kernels: dict[str, _Kernels], name: str) -> _Kernels:
    """A dump does not say which method ran, so it is known by its instructions."""
    ran = {event._instruction_id: event.name == "DELEGATE_CALL" for event in events}
    unrun = {
        method: len(own.keys() - ran.keys())
        for method, own in kernels.items()
        if all((at in own and _is_delegate(own[at])) == kind for at, kind in ran.items())
    }
    if not unrun:
        raise FormatError(f"{name} is from another program than this ETRecord")
    misfit = {method: n + len(ran.keys() - kernels[method].keys()) for method, n in unrun.items()}
    closest = [method for method, count in misfit.items() if count == min(misfit.values())]
    if len(closest) > 1:
        methods = " or ".join(closest)
        message = f"{name} does not say whether {methods} ran, so a run is left out"
        warn(message, JitvizWarning, stacklevel=1)
        return {}
    return kernels[closest[0]]
