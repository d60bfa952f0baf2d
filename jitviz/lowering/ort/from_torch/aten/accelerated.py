"""The kernels that only GPUs have, in terms of ops that export well."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from jitviz.dialects.torch.equivalents import EQUIVALENTS, call_of
from jitviz.dialects.torch.equivalents.recurrent import MODES
from jitviz.dialects.torch.equivalents.table import Outputs
from jitviz.dialects.torch.ops import overload_named
from jitviz.lowering.ort.from_torch.aten.rules import apply_rule, rule

_ON_CPU = "aten._scaled_dot_product_flash_attention_for_cpu.default"
_ATTENTION = (
    *("efficient_attention", "cudnn_attention", "flash_attention"),
    *("attention_math_for_mps", "fused_attention_overrideable"),
)
# With how many of their outputs each equivalent gives.
_BY_EQUIVALENT = {
    **dict.fromkeys(("_cudnn_rnn", "miopen_rnn", "_lstm_mps", "_thnn_fused_lstm_cell"), 3),
    **dict.fromkeys(("_thnn_fused_gru_cell", "_fused_rms_norm"), 2),
    **{op.split(".")[1]: 1 for op in EQUIVALENTS if "convolution" in op},
    "cudnn_grid_sampler": 1,
}


def _attention(op: str, *args: Any, **kwargs: Any) -> Tensor:
    call = call_of(overload_named(op), args, kwargs)
    query, key, is_causal = call["query"], call["key"], call["is_causal"]
    mask = call.get("attn_bias", call.get("attn_mask"))
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, -torch.inf)
    if is_causal and "flash" in op and query.shape[-2] != key.shape[-2]:
        # This kernel aligns the mask with the last key.
        whole = query.new_full((query.shape[-2], key.shape[-2]), -torch.inf)
        mask, is_causal = whole.triu(key.shape[-2] - query.shape[-2] + 1), False
    operands = query, key, call["value"], call["dropout_p"], is_causal
    return apply_rule(_ON_CPU, 1, operands, {"attn_mask": mask, "scale": call["scale"]})


def _by_equivalent(op: str, *args: Any, **kwargs: Any) -> Outputs:
    return EQUIVALENTS[op](call_of(overload_named(op), args, kwargs))


@rule("_cudnn_rnn.default", outputs=3)
def _unrolled(*args: Any) -> Any:
    """ONNX's recurrent ops take no projection, and the exporter no packed sequence."""
    call = call_of(overload_named("aten._cudnn_rnn.default"), args, {})
    x, sizes, count = call["input"], call["batch_sizes"], call["weight_stride0"]
    if not sizes and not call["proj_size"]:
        return NotImplemented
    time = int(call["batch_first"])
    steps, directions = x.split(sizes) if sizes else x.unbind(time), 1 + call["bidirectional"]
    finals = []
    for first in range(0, call["num_layers"] * directions, directions):
        sides = []
        for at in range(first, first + directions):
            state = [part[at] for part in (call["hx"], call["cx"]) if part is not None]
            order, outputs = -1 if at > first else 1, []
            for step in steps[::order]:  # in a packed batch, only the first rows take part
                weights, rows = call["weight"][at * count :][:count], len(step)
                new = _cell(MODES[call["mode"]], step, [part[:rows] for part in state], weights)
                state = [torch.cat([a, b[rows:]]) for a, b in zip(new, state, strict=True)]
                outputs.append(new[0])
            sides.append(outputs[::order])
            finals.append(state)
        steps = [torch.cat(parts, 1) for parts in zip(*sides, strict=True)]
    states = [torch.stack(parts) for parts in zip(*finals, strict=True)]
    return torch.cat(steps) if sizes else torch.stack(steps, time), *states, x.new_zeros(0)


def _cell(kind: str, x: Tensor, state: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
    biases = weights[2:4] if len(weights) > 3 else [None, None]
    if kind != "lstm":
        return [getattr(torch, f"{kind}_cell")(x, state[0], *weights[:2], *biases)]
    gates = linear(x, weights[0], biases[0]) + linear(state[0], weights[1], biases[1])
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    hidden = emit.sigmoid() * cell.tanh()
    return [linear(hidden, weights[-1]) if len(weights) % 2 else hidden, cell]


for _name in (f"_scaled_dot_product_{kernel}" for kernel in _ATTENTION):
    rule(f"{_name}.default", outputs=1)(partial(_attention, f"aten.{_name}.default"))
for _name, _count in _BY_EQUIVALENT.items():
    rule(f"{_name}.default", outputs=_count)(partial(_by_equivalent, f"aten.{_name}.default"))
