"""Recording a notebook cell: a block whose inputs are the variables that it reads."""

from __future__ import annotations

import ast
import builtins
import sys
from collections.abc import Iterable
from itertools import chain, count
from types import CodeType, FrameType
from typing import Any

from numpy import ndarray

from jitviz.capture.block import Tracing
from jitviz.capture.bytecode import PASS_THROUGH
from jitviz.capture.call_hook import HOOK
from jitviz.capture.cell_variables import variables_read
from jitviz.capture.notices import note_helper
from jitviz.capture.numpy.traced import is_plain_numbers
from jitviz.capture.patches import Cleanup, SharedPatch
from jitviz.capture.recorder import THREAD
from jitviz.capture.session import Session
from jitviz.dialects import dialect_of, plain
from jitviz.ir import Form, Kind, Value
from jitviz.ir.tree import Leaf, Tree, tree_values
from jitviz.runtime.objects import holds_data, replace_leaves

# A trace keeps its inputs alive, so it takes no more than this from libraries.
MAX_TAKEN = 1000
MAX_TAKEN_BYTES = 2**30


def _offer(item: Any, name: str, is_stored: bool) -> Any:
    """What a rewritten cell calls. `is_stored` says that one of its variables holds `item`."""
    if HOOK.in_library:
        return item
    if is_plain_numbers(item) or (type(item) is tuple and any(map(is_plain_numbers, item[:16]))):
        note_helper(sys._getframe(1))
    if not is_plain_numbers(item):
        return item
    unshared = object()
    is_shared = sys.getrefcount(item) > sys.getrefcount(unshared) + is_stored
    base = item.base
    if base is not None and not is_shared:
        is_owner = type(base) is ndarray and base.base is None
        is_shared = not is_owner or sys.getrefcount(base) > sys.getrefcount(unshared) + 1
    recorder = next(reversed(THREAD.recorders), None)
    if recorder is None or not recorder.recording or recorder.offer_input is None:
        return item
    return recorder.offer_input(item, name, is_shared)


def _add_builtin(undo: Cleanup) -> None:
    undo.callback(vars(builtins).pop, PASS_THROUGH, None)
    setattr(builtins, PASS_THROUGH, _offer)


_OFFERING = SharedPatch(_add_builtin)


class CellTracing(Tracing):
    """Run `source_code` in `namespace` inside this. Its variables are plain arrays afterwards.

    Compiled from `offering_arrays(tree)`, it also gets the arrays that libraries return as inputs.
    """

    def __init__(
        self,
        source_code: str,
        namespace: dict[str, Any],
        *,
        name: str = "cell",
        stats: bool = False,
        keep: str | Iterable[str] = (),
    ) -> None:
        super().__init__(name, stats, keep)
        self._namespace = namespace
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        self._tree = ast.parse(source_code, "<cell>")
        self._code: CodeType = compile(self._tree, "<cell>", "exec", flags, dont_inherit=True)
        self._read: list[str] = []
        self._taken: set[Value] = set()
        self._taken_bytes = 0

    @staticmethod
    def plain(obj: Any) -> Any:
        """`obj` with real arrays in it, for a value that was taken from the running cell."""
        return replace_leaves(obj, plain, {})

    def _begin(self, session: Session, frame: FrameType) -> None:
        namespace, graph = self._namespace, session.graph
        session.recorder.offer_input = self._offered
        session.recorder.how_to_follow = "make it at the cell's top level, or before the cell"
        session.use(_OFFERING)
        self._read = variables_read(self._tree, self._code, namespace)
        holders = [name for name in self._read if holds_data(type(namespace[name]))]
        arrays = [name for name in self._read if dialect_of(namespace[name])]
        others = {name: namespace[name] for name in self._read if name not in holders + arrays}
        self._survey(session, others)
        for name in self._read:
            if name in others:
                graph.arguments[name] = Leaf(namespace[name])
                continue
            graph.arguments[name], namespace[name] = session.flattener.argument(
                namespace[name], name, self._take
            )
        # Arrays come first, so that they can be given by position.
        order = sorted(
            graph.arguments, key=lambda name: not any(tree_values(graph.arguments[name]))
        )
        graph.arguments = {name: graph.arguments[name] for name in order}
        self._before = {name: id(item) for name, item in self._variables().items()}
        session.intercept_names(namespace)

    def _take(self, obj: Any, path: str) -> tuple[Tree, Any] | None:
        session = self._session
        assert session is not None
        dialect = dialect_of(obj)
        if dialect is None:
            if holds_data(type(obj)):
                return None
            self._survey(session, {path: obj})
            return Leaf(obj), obj
        form = dialect.type_of(obj).form
        if form is Form.SCALAR and not path.isidentifier():
            return Leaf(obj), obj  # a list of losses is no list of inputs
        is_weight = "." in path or form is Form.GENERATOR or type(obj).__name__ == "Parameter"
        return session.enter(obj, Kind.CONSTANT if is_weight else Kind.INPUT, path)

    def _offered(self, array: ndarray, name: str, is_shared: bool) -> Any:
        session = self._session
        assert session is not None
        if (known := session.numpy.entered(array)) is not None:
            return known
        if len(self._taken) >= MAX_TAKEN or self._taken_bytes + array.nbytes > MAX_TAKEN_BYTES:
            limits = f"{MAX_TAKEN:,} arrays or {MAX_TAKEN_BYTES >> 30} GiB"
            session.recorder.notice(
                f"Libraries returned more than {limits} to this cell. The rest are constants, "
                "and ops on nothing but those are not recorded. Trace fewer steps to see them."
            )
            return array
        names = chain([name], (f"{name}_{number}" for number in count(2)))
        free = next(name for name in names if name not in session.graph.arguments)
        stand_in = self._input(array, free) if name else self._unnamed_input(array)
        self._taken.add(stand_in._value)
        self._taken_bytes += array.nbytes
        if is_shared:
            session.recorder.loans.lend(stand_in._value, array, session.recorder)
        return stand_in

    def _is_result(self, session: Session, name: str, item: Any) -> bool:
        is_taken = session.numpy.owns(item) and item._value in self._taken
        return is_taken or super()._is_result(session, name, item)

    def _variables(self) -> dict[str, Any]:
        names = dict.fromkeys([*self._code.co_names, *self._read])
        return {name: self._namespace[name] for name in names if name in self._namespace}

    def _unwrap(self, session: Session) -> None:
        self._frame = None
        session.numpy.unwrap_variables(self._namespace, self._variables())
        super()._unwrap(session)
        # A variable was made elsewhere, so it goes by the first line that reads it.
        nodes = session.graph.nodes
        unplaced = {node.id for node in nodes if node.stack is None}
        for node in nodes:
            if not unplaced:
                break
            for source in unplaced.intersection(node.inputs):
                nodes[source].stack = node.stack
                unplaced.discard(source)
