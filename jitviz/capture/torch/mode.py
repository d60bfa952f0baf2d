"""The dispatch mode that records every PyTorch op."""

import sys
from collections.abc import Callable, Mapping
from time import perf_counter_ns
from typing import Any

import torch
from torch import Tensor

from jitviz.capture.patches import Cleanup, SharedPatch, when_imported
from jitviz.capture.recorder import Output, Recorder
from jitviz.capture.torch.backward import Backward
from jitviz.capture.torch.generators import TorchStream
from jitviz.capture.torch.tensors import Tensors
from jitviz.dialects import arrays_in
from jitviz.dialects.torch import DIALECT, is_dense, is_generator, private
from jitviz.dialects.torch.ops import OpFacts, facts_of
from jitviz.ir import NO_KWARGS, Form, Kind, Node, Value, map_leaves
from jitviz.runtime.objects import PRIMITIVES

Sources = dict[Value, Any]  # the array behind each operand

_LITERALS = PRIMITIVES | {torch.dtype, torch.device, torch.layout, torch.memory_format}
_TENSORS = (Tensor, torch.nn.Parameter)
_ARRAY = Form.ARRAY
_LIFT = "aten.lift_fresh.default"


def _run_eagerly(undo: Cleanup) -> None:
    """A compiled function would hide its ops. Left to meet the mode, it would stay eager."""
    undo.callback(*private.stance_restorer())
    torch.compiler.set_stance("force_eager")


_RUN_EAGERLY = SharedPatch(_run_eagerly)


