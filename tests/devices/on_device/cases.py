"""Calls of the kernels that only GPUs have, each with what PyTorch's CPU ops make of the same.

A case gives a function of one tensor, its plain equivalent, and the tensor's shape.
"""

import copy
from functools import partial

import torch
from torch import nn
from torch.nn import functional

aten = torch.ops.aten


def attention(kernel, masked=False, is_causal=False, key_heads=2, queries=5):
    bias = torch.randn(1, 2, queries, 5, requires_grad=True) if masked else None
    weight = torch.randn(8, 8, requires_grad=True)

    def run(attend, x):
        own = (x @ weight.to(x.device)).transpose(1, 2)
        mask = None if bias is None else bias.to(x.device)
        mixed = attend(own[:, :, -queries:], own[:, :key_heads].sin(), own[:, :key_heads], mask)
        return mixed.transpose(1, 2).reshape(1, queries, 16)

    def plain(query, key, value, mask):
        if is_causal:
            mask = torch.ones(queries, 5, dtype=torch.bool, device="cpu").tril(5 - queries)
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            options = {"scale": 0.3, "enable_gqa": True}
            return functional.scaled_dot_product_attention(query, key, value, mask, **options)

    def fused(query, key, value, mask):
        op = getattr(aten, f"_scaled_dot_product_{kernel}")
        rest = {"flash_attention": (), "attention_math_for_mps": (mask,)}
        rest = rest.get(kernel, (mask, torch.is_grad_enabled()))
        return op(query, key, value, *rest, 0.0, is_causal, scale=0.3)[0]

    return partial(run, fused), partial(run, plain), (1, 5, 2, 8)


def on_cpu(layer, *args):
    with torch.device("cpu"):
        return copy.deepcopy(layer).cpu()(*args)


def joined(result):
    output, *states = torch.utils._pytree.tree_leaves(result)
    return torch.cat([item.flatten() for item in (output, *states)])


def cudnn_rnn(kind, sizes=(), **options):
    """As `nn.LSTM` calls cuDNN: the weights are views of one buffer, which is passed too."""
    layer = kind(4, 6, **options).eval()
    flat = torch.cat([weight.detach().flatten() for weight in layer.parameters()])
    lengths = [weight.numel() for weight in layer.parameters()]
    for weight, part in zip(layer.parameters(), flat.split(lengths), strict=True):
        weight.data = part.view_as(weight)
    mode = ["RNN_RELU", "RNN_TANH", "LSTM", "GRU"].index(layer.mode)
    count = layer.num_layers * (1 + layer.bidirectional)

    def fused(x):
        weights = list(layer.parameters())
        buffer = torch.empty(0).set_(weights[0].untyped_storage())
        batch = sizes[0] if sizes else x.shape[0 if layer.batch_first else 1]
        cell = x.new_zeros(count, batch, 6) if mode == 2 else None
        state = x.new_zeros(count, batch, layer.proj_size or 6), cell
        shape = mode, 6, layer.proj_size, layer.num_layers, layer.batch_first
        dropout = (0.0, True) if torch.is_grad_enabled() else (layer.dropout, False)
        rest = *dropout, layer.bidirectional, list(sizes), None
        found = aten._cudnn_rnn(x, weights, len(weights) // count, buffer, *state, *shape, *rest)
        return joined(found[: 3 if mode == 2 else 2])

    def packed(x):
        sequence = nn.utils.rnn.PackedSequence(x, torch.tensor(sizes, device="cpu"))
        output, state = on_cpu(layer, sequence)
        return joined((output.data, state))

    if sizes:
        return fused, packed, (sum(sizes), 4)
    return fused, lambda x: joined(on_cpu(layer, x)), (3, 2, 4)


def mps_lstm():
    layer = nn.LSTM(4, 6, 2, batch_first=True, dropout=0.5).eval()

    def fused(x):
        state = [x.new_zeros(2, 3, 6), x.new_zeros(2, 3, 6)]
        settings = True, 2, 0.5, False, False, True
        return joined(aten._lstm_mps(x, state, list(layer.parameters()), *settings)[:3])

    return fused, lambda x: joined(on_cpu(layer, x)), (3, 2, 4)


def stock(kind, *args, shape=(3, 4)):
    """PyTorch itself picks the kernel for these."""
    layer = kind(*args)
    return lambda x: joined(layer(x)), lambda x: joined(on_cpu(layer, x)), shape


def cudnn_batch_norm():
    layer = nn.BatchNorm2d(3, track_running_stats=False)

    def fused(x):
        return aten.cudnn_batch_norm(x, layer.weight, layer.bias, None, None, True, 0.1, 1e-5)[0]

    return fused, partial(on_cpu, layer), (2, 3, 4, 4)


CASES = {
    "efficient": partial(attention, "efficient_attention", masked=True),
    "flash": partial(attention, "flash_attention", is_causal=True, key_heads=1, queries=3),
    "cudnn attention": partial(attention, "cudnn_attention", is_causal=True),
    "mps attention": partial(attention, "attention_math_for_mps", masked=True),
    "cudnn lstm": partial(cudnn_rnn, nn.LSTM, num_layers=2, bidirectional=True, dropout=0.5),
    "cudnn projection": partial(cudnn_rnn, nn.LSTM, proj_size=3),
    "cudnn gru": partial(cudnn_rnn, nn.GRU, num_layers=2, batch_first=True, bidirectional=True),
    "cudnn rnn": partial(cudnn_rnn, nn.RNN, bias=False, nonlinearity="relu"),
    "cudnn packed": partial(cudnn_rnn, nn.GRU, (2, 1), bidirectional=True),
    "mps lstm": mps_lstm,
    "lstm cell": partial(stock, nn.LSTMCell, 4, 6),
    "gru cell": partial(stock, nn.GRUCell, 4, 6),
    "rms norm": partial(stock, nn.RMSNorm, 4),
    "cudnn batch norm": cudnn_batch_norm,
}
WITHOUT_BACKWARD = {"mps attention"}
