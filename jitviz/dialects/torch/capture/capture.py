"""PyTorch's part in a trace: a dispatch mode sees the ops on the program's own tensors."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial

import torch

from jitviz.capture.interface import Gradients, Labelled, LibraryCapture, Settings
from jitviz.capture.patches import Cleanup, SharedPatch, when_imported
from jitviz.capture.recorder import Recorder
from jitviz.dialects.torch import private, threads
from jitviz.dialects.torch.capture import memory, undispatched
from jitviz.dialects.torch.capture.device_times import DeviceTimes
from jitviz.dialects.torch.capture.gradients import TorchGradients
from jitviz.dialects.torch.capture.mode import RecordingMode
from jitviz.dialects.torch.dialect import DIALECT, is_generator
from jitviz.ir import Array, Kind, Value
from jitviz.ir.devices import Clock

_COMPILED_CALL = "_TorchDynamoContext.__call__."


@SharedPatch
def _run_eagerly(undo: Cleanup) -> None:
    """A compiled function would hide its ops. Left to meet the mode, it would stay eager."""
    undo.callback(*private.stance_restorer())
    torch.compiler.set_stance("force_eager")


class TorchCapture(LibraryCapture):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._mode = RecordingMode(recorder)
        self._tensors = self._mode.tensors
        self._gradients: TorchGradients | None = None

    def start(self) -> None:
        cleanup = self._recorder.cleanup
        self._recorder.ledger.libraries.append(DIALECT.name)
        undispatched.patch.use(cleanup)
        when_imported("torch._dynamo", lambda: _run_eagerly.use(cleanup), cleanup)
        cleanup.callback(threads.release_backward, cleanup)
        threads.hold_backward(cleanup)
        if self._recorder.graph.clock is Clock.DEVICE:
            times = self._mode.device_times = DeviceTimes(self._recorder)
            cleanup.callback(times.finish)
        cleanup.callback(private.remove_mode, self._mode)
        private.push_mode(self._mode)

    def enter(self, array: Array, kind: Kind, label: str | None) -> tuple[Value, Array]:
        value = self._tensors.enter(array, kind, label)
        return value, self._gradients.substitute(array, value) if self._gradients else array

    def known(self, array: Array) -> Value | None:
        return self._tensors.known(array)

    def bind(self, array: Array, value: Value) -> Array:
        self._tensors.bind(array, value)
        if value.base is not None:  # it shares a NumPy array's memory
            self._tensors.bind_storage(array.untyped_storage(), value)
        return array

    def value_of(self, array: Array) -> Value | None:
        if is_generator(array):
            return None
        value = self._tensors.value_of(array)
        self._tensors.check_filled(value, array)
        return value

    def name(self, array: Array, label: str) -> None:
        self._tensors.name(array, label)

    def name_all(self, arrays: Sequence[Array], labels: Sequence[str]) -> None:
        self._tensors.name_all(arrays, labels)

    def intercepted(self) -> Iterable[Callable[..., object]]:
        return [item for table in undispatched.stand_ins().values() for item in table.values()]

    def paused(self) -> AbstractContextManager[object]:
        return private.modes_disabled()

    def gradients(self, settings: ExitStack) -> Gradients:
        self._gradients = TorchGradients(self._mode, settings)
        return self._gradients

    def settings(self, weights: Labelled, *, modules: bool, optimisers: bool) -> Settings:
        if modules:
            hooks = partial(private.global_module_hooks, backward=self._recorder.has_backward)
            yield "the list of hooks on all modules", hooks
        if optimisers:
            yield "the list of hooks on all optimisers", private.global_optimiser_hooks
        for label, weight in weights:
            if not is_generator(weight):
                read = partial(private.gradient_settings, weight)
                yield f"(requires_grad, *hooks) of {label}", read

    def settle(self) -> None:
        self._mode.backward.finish()
        self._tensors.generators.settle()
        self._mode.generators.settle()

    def conclude(self, inputs: Mapping[Value, Array], unplaced: Sequence[Value]) -> None:
        recorder = self._recorder
        if any(code.co_qualname.startswith(_COMPILED_CALL) for code in recorder.locator.codes):
            recorder.notice(
                "Code under torch.compile ran eagerly, so that its ops could be recorded. These "
                "are not its compiled kernels, whose numbers may differ. jv.inspect_compiled shows "
                "those, and jv.watch leaves it compiled."
            )
        # A tensor that nothing holds came from code that we did not see, as in another thread.
        strays = [value for value in unplaced if self._is_stray(value)]
        if strays or self._tensors.met_unseen_code:
            for value, array in inputs.items():
                recorder.escape("torch.unseen_code", value, array)

    def take_stock(self, error: BaseException | None) -> None:
        self._mode.backward.mark_saved(has_failed=error is not None)
        memory.count_unread(self._recorder.ledger, self._tensors.unread())

    def _is_stray(self, value: Value) -> bool:
        """Whether this is a weight of PyTorch's that nothing but the trace holds."""
        arrays, originals = self._recorder.graph.arrays, self._recorder.value_store.originals
        is_ours = value.type.library == DIALECT.name and not is_generator(originals[value])
        if not is_ours or originals[value] is not arrays[value.node]:
            return False
        tensor = weakref.ref(arrays[value.node])
        arrays[value.node] = originals[value] = private.unlinked(arrays[value.node])
        if tensor() is None:
            return True
        arrays[value.node] = originals[value] = tensor()
        return False
