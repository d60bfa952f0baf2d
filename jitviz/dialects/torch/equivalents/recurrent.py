"""Whole recurrent networks as cuDNN, MIOpen, MPS and oneDNN run them, and fused cells."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from jitviz.dialects import arrays_in
from jitviz.dialects.torch.equivalents.table import Call, Outputs, equivalent, laid_out_as
from jitviz.ir import map_leaves

MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")  # by a kernel's `mode`


def _run(
    kind: str, call: Call, state: Tensor | list[Tensor], weights: list[Tensor], has_biases: bool
) -> list[Tensor]:
    if call["train"] and call["dropout"] and call["num_layers"] > 1:
        raise NotImplementedError("its dropout is drawn inside the kernel")
    # cuDNN's backward pass needs `train`, and the others do not mind.
    settings = has_biases, call["num_layers"], 0.0, torch.is_grad_enabled(), call["bidirectional"]
    network = getattr(torch, kind)
    if sizes := call.get("batch_sizes"):
        sizes = torch.tensor(sizes, device="cpu")
        return list(network(call["input"], sizes, state, weights, *settings))
    return list(network(call["input"], state, weights, *settings, call["batch_first"]))


@equivalent("_cudnn_rnn", "miopen_rnn")
def network(call: Call) -> Outputs:
    kind, hidden = MODES[call["mode"]], call["hx"]
    state = [hidden, call["cx"]] if kind == "lstm" else hidden
    found = _run(kind, call, state, call["weight"], has_biases=call["weight_stride0"] >= 4)
    return found if kind == "lstm" else [*found, hidden.new_empty(0)]


@equivalent("_lstm_mps")
def mps_lstm(call: Call) -> Outputs:
    output, *state = _run("lstm", call, call["hx"], call["params"], call["has_biases"])
    return output.contiguous(), *state


@equivalent("mkldnn_rnn_layer")
def cpu_lstm_layer(call: Call) -> Outputs:
    """One direction of one layer, with time as the first axis."""
    steps = call["input"].flip(0) if call["reverse"] else call["input"]
    layer = {"input": steps, "num_layers": 1}
    layer |= dict.fromkeys(("train", "bidirectional", "batch_first"), False)
    weights = [call[f"weight{at}"] for at in range(4 if call["has_biases"] else 2)]
    state = [call["hx_"][None], call["cx_"][None]]
    output, hidden, cell = _run("lstm", layer, state, weights, call["has_biases"])
    return output.flip(0) if call["reverse"] else output, hidden[0], cell[0]


def _gradients(
    forward: Callable[[Call], Outputs], call: Call, names: Sequence[str], grads: Outputs
) -> list[Tensor]:
    """Of the tensors under these names, in order, by running `forward` again."""

    def fresh(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.detach().clone().requires_grad_()

    with torch.inference_mode(False), torch.enable_grad():
        leaves = {name: map_leaves(call[name], fresh) for name in names}
        pairs = zip(forward(call | leaves), grads, strict=False)
        outputs, seeds = zip(*(pair for pair in pairs if pair[1] is not None), strict=True)
        inputs = arrays_in(list(leaves.values()))
        return list(torch.autograd.grad(outputs, inputs, seeds, materialize_grads=True))


@equivalent("_cudnn_rnn_backward", "miopen_rnn_backward")
def network_backward(call: Call) -> Outputs:
    grads = call["grad_output"], call["grad_hy"], call["grad_cy"]
    found = _gradients(network, call, ("input", "hx", "cx", "weight"), grads)
    return found if call["output_mask"][3] else found[: -len(call["weight"])]


@equivalent("lstm_mps_backward")
def mps_lstm_backward(call: Call) -> Outputs:
    grads = call["grad_y"], call["grad_hy"], call["grad_cy"]
    return _gradients(mps_lstm, call, ("input", "hx", "params"), grads)


@equivalent("mkldnn_rnn_layer_backward")
def _cpu_lstm_layer_backward(call: Call) -> Outputs:
    weights = {f"weight{at}": call[f"weight{at + 1}"] for at in range(4)}
    grads = call["grad_output"], call["grad_hy"], call["grad_cy"]
    forward = call | weights | {"cx_": call["cx_tmp"]}
    return _gradients(cpu_lstm_layer, forward, ("input", *weights, "hx_", "cx_"), grads)


def _gates(call: Call, side: str) -> Tensor:
    gates, bias = call[f"{side}_gates"], call[f"{side}_bias"]
    return gates if bias is None else gates + bias


@equivalent("_thnn_fused_lstm_cell")
def _lstm_cell(call: Call) -> Outputs:
    admit, forget, candidate, emit = (_gates(call, "input") + _gates(call, "hidden")).chunk(4, 1)
    gates = admit.sigmoid(), forget.sigmoid(), candidate.tanh(), emit.sigmoid()
    cell = gates[1] * call["cx"] + gates[0] * gates[2]
    return gates[3] * cell.tanh(), cell, torch.cat(gates, 1)


@equivalent("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(call: Call) -> Outputs:
    admit, forget, candidate, emit = call["workspace"].chunk(4, 1)
    squashed = call["cy"].tanh()
    of_hidden, of_cell = (
        torch.zeros_like(squashed) if call[name] is None else call[name]
        for name in ("grad_hy", "grad_cy")
    )
    of_cell = of_cell + of_hidden * emit * (1 - squashed * squashed)
    parts = (
        of_cell * candidate * admit * (1 - admit),
        of_cell * call["cx"] * forget * (1 - forget),
        of_cell * admit * (1 - candidate * candidate),
        of_hidden * squashed * emit * (1 - emit),
    )
    of_gates = torch.cat(parts, 1)
    of_state = laid_out_as(of_cell * forget, squashed)
    return of_gates, of_state, of_gates.sum(0) if call["has_bias"] else None


@equivalent("_thnn_fused_gru_cell")
def _gru_cell(call: Call) -> Outputs:
    given, held = _gates(call, "input").chunk(3, 1), _gates(call, "hidden").chunk(3, 1)
    reset, keep = (given[0] + held[0]).sigmoid(), (given[1] + held[1]).sigmoid()
    candidate = (given[2] + reset * held[2]).tanh()
    hidden = candidate + keep * (call["hx"] - candidate)
    return hidden, torch.cat([reset, keep, candidate, call["hx"], held[2]], 1)


@equivalent("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(call: Call) -> Outputs:
    reset, keep, candidate, before, held = call["workspace"].chunk(5, 1)
    grad = call["grad_hy"].contiguous()
    of_candidate = grad * (1 - keep) * (1 - candidate * candidate)
    shared = (
        of_candidate * held * reset * (1 - reset),
        grad * (before - candidate) * keep * (1 - keep),
    )
    sides = torch.cat([*shared, of_candidate], 1), torch.cat([*shared, of_candidate * reset], 1)
    return *sides, grad * keep, *(side.sum(0) if call["has_bias"] else None for side in sides)
