"""The weights of quantised layers, which PyTorch keeps packed in objects of its own.

In a graph, such an object is the call that packs it: a tuple of the packing op's name and its
arguments, such as `("linear_prepack", %1, %2)`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jitviz.dialects import arrays_in
from jitviz.dialects.torch import private

_PACKERS = (
    *("linear_prepack", "linear_prepack_fp16", "embedding_bag_prepack"),
    *("conv2d_prepack", "conv3d_prepack", "conv_transpose2d_prepack", "conv_transpose3d_prepack"),
    *("make_quantized_cell_params_dynamic", "make_quantized_cell_params_fp16"),
)

# From a tensor and its name in the layer, what stands for it.
Namer = Callable[[Tensor, str], Any]


def unpacked(packed: Any, name: Namer, suffix: str = "") -> tuple[Any, ...] | None:
    """The call that packs this `ScriptObject`, or None if it is of another kind."""

    def named(weight: Tensor, bias: Tensor | None) -> tuple[Any, Any]:
        first = name(weight, f"weight{suffix}")
        return first, None if bias is None else name(bias, f"bias{suffix}")

    kind = private.script_class_name(packed)
    if kind == "LinearPackedParamsBase":
        weight, bias = packed.unpack()
        return "linear_prepack" + ("" if weight.is_quantized else "_fp16"), *named(weight, bias)
    if kind == "EmbeddingPackedParamsBase":
        return "embedding_bag_prepack", name(packed.unpack(), "weight")
    if kind in ("Conv2dPackedParamsBase", "Conv3dPackedParamsBase"):
        geometry = [packed.stride(), packed.padding(), packed.dilation(), packed.groups()]
        if packed.transpose():
            geometry.insert(2, packed.output_padding())
        packer = f"conv{'_transpose' * packed.transpose()}{kind[4:6]}_prepack"
        return packer, *named(*packed.unpack()), *geometry
    if kind != "CellParamsBase":
        return None
    form, biases, _, flags, layers = packed.__getstate__()[0]
    if form not in ("quantized_dynamic", "quantized_fp16"):
        return None
    linear = unpacked(layers[0], name, "_ih"), unpacked(layers[1], name, "_hh")
    if form == "quantized_fp16":
        return "make_quantized_cell_params_fp16", *linear
    own = name(biases[0], "bias_ih"), name(biases[1], "bias_hh")
    return "make_quantized_cell_params_dynamic", *linear, *own, any(flags)


def packing(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, given packed objects. Packing is slow, so it is done again only for a change."""
    last: dict[int, tuple[list[Tensor], list[object], Any]] = {}  # by position

    def prepared(position: int, item: Any) -> Any:
        if not any(map(_is_packing, item if type(item) is list else [item])):
            return item
        tensors = arrays_in(item)
        marks: list[object] = [(id(tensor), private.version_of(tensor)) for tensor in tensors]
        if position not in last or last[position][1] != marks:
            last[position] = (tensors, marks, _pack(item))
        return last[position][2]

    return lambda *args, **kwargs: function(*map(prepared, range(len(args)), args), **kwargs)


def _is_packing(item: Any) -> bool:
    return type(item) is tuple and bool(item) and type(item[0]) is str and item[0] in _PACKERS


def _pack(item: Any) -> Any:
    if _is_packing(item):
        return getattr(torch.ops.quantized, item[0])(*map(_pack, item[1:]))
    return list(map(_pack, item)) if type(item) is list else item
