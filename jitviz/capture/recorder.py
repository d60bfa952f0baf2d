"""Turns the calls that a library's hooks report into nodes."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from jitviz.capture.draws import Stream
from jitviz.capture.loans import Loans
from jitviz.capture.locator import Locator
from jitviz.capture.observer import Observer
from jitviz.capture.ownership import task_owner
from jitviz.capture.patches import Cleanup
from jitviz.capture.state import TracingState
from jitviz.dialects import dialect_named, dialect_of, plain
from jitviz.ir import (
    CONSTANT,
    INPUT,
    NO_KWARGS,
    PARAMETER,
    ArrayType,
    Graph,
    Kind,
    Layout,
    Node,
    Obstacle,
    Scope,
    Stack,
    Value,
)
from jitviz.runtime.recall import Recall, copy_all

# Past this many nodes a trace stops recording, and the program runs on.
MAX_NODES = 2_000_000
# Weights that a trace overwrites are copied first, until the copies come to this many bytes.
MAX_COPIED_WEIGHT_BYTES = 64 * 2**20

_INPUT = Kind.INPUT

# An array, its type, and the value that owns its memory unless it is fresh.
Output = tuple[Any, ArrayType, Value | None]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.started: list[Recorder] = []

    @property
    def recorders(self) -> list[Recorder]:
        """Those that cover the running code, outermost first."""
        return [item for item in self.started if not (item.owner and item.owner.is_elsewhere())]


THREAD = _Thread()


def _stop_in_child() -> None:
    """A forked worker, such as a `DataLoader`'s, has nobody to report to."""
    for recorder in THREAD.started:
        recorder.recording = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)


@dataclass(eq=False)
class Record:
    """All that a trace holds."""

    graph: Graph
    recall: Recall
    stats: dict[Value, Any] | None = None
    # With stats: operands as their reader found them, where a write through an alias came between.
    read_stats: dict[tuple[int, Value], Any] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)


