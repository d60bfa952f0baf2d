"""A dispatch mode that records each op, and works out only its results' shapes.

Autograd is off, so an op such as `linear` arrives whole. Most such ops are taken apart, as in any
trace. Those whose parts depend on sizes or strides stay whole, and so hold for all.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from jitviz.capture.recorder import Recorder
from jitviz.capture.symbolic import Request, Sizes, SymbolicCapture
from jitviz.dialects import arrays_in, op_info
from jitviz.dialects.torch import private
from jitviz.dialects.torch.capture.symbolic import nested, plain_numbers
from jitviz.dialects.torch.capture.symbolic.builtins import BUILTINS, fixed_by_text
from jitviz.dialects.torch.capture.symbolic.parts import PARTS
from jitviz.dialects.torch.capture.symbolic.sizes import SymbolicSizes
from jitviz.dialects.torch.dialect import DIALECT, is_dense
from jitviz.dialects.torch.formulas import COPY, SYMBOLIC_NUMBERS, on_symbols
from jitviz.dialects.torch.ops import LIFT, facts_of
from jitviz.dialects.torch.private import symbolic
from jitviz.ir import PARAMETER, Array, ArrayType, Kind, Value, map_leaves
from jitviz.runtime.interpreter import Arrays, Interpreter

_WHOLE = frozenset(
    f"aten.{name}"
    for name in (
        *("reshape", "flatten", "unflatten", "contiguous", "linear", "matmul", "einsum"),
        *("scaled_dot_product_attention", "layer_norm", "group_norm", "instance_norm"),
        *("lstm", "gru", "chunk", "adaptive_avg_pool2d"),
        *("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_linear1d"),
        *("upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
    )
)


class _StateIsWritten(Exception):
    pass


class _Mode(private.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __init__(self, capture: "TorchSymbolicCapture") -> None:
        super().__init__()
        self._capture = capture

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if facts_of(op).bookkeeping:
            return op(*args, **kwargs or {})
        recorder = self._capture.recorder
        outer = recorder.location
        recorder.location = outer or recorder.locator.locate(sys._getframe(1))
        try:
            return self._capture.run(op, args, kwargs or {})
        except Exception as error:
            self._capture.op_error = error
            raise
        finally:
            recorder.location = outer


class TorchSymbolicCapture(SymbolicCapture):
    builtins = BUILTINS
    passing_for_plain = staticmethod(plain_numbers.passing_for_plain)
    settings_of = staticmethod(nested.packing_as_in)

    def __init__(self, recorder: Recorder, request: Request) -> None:
        super().__init__(recorder, request)
        self._sizes = SymbolicSizes(self)
        self._faking = symbolic.fake_mode_of(self._sizes.environment)
        self._mode = _Mode(self)
        self._pending_shapes = iter(self.shapes)
        # By id: each tensor, which this keeps alive, the fake one that it runs as, and its value.
        self._tensors: dict[int, tuple[Tensor, Tensor, Value]] = {}
        self._buffers: dict[int, Value] = {}
        self._labels: dict[int, tuple[Tensor, str]] = {}
        # Real values are worked out only if the code reads one, and only as far as it has come.
        self._real: Arrays = {}
        self._computed = 0

    def start(self) -> None:
        cleanup, stack = self.recorder.cleanup, ExitStack()
        cleanup.callback(stack.close)
        settings: tuple[Callable[[], Any], ...] = (
            *(partial(torch.compiler.set_stance, "force_eager"), torch.no_grad),
            partial(nested.zeroed_padding, self.traced, self.recorder.locator),
            symbolic.below_autograd,
            *(symbolic.general_sizes, symbolic.as_in_export),
        )
        for setting in settings:
            stack.enter_context(setting())
        fixed_by_text.use(cleanup)
        cleanup.callback(private.remove_mode, self._mode)
        private.push_mode(self._mode)

    def enter(self, array: Array, kind: Kind, label: str | None) -> tuple[Value, Array]:
        if not is_dense(array):
            raise NotImplementedError(f"{label or 'a weight'} is not a plain, dense tensor")
        is_input = kind is Kind.INPUT
        declared = next(self._pending_shapes) if is_input else ()
        by_name = self._sizes.by_name
        shape = [on_symbols(size, by_name) if type(size) is str else size for size in declared]
        fake = self._fake_like(array, shape if is_input else None)
        output = (array, self._type_of(fake), None)
        value = self.recorder.external(output, DIALECT.layout(array), kind, label)
        self._real[value] = array
        self._note(fake, fake, value)
        if not is_input:
            self._note(array, fake, value)
        return value, fake

    def known(self, array: Array) -> Value | None:
        return self._tensors[id(array)][2] if id(array) in self._tensors else None

    def bind(self, array: Array, value: Value) -> Array:
        self._note(array, array, value)
        return array

    def value_of(self, array: Array) -> Value:
        _, label = self._labels.get(id(array), (None, None))
        return self.known(array) or self.enter(array, Kind.CONSTANT, label)[0]

    def name(self, array: Array, label: str) -> None:
        self._labels.setdefault(id(array), (array, label))

    def size_value(self, item: object) -> Value | None:
        if not isinstance(item, SYMBOLIC_NUMBERS):
            return None
        operand = self._sizes.operand(item)
        return operand if isinstance(operand, Value) else None

    def given(self, formula: str, fixed: Sizes) -> str | int | float:
        return self._sizes.given(formula, fixed)

    def reason_for(self, error: Exception) -> str | None:
        if isinstance(error, _StateIsWritten):
            return f"it changes the state {error}, and a lowered module's weights are fixed"
        if isinstance(error, symbolic.DataDependentError):
            return "Python reads a size that depends on the data. Compute this with array ops"
        if "unhashable type: non-nested SymInt" in str(error):
            return "it uses a size as a key, as a cache does. Compute the value at each call"
        if ".numpy() is not supported" in str(error):
            return "data goes to NumPy. Compute this with PyTorch's ops"
        return None

    def run(self, op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        name = facts_of(op).name
        info = op_info(name)
        if name == LIFT:
            fake = self._fake_like(args[0], None)
            return self.bind(fake, self.recorder.constant(args[0]))
        if info.reading:
            return self._read(op, args, kwargs)
        if info.family in ("aten.squeeze", "aten.squeeze_"):
            _ask_which_are_ones(*args)
        if symbolic.is_composite(op) and info.family not in _WHOLE:
            private.push_mode(self._mode)
            try:
                with self._sizes.in_op():
                    return PARTS.get(name, op.decompose)(*args, **kwargs)
            finally:
                private.remove_mode(self._mode)
        recorded, named = map_leaves((tuple(args), dict(kwargs)), self._operand)
        written = facts_of(op).written_by(args, kwargs)
        writes = tuple(dict.fromkeys(map(self.value_of, written)))
        for owner in (self.graph.peek(value.buffer.node) for value in writes):
            if owner.op == PARAMETER:
                raise _StateIsWritten(owner.label or "that it was given")
        fakes, named_fakes = map_leaves((tuple(args), dict(kwargs)), self._fake_of)
        sizing = self._sizes.in_op(asks_idly=name == COPY)
        with sizing, self._faking, symbolic.python_dispatcher():
            result = op(*fakes, **named_fakes)
        tensors = arrays_in(result)
        tensors += [item for item in written if not any(item is other for other in tensors)]
        # Real strides may differ from these, and where a view is possible `reshape` gives one.
        self._record(info.copying or name, recorded, named, tensors, writes)
        return result

    def _record(
        self, op: str, args: Any, kwargs: Any, tensors: list[Tensor], writes: tuple[Value, ...]
    ) -> None:
        outputs = [
            (fake, self._type_of(fake), self._buffers.get(symbolic.storage_address(fake)))
            for fake in tensors
        ]
        made = self.recorder.record(op, args, outputs, kwargs, writes=writes) if outputs else ()
        for fake, value in zip(tensors, made, strict=True):
            self._note(fake, fake, value)

    def _note(self, tensor: Tensor, fake: Tensor, value: Value) -> None:
        self._tensors[id(tensor)] = (tensor, fake, value)
        self._buffers.setdefault(symbolic.storage_address(fake), value.buffer)
        self._sizes.note_shape(value, fake.shape)

    def _operand(self, item: object) -> object:
        if isinstance(item, Tensor):
            return self.value_of(item)
        return self._sizes.operand(item) if isinstance(item, SYMBOLIC_NUMBERS) else item

    def _fake_of(self, item: object) -> object:
        return self._tensors[id(item)][1] if isinstance(item, Tensor) else item

    def _fake_like(self, tensor: Tensor, shape: list[Any] | None) -> Tensor:
        options: dict[str, Any] = {"dtype": tensor.dtype, "device": tensor.device}
        with private.modes_disabled(), self._sizes.in_op(), self._faking:
            if shape is None:
                return torch.empty_strided(tensor.shape, tensor.stride(), **options)
            return torch.empty(shape, **options)

    def _type_of(self, fake: Tensor) -> ArrayType:
        shape = tuple(map(self._sizes.dimension, fake.shape))
        dtype, is_dynamic = str(fake.dtype).removeprefix("torch."), {*map(type, shape)} - {int}
        kind = ArrayType(DIALECT.name, dtype, shape, fake.dtype.itemsize, str(fake.device))
        return kind._replace(dynamic=bool(is_dynamic))

    def _read(self, op: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """Python reads data. It gets the example's, and the graph a guard."""
        recorded, named = map_leaves((tuple(args), dict(kwargs)), self._operand)
        nodes = list(map(self.graph.peek, range(self._computed, len(self.graph))))
        values = [value for node in nodes for value in (*node.operands, *node.outputs)]
        Interpreter(self.graph, values, nodes).run(self._real)
        real, named_real = map_leaves((recorded, named), self._real_of)
        result = op(*real, **named_real)
        name = facts_of(op).name
        self.recorder.record(name, recorded, (), named, kind=Kind.GUARD, expected=result)
        self._computed = len(self.graph)
        return result

    def _real_of(self, item: object) -> object:
        return self._real[item] if isinstance(item, Value) else item


def _ask_which_are_ones(x: Tensor, dims: int | list[int] | None = None) -> None:
    """The rank of a squeezed tensor depends on its sizes, so this is a branch of the program's."""
    axes = range(x.dim()) if dims is None else [dims] if isinstance(dims, int) else dims
    for axis in axes if x.dim() else ():
        bool(x.shape[axis] == 1)
