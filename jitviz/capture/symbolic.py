"""Running traced code again, with symbols for some sizes or with none, and leaving no mark."""

import sys
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple

from jitviz.capture.flatten import Flattener
from jitviz.capture.function import Target, record_call
from jitviz.capture.interface import Inputs, LibraryCapture
from jitviz.capture.recorder import Recorder
from jitviz.capture.sample import Args
from jitviz.capture.session import Session
from jitviz.dialects import Dialect
from jitviz.ir import Graph, Scope, Stack, Value
from jitviz.ir.log import LoggedGraph
from jitviz.ir.node import Dimension
from jitviz.ir.tree import Attribute, Tree
from jitviz.runtime.state import contents, objects
from jitviz.runtime.state.captured import Holder
from jitviz.traces.data import RunData
from jitviz.traces.trace import Trace

Sizes = Mapping[str, int]
Shapes = Sequence[tuple[Dimension, ...]]  # of the inputs in order, with formulas for dynamic axes


@dataclass(frozen=True, slots=True)
class Assumption:
    """Something that a run took to be true of the sizes."""

    formula: str
    position: int  # the id of the next node
    scope: Scope
    stack: Stack | None
    is_in_op: bool  # the library asked while it worked out an op's shapes, and the program did not
    is_required: bool  # if it is false, the code raises
    excludes_only_ones: bool  # it holds wherever all sizes are at least 2


class Request(NamedTuple):
    """The inputs have `sizes`, which decide each branch. The names in `fixed` get no symbol."""

    traced: Graph
    shapes: Shapes
    sizes: Sizes
    fixed: Sizes


class SymbolicCapture(LibraryCapture):
    """Records a graph that holds for all sizes that meet `assumptions`.

    While it runs, the user's code finds `builtins` in the place of Python's own.
    """

    builtins: ClassVar[Mapping[str, Callable[..., Any]]] = {}
    # Around a run: has a symbolic size pass for an `int` in installed packages too.
    passing_for_plain: ClassVar[Callable[[], AbstractContextManager[None]]]

    def __init__(self, recorder: Recorder, request: Request) -> None:
        self.recorder, self.graph = recorder, recorder.graph
        self.traced, self.shapes, self.sizes, self.fixed = request
        self.assumptions: list[Assumption] = []
        self.op_error: BaseException | None = None  # the last that an op raised

    @staticmethod
    @abstractmethod
    def settings_of(traced: Graph) -> AbstractContextManager[object]:
        """Those under which the code, run on real arrays, goes the way that it went."""

    @abstractmethod
    def size_value(self, item: object) -> Value | None:
        """The value of a symbolic number, or None for anything else."""

    @abstractmethod
    def given(self, formula: str, fixed: Sizes) -> str | int | float:
        """A formula of this run with numbers for some names, as a run that fixes those has it."""

    @abstractmethod
    def reason_for(self, error: Exception) -> str | None:
        """Why code that runs on real arrays raised this here, if the library knows."""


class SymbolicFailure(Exception):
    """The code raised its `__cause__`."""

    def __init__(self, reason: str, is_in_op: bool) -> None:
        super().__init__(reason)
        self.is_in_op = is_in_op


class _SizeFlattener(Flattener):
    size_value: Callable[[object], Value | None]

    def result(self, obj: object, depth: int = 0) -> Tree:
        return self.size_value(obj) or super().result(obj, depth)


class _QuietSession(Session):
    """No view hears of it, since it is never started."""

    builtins: Mapping[str, Callable[..., Any]]

    def intercept_names(self, *namespaces: dict[str, object]) -> None:
        self.scanner.scan_code()
        for namespace in self.scanner.namespaces:
            for name in self.builtins.keys() - namespace.keys():
                self.recorder.cleanup.callback(namespace.pop, name, None)
                namespace[name] = self.builtins[name]


def capture_class(dialect: Dialect) -> type[SymbolicCapture]:
    return resolve_name(dialect.symbolic_capture)


def record_symbolically(
    fn: Callable[..., Any], call: Args, dialect: Dialect, request: Request
) -> SymbolicCapture:
    """Only the ops of `dialect` are recorded. Whatever else the code computes is a constant."""
    target = Target(fn)
    with _changing_nothing(target) as session:
        recorder = session.recorder
        capture = capture_class(dialect)(recorder, request)
        session.builtins = capture.builtins
        session.captures[dialect.name] = capture
        session.flattener = _SizeFlattener(recorder, session.scanner.has_seen)
        session.flattener.size_value = capture.size_value
        recorder.recording = True
        try:
            capture.start()
            record_call(session, target, call, [])
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0]
            reason = capture.reason_for(error) or f"{type(error).__name__}: {first_line}"
            raise SymbolicFailure(reason, error is capture.op_error) from error
    return capture


@contextmanager
def changes_undone(fn: Callable[..., Any], call: Args) -> Iterator[None]:
    """After the block, the objects around this call hold what they held before."""
    target = Target(fn)
    with _changing_nothing(target) as session:
        modules = filter(objects.is_module, (*call.args, *call.kwargs.values()))
        for root in (target.owner, *modules, *target.functions):
            session.scanner.scan(root, "")
        session.scanner.scan_code()
        yield


@contextmanager
def _changing_nothing(target: Target) -> Iterator[_QuietSession]:
    """A cache in the model must not keep a symbolic array, nor one of another size."""
    caller = sys._getframe(2)  # the function with the `with`
    session = _QuietSession(Trace(RunData(LoggedGraph(target.name))), caller, (), Inputs())
    found = session.scanner.found
    try:
        yield session
    finally:
        session.recorder.recording = False
        session.recorder.cleanup.close()
        session.recorder.locator.close()
        found.log.close()
        found.expand_plain_modules()
        for holder in found.holders.values():
            _put_back(holder)
        session.scanner.restore()
        session.captures.clear()


def _put_back(holder: Holder) -> None:
    obj = holder.obj
    if isinstance(obj, tuple) or type(obj) in contents.WRAPPERS:
        return
    before, now = (
        {key: item for key, item in held.items() if key not in contents.HOOK_TABLES}
        for held in (holder.contents, contents.contents_of(obj) or {})
    )
    changed = {k: was for k, was in before.items() if not contents.same_state(was, now.get(k, now))}
    added = now.keys() - before.keys()
    if isinstance(obj, dict | list | deque) and not objects.is_module(obj):
        if changed or added:
            objects.set_children(obj, before)
        return
    for key, was in changed.items():
        contents.set_content(obj, key, was)
    for key in added:
        with suppress(AttributeError):  # a function's variable is no attribute
            delattr(obj, key.name if type(key) is Attribute else key)
