"""What `Trace.memory` gives."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from jitviz import display
from jitviz.analysis import frames
from jitviz.analysis.memory.advice import Advice, advice_for
from jitviz.analysis.memory.buffers import Buffer, bytes_of, live_bytes
from jitviz.analysis.memory.wording import place_text, requested_bytes, size_text
from jitviz.dialects import op_info
from jitviz.errors import UsageError
from jitviz.ir import Graph, Kind, Node
from jitviz.ir.devices import held_on, kind_of
from jitviz.ir.lifetimes import Lifetimes, Role

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = (
    *("node", "bytes", "device", "role", "last_use", "freed", "at_peak", "scope"),
    *("file", "line", "user_file", "user_line", "op", "label", "resident"),
)

_NOTABLE_EXCESS = 1.05  # over the peak, for what may raise it to be named

_UNSEEN = (
    "Not counted: a kernel's own workspace, the allocator's cache and rounding, the trace's own "
    "copies, and untraced arrays that no op read, such as what NumPy computes from globals alone."
)
_META = (
    "The meta device runs other ops than a GPU. Its attention saves the whole matrix of weights, "
    "which a fused kernel does not. Its dropout saves a wider mask, and autocast does not apply. "
    "An optimiser steps one weight at a time, where a GPU's needs room for all: pass foreach=True."
)


class Measured(NamedTuple):
    """A run's buffers on all devices."""

    graph: Graph
    buffers: list[Buffer]
    lifetimes: Lifetimes
    is_block: bool
    error: BaseException | None


class Memory(display.Displayable):
    """What filled memory during a run. It shows its view as a cell's result, and prints as text.

    `peak` is the most bytes that were alive at once in buffers that the run allocated, first at
    the node `peak_node`. `resident` is the bytes that it found, such as inputs and weights.
    """

    def __init__(self, measured: Measured, device: str | None = None) -> None:
        self._measured = measured
        totals: dict[str, int] = {}
        for buffer in measured.buffers:
            totals[buffer.device] = totals.get(buffer.device, 0) + buffer.bytes
        of_its_kind = [name for name in totals if kind_of(name) == device]
        device = self._device = of_its_kind[0] if len(of_its_kind) == 1 else device
        if device is not None and device not in totals:
            used = ", ".join(totals) or "no device"
            raise UsageError(f"this run has no buffer on {device!r}: it used {used}")
        self.devices = [device] if device else sorted(totals, key=totals.__getitem__, reverse=True)
        self._buffers = [item for item in measured.buffers if device in (None, item.device)]
        self._made = [buffer for buffer in self._buffers if not buffer.is_found]
        live = self._live = live_bytes(self._made, len(measured.graph))
        self.peak = int(live.max(initial=0))
        self.peak_node = int(live.argmax()) if len(live) else None
        self.resident = sum(buffer.bytes for buffer in self._buffers if buffer.is_found)
        # What the allocation asked for, if the run ended for lack of memory.
        self.requested = None if measured.error is None else requested_bytes(str(measured.error))

    @cached_property
    def advice(self) -> list[Advice]:
        """What would lower the peak, each with its `bytes` and its `text`."""
        return advice_for(self._measured.graph, self._made, is_block=self._measured.is_block)

    @property
    def limits(self) -> list[str]:
        """Sentences on what the figures leave out."""
        lifetimes, limits = self._measured.lifetimes, [_UNSEEN]
        limits += filter(None, [self._workspace_text(), _escape_text(self._measured.graph)])
        unread = [size for name, size in lifetimes.unread.items() if self._device in (None, name)]
        if sum(unread):
            limits.append(
                f"Another {size_text(sum(unread))} of weights and other arrays lay around the "
                "call. No op read them, so they are not counted as resident."
            )
        if untraced := sum(buffer.bytes for buffer in self._made if buffer.is_untraced):
            limits.append(
                f"{size_text(untraced)} came from code that the trace did not see, and was freed "
                "during the run. It counts as allocated, from the op that first read it."
            )
        lasting = sum(item.bytes for item in self._buffers if item.is_untraced and item.is_found)
        if self.peak + lasting > self.peak * _NOTABLE_EXCESS:
            limits.append(
                f"{size_text(lasting)} came from code that the trace did not see, and outlived "
                "the run. It counts as resident, so add it to the peak if the run made it."
            )
        if "meta" in self.devices:
            limits.append(_META)
        return limits + lifetimes.notes

    def _workspace_text(self) -> str | None:
        """Name the op whose own temporaries may well set the true peak."""
        highest, text = self.peak * _NOTABLE_EXCESS, None
        nodes = self._measured.graph.nodes
        for node in nodes:
            if not (op_info(node.op).has_workspace and node.operands):
                continue
            operand = max(node.operands, key=bytes_of)
            size = bytes_of(operand)
            total = int(self._live[node.id]) + size
            if total > highest and held_on(nodes[operand.node], operand) in self.devices:
                highest = total
                text = (
                    f"The true peak may be {size_text(total)} or more: {_op_text(node)} can make "
                    f"temporaries as large as its operand of {size_text(size)}."
                )
        return text

    def to_frame(self) -> pd.DataFrame:
        """One row for each buffer. Those that the run found are `resident`, and not `at_peak`.

        >>> frame = jv.trace(lambda x: np.exp(x) + 1, np.ones(4)).memory().to_frame()
        >>> frame[["node", "bytes", "role"]].values.tolist()
        [[0, 32, 'input'], [1, 32, 'activation'], [2, 32, 'result']]
        """
        rows = map(self._row, self._buffers)
        types = {"last_use": "Int64", "freed": "Int64", "at_peak": "bool", "resident": "bool"}
        return frames.frame_of(rows, COLUMNS, node="int64", bytes="int64", **types)

    def _row(self, buffer: Buffer) -> tuple[object, ...]:
        node = buffer.node
        site, user_site = node.site, node.user_site
        at_peak = not buffer.is_found and buffer.is_alive(self.peak_node or 0)
        return (
            *(node.id, buffer.bytes, buffer.device, buffer.role.value),
            *(buffer.last_use, buffer.freed, at_peak, node.scope.path),
            *((site.file, site.line) if site else (None, None)),
            *((user_site.file, user_site.line) if user_site else (None, None)),
            *(node.op, node.label, buffer.is_found),
        )

    def __repr__(self) -> str:
        graph = self._measured.graph
        where = f" on {self.devices[0]}" if len(self.devices) == 1 else ""
        lines = [f"Memory of {graph.name}{where}: {_figures(self)}"]
        if len(self.devices) > 1:
            lines += [
                f"  {name}: {_figures(Memory(self._measured, name))}" for name in self.devices
            ]
        lines += filter(None, [failure_text(self)])
        if self.peak and self.peak_node is not None:
            alive = [buffer for buffer in self._made if buffer.is_alive(self.peak_node)]
            sizes = {role: sum(item.bytes for item in alive if item.role is role) for role in Role}
            ranked = sorted(filter(sizes.get, sizes), key=sizes.__getitem__, reverse=True)
            parts = ", ".join(f"{role} {size_text(sizes[role])}" for role in ranked)
            lines.append(f"At the peak, {_op_text(graph.nodes[self.peak_node])}: {parts}.")
        return "\n".join([*lines, *(f"- {item.text}" for item in self.advice), *self.limits])