class RecordingMode(private.TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # it would import Dynamo and wrap each op, though nothing compiles here

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder
        self.tensors = Tensors(recorder)
        self.backward = Backward(recorder, self.tensors)
        # While a call takes an optimiser's numbers: puts their values into an op's arguments.
        self.find_numbers: Callable[..., Any] | None = None
        recorder.streams["torch"] = TorchStream(recorder)

    def start(self, cleanup: Cleanup) -> None:
        when_imported("torch._dynamo", lambda: _RUN_EAGERLY.use(cleanup), cleanup)
        cleanup.callback(private.remove_mode, self)
        private.push_mode(self)

    def sees(self) -> bool:
        owner = self.recorder.owner
        return self.recorder.recording and not (owner and owner.is_elsewhere())

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or NO_KWARGS
        recorder = self.recorder
        if not self.sees():
            return op(*args, **kwargs)
        if not isinstance(op, private.OpOverload):
            return self._run_unseen(op, args, kwargs)
        facts = facts_of(op)
        if facts.bookkeeping:
            return op(*args, **kwargs)
        autograd_node = private.current_autograd_node()
        if autograd_node is not None:
            with recorder.backward_of(self.backward.enter(autograd_node, facts.name, args)):
                return self._run(op, facts, args, kwargs)
        try:
            # Located once, for the op and for the weights that it is the first to read.
            recorder.location = recorder.locator.locate(sys._getframe().f_back)
            return self._run(op, facts, args, kwargs)
        finally:
            recorder.location = None

    def _run(
        self, op: Any, facts: OpFacts, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Any:
        recorder, tensors, name = self.recorder, self.tensors, facts.name
        if name == _LIFT:
            return self._lift(op(*args))
        sources: Sources = {}
        converted = []
        for item in args:
            if type(item) in _TENSORS:
                value = tensors.value_of(item)
                sources[value] = item
                converted.append(value)
            else:
                converted.append(item if type(item) in _LITERALS else self._convert(item, sources))
        recorded = tuple(converted)
        named = {key: self._convert(kwargs[key], sources) for key in kwargs} if kwargs else kwargs
        operands = list(sources)
        writes, random_state = (), None
        if facts.has_effects or recorder.observer or recorder.loans.open:
            writes, random_state = self._prepare(facts, args, kwargs, sources)
        if tensors.unfilled and facts.reads_data:
            for value in operands:
                if value not in writes:
                    tensors.check_filled(value, sources[value])
        if self.find_numbers:
            recorded, named = self.find_numbers(recorded, named, operands)
        start = perf_counter_ns()
        try:
            result = op(*args, **kwargs)
        except BaseException as error:
            recorder.failure(name, recorded, named, operands, error)
            raise
        time_ns = perf_counter_ns() - start
        if type(result) is Tensor and not writes and is_dense(result):
            node = tensors.record_dense(name, recorded, named, operands, result, time_ns)
        elif not writes and type(result) in (bool, int, float, complex):
            recorder.record(
                name, recorded, named, operands, (), time_ns, kind=Kind.GUARD, expected=result
            )
            return result
        else:
            arrays = arrays_in(result)
            for value in writes:
                if id(sources[value]) not in map(id, arrays):
                    arrays.append(sources[value])
            node = self._add(name, recorded, named, sources, arrays, writes, time_ns)
        self.backward.note_op(node)
        if random_state is not None:
            recorder.recall.random_states[node.id] = random_state
            recorder.streams["torch"].mark()
        if facts.allocates and node.outputs[0].type.form is _ARRAY and result.numel():
            tensors.unfilled[node.outputs[0]] = result.stride()
        if facts.dynamic:
            self._guard_shapes(node)
        return result

    def _prepare(
        self, facts: OpFacts, args: tuple[Any, ...], kwargs: Mapping[str, Any], sources: Sources
    ) -> tuple[Any, tuple[str, str, Any] | None]:
        """Get ready for an op. Returns what it writes, and the random state that it starts from."""
        recorder, operands = self.recorder, list(sources)
        writes = tuple(dict.fromkeys(map(self.tensors.value_of, facts.written_by(args, kwargs))))
        random_state = None
        if facts.draws(args):
            generators = tuple(value for value in operands if value.type.form is Form.GENERATOR)
            writes += generators
            if not generators:
                recorder.streams["torch"].settle()
                random_state = _random_state(operands, kwargs)
        recorder.prepare(operands, writes)
        if recorder.observer:
            for value in filter(recorder.is_stale, operands):
                recorder.observer.see_read(len(recorder.graph), value, sources[value])
        return writes, random_state

    def _add(
        self,
        op: str,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        sources: Sources,
        arrays: list[Any],
        writes: tuple[Value, ...],
        time_ns: int = 0,
    ) -> Node:
        """Record an op that has run, and bind its outputs to their values."""
        tensors = self.tensors
        outputs: list[Output] = []
        for array in arrays:
            observed = DIALECT.type_of(array)
            if observed.form is _ARRAY:
                holder = tensors.holder_of(array.untyped_storage())
            else:
                holder = next((value for value in writes if sources[value] is array), None)
            outputs.append((array, observed, holder and holder.buffer))
        node = self.recorder.record(op, args, kwargs, list(sources), outputs, time_ns, None, writes)
        for value in node.outputs:
            tensors.bind(arrays[value.index], value)
        return node

    def _convert(self, item: Any, sources: Sources) -> Any:
        """The argument to record. Its arrays are added to `sources`."""
        if isinstance(item, Tensor):
            value = self.tensors.value_of(item)
        elif type(item) in _LITERALS:
            return item
        elif isinstance(item, list | tuple):
            if _LITERALS.issuperset(map(type, item)):
                return list(item)
            return [self._convert(part, sources) for part in item]
        elif is_generator(item):
            value = self.tensors.generators.value_of(item)
        elif isinstance(item, torch.ScriptObject):
            call = self.tensors.unpack(item)
            return map_leaves(call, lambda leaf: self._convert(leaf, sources)) if call else item
        elif isinstance(item, torch.UntypedStorage):
            value = self.tensors.storage_value(item)
            item = torch.empty(0)
        else:
            return item
        sources[value] = item
        return value

    def _lift(self, tensor: Tensor) -> Tensor:
        """A tensor made from Python data or from NumPy's memory."""
        if self.tensors.known(tensor) is None:
            value = self.recorder.constant(tensor)
            self.tensors.bind(tensor, value)
            storage = tensor.untyped_storage()
            if not storage.resizable() and storage.nbytes():  # NumPy can still reach the memory
                self.recorder.loans.lend(value, private.unlinked(tensor), tensor)
        return tensor

    def _guard_shapes(self, node: Node) -> None:
        operand_types = [value.type.dtype for value in node.operands[1:]]
        if node.op == "aten.index.Tensor" and not {"bool", "uint8"} & set(operand_types):
            return
        for value in node.outputs:
            if value.type.shape is not None:
                self.recorder.guard("python.shape", (value,), value.type.shape)

    def _run_unseen(self, op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """A higher-order op runs functions of its own, out of the mode's sight."""
        name = f"torch.{op.name()}"
        map_leaves((args, dict(kwargs)), lambda leaf: self.escape(name, leaf))
        result = op(*args, **kwargs)
        for tensor in arrays_in(result):
            self._lift(tensor)
        return result

    def escape(self, op: str, item: Any) -> str | None:
        if not isinstance(item, Tensor):
            return None
        item = private.untransformed(item)
        with private.transforms_disabled():
            self.tensors.check_filled(self.tensors.value_of(item), item)
            return self.recorder.escape(op, self.tensors.value_of(item), item)

    def record_undispatched(
        self,
        op: str,
        args: tuple[Any, ...],
        run: Callable[[], Any] = lambda: None,
        written: Tensor | None = None,
    ) -> Any:
        """Record something that the dispatcher does not see. `run` does it."""
        sources: Sources = {}
        recorded = tuple(self._convert(item, sources) for item in args)
        writes = () if written is None else (self.tensors.value_of(written),)
        self.recorder.prepare(list(sources), writes)
        try:
            result = run()
        except BaseException as error:
            self.recorder.failure(op, recorded, NO_KWARGS, list(sources), error)
            raise
        arrays = [written] if written is not None else [result] * isinstance(result, Tensor)
        self._add(op, recorded, NO_KWARGS, sources, arrays, writes)
        return result


def _random_state(operands: list[Value], kwargs: Mapping[str, Any]) -> tuple[str, str, Any]:
    device = str(kwargs.get("device") or (operands[0].type.device if operands else "cpu"))
    return "torch", device, DIALECT.random_state(device)


def recording_modes() -> list[RecordingMode]:
    """The traces that would see an op now, outermost first."""
    return [mode for mode in private.active_modes() if type(mode) is RecordingMode and mode.sees()]
