"""The PyTorch dialect."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from jitviz import speedups
from jitviz.dialects.base import Dialect, Operator
from jitviz.dialects.facts import OpInfo
from jitviz.dialects.torch import devices, ops, private
from jitviz.dialects.torch.attention import attention_weights
from jitviz.dialects.torch.facts import GENERATOR_STATES
from jitviz.dialects.torch.fingerprints import dense_fingerprint, memory_of
from jitviz.dialects.torch.private import TensorBase, hidden_from_modes
from jitviz.errors import ReplayError
from jitviz.ir import Array, ArrayType, Form, Graph, Layout, Node, Stats, Symbol
from jitviz.ir.devices import kind_of, ran_on

LITERAL_TYPES = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_WIDENED = {torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
_REDUCIBLE = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
)

_ARRAY, _STRIDED = Form.ARRAY, torch.strided
_layout = lru_cache(maxsize=4096)(Layout)


@lru_cache(maxsize=4096)
def _array_type(dtype: torch.dtype, shape: Any, device: object, form: Form) -> ArrayType:
    name = str(dtype).removeprefix("torch.")
    lengths = None if shape is None else tuple(n if type(n) is int else None for n in shape)
    return ArrayType("torch", name, lengths, dtype.itemsize, str(device), form)


def is_generator(obj: object) -> bool:
    return torch.Generator in type(obj).__mro__  # `isinstance` would run Python code


def is_dense(tensor: Any) -> bool:
    """Whether this is a tensor whose elements lie at strides in a storage of its own."""
    kind = type(tensor)
    if kind not in _PLAIN_TYPES and (
        not isinstance(tensor, Tensor)
        or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
        or torch.nn.parameter.is_lazy(tensor)
    ):
        return False
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def dense_type(tensor: Tensor) -> ArrayType:
    device = "cpu" if tensor.is_cpu else tensor.device
    return _array_type(tensor.dtype, tensor.shape, device, _ARRAY)


def plain_type(tensor: Tensor) -> ArrayType | None:
    """`dense_type` if `is_dense`, made quick for the classes `Tensor` and `Parameter`."""
    if tensor.layout is not _STRIDED or tensor.is_nested or tensor.is_quantized:
        return None
    device = "cpu" if tensor.is_cpu else tensor.device
    return _array_type(tensor.dtype, tensor.shape, device, _ARRAY)


def dense_layout(tensor: Tensor) -> Layout:
    return _layout(tensor.stride(), tensor.storage_offset())


def _densified(tensor: Tensor) -> Tensor:
    if tensor.is_nested:
        return torch.nested.to_padded_tensor(tensor, 0)
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def inner_tensors(tensor: Any) -> dict[str, Tensor]:
    """Those that a subclass is made of, such as a quantised weight's integers and scales."""
    names = tensor.__tensor_flatten__()[0] if hasattr(type(tensor), "__tensor_flatten__") else ()
    return {name: getattr(tensor, name) for name in names}


