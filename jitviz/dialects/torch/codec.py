"""PyTorch's tensors and generators as records."""

from typing import Any

import torch

from jitviz.dialects.codec import ArrayRecord, Codec, Described, Memory, check
from jitviz.dialects.torch import devices, private
from jitviz.dialects.torch.dialect import DIALECT, LITERAL_TYPES, bytes_of, is_dense
from jitviz.errors import ReplayError
from jitviz.ir import Array

# Their integers survive the way through float32.
_QUANTISED = (torch.qint8, torch.quint8)


class TorchCodec(Codec):
    def describe(self, array: Array) -> Described | None:
        device = str(array.device)
        if isinstance(array, torch.Generator):
            return ArrayRecord("torch", "Generator", device=device), [array.get_state()]
        if array.is_nested or torch.nn.parameter.is_lazy(array):
            return None
        record = ArrayRecord("torch", "strided", _name(array.dtype), (*array.shape,), device=device)
        is_parameter = type(array) is torch.nn.Parameter
        flags = {"requires_grad": array.requires_grad, "parameter": is_parameter}
        components: list[Array] | None = []
        if is_dense(array):
            flags |= {"conj": array.is_conj(), "neg": array.is_neg()}
            record.itemsize = array.itemsize
            record.strides = tuple(step * array.itemsize for step in array.stride())
        elif type(array) in (torch.Tensor, torch.nn.Parameter):
            with private.hidden_from_modes():
                components = _take_apart(array.detach(), record)
        else:
            return None
        record.flags = tuple(name for name, is_set in flags.items() if is_set)
        return None if components is None else (record, components)

    def build(self, record: ArrayRecord, memory: Memory | None, components: list[Array]) -> Array:
        if record.device != "cpu" and devices.find(record.device) is None:
            what = "generator" if record.form == "Generator" else "tensor"
            raise ReplayError(
                f"this needs a {what} on {record.device}, and there is no such device here"
            )
        # A tensor made in inference mode could not be written outside it.
        with private.hidden_from_modes(), torch.inference_mode(False), torch.no_grad():
            if record.form == "Generator":
                return torch.Generator(record.device).set_state(components[0])
            dtype = DIALECT.literal(record.dtype)
            if record.form == "strided":
                tensor = _strided(record, dtype, memory)
            else:
                tensor = _put_together(record, dtype, components)
            if "parameter" in record.flags:
                return torch.nn.Parameter(tensor, "requires_grad" in record.flags)
            return tensor.requires_grad_("requires_grad" in record.flags)

    def address_of(self, array: Array) -> int:
        return devices.address_of(array)

    def read(self, arrays: list[Array], start: int, size: int) -> memoryview:
        if arrays[0].is_cpu:
            return super().read(arrays, start, size)
        storage = arrays[0].untyped_storage()
        with private.hidden_from_modes():
            part = bytes_of(storage)[start - devices.start_of(storage) :][:size]
            return DIALECT.to_numpy(part.cpu()).data

    def grad_of(self, array: Array) -> Array | None:
        return private.grad_of(array) if isinstance(array, torch.Tensor) else None

    def whole_storage(self, array: Array) -> Array | None:
        return bytes_of(array.untyped_storage()) if is_dense(array) else None

    def symbol_of(self, literal: object) -> str | None:
        if type(literal) is torch.device:
            return f"device:{literal}"
        if literal is torch.Size:
            return "Size"
        return _name(literal) if type(literal) in LITERAL_TYPES else None


def _name(literal: object) -> str:
    return str(literal).removeprefix("torch.")


def _take_apart(tensor: torch.Tensor, record: ArrayRecord) -> list[Array] | None:
    record.form = _name(tensor.layout)
    if tensor.layout is torch.sparse_coo:
        record.details = tensor.is_coalesced()
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    if tensor.dtype not in _QUANTISED:
        return None
    if tensor.qscheme() is torch.per_tensor_affine:
        record.form, record.details = "per_tensor", [tensor.q_scale(), tensor.q_zero_point()]
        return [tensor.dequantize()]
    record.form, record.details = "per_channel", tensor.q_per_channel_axis()
    return [tensor.dequantize(), tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()]


def _strided(record: ArrayRecord, dtype: torch.dtype, memory: Memory | None) -> torch.Tensor:
    size = dtype.itemsize
    check(size == record.itemsize, "a tensor's dtype is not of its stated size")
    check(all(step % size == 0 for step in record.strides), "a tensor's strides split elements")
    strides = [step // size for step in record.strides]
    if memory is None:
        return torch.empty_strided(record.shape, strides, dtype=dtype, device=record.device)
    offset, shift = divmod(record.offset, size)
    if shift not in memory.storages:
        with torch.device("cpu"):
            data = torch.frombuffer(memory.data[shift:], dtype=torch.uint8)
        memory.storages[shift] = data.to(memory.device).untyped_storage()
    tensor = torch.empty(0, dtype=dtype, device=record.device)
    check(not tensor.is_quantized, "a quantised tensor has no scale")
    tensor.set_(memory.storages[shift], offset, record.shape, strides)
    # The public ways to these two bits go through the dispatcher, which is switched off.
    torch._C._set_conj(tensor, "conj" in record.flags)
    torch._C._set_neg(tensor, "neg" in record.flags)
    return tensor


def _put_together(record: ArrayRecord, dtype: torch.dtype, parts: list[Array]) -> torch.Tensor:
    if record.form == "per_tensor":
        return torch.quantize_per_tensor(parts[0], record.details[0], record.details[1], dtype)
    if record.form == "per_channel":
        return torch.quantize_per_channel(parts[0], parts[1], parts[2], record.details, dtype)
    options: dict[str, Any] = {"size": record.shape, "check_invariants": True}
    if record.form == "sparse_coo":
        return torch.sparse_coo_tensor(parts[0], parts[1], is_coalesced=record.details, **options)
    layout = DIALECT.literal(record.form)
    return torch.sparse_compressed_tensor(parts[0], parts[1], parts[2], layout=layout, **options)
