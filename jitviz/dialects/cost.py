"""How many arithmetic operations an op does, by the names that libraries share.

A multiply-add counts as two operations, and any other function of one element as one.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from jitviz.ir import Kind, Node, Value

_MOVING = frozenset({
    "alias", "arange", "array", "as_strided", "asarray", "ascontiguousarray", "astype", "cast",
    "cat", "clone", "concat", "concatenate", "constant", "constant_pad_nd", "constantofshape",
    "contiguous", "copy", "detach", "embedding", "empty", "expand", "eye", "fill", "flatten",
    "flip", "full", "gather", "getitem", "hstack", "identity", "index", "index_put",
    "index_select", "new_empty", "new_full", "new_ones", "new_zeros", "ones", "pad", "ravel",
    "repeat", "reshape", "roll", "scalar_tensor", "select_backward", "setitem", "shape", "slice",
    "slice_backward", "split", "squeeze", "stack", "take", "tile", "to", "to_copy", "transpose",
    "tril", "triu", "unsafe_view", "unsqueeze", "vstack", "zero", "zeros",
    "empty_like", "full_like", "ones_like", "zeros_like",
})  # fmt: skip
_PER_ELEMENT = {
    **dict.fromkeys(("softmax", "safe_softmax", "log_softmax", "logsoftmax"), 5),
    **dict.fromkeys(("native_layer_norm", "layer_norm", "layernormalization"), 7),
    **dict.fromkeys(("native_group_norm", "group_norm"), 7),
    **dict.fromkeys(("native_batch_norm", "batch_norm", "batchnormalization", "var", "std"), 4),
    **dict.fromkeys(("cudnn_batch_norm", "miopen_batch_norm", "fused_rms_norm", "rms_norm"), 4),
    **dict.fromkeys(("thnn_fused_lstm_cell", "thnn_fused_gru_cell"), 4),  # of the gates
}
_FUSED_ATTENTION = [
    f"{kernel}_attention_{stage}"
    for kernel in ("flash", "efficient", "cudnn")
    for stage in ("forward", "backward")
]
_DEVICE_CONVOLUTIONS = [
    f"{library}_convolution{form}"
    for library in ("cudnn", "miopen", "mps")
    for form in ("", "_transpose", "_relu", "_add_relu")
]


def count_flops(name: str, node: Node) -> int:
    """`name` is the stem of the node's op."""
    if node.kind is not Kind.OP or not node.outputs or node.is_view or name in _MOVING:
        return 0
    operands = node.operands
    if rule := _attention if "scaled_dot_product" in name else _RULES.get(name):
        # A shape may be unknown, or an operand a plain list.
        with suppress(IndexError, KeyError, ValueError, ZeroDivisionError):
            return int(rule(node, operands))
    largest = max(value.type.size for value in (*operands, *node.outputs))
    return largest * _PER_ELEMENT.get(name, 1)


def _shape(value: Value) -> list[int]:
    return [length if isinstance(length, int) else 0 for length in value.type.shape or ()]


def _size(node: Node) -> int:
    return node.outputs[0].type.size


def _product(node: Node, operands: list[Value], left: int = 0) -> float:
    return 2 * _size(node) * _shape(operands[left])[-1]


def _contraction(node: Node, operands: list[Value]) -> float:
    """The operands' sizes multiply to the result's size times the summed length squared."""
    summed = math.sqrt(operands[0].type.size * operands[1].type.size / _size(node))
    return 2 * _size(node) * round(summed)


def _einsum(node: Node, operands: list[Value]) -> float:
    equation = node.kwargs.get("equation") or node.args[0]
    lengths: dict[str | int, int] = {}
    for term, value in zip(str(equation).split("->")[0].split(","), operands, strict=False):
        before, _, after = term.replace(" ", "").partition("...")
        shape = _shape(value)
        unnamed = range(len(before) + len(after) - len(shape), 0)
        for label, length in zip([*before, *unnamed, *after], shape, strict=True):
            lengths[label] = max(length, lengths.get(label, 1))
    return len(operands) * math.prod(lengths.values())


