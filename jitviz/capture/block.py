"""`jv.tracing`: recording a block of code."""

import sys
from collections.abc import Iterable, Mapping
from inspect import Parameter, Signature
from itertools import count
from keyword import iskeyword
from types import FrameType

from jitviz.capture.frames import in_contextlib, replace_variables, variables_of
from jitviz.capture.interface import Inputs
from jitviz.capture.session import Session, globs_of
from jitviz.dialects import dialect_of
from jitviz.errors import UsageError
from jitviz.ir import Array
from jitviz.ir.devices import Clock
from jitviz.ir.log import LoggedGraph
from jitviz.ir.tree import Branch, tree_values
from jitviz.runtime.state.objects import holds_data, is_module
from jitviz.traces.data import RunData
from jitviz.traces.progress import VariableFlags
from jitviz.traces.trace import Trace, data_of


def tracing(
    stats: bool = False, keep: str | Iterable[str] = (), *, device_time: bool = False
) -> "Tracing":
    """Record a `with` block. NumPy arrays made before it enter by `x = t.input(x)`.

    >>> with jv.tracing() as t:
    ...     y = -np.ones(2)
    >>> t.to_frame().op.tolist()
    ['numpy.ones', 'numpy.negative']
    """
    return Tracing("block", stats, keep, device_time)


def may_hold_arrays(item: object) -> bool:
    return dialect_of(item) is not None or holds_data(type(item))


class Tracing:
    """A block replays to a dict of the variables that it assigned arrays to."""

    _session: Session  # only while the block runs

    def __init__(
        self, name: str, stats: bool, keep: str | Iterable[str], device_time: bool = False
    ) -> None:
        self.trace = Trace(RunData(LoggedGraph(name), is_block=True, stats={} if stats else None))
        self.trace.graph.clock = Clock.DEVICE if device_time else Clock.LAUNCH
        self._keep = globs_of(keep)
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
        self._session = Session(self.trace, frame, self._keep, self._inputs())
        try:
            self._session.start(self._unwrap)
            self._begin(frame)
        except BaseException as error:
            self._stop(error)
            raise
        return self.trace

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                self._conclude()
            self._stop(error)
        except BaseException as raised:
            self._stop(error or raised)
            raise

    def _inputs(self) -> Inputs:
        return Inputs("bring it in with x = t.input(x)", self._unnamed_input)

    def _begin(self, frame: FrameType) -> None:
        data_of(self.trace).take_input = self._input
        variables = self._variables()
        self._before = {name: id(item) for name, item in variables.items()}
        self._scan(variables)
        self._session.intercept_names(frame.f_globals)

    def _variables(self) -> dict[str, object]:
        return variables_of(self._frame) if self._frame else {}

    def _scan(self, variables: Mapping[str, object]) -> None:
        """Name the weights that the variables hold."""
        for name, item in sorted(variables.items(), key=lambda pair: not is_module(pair[1])):
            dialect = dialect_of(item)
            if dialect is None:
                self._session.scanner.scan(item, name, follow=False)
            elif dialect.needs_stand_ins:
                self._session.scanner.note_generators(item, name)
            else:
                self._session.scanner.name(item, name)

    def _input(self, obj: object, name: str | None) -> object:
        arguments = self.trace.graph.arguments
        if name is None:
            variables = variables_of(sys._getframe(2))
            names = (key for key, item in variables.items() if item is obj and key.isidentifier())
            name = next((key for key in names if key not in arguments), f"input{len(arguments)}")
        if not name.isidentifier() or iskeyword(name) or name in arguments:
            raise UsageError(f"an input needs an identifier of its own for a name, not {name!r}")
        arguments[name], passed = self._session.flattener.argument(obj, name, self._session.take)
        return passed

    def _unnamed_input(self, array: Array) -> Array:
        names = (f"input{number}" for number in count())
        return self._input(array, next(n for n in names if n not in self.trace.graph.arguments))

    def _conclude(self) -> None:
        session, graph = self._session, self.trace.graph
        parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in graph.arguments]
        graph.signature = Signature(parameters)
        if not session.recorder.recording:
            return
        session.note_aliasing()
        session.note_updates()
        results = session.flattener.new_branch({})
        for name, item in self._variables().items():
            if not name.startswith("_") and may_hold_arrays(item) and self._is_result(name, item):
                tree = session.flattener.result(item)
                if any(tree_values(tree)):
                    results.children[name] = tree
                    self.trace.state.var_flags[0][1].append(VariableFlags.of(item))
        graph.result = results
        session.conclude(strays_escape=False)

    def _is_result(self, name: str, item: object) -> bool:
        """Whether the block assigned this variable, or wrote to its array."""
        if dialect_of(item) is None:
            return self._before.get(name) != id(item) or self._session.scanner.has_changed(item)
        recorder = self._session.recorder
        if (value := recorder.known(item)) is None:
            return self._before.get(name) != id(item)
        return value not in recorder.value_store.originals or recorder.is_stale(value)

    def _stop(self, error: BaseException | None) -> None:
        data_of(self.trace).take_input = None
        if hasattr(self, "_session"):
            self._session.stop(error)
            self._frame = None
            del self._session

    def _unwrap(self) -> None:
        session = self._session
        session.flattener.restore()
        variables, older = self._variables(), set(self._before.values())
        for name, item in variables.items():
            # An older container may be huge. It is left to the search for leftovers.
            is_older = id(item) in older and holds_data(type(item)) and not isinstance(item, tuple)
            if not is_older and (real := session.recorder.stand_ins.unwrap(item)) is not item:
                variables[name] = real
                self._assign(name, real)
        session.reachable += [*variables.values(), self._frame and self._frame.f_globals]
        result = session.graph.result
        if isinstance(result, Branch):
            self.trace.result = {name: variables[name] for name in result.children}

    def _assign(self, name: str, item: object) -> None:
        frame = self._frame
        assert frame is not None
        if frame.f_locals is not frame.f_globals and name in frame.f_locals:
            replace_variables(frame, lambda _: item, [name])
        else:
            frame.f_globals[name] = item
