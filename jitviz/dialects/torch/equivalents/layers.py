"""Norms, convolutions and activations."""

import torch
from torch.nn import functional

from jitviz.dialects.torch.equivalents.table import Call, Outputs, equivalent, widened

aten = torch.ops.aten


@equivalent("cudnn_batch_norm", "miopen_batch_norm", "native_batch_norm")
def batch_norm(call: Call) -> Outputs:
    rate = call["momentum" if "momentum" in call else "exponential_average_factor"]
    eps = call["eps" if "eps" in call else "epsilon"]
    tensors = [call[name] for name in ("input", "weight", "bias", "running_mean", "running_var")]
    result, *statistics = aten.native_batch_norm(*tensors, call["training"], rate, eps)
    if not call["training"]:  # the CPU leaves these out
        statistics = [call["running_mean"].clone(), (widened(call["running_var"]) + eps).rsqrt()]
    return result, *statistics


@equivalent("cudnn_batch_norm_backward", "miopen_batch_norm_backward")
def batch_norm_backward(call: Call) -> Outputs:
    """Autograd calls these only for training. Despite its name, `save_var` is 1 / std."""
    names = ("grad_output", "input", "weight", "running_mean", "running_var", "save_mean")
    tensors = [call[name] for name in (*names, "save_var")]
    return aten.native_batch_norm_backward(*tensors, True, call["epsilon"], [True] * 3)


@equivalent("native_layer_norm", "native_layer_norm_backward", "native_batch_norm_backward")
def _in_float32(call: Call) -> Outputs:
    """A GPU keeps the statistics of half-precision inputs in float32, and the CPU does not."""
    arguments = [widened(item) for name, item in call.items() if name != "op"]
    return getattr(aten, call["op"])(*arguments)


@equivalent("_fused_rms_norm")
def _rms_norm(call: Call) -> Outputs:
    x, weight, eps = widened(call["input"]), call["weight"], call["eps"]
    squares = (x * x).mean(list(range(-len(call["normalized_shape"]), 0)), keepdim=True)
    factor = (squares + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    result = x * factor if weight is None else x * factor * weight
    return result.to(call["input"].dtype).contiguous(), factor


@equivalent("_fused_rms_norm_backward")
def _rms_norm_backward(call: Call) -> Outputs:
    grad, weight, shape = widened(call["grad_out"]), call["weight"], call["normalized_shape"]
    normed = widened(call["input"]) * call["rstd"]
    scaled = grad if weight is None else grad * weight
    along = (scaled * normed).mean(list(range(-len(shape), 0)), keepdim=True)
    found = (
        ((scaled - normed * along) * call["rstd"]).contiguous(),
        (grad * normed).sum_to_size(shape),
    )
    return [
        item if wanted else None for item, wanted in zip(found, call["output_mask"], strict=True)
    ]


@equivalent("_softmax", "_log_softmax")
def _softmax(call: Call) -> Outputs:
    x = widened(call["self"]) if call["half_to_float"] else call["self"]
    return [getattr(aten, call["op"])(x, call["dim"], False)]


@equivalent("_softmax_backward_data", "_log_softmax_backward_data")
def _softmax_backward(call: Call) -> Outputs:
    grad = call["grad_output"]
    return [getattr(aten, call["op"])(grad, call["output"], call["dim"], grad.dtype)]


@equivalent("log_sigmoid_forward")
def _log_sigmoid(call: Call) -> Outputs:
    return functional.logsigmoid(call["self"]), (-call["self"].abs()).exp()


@equivalent("log_sigmoid_backward")
def _log_sigmoid_backward(call: Call) -> Outputs:
    """A GPU leaves `buffer` empty, and the CPU's kernel reads it."""
    return [call["grad_output"] * (-call["self"]).sigmoid()]


@equivalent(
    *("cudnn_convolution", "cudnn_convolution_transpose", "cudnn_convolution_relu"),
    *("miopen_convolution", "miopen_convolution_transpose", "miopen_convolution_relu"),
    *("cudnn_convolution_add_relu", "miopen_convolution_add_relu", "miopen_depthwise_convolution"),
    *("_mps_convolution", "_mps_convolution_transpose"),
)
def _convolution(call: Call) -> Outputs:
    op, shape = call["op"], [call[name] for name in ("stride", "padding", "dilation")]
    extra = call.get("output_padding", [0] * len(shape[0]))
    tensors = call["self"], call["weight"], call.get("bias")
    result = torch.convolution(*tensors, *shape, "transpose" in op, extra, call["groups"])  # type: ignore[call-arg]
    if "z" in call:
        result = result + call["z"] * (1 if call["alpha"] is None else call["alpha"])
    return [result.relu() if op.endswith("relu") else result]


@equivalent("cudnn_grid_sampler")
def _grid_sample(call: Call) -> Outputs:
    return [functional.grid_sample(call["self"], call["grid"], align_corners=True)]


@equivalent("cudnn_grid_sampler_backward")
def _grid_sample_backward(call: Call) -> Outputs:
    tensors = call["grad_output"], call["self"], call["grid"]
    return aten.grid_sampler_2d_backward(*tensors, 0, 0, True, [True, True])  # bilinear, zeros


@equivalent("_pin_memory")
def _pin_memory(call: Call) -> Outputs:
    return [call["self"].clone()]
