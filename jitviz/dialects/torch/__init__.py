"""The PyTorch dialect."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from jitviz.dialects.base import Dialect
from jitviz.dialects.torch import private
from jitviz.dialects.torch.fingerprints import dense_fingerprint, memory_of
from jitviz.dialects.torch.ops import function_of
from jitviz.dialects.torch.private import TensorBase, address_of, hidden_from_modes
from jitviz.dialects.torch.stats import dense_stats
from jitviz.errors import ReplayError
from jitviz.ir import ArrayType, Form, Layout, Node, Stats

_LITERAL_TYPES = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_WIDENED = {torch.bfloat16: torch.float32, torch.complex32: torch.complex64}

_ARRAY = Form.ARRAY
_layout = lru_cache(maxsize=4096)(Layout)


@lru_cache(maxsize=4096)
def _array_type(dtype: torch.dtype, shape: Any, device: torch.device, form: Form) -> ArrayType:
    name = str(dtype).removeprefix("torch.")
    lengths = None if shape is None else tuple(n if type(n) is int else None for n in shape)
    return ArrayType("torch", name, lengths, dtype.itemsize, str(device), form)


def is_generator(obj: Any) -> bool:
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
    return _array_type(tensor.dtype, tensor.shape, tensor.device, _ARRAY)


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


def _parts_of(tensor: Any) -> list[Tensor]:
    """The tensors that hold the data of one that is not dense."""
    if type(tensor) not in _PLAIN_TYPES:
        return list(inner_tensors(tensor).values())
    if tensor.layout is torch.sparse_coo:
        return [tensor.detach()._values()]
    if tensor.is_quantized:
        return [bytes_of(tensor.untyped_storage())]
    return [] if tensor.is_mkldnn else [tensor.detach().values()]


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    with hidden_from_modes():
        return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class TorchDialect(Dialect):
    name = "torch"
    strides_matter = True

    def function(self, node: Node) -> Callable[..., Any]:
        return function_of(node)

    def literal(self, name: str) -> Any:
        """`float32`, `strided`, `channels_last`; or a device, as `device:cuda:0`."""
        if name.startswith("device:"):
            return torch.device(name.removeprefix("device:"))
        found = vars(torch).get(name)
        if not isinstance(found, _LITERAL_TYPES):
            raise ReplayError(f"torch.{name} is not a dtype, layout or memory format")
        return found

    def type_of(self, array: Any) -> ArrayType:
        if is_dense(array):
            return dense_type(array)
        if is_generator(array):
            return ArrayType("torch", "Generator", (), 0, str(array.device), Form.GENERATOR)
        shapeless = array.is_nested or torch.nn.parameter.is_lazy(array)
        shape = None if shapeless else array.shape
        return _array_type(array.dtype, shape, array.device, Form.IRREGULAR)

    def layout(self, array: Any) -> Layout:
        return dense_layout(array) if is_dense(array) else Layout(())

    def extent(self, array: Any) -> tuple[int, int] | None:
        if not is_dense(array) or array.is_meta or not array.numel():
            return None
        last = sum((n - 1) * step for n, step in zip(array.shape, array.stride(), strict=True))
        start = address_of(array)
        return start, start + (last + 1) * array.itemsize

    def copy_together(self, arrays: Sequence[Any]) -> list[Any]:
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
            start = (min(extents)[0] - storage.data_ptr()) // 16 * 16
            end = max(end for _, end in extents) - storage.data_ptr()
            memory = bytes_of(storage)[start:end].clone().untyped_storage()
            return [
                array.new_empty(0).set_(
                    memory,
                    array.storage_offset() - start // array.itemsize,
                    array.shape,
                    array.stride(),
                )
                for array in arrays
            ]

    def assign(self, target: Any, source: Any) -> None:
        if is_generator(target):
            target.set_state(source.get_state())
        else:
            with torch.no_grad():
                target.copy_(source)

    def digest(self, array: Any) -> str:
        if is_generator(array):
            array = array.get_state()
        digest = xxhash.xxh3_128(str(self.type_of(array)).encode())
        if not array.is_meta:
            with hidden_from_modes():
                dense: Any = (
                    _densified(array.detach()).resolve_conj().resolve_neg().cpu().contiguous()
                )
            digest.update(memory_of(dense))
        return digest.hexdigest()

    def fingerprint(self, array: Any) -> object:
        if is_generator(array):
            return self.digest(array)
        version = private.version_of(array)
        if is_dense(array) and array.is_cpu and array.is_contiguous():
            return version, address_of(array), dense_fingerprint(array)
        with hidden_from_modes():
            if is_dense(array):
                return version, address_of(array), dense_fingerprint(array)
            return version, *map(self.fingerprint, _parts_of(array))

    def stats(self, array: Any) -> Stats | Callable[[], Stats] | None:
        if is_generator(array) or array.is_meta:
            return None
        if torch.nn.parameter.is_lazy(array):
            return None
        with hidden_from_modes():
            array = array.detach()
            if array.layout is torch.sparse_coo:
                array = array.coalesce().values()
            return dense_stats(array if is_dense(array) else _densified(array))

    def to_numpy(self, array: Any) -> np.ndarray:
        with hidden_from_modes():
            dense = _densified(array.detach())
            if dense.is_floating_point() and dense.itemsize == 1:
                dense = dense.float()
            return TensorBase.numpy(dense.to(_WIDENED.get(dense.dtype, dense.dtype)), force=True)

    def alias(self, array: Any) -> Any:
        return array if is_generator(array) else array.detach()

    def random_state(self, device: str) -> Any:
        return _default_generator(device).get_state()

    def set_random_state(self, device: str, state: Any) -> None:
        _default_generator(device).set_state(state)

    @contextmanager
    def running(self) -> Iterator[None]:
        # Ops are recorded below autograd and autocast, with the casts and backward ops spelt out.
        with torch.no_grad(), private.autocast_disabled():
            yield


def _default_generator(name: str) -> torch.Generator:
    device = torch.device(name)
    generators = getattr(getattr(torch, device.type, None), "default_generators", None)
    return generators[device.index or 0] if generators else torch.default_generator


DIALECT = TorchDialect()
