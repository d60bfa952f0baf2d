"""One recording from start to end: what is switched on, and what is put back."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import import_module
from types import FrameType
from typing import Any

from jitviz.capture import seeding
from jitviz.capture.draws import NumpyStream, PythonStream
from jitviz.capture.failure import record_failure
from jitviz.capture.flatten import Flattener
from jitviz.capture.locator import Locator
from jitviz.capture.notices import note_unseen_ops
from jitviz.capture.numpy import creation
from jitviz.capture.numpy.capture import NumpyCapture
from jitviz.capture.patches import SharedPatch, discard, when_imported
from jitviz.capture.python_state import environment
from jitviz.capture.recorder import THREAD, Recorder
from jitviz.capture.state import VariableFlags
from jitviz.capture.survey import Survey
from jitviz.capture.trace import Trace, note_newest
from jitviz.dialects import dialect_named, dialect_of
from jitviz.errors import UsageError
from jitviz.ir import Kind, Value
from jitviz.ir.tree import Leaf, Tree
from jitviz.runtime.inputs import aliasing_of
from jitviz.runtime.objects import is_module

_TORCH_HOOKS = "jitviz.capture.torch.undispatched"
_REAL_ARRAY_HINT = (
    "jitviz: this code takes only a real array, and was given a traced one. "
    "Pass it x.__array__(), which is recorded as an escape."
)


def globs_of(keep: str | Iterable[str]) -> tuple[str, ...]:
    globs = tuple(keep) if isinstance(keep, Iterable) and not isinstance(keep, str) else (keep,)
    if not all(isinstance(glob, str) for glob in globs):
        raise UsageError(f"keep takes scope globs such as 'encoder.layer.*', not {keep!r}")
    return globs


class Session:
    """Call `start`, then `conclude` if the code ran to its end, and always `stop`."""

    def __init__(self, trace: Trace, root: FrameType, keep: tuple[str, ...]) -> None:
        self.trace = trace
        self.graph = trace.graph
        locator = Locator(self.graph, root, trace.state._named, self)
        self.recorder = Recorder(trace.state, trace._record, locator, keep)
        self.numpy = self.recorder.numpy = NumpyCapture(self.recorder)
        self.survey = Survey(self.recorder)
        self.flattener = Flattener(self.recorder, self.survey.has_seen)
        # What `backward=True` puts in place of an input tensor.
        self.substitute: Callable[[Any, Value], Any] = lambda tensor, value: tensor
        self._cleanup = self.recorder.cleanup
        self._root: FrameType | None = root
        self._inputs: dict[Value, Any] = {}
        self._namespaces: dict[int, dict[str, Any]] = {}

    def see_module(self, module: Any, name: str) -> None:
        self.survey.scan(module, name)
        self.survey.scan_code()

    def path_of(self, part: Any) -> str | None:
        return self.flattener.paths.get(id(part)) or self.survey.path_of(part)

    def start(self, unwrap: Callable[[], None]) -> None:
        """At the end, `unwrap` puts real arrays back wherever the caller knows of some."""
        trace, recorder, cleanup = self.trace, self.recorder, self._cleanup
        for step in (self._let_go, self.numpy.close, self._publish, unwrap, self._restore):
            cleanup.callback(step)
        note_newest(trace)
        trace._thread = threading.get_ident()
        trace.state._locator = recorder.locator
        trace.state.active = recorder.recording = True
        if recorder.owner:
            cleanup.callback(recorder.owner.leave)
            recorder.owner.enter()
        cleanup.callback(discard, THREAD.started, recorder)
        THREAD.started.append(recorder)
        recorder.streams |= {"python": PythonStream(recorder), "numpy": NumpyStream(recorder)}
        seeding.PATCH.use(cleanup)
        environment.PATCH.use(cleanup)
        root, self._root = self._root, None
        self.numpy.start(cleanup, root)
        when_imported("torch", self._start_torch, cleanup)

    def use(self, patch: SharedPatch) -> None:
        patch.use(self._cleanup)

    def _start_torch(self) -> None:
        import_module(_TORCH_HOOKS).start_capture(self.recorder, self._cleanup)

    def take(self, obj: Any, path: str) -> tuple[Tree, Any] | None:
        """The flattener's intake for arguments: arrays are inputs, and modules hold parameters."""
        if is_module(obj):
            self.survey.scan(obj, path)
            return Leaf(obj), obj
        if dialect_of(obj):
            return self.enter(obj, Kind.INPUT, path)
        self.survey.note_argument(obj, path)
        return None

    def enter(self, array: Any, kind: Kind, label: str) -> tuple[Value, Any]:
        dialect = dialect_of(array)
        if dialect is dialect_named("numpy"):
            passed, value = self.numpy.enter(array, kind, label)
        else:
            value = self.recorder.torch.tensors.enter(array, kind, label)
            passed = self.substitute(array, value)
        if kind is Kind.INPUT:
            self._inputs[value] = array
            self.trace.state.inputs.append(array)
            self.trace.state.var_flags[0][0].append(VariableFlags.of(array))
        return value, passed

    def note_aliasing(self) -> None:
        nodes = [self.graph.nodes[value.node] for value in self._inputs]
        repeats, overlaps = aliasing_of(nodes, list(self._inputs.values()))
        for node_id in repeats.keys() | overlaps.keys():
            aliasing = {"repeats": repeats.get(node_id), "overlaps": overlaps.get(node_id)}
            self.graph.layouts[node_id] = self.graph.layouts[node_id]._replace(**aliasing)  # type: ignore[arg-type]

    def intercept_names(self, *namespaces: dict[str, Any]) -> None:
        """Reach functions that the user took out of their modules: `from numpy import zeros`."""
        self.survey.scan_code()
        replacements = {id(real): stand_in for real, stand_in in _function_pairs()}
        for namespace in (*namespaces, *self.survey.namespaces):
            if id(namespace) not in self._namespaces:
                self._namespaces[id(namespace)] = namespace
                _rebind(namespace, replacements)

    def conclude(self, *, strays_escape: bool) -> None:
        """Record the effects that outlast the code, once the result and updates are set."""
        recorder = self.recorder
        if not recorder.recording:
            return
        self.numpy.open_border()
        recorder.loans.settle(list(recorder.loans.open))
        if recorder.torch:
            recorder.torch.backward.finish()
            recorder.torch.tensors.generators.settle()
        for stream in recorder.streams.values():
            stream.settle()
        inputs = {id(array): value for value, array in self._inputs.items()}
        homeless = self.survey.conclude(self.flattener, inputs)
        self.trace._surroundings = self.survey.surroundings
        self._note_written()
        note_unseen_ops(recorder)
        # A tensor that nothing holds came from code that we did not see, as in another thread.
        strays = strays_escape and [value for value in homeless if self._is_stray(value)]
        if strays or recorder.met_unseen_code:
            for value, array in self._inputs.items():
                recorder.escape("torch.unseen_code", value, array)

    def _is_stray(self, value: Value) -> bool:
        """Whether nothing but the trace holds this parameter."""
        arrays, originals = self.graph.arrays, self.recorder.recall.originals
        if originals[value] is not arrays[value.node] or not hasattr(originals[value], "shape"):
            return False
        tensor = weakref.ref(arrays[value.node])
        unlinked = import_module("jitviz.dialects.torch.private").unlinked
        arrays[value.node] = originals[value] = unlinked(arrays[value.node])
        if tensor() is None:
            return True
        arrays[value.node] = originals[value] = tensor()
        return False

    def _note_written(self) -> None:
        """The last version of each outside array that was written is a result too."""
        nodes = self.graph.nodes
        for buffer, writer in self.recorder.last_writer.items():
            if buffer in self.recorder.recall.originals:
                versions = [value for value in nodes[writer].outputs if value.buffer is buffer]
                if versions:
                    name = nodes[buffer.node].label or repr(buffer)
                    self.graph.add_side_result(name, versions[-1])

    def stop(self, error: BaseException | None) -> None:
        """Switch everything off. If an interrupt cuts this short, call it again."""
        was_recording, self.recorder.recording = self.recorder.recording, False
        self.trace.error = self.trace.error or error
        if was_recording and error is not None:
            with suppress(Exception):  # whatever it meets, the program's error must get through
                record_failure(self.recorder, error)
        self._cleanup.close()

    def _restore(self) -> None:
        if self._namespaces:
            originals = {id(stand_in): real for real, stand_in in _function_pairs()}
            for namespace in self._namespaces.values():
                _rebind(namespace, originals)
        self.survey.restore()

    def _publish(self) -> None:
        trace, recorder, error = self.trace, self.recorder, self.trace.error
        recorder.locator.close()
        if error is not None:
            recorder.obstruct(f"the traced code raised {type(error).__name__}")
            if isinstance(error, TypeError | RuntimeError) and "TracedArray" in str(error):
                error.add_note(_REAL_ARRAY_HINT)
        trace.state._locator = None
        trace.state._named.clear()
        trace.state.inputs.clear()
        try:
            recorder.fingerprint_parameters()
            if recorder.observer:
                recorder.observer.finish()
        finally:
            trace.state.active = False
            note_newest(trace)
        # These hold stand-ins, which would otherwise count as stored by the program.
        self.flattener.clear()
        recorder.loans.open.clear()

    def _let_go(self) -> None:
        """Break the cycles that would keep the graph and the inputs until the next collection."""
        for part in (self.survey, self.flattener, self.numpy, self.recorder.locator, self.recorder):
            vars(part).clear()
        self.recorder.recording, self.recorder.owner = False, None
        self._inputs.clear()
        self._namespaces.clear()


def _function_pairs() -> list[tuple[Any, Any]]:
    """Each intercepted function, with its stand-in."""
    tables = dict(creation.stand_ins())
    if hasattr(hooks := sys.modules.get(_TORCH_HOOKS), "stand_ins"):
        tables |= hooks.stand_ins()  # type: ignore[union-attr]
    return [(item.__wrapped__, item) for table in tables.values() for item in table.values()]


def _rebind(namespace: dict[str, Any], replacements: dict[int, Any]) -> None:
    for name, item in list(namespace.items()):
        if id(item) in replacements:
            namespace[name] = replacements[id(item)]
