"""Recording one training step for a watch, whose own dispatch mode hands each op over.

Unlike a trace it patches nothing, scans no Python state and leaves compiled code compiled. So it
cannot replay, and whoever computes its values again must check them against the real ones.
"""

from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any

from torch import Tensor

from jitviz.capture.locator import Locator
from jitviz.capture.step_recorder import StepRecorder
from jitviz.dialects.torch import private
from jitviz.dialects.torch.capture.backward import Backward
from jitviz.dialects.torch.capture.mode import RecordingMode
from jitviz.dialects.torch.capture.tensors import Tensors
from jitviz.dialects.torch.dialect import DIALECT, is_dense
from jitviz.ir import Array, Kind, Node, Value
from jitviz.traces.data import RunData


class _Recorder(StepRecorder):
    def version_of(self, array: Array) -> int:
        return private.version_of(array) if isinstance(array, Tensor) else 0


class _Backward(Backward):
    """It notes which leaves get gradients, and records nothing that only a replay needs."""

    def __init__(self, recorder: StepRecorder, tensors: Tensors) -> None:
        super().__init__(recorder, tensors)
        self.reached: dict[int, Tensor] = {}
        self.count = 0  # of the ops that have stored a gradient

    def _accumulate(self, leaf: Tensor, args: tuple[object, ...]) -> Node | None:
        self.reached[id(leaf)] = leaf
        self.count += 1
        return self._feeder_of(args)

    def _note_leaves(self, autograd_node: Any) -> None:
        pass


class StepRecording:
    def __init__(self, data: RunData, locator: Locator) -> None:
        self.data = data
        self.recorder: StepRecorder = _Recorder(data, locator)
        mode = RecordingMode(self.recorder)
        self._tensors = mode.tensors
        self._backward = mode.backward = _Backward(self.recorder, mode.tensors)
        self._first_function = private.next_sequence_number()
        # Runs and records an op. After one that writes, call `settle`.
        self.dispatch = mode.__torch_dispatch__

    @property
    def leaves(self) -> Mapping[int, Tensor]:
        """The tensors that backward passes have given a gradient, by id."""
        return self._backward.reached

    @property
    def accumulations(self) -> int:
        """It grows whenever a backward pass stores a gradient."""
        return self._backward.count

    @property
    def has_history(self) -> bool:
        """Whether any op has run that a backward pass could go through."""
        return private.next_sequence_number() > self._first_function or bool(self.leaves)

    def value_of(self, tensor: Tensor) -> Value:
        return self._tensors.value_of(tensor)

    def live_values(self) -> dict[int, Value]:
        """The value of each tensor that is still alive, by the tensor's id."""
        return {id(tensor): value for tensor, value in self._tensors.values.items()}

    def holder_of(self, tensor: Tensor) -> Value | None:
        """The value that first held the tensor's memory, if the step has met that."""
        known = self._tensors.known(tensor)
        return known.buffer if known else self._tensors.buffer_of(tensor)

    def add_as_it_is(self, tensor: Tensor, label: str) -> Value:
        """A new outside value for the tensor's present data, whatever the log says of it."""
        output = (tensor, DIALECT.type_of(tensor), None)
        return self.recorder.external(output, DIALECT.layout(tensor), Kind.CONSTANT, label)

    def expect_zeroing(self, tensors: Iterable[Tensor], frame: FrameType | None) -> None:
        """What these hold no longer matters, so an outside tensor counts as newly allocated."""
        for tensor in tensors:
            is_whole = is_dense(tensor) and tensor.nbytes == tensor.untyped_storage().nbytes()
            holder = self.holder_of(tensor)
            if is_whole and (holder is None or holder in self.recorder.outside):
                self.give_up([tensor])
                args = (list(tensor.shape), list(tensor.stride()))
                named = {"dtype": tensor.dtype, "device": tensor.device}
                outputs = [(tensor, DIALECT.type_of(tensor), None)]
                op = "aten.empty_strided.default"
                (made,) = self.recorder.record(op, args, outputs, named, (), frame=frame)
                self._tensors.bind(tensor, made)

    def settle(self, written: list[Tensor]) -> None:
        """Outside memory that was overwritten with no copy enters afresh when it is next read."""
        if not (given_up := self.recorder.given_up):
            return
        self.recorder.given_up = []
        sizes = {value.buffer: value.type.size for value in given_up}
        for tensor in written:
            holder = self.holder_of(tensor)
            if holder in sizes:
                self._tensors.forget(tensor, with_views=tensor.numel() < sizes[holder])
        for value in given_up:
            self._tensors.forget(self.recorder.outside[value][0])

    def give_up(self, tensors: Iterable[Tensor]) -> None:
        """Note that unrecorded ops change these, as an optimiser's do."""
        for tensor in tensors:
            if holder := self.holder_of(tensor):
                for value in self.recorder.give_up(holder):
                    self._tensors.forget(self.recorder.outside[value][0])
                self._tensors.forget(tensor)

    def enter_afresh(self, tensors: Iterable[Tensor]) -> None:
        """Later ops read these as they are now, and no longer depend on the ops that wrote them."""
        for tensor in tensors:
            if self.holder_of(tensor) in self.recorder.last_writer:
                self._tensors.forget(tensor)

    def end(self) -> None:
        """Let go of all but the log and the outside arrays."""
        self.recorder.recording = False
        self.recorder.shared_memory.open.clear()
        self._tensors.values.clear()
        self._backward.reached.clear()