class Recorder:
    def __init__(
        self, state: TracingState, record: Record, locator: Locator, keep: Sequence[str]
    ) -> None:
        self.state = state
        self.graph = record.graph
        self.recall = record.recall
        self.locator = locator
        self.loans = Loans(self)
        self.observer = Observer(record, keep) if record.stats is not None or keep else None
        self.recording = False
        self.owner = task_owner()
        self.depth = len(THREAD.recorders)
        self.is_elaborate = bool(self.observer or self.depth)  # whether ops need the general path
        self.weak = weakref.ref(self)
        # Set by the session, and by the library's capture.
        self.numpy: Any = None
        self.torch: Any = None
        self.streams: dict[str, Stream] = {}  # the global generators, by library
        self.take_input: Callable[[Any], Any] | None = None  # in a block
        self.offer_input: Callable[[Any, str, bool], Any] | None = None  # in a cell
        self.how_to_follow = "pass it in as an argument"
        self.plain_array_source = ""  # the first library call that gave the user's code one
        self.cleanup = Cleanup()  # run when the trace ends
        self.screens = sys.stdout, sys.stderr  # before the traced code could redirect them
        self.environment: dict[str, str | None] = {}  # the variables that the user's code read
        self.followed: set[str] = set()  # the packages that are traced as the user's own code is
        self.met_unseen_code = False  # if so, its results may depend on any input
        self.before_write: Callable[[Sequence[Value]], None] | None = None
        self.location: tuple[Scope, Stack | None] | None = None  # if known for the op at hand
        self.last_failure: tuple[int, str] | None = None
        self._notices = record.notices
        self._nodes = record.graph.nodes
        self._lock = state.lock()
        self.last_writer: dict[Value, int] = {}
        self._externals: dict[Value, list[Value]] = {}  # those not yet written, by buffer
        self._copied_bytes = 0
        self._stage = 0
        self._forward: Node | None = None

    def record(
        self,
        op: str,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        operands: Sequence[Value],
        outputs: Sequence[Output],
        time_ns: int = 0,
        frame: FrameType | None = None,
        writes: tuple[Value, ...] = (),
        kind: Kind = Kind.OP,
        label: str | None = None,
        expected: Any = None,
        error: str | None = None,
    ) -> Node:
        """Add a node. `operands` are the values in its arguments."""
        forward = self._forward
        if forward:
            scope, stack = forward.scope, forward.stack
        else:
            scope, stack = self.location or self.locator.locate(frame)
        after: tuple[int, ...] = ()
        if last_writer := self.last_writer:
            for value in operands:
                writer = last_writer.get(value.base or value, -1)
                if writer > value.node and writer not in after:
                    after += (writer,)
        with self._lock:
            node_id = len(self._nodes)
            if len(outputs) == 1:
                values: tuple[Value, ...] = (Value(node_id, 0, outputs[0][1], outputs[0][2]),)
            else:
                values = tuple(Value(node_id, i, out[1], out[2]) for i, out in enumerate(outputs))
            node = Node(
                node_id, kind, op, args, kwargs, values, scope, stack, self._stage, time_ns,
                writes, after, label, expected, forward.id if forward else None, error,
            )  # fmt: skip
            self._nodes.append(node)
        for value in writes:
            last_writer[value.base or value] = node_id
        if self.observer:
            self.observer.see(node, [output[0] for output in outputs])
        if writes and self.loans.open:
            self.loans.expose(writes)
        if node_id >= MAX_NODES and self.recording:
            self.recording = False
            self.obstruct(f"recording stopped at the limit of {MAX_NODES:,} nodes", notice=True)
        return node

    def prepare(self, operands: Sequence[Value], writes: Sequence[Value] = ()) -> None:
        """Call before an op runs."""
        if self.loans.open:
            self.loans.settle(operands)
        if writes and self.before_write:
            self.before_write(writes)
        for value in writes:
            if externals := self._externals.pop(value.buffer, None):
                self._preserve(externals)

    def is_stale(self, value: Value) -> bool:
        """Whether a write through an alias has changed `value` since it was made."""
        return self.last_writer.get(value.buffer, -1) > value.node

    def _preserve(self, externals: list[Value]) -> None:
        recall = self.recall
        for value in externals:
            if self._nodes[value.node].op == PARAMETER:
                self._copied_bytes += value.type.size * value.type.itemsize
                if self._copied_bytes > MAX_COPIED_WEIGHT_BYTES:
                    for lost in externals:
                        recall.fingerprints[lost] = None
                    return
        recall.originals |= copy_all({value: recall.originals[value] for value in externals})
        for value in externals:
            recall.fingerprints.pop(value, None)

    def external(self, output: Output, layout: Layout, kind: Kind, label: str | None) -> Value:
        """Add an input, or with `Kind.CONSTANT` a parameter. Both are held by reference."""
        op = INPUT if kind is _INPUT else PARAMETER
        array, _, base = output
        node = self.record(op, (), NO_KWARGS, (), (output,), 0, None, (), kind, label)
        value = node.outputs[0]
        self.graph.layouts[node.id] = layout
        if kind is _INPUT:
            self.recall.remember(value, array)
        else:
            # Fingerprinted at the end, in one go, which is much quicker than between ops.
            self.graph.arrays[node.id] = self.recall.originals[value] = array
        self._externals.setdefault(base or value, []).append(value)
        return value

    def fingerprint_parameters(self, buffers: Iterable[Value] | None = None) -> None:
        """Note how those that the trace has not written are now, so that a change will show."""
        fingerprints, originals = self.recall.fingerprints, self.recall.originals
        for buffer in self._externals if buffers is None else buffers:
            for value in self._externals.get(buffer, ()):
                if value not in fingerprints:
                    dialect = dialect_named(value.type.library)
                    fingerprints[value] = dialect.fingerprint(originals[value])

    def constant(self, array: Any, label: str | None = None) -> Value:
        """Add a copy of `array` as it is now."""
        dialect = dialect_of(array)
        assert dialect is not None
        outputs = [(plain(array), dialect.type_of(array), None)]
        copy = dialect.copy(array)
        node = self.record(CONSTANT, (), NO_KWARGS, (), outputs, kind=Kind.CONSTANT, label=label)
        self.graph.arrays[node.id] = copy
        return node.outputs[0]

    def guard(self, op: str, operands: tuple[Value, ...], expected: Any) -> None:
        """Note that Python has read `expected` from `operands`."""
        self.prepare(operands)
        self.record(op, operands, NO_KWARGS, operands, (), kind=Kind.GUARD, expected=expected)

    def escape(self, op: str, value: Value, array: Any) -> str:
        """Note that untraced code is about to read `array`. Returns the digest of its data."""
        self.prepare((value,))
        digest = dialect_named(value.type.library).digest(array)
        self.record(op, (value,), NO_KWARGS, (value,), (), kind=Kind.ESCAPE, expected=digest)
        return digest

    def failure(
        self,
        op: str,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        operands: Sequence[Value],
        error: BaseException,
    ) -> None:
        text = self.describe(error)
        self.record(op, args, kwargs, operands, (), error=text)
        self.last_failure = id(error), text  # holding it would keep its frames' locals alive

    @staticmethod
    def describe(error: BaseException) -> str:
        return f"{type(error).__name__}: {error}"

    def obstruct(self, reason: str, *, notice: bool = False) -> None:
        """Note why the trace will not replay."""
        if all(reason != obstacle.reason for obstacle in self.graph.obstacles):
            self.graph.obstacles.append(Obstacle(reason))
            if notice:
                self.notice(reason)

    def notice(self, text: str) -> None:
        """Tell the user of something that the trace does not show."""
        if text not in self._notices:
            self._notices.append(text)

    @contextmanager
    def backward_of(self, forward: Node | None) -> Iterator[None]:
        """Record the block's ops at stage 1, with the scope and line of `forward`."""
        before = self._stage, self._forward
        self._stage, self._forward = 1, forward
        try:
            yield
        finally:
            self._stage, self._forward = before