def measured_of(memory: Memory) -> Measured:
    return memory._measured


def failure_text(memory: Memory) -> str | None:
    """How the run ended, if it raised."""
    graph, error = memory._measured.graph, memory._measured.error
    if error is None:
        return None
    if memory.requested is None:
        return f"The run raised {type(error).__name__}, so this covers only the ops before that."
    failed = next((node for node in reversed(graph.nodes) if node.error), None)
    last = failed.id if failed else len(graph) - 1
    alive = sum(buffer.bytes for buffer in memory._buffers if buffer.is_alive(last))
    return (
        f"The run ran out of memory: {_op_text(failed) if failed else 'it'} asked for "
        f"{size_text(memory.requested)}, with {size_text(alive)} alive. The peak leaves that out."
    )


def _escape_text(graph: Graph) -> str | None:
    """Name the first call that was given more than a number, and worked out of sight."""
    for node in graph.nodes:
        if node.kind is Kind.ESCAPE and any(value.type.size > 1 for value in node.operands):
            site = node.user_site  # the node's own line is inside the library
            place = f"{site.source.title}:{site.line}" if site else place_text(node)
            return (
                "The true peak may be higher: an array left the trace through "
                f"{op_info(node.op).title} at {place}. "
                "What was made from it there counts only if a traced op then read it."
            )
    return None


def _figures(memory: Memory) -> str:
    return f"peak {size_text(memory.peak)}, on top of {size_text(memory.resident)} resident"


def _op_text(node: Node) -> str:
    return f"{op_info(node.op).title} at {place_text(node)}"
