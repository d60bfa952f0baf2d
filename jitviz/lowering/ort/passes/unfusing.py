"""Taking the products out of ONNX Runtime's fused ops, so that they can run in int8."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from jitviz.lowering.ort.graph.net import Net, Op, Role
from jitviz.lowering.ort.passes.rewriter import Rewriter

_DOMAIN = "com.microsoft"
_SHARED_BY_ATTENTIONS = ("num_heads", "scale", "mask_filter_value", "unidirectional")
_CONV_ACTIVATIONS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}


def unfused(net: Net) -> Net:
    new = Rewriter(net)
    for op in new:
        rule = _RULES.get(op.op_type) if op.domain == _DOMAIN else None
        is_ours = (
            rule
            and op.inputs[1] in net.weights
            and net.types.get(op.inputs[0]) == TensorProto.FLOAT
        )
        if not (rule and is_ours and rule(new, net, op)):
            new.ops.append(op)
    return new.net().pruned()


def _product(new: Rewriter, net: Net, op: Op) -> bool:
    weight = net.weights[op.inputs[1]]
    if weight.ndim != 2 or any(map(op.attribute, ("transA", "transBatchA", "transBatchB"))):
        return False
    matrix = new.constant(weight.T.copy()) if op.attribute("transB") else op.inputs[1]
    if (alpha := op.attribute("alpha", 1)) == 1:
        new.finish("MatMul", op.inputs[0], matrix)
    else:
        new.finish("Mul", new.add("MatMul", op.inputs[0], matrix), new.constant(alpha))
    return True


def _gemm(new: Rewriter, net: Net, op: Op) -> bool:
    settings, prefix = op.settings, "activation_"
    activation = settings.pop("activation").decode()
    own = {
        name.removeprefix(prefix): settings.pop(name)
        for name in list(settings)
        if name.startswith(prefix)
    }
    new.finish(activation, new.add("Gemm", *op.inputs, **settings), **own)
    return True


def _convolution(new: Rewriter, net: Net, op: Op) -> bool:
    settings = op.settings
    activation, numbers = (
        settings.pop("activation", b"Identity").decode(),
        settings.pop("activation_params", []),
    )
    result = new.add("Conv", *op.inputs[:3], **settings)
    if any(op.inputs[3:]):
        result = new.add("Add", result, op.inputs[3])
    if activation == "Clip" and net.opsets[""] >= 11:
        new.finish("Clip", result, *map(new.constant, numbers))
    else:
        names = _CONV_ACTIVATIONS.get(activation, ("min", "max"))
        new.finish(activation, result, **dict(zip(names, numbers, strict=False)))
    return True


def _attention(new: Rewriter, net: Net, op: Op) -> bool:
    """`MultiHeadAttention` is the same without the projections, but takes fewer kinds of mask."""
    x, weight, bias, mask, past, scores_bias = (*op.inputs, *[""] * 4)[:6]
    if past or any(op.outputs[1:]) or op.attribute("do_rotary") or not _is_plain_mask(net, mask):
        return False
    matrix = net.weights[weight]
    widths = op.attribute("qkv_hidden_sizes") or [matrix.shape[1] // 3] * 3
    columns = np.split(matrix, np.cumsum(widths[:2]), axis=1)
    parts = [new.add("MatMul", x, new.constant(part.copy())) for part in columns]
    settings = {name: item for name, item in op.settings.items() if name in _SHARED_BY_ATTENTIONS}
    lengths, expected = _lengths(net, mask), _lengths(net, x)[:2]
    if len(lengths) == 2 and (None in lengths or lengths != expected):
        mask = _for_each_key(new, mask, x)
    new.emit(
        op,
        "MultiHeadAttention",
        [*parts, bias, mask, scores_bias],
        op.outputs[0],
        Role.WORK,
        **settings,
    )
    new.ops[-1] = replace(new.ops[-1], domain=_DOMAIN)
    return True


def _is_plain_mask(net: Net, name: str) -> bool:
    """None, a length for each sequence, or a flag for each key."""
    maker = net.producers().get(name)
    if not name or (maker and maker.op_type in ("EmbedLayerNormalization", "ReduceSum")):
        return True
    return len(_lengths(net, name)) in (2, 3)


def _lengths(net: Net, name: str) -> list[int | str | None]:
    """As the model declares them. There are none if the rank is unknown."""
    for value in net.sources.get(name, ()):
        return [None if value.type.dynamic else length for length in value.type.shape or ()]
    shapes = (item.type.tensor_type.shape for item in net.inputs if item.name == name)
    return [dim.dim_value or dim.dim_param or None for shape in shapes for dim in shape.dim]


def _for_each_key(new: Rewriter, mask: str, x: str) -> str:
    """`Attention` also takes a mask of one column, which hides nothing whatever it holds."""
    sizes, flags = TensorProto.INT64, TensorProto.INT32
    one, axes = new.constant(1, sizes), new.constant([0, 1], sizes)
    width = new.add("Gather", new.add("Shape", mask, gives=sizes), one)
    is_narrow = new.add("Equal", width, one, gives=TensorProto.BOOL)
    mask = new.add("Where", is_narrow, new.constant(1, flags), mask, gives=flags)
    return new.add("Expand", mask, new.add("Gather", new.add("Shape", x, gives=sizes), axes))


_RULES: dict[str, Callable[[Rewriter, Net, Op], bool]] = {
    "Attention": _attention,
    "FusedConv": _convolution,
    "FusedGemm": _gemm,
    "FusedMatMul": _product,
}
