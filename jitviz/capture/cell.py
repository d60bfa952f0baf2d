"""Recording a notebook cell: a block whose inputs are the variables that it reads."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import Any

from jitviz.capture.block import Tracing
from jitviz.capture.cell_variables import variables_read
from jitviz.capture.session import Session
from jitviz.dialects import dialect_of, plain
from jitviz.ir import Form, Kind
from jitviz.ir.tree import Leaf, Tree, tree_values
from jitviz.runtime.objects import holds_data, replace_leaves


class CellTracing(Tracing):
    """Run `source_code` in `namespace` inside this. Its variables are plain arrays afterwards."""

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

    @staticmethod
    def plain(obj: Any) -> Any:
        """`obj` with real arrays in it, for a value that was taken from the running cell."""
        return replace_leaves(obj, plain, {})

    def _begin(self, session: Session, frame: FrameType) -> None:
        namespace, graph = self._namespace, session.graph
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
