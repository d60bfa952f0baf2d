"""The dispatch mode that records every PyTorch op."""

import sys
from collections.abc import Callable, Mapping
from time import perf_counter_ns
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from jitviz.capture.patches import Cleanup, SharedPatch, when_imported
from jitviz.capture.recorder import Output, Recorder
from jitviz.capture.torch.backward import Backward
from jitviz.capture.torch.tensors import Tensors
from jitviz.dialects import arrays_in
from jitviz.dialects.torch import DIALECT, is_generator, private
from jitviz.dialects.torch.ops import OpFacts, facts_of
from jitviz.ir import NO_KWARGS, Form, Kind, Node, Value, map_leaves
from jitviz.runtime.objects import PRIMITIVES

_LITERALS = PRIMITIVES | {torch.dtype, torch.device, torch.layout, torch.memory_format}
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

    def start(self, cleanup: Cleanup) -> None:
        when_imported("torch._dynamo", lambda: _RUN_EAGERLY.use(cleanup), cleanup)
        cleanup.callback(private.remove_mode, self)
        private.push_mode(self)

    def __torch_dispatch__(
        self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or NO_KWARGS
        if not self.recorder.recording:
            return op(*args, **kwargs)
        if not isinstance(op, private.OpOverload):
            return self._run_unseen(op, args, kwargs)
        frame = sys._getframe().f_back
        autograd_node = private.current_autograd_node()
        if autograd_node is None:
            return self._run(op, facts_of(op), args, kwargs, frame)
        with self.recorder.backward_of(self.backward.enter(autograd_node, args)):
            return self._run(op, facts_of(op), args, kwargs, frame)

    def _run(
        self,
        op: Any,
        facts: OpFacts,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        frame: FrameType | None,
    ) -> Any:
        recorder, name = self.recorder, facts.name
        if facts.bookkeeping:
            return op(*args, **kwargs)
        if name == _LIFT:
            return self._lift(op(*args))
        sources: dict[Value, Any] = {}
        recorded = tuple(
            [item if type(item) in _LITERALS else self._convert(item, sources) for item in args]
        )
        recorded_kwargs = (
            {key: self._convert(item, sources) for key, item in kwargs.items()}
            if kwargs
            else NO_KWARGS
        )
        if name.startswith("aten.set_.source_Storage"):
            name = "torch.set_storage"
        operands = list(sources)
        written = (
            facts.written_by(args, kwargs) if facts.written or facts.updates_statistics else []
        )
        writes = tuple(dict.fromkeys(map(self.tensors.value_of, written)))
        state = None
        if facts.random and facts.draws(args):
            generators = tuple(value for value in operands if value.type.form is Form.GENERATOR)
            writes += generators
            state = None if generators else _random_state(operands, kwargs)
        if writes or recorder.loans.open:
            recorder.prepare(operands, writes)
        if recorder.observer:
            for value in filter(recorder.is_stale, operands):
                recorder.observer.see_read(len(recorder.graph), value, sources[value])
        start = perf_counter_ns()
        try:
            result = op(*args, **kwargs)
        except BaseException as error:
            recorder.failure(name, recorded, recorded_kwargs, operands, error)
            raise
        time_ns = perf_counter_ns() - start
        arrays = [result] if type(result) is Tensor else arrays_in(result)
        if not arrays and not writes and type(result) in (bool, int, float, complex):
            recorder.record(
                name, recorded, recorded_kwargs, operands, (), time_ns, frame,
                kind=Kind.GUARD, expected=result,
            )  # fmt: skip
            return result
        for value in writes:
            if not any(sources[value] is array for array in arrays):
                arrays.append(sources[value])
        outputs = [self._output(array, writes, sources) for array in arrays]
        node = recorder.record(
            name, recorded, recorded_kwargs, operands, outputs, time_ns, frame, writes
        )
        self.bind_outputs(node, arrays)
        self.backward.note_op(node)
        if state is not None:
            recorder.recall.random_states[node.id] = state
        if facts.dynamic:
            self._guard_shapes(node)
        return result

    def _convert(self, item: Any, sources: dict[Value, Any]) -> Any:
        """The argument to record. Its arrays are added to `sources`."""
        if isinstance(item, Tensor):
            value = self.tensors.value_of(item)
        elif isinstance(item, list | tuple):
            return [
                part if type(part) in _LITERALS else self._convert(part, sources) for part in item
            ]
        elif is_generator(item):
            value = self.tensors.generator_value(item)
        elif isinstance(item, torch.UntypedStorage):
            value = self.tensors.storage_value(item)
            item = torch.empty(0)
        else:
            return item
        sources[value] = item
        return value

    def _output(self, array: Any, writes: tuple[Value, ...], sources: dict[Value, Any]) -> Output:
        observed = DIALECT.type_of(array)
        if observed.form is Form.ARRAY:
            holder = self.tensors.holder_of(array.untyped_storage())
            return array, observed, holder and holder.buffer
        return array, observed, next((v.buffer for v in writes if sources[v] is array), None)

    def bind_outputs(self, node: Node, arrays: list[Any]) -> None:
        for value, array in zip(node.outputs, arrays, strict=True):
            if value.type.form is Form.GENERATOR:
                self.tensors.note_draw(array, value)
            else:
                self.tensors.bind(array, value)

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
        return self.recorder.escape(op, self.tensors.value_of(item), item)

    def record_undispatched(
        self,
        op: str,
        args: tuple[Any, ...],
        run: Callable[[], Any] = lambda: None,
        written: Tensor | None = None,
    ) -> Any:
        """Record something that the dispatcher does not see. `run` does it."""
        sources: dict[Value, Any] = {}
        recorded = tuple(self._convert(item, sources) for item in args)
        writes = () if written is None else (self.tensors.value_of(written),)
        self.recorder.prepare(list(sources), writes)
        result = run()
        arrays = [written] if written is not None else [result] * isinstance(result, Tensor)
        outputs = [self._output(array, writes, sources) for array in arrays]
        node = self.recorder.record(op, recorded, NO_KWARGS, list(sources), outputs, writes=writes)
        self.bind_outputs(node, arrays)
        return result


def _random_state(operands: list[Value], kwargs: Mapping[str, Any]) -> tuple[str, str, Any]:
    device = str(kwargs.get("device") or (operands[0].type.device if operands else "cpu"))
    return "torch", device, DIALECT.random_state(device)


def recording_modes() -> list[RecordingMode]:
    """The traces that would see an op now, outermost first."""
    modes = private.active_modes()
    return [mode for mode in modes if type(mode) is RecordingMode and mode.recorder.recording]