def _convolution(node: Node, operands: list[Value]) -> float:
    has_flag = len(node.args) > 6 and "cudnn" not in node.op  # whose seventh argument is another
    transposed = "transpose" in node.op.lower() or (has_flag and node.args[6] is True)
    positions = operands[0].type.size if transposed else _size(node)
    return 2 * positions * math.prod(_shape(operands[1])[1:])


def _convolution_backward(node: Node, operands: list[Value]) -> float:
    positions = operands[1 if node.args[7] else 0].type.size
    return 2 * positions * math.prod(_shape(operands[2])[1:]) * sum(node.args[-1][:2])


def _attention(node: Node, operands: list[Value]) -> float:
    backward = "backward" in node.op
    query, key, value = map(_shape, operands[backward : backward + 3])
    # The inner kernels of flash and efficient attention have the head after the token.
    is_token_first = "scaled_dot_product" not in node.op and "cudnn" not in node.op
    keys = key[-3 if is_token_first else -2]
    forward = 2 * math.prod(query[:-1]) * keys * (query[-1] + value[-1])
    return forward * (2.5 if backward else 1)


def _recurrent(
    node: Node, operands: list[Value], steps_at: int = 0, weights: slice | None = None
) -> float:
    """Each step of each sequence is multiplied by every matrix. Backward, that happens twice."""
    lists = [item for item in node.args if type(item) is list and item and type(item[0]) is Value]
    matrices = [v for v in (node.args[weights] if weights else lists[-1]) if len(_shape(v)) == 2]
    steps = math.prod(_shape(node.args[steps_at])[:-1])
    return (4 if "backward" in node.op else 2) * steps * sum(item.type.size for item in matrices)


def _fourier(node: Node, operands: list[Value]) -> float:
    size = max(_size(node), operands[0].type.size)
    length = size if node.op.endswith(("2", "n")) else _shape(operands[0])[-1]
    return 5 * size * math.log2(length)


def _factoring(factor: float) -> Callable[[Node, list[Value]], float]:
    return lambda node, operands: factor * operands[0].type.size * min(_shape(operands[0])[-2:])


_RULES: dict[str, Callable[[Node, list[Value]], float]] = {
    **dict.fromkeys(("matmul", "imatmul", "mm", "bmm", "mv", "dot", "inner", "linear"), _product),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), partial(_product, left=1)),  # after the bias
    **dict.fromkeys(("tensordot", "gemm"), _contraction),
    **dict.fromkeys(("convolution", "conv", "conv1d", "conv2d", "conv3d"), _convolution),
    **dict.fromkeys(("fft", "ifft", "rfft", "irfft", "fft_r2c", "fft_c2c", "fft_c2r"), _fourier),
    **dict.fromkeys(("fft2", "ifft2", "rfft2", "irfft2", "fftn", "ifftn", "rfftn"), _fourier),
    **dict.fromkeys(("solve", "det", "slogdet", "linalg_solve_ex"), _factoring(2 / 3)),
    **dict.fromkeys(("inv", "qr", "linalg_inv_ex", "linalg_qr"), _factoring(2)),
    **dict.fromkeys(("cholesky", "linalg_cholesky_ex"), _factoring(1 / 3)),
    **dict.fromkeys(("svd", "eigh", "linalg_svd", "linalg_eigh"), _factoring(10)),
    **dict.fromkeys(_FUSED_ATTENTION, _attention),
    **dict.fromkeys(_DEVICE_CONVOLUTIONS, _convolution),
    **dict.fromkeys(
        ("cudnn_rnn", "cudnn_rnn_backward", "miopen_rnn", "miopen_rnn_backward"), _recurrent
    ),
    **dict.fromkeys(("lstm_mps", "lstm", "gru", "rnn_tanh", "rnn_relu"), _recurrent),
    **dict.fromkeys(
        ("mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"), partial(_recurrent, weights=slice(1, 3))
    ),
    **dict.fromkeys(("scaled_mm", "int_mm"), _product),
    "lstm_mps_backward": partial(_recurrent, steps_at=5),
    "addmm_activation": partial(_product, left=1),
    "convtranspose": _convolution,
    "convolution_backward": _convolution_backward,
    "einsum": _einsum,
}