def _parts_of(tensor: Tensor) -> list[Tensor]:
    """The tensors that hold the data of one that is not dense."""
    if type(tensor) not in _PLAIN_TYPES:
        return list(inner_tensors(tensor).values())
    if tensor.layout is torch.sparse_coo:
        return [Tensor._values(tensor.detach())]
    if tensor.is_quantized:
        return [bytes_of(tensor.untyped_storage())]
    return [] if tensor.is_mkldnn else [tensor.detach().values()]


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    with hidden_from_modes():
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class TorchDialect(Dialect):
    name = "torch"
    capture = "jitviz.dialects.torch.capture.capture:TorchCapture"
    step_capture = "jitviz.dialects.torch.capture.step:StepRecording"
    symbolic_capture = "jitviz.dialects.torch.capture.symbolic.capture:TorchSymbolicCapture"
    codec = "jitviz.dialects.torch.codec:TorchCodec"
    array_name = "torch.Tensor"
    public_modules = ("torch.nn.functional",)
    copy_op = "aten.clone.default"
    strides_in_bytes = False
    strides_matter = True
    function = staticmethod(ops.function_of)
    running = staticmethod(ops.running)
    device_name = staticmethod(devices.checked_name)
    find_device = staticmethod(devices.find)
    random_state = staticmethod(devices.unseen_rng_state)

    def parameter_names(self, node: Node) -> list[str]:
        return [
            argument.name
            for argument in private.schema_of(
                ops.overload_named(node.op) or ops.function_of(node)
            ).arguments
        ]

    def operator(self, name: str, schema: str | None = None) -> Operator:
        return ops.operator_named(name) if schema is None else ops.operator_with(schema)

    def draws(self, graph: Graph, node: Node, info: OpInfo) -> bool:
        overload = ops.overload_named(node.op)
        if overload is None:
            return node.op in GENERATOR_STATES
        if info.stem in ("lstm", "gru", "rnn_tanh", "rnn_relu"):  # whole, as export has them
            named = dict(zip(self.parameter_names(node), node.args, strict=False))
            return bool(named.get("train", True) and named.get("dropout", 1))
        return ops.facts_of(overload).draws(node.args)

    def generators_set_by(self, node: Node, devices: Collection[str]) -> set[str]:
        if node.op not in ("torch.manual_seed", "torch.set_rng_state"):
            return set()
        name = str(node.args[1]).removeprefix("torch.device:") if node.args[1:] else "cpu"
        is_all = node.op == "torch.manual_seed" and name == "cpu"
        return {device for device in devices if is_all or name in (device, kind_of(device))}

    def attention(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
        named = dict(zip(self.parameter_names(node), args, strict=False))
        return attention_weights(node.op.split(".")[1], named | dict(kwargs))

    def literal(self, name: str) -> Any:
        """`float32`, `strided`, `channels_last`; or a device, as `device:cuda:0`."""
        if name.startswith("device:"):
            try:
                return torch.device(name.removeprefix("device:"))
            except RuntimeError as error:
                raise ReplayError(f"this PyTorch knows no {name}") from error
        found = vars(torch).get(name)
        if not isinstance(found, LITERAL_TYPES) and found is not torch.Size:
            raise ReplayError(f"torch.{name} is not a dtype, layout or memory format")
        return found

    def moved_literal(self, literal: object, targets: Mapping[str, str]) -> object:
        is_symbol = type(literal) is Symbol and literal.name.startswith("device:")
        if not is_symbol and type(literal) is not torch.device:
            return literal
        name = str(literal).removeprefix("torch.device:")
        # One without an index is the current device of its kind, or all of them.
        bare = (to for at, to in targets.items() if kind_of(at) == name != kind_of(to))
        target = targets.get(name) or next(bare, None)
        return literal if target is None else torch.device(target)

    def type_of(self, array: Array) -> ArrayType:
        if is_dense(array):
            return dense_type(array)
        if is_generator(array):
            return ArrayType("torch", "Generator", (), 0, str(array.device), Form.GENERATOR)
        shapeless = array.is_nested or torch.nn.parameter.is_lazy(array)
        shape = None if shapeless else array.shape
        return _array_type(array.dtype, shape, array.device, Form.IRREGULAR)

    def has_type(self, array: Array, expected: ArrayType) -> bool:
        is_plainly_so = expected.form is not _ARRAY or array.shape == expected.shape
        return is_plainly_so or super().has_type(array, expected)

    def is_trainable(self, array: Array) -> bool:
        is_leaf = isinstance(array, Tensor) and array.requires_grad and array.is_leaf
        return is_leaf or isinstance(array, torch.nn.Parameter)

    def layout(self, array: Array) -> Layout:
        return dense_layout(array) if is_dense(array) else Layout(())

    def extent(self, array: Array) -> tuple[int, int] | None:
        if not is_dense(array) or array.is_meta or not array.numel():
            return None
        last = sum((n - 1) * step for n, step in zip(array.shape, array.stride(), strict=True))
        start = devices.address_of(array)
        return start, start + (last + 1) * array.itemsize

    def copy_together(self, arrays: Sequence[Array]) -> list[Array]:
        first = arrays[0]
        if is_generator(first):
            return [first.clone_state()]
        with hidden_from_modes():
            extents = [extent for array in arrays if (extent := self.extent(array))]
            plain_bits = extents and not (first.is_conj() or first.is_neg())
            if not plain_bits or (len(arrays) == 1 and first.is_contiguous()):
                return [array.detach().clone() for array in arrays]
            storage = first.untyped_storage()
            # Start on a multiple of every element size.
            start = (min(extents)[0] - devices.start_of(storage)) // 16 * 16
            end = max(end for _, end in extents) - devices.start_of(storage)
            memory = bytes_of(storage)[start:end].clone().untyped_storage()
            copies = []
            for array in arrays:
                offset = array.storage_offset() - start // array.itemsize
                copies.append(array.new_empty(0).set_(memory, offset, array.shape, array.stride()))
            return copies

    def assign(self, target: Array, source: Array) -> None:
        if is_generator(target):
            target.set_state(source.get_state())
        else:
            with torch.no_grad():
                target.copy_(source)

    def digest(self, array: Array, device: str | None = None) -> str:
        """With `device`, as if it were there."""
        if is_generator(array):
            array = array.get_state()
        kind = self.type_of(array)
        digest = xxhash.xxh3_128(str(kind._replace(device=device) if device else kind).encode())
        if not array.is_meta:
            with hidden_from_modes():
                dense = _densified(array.detach()).resolve_conj().resolve_neg().cpu().contiguous()
            digest.update(memory_of(dense))
        return digest.hexdigest()

    def digest_for(self, escape: Node) -> Callable[[Array], str]:
        return partial(self.digest, device=ran_on(escape)) if escape.imported else self.digest

    def first_elements(self, array: Array, count: int) -> np.ndarray:
        with hidden_from_modes():  # only these leave a device
            part = array if array.is_cpu else array.detach().flatten()[:count]
        return super().first_elements(part, count)

    def fingerprint(self, array: Array) -> object:
        if is_dense(array):
            return dense_fingerprint(array)
        if is_generator(array):
            return self.digest(array)
        with hidden_from_modes():
            return private.version_of(array), *map(self.fingerprint, _parts_of(array))

    def fingerprints(self, arrays: Sequence[Array]) -> list[object]:
        if not speedups.ENABLED:
            return super().fingerprints(arrays)
        pairs = zip(speedups.native.fingerprints(arrays), arrays, strict=True)
        return [self.fingerprint(array) if found is None else found for found, array in pairs]

    def stats(self, array: Array) -> Stats | Callable[[], Stats] | None:
        if is_generator(array) or array.is_meta or torch.nn.parameter.is_lazy(array):
            return None
        with hidden_from_modes():
            array = array.detach()
            if array.layout is torch.sparse_coo:
                array = array.coalesce().values()
            return dense_stats(array if is_dense(array) else _densified(array))

    def to_numpy(self, array: Array) -> np.ndarray:
        with hidden_from_modes():
            dense = _densified(array.detach())
            if dense.is_floating_point() and dense.itemsize == 1:
                dense = dense.float()
            return TensorBase.numpy(dense.to(_WIDENED.get(dense.dtype, dense.dtype)), force=True)

    def from_numpy(self, data: np.ndarray, kind: ArrayType) -> Tensor:
        if data.dtype.type.__module__.startswith("ml_dtypes"):  # which PyTorch does not take
            data = data.astype(np.float32)
        tensor = torch.from_numpy(np.require(data, requirements="W"))
        return tensor.to(kind.device, getattr(torch, kind.dtype))

    def stack(self, arrays: Sequence[Tensor], axis: int) -> Tensor:
        return torch.stack(list(arrays), axis)

    def escape(self, array: Tensor) -> np.ndarray:
        return (array.float() if array.dtype is torch.bfloat16 else array).numpy(force=True)

    def with_strides(self, array: Tensor, strides: tuple[int, ...]) -> Tensor:
        if array.stride() == strides:
            return array
        for axis, stride in enumerate(strides):  # a broadcast axis can be written only once
            if stride == 0 and array.shape[axis] > 1:
                once = self.with_strides(array.narrow(axis, 0, 1), strides)
                return once.expand(array.shape) if (once == array).all() else array
        return array.new_empty_strided(array.shape, strides).copy_(array)

    def is_intercepted(self) -> bool:
        return bool(private.active_modes())

    def thread_settings(self) -> Callable[[], AbstractContextManager[object]]:
        # Tensors made in inference mode can be written only in it.
        return torch.inference_mode if torch.is_inference_mode_enabled() else nullcontext

    def alias(self, array: Array) -> Array:
        return array if is_generator(array) else array.detach()

    def set_random_state(self, device: str, state: Any) -> None:
        with private.modes_disabled():
            devices.set_rng_state(state, device)


def dense_stats(tensor: torch.Tensor) -> Stats | Callable[[], Stats]:
    if not tensor.numel():
        return Stats(math.nan, math.nan, 0, 0)
    if tensor.is_complex():
        tensor = tensor.abs().masked_fill_(tensor.isnan(), math.nan)
    elif tensor.dtype not in _REDUCIBLE:
        tensor = tensor.float()
    if not tensor.is_contiguous():
        # In memory order, a transposed tensor needs no copy.
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    if not tensor.is_cpu:
        return pending_stats(tensor)
    low, high = (float(TensorBase.item(bound)) for bound in torch.aminmax(tensor))
    if math.isfinite(low) and math.isfinite(high):
        return Stats(low, high, 0, 0)
    return pending_stats(tensor)()


def pending_stats(tensor: torch.Tensor) -> Callable[[], Stats]:
    """Start the reductions, and return a function that waits for them."""
    if not tensor.is_floating_point():
        tensor = tensor.float()
    low = tensor.nan_to_num(math.inf, math.inf, math.inf).amin()
    high = tensor.nan_to_num(-math.inf, -math.inf, -math.inf).amax()
    results = (low, high, tensor.isnan().sum(), tensor.isinf().sum())

    is_queued = not tensor.is_cpu and tensor.device.type == devices.accelerator()
    stream = torch.accelerator.current_stream(tensor.device.index) if is_queued else None

    def fetch() -> Stats:
        if stream is not None and stream != torch.accelerator.current_stream(stream.device_index):
            stream.synchronize()  # to read them waits only for the current one
        low, high, nan, inf = map(TensorBase.tolist, results)
        return Stats(low, high, nan, inf) if low <= high else Stats(math.nan, math.nan, nan, inf)

    return fetch


DIALECT = TorchDialect()
