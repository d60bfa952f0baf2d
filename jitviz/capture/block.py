"""`jv.tracing`: recording a block of code."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from functools import partial
from inspect import Parameter, Signature
from itertools import count
from keyword import iskeyword
from types import FrameType, TracebackType
from typing import Any

from jitviz.capture.frames import in_contextlib, variables_of
from jitviz.capture.session import Session, globs_of
from jitviz.capture.state import VariableFlags
from jitviz.capture.trace import Trace
from jitviz.dialects import dialect_of
from jitviz.errors import UsageError
from jitviz.ir import Graph
from jitviz.ir.tree import Branch, tree_values
from jitviz.runtime.objects import holds_data, is_module


def tracing(stats: bool = False, keep: str | Iterable[str] = ()) -> Tracing:
    """Record a `with` block. NumPy arrays made before it enter by `x = t.input(x)`."""
    return Tracing("block", stats, keep)


class Tracing:
    """A block replays to a dict of the variables that it assigned arrays to."""

    def __init__(self, name: str, stats: bool, keep: str | Iterable[str]) -> None:
        self.trace = Trace(Graph(name), stats=stats, is_block=True)
        self._keep = globs_of(keep)
        self._session: Session | None = None
        self._frame: FrameType | None = None
        self._before: dict[str, int] = {}  # the id that each variable's object had
        self._used = False

    def __enter__(self) -> Trace:
        if self._used:
            raise UsageError("a block is traced once: call jv.tracing() again for another")
        self._used = True
        frame = sys._getframe(1)
        while in_contextlib(frame) and frame.f_back:
            frame = frame.f_back
        self._frame = frame
        session = self._session = Session(self.trace, frame, self._keep)
        try:
            session.start(partial(self._unwrap, session))
            session.recorder.take_input = self._unnamed_input
            self._begin(session, frame)
        except BaseException as error:
            self._stop(error)
            raise
        return self.trace

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if error is None:
                self._conclude()
            self._stop(error)
        except BaseException as raised:
            self._stop(error or raised)
            raise

    def _begin(self, session: Session, frame: FrameType) -> None:
        self.trace._intake = self._input
        session.recorder.how_to_follow = "bring it in with x = t.input(x)"
        variables = self._variables()
        self._before = {name: id(item) for name, item in variables.items()}
        self._survey(session, variables)
        session.intercept_names(frame.f_globals)

    def _variables(self) -> dict[str, Any]:
        return variables_of(self._frame) if self._frame else {}

    def _survey(self, session: Session, variables: Mapping[str, Any]) -> None:
        """Name the tensors that the variables hold."""
        for name, item in sorted(variables.items(), key=lambda pair: not is_module(pair[1])):
            dialect = dialect_of(item)
            if dialect is None:
                session.survey.scan(item, name, follow=False)
            elif dialect.name == "torch":
                session.survey.name(item, name)
            else:
                session.survey.note_generators(item, name)

    def _input(self, obj: Any, name: str | None) -> Any:
        assert self._session is not None
        arguments = self.trace.graph.arguments
        if name is None:
            variables = variables_of(sys._getframe(2))
            names = (key for key, item in variables.items() if item is obj and key.isidentifier())
            name = next((key for key in names if key not in arguments), f"input{len(arguments)}")
        if not name.isidentifier() or iskeyword(name) or name in arguments:
            raise UsageError(f"an input needs an identifier of its own for a name, not {name!r}")
        arguments[name], passed = self._session.flattener.argument(obj, name, self._session.take)
        return passed

    def _unnamed_input(self, array: Any) -> Any:
        names = (f"input{number}" for number in count())
        return self._input(array, next(n for n in names if n not in self.trace.graph.arguments))

    def _conclude(self) -> None:
        session = self._session
        assert session is not None
        graph = session.graph
        parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in graph.arguments]
        graph.signature = Signature(parameters)
        if not session.recorder.recording:
            return
        session.note_aliasing()
        session.recorder.loans.settle(list(session.recorder.loans.open))
        graph.updates = session.flattener.updates()
        results: Branch = session.flattener.new_branch({})
        for name, item in self._variables().items():
            if name.startswith("_") or not (dialect_of(item) or holds_data(type(item))):
                continue
            if self._is_result(session, name, item):
                tree = session.flattener.result(item)
                if any(tree_values(tree)):
                    results.children[name] = tree
                    self.trace.state.var_flags[0][1].append(VariableFlags.of(item))
        graph.result = results
        session.conclude(strays_escape=False)

    def _is_result(self, session: Session, name: str, item: Any) -> bool:
        """Whether the block assigned this variable, or wrote to its array."""
        if dialect_of(item) is None:
            return self._before.get(name) != id(item) or session.survey.has_changed(item)
        if session.numpy.owns(item):
            value = item._value
        elif session.recorder.torch and (value := session.recorder.torch.tensors.known(item)):
            pass
        else:
            return self._before.get(name) != id(item)
        return value not in session.recorder.recall.originals or session.recorder.is_stale(value)

    def _stop(self, error: BaseException | None) -> None:
        self.trace._intake = None
        if self._session is not None:
            self._session.stop(error)
            self._session = self._frame = None

    def _unwrap(self, session: Session) -> None:
        session.flattener.restore()
        if self._frame is not None:
            session.numpy.unwrap_frame(self._frame)
        result = session.graph.result
        if isinstance(result, Branch):
            variables = self._variables()
            self.trace.result = {name: variables[name] for name in result.children}
