"""Small networks in PyTorch, and NumPy ports of them in which a fault can be planted.

A port's line that a fault changes ends in a comment that names the fault, which `line_of` finds.
The fault is in the second block only.
"""

import math
from pathlib import Path

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy.special import erf
from torch import nn
from torch.nn import functional

TRANSFORMER_FAULTS = ("epsilon", "scale", "activation", "transposed", "heads", "mask")
CONVNET_FAULTS = ("epsilon", "scale", "activation", "transposed", "padding", "edges", "flatten")
WIDTH, HEADS, TOKENS = 32, 4, 50


def line_of(net, fault):
    lines = Path(__file__).read_text().splitlines()
    marks = [line.partition(f"# {net}: ")[2].split(", ") for line in lines]
    return next(number for number, faults in enumerate(marks, 1) if fault in faults)


def suspect_lines(trace, node_ids):
    return {trace.graph.node(node_id).site.line for node_id in node_ids}


def weights_of(model):
    return {name: array.numpy().copy() for name, array in model.state_dict().items()}


def _with_trained_norms(model):
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, nn.LayerNorm | nn.BatchNorm2d):
                module.weight.uniform_(0.5, 1.5)
                module.bias.normal_(0, 0.1)
            if isinstance(module, nn.BatchNorm2d):
                module.running_mean.normal_(0, 0.1)
                module.running_var.uniform_(0.05, 0.3)
    return model.eval()


class Block(nn.Module):
    def __init__(self, fused, scale):
        super().__init__()
        self.fused, self.scale = fused, scale
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        parts = self.qkv(self.norm1(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        if self.fused:
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            scores = q @ k.mT * self.scale  # manual: scale
            future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
            mixed = scores.masked_fill(future, -math.inf).softmax(-1) @ v
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, fused, scale):
        super().__init__()
        self.embed = nn.Embedding(TOKENS, WIDTH)
        self.blocks = nn.Sequential(*(Block(fused, scale) for _ in range(3)))
        self.head = nn.Linear(WIDTH, TOKENS)

    def forward(self, ids):
        return self.head(self.blocks(self.embed(ids) * 0.2))


def transformer(seed=0, fused=True, scale=(WIDTH // HEADS) ** -0.5):
    """The model, and a sample for it."""
    torch.manual_seed(seed)
    return _with_trained_norms(Transformer(fused, scale)), torch.randint(TOKENS, (2, 10))


def transformer_port(weights, fault=None):
    """It has three projections for the fused one, scales `q`, and masks with -1e9."""

    def norm(x, name, eps=1e-5):
        centred = x - x.mean(-1, keepdims=True)
        deviation = np.sqrt((centred**2).mean(-1, keepdims=True) + eps)  # transformer: epsilon
        return centred / deviation * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(x, name, rows=slice(None), flipped=False):
        matrix, bias = weights[f"{name}.weight"][rows], weights[f"{name}.bias"][rows]
        product = x @ (matrix if flipped else matrix.T)  # transformer: transposed
        return product + bias

    def gelu(x, is_rough):
        curve = np.tanh(0.8 * x) if is_rough else erf(x / math.sqrt(2))  # transformer: activation
        return 0.5 * x * (1 + curve)

    def block(x, name, fault):
        batch, length, _ = x.shape
        normed = norm(x, f"{name}.norm1", 1e-3 if fault == "epsilon" else 1e-5)
        q, k, v = (
            linear(normed, f"{name}.qkv", slice(start, start + WIDTH))
            .reshape(batch, length, HEADS, -1)
            .transpose(0, 2, 1, 3)
            for start in range(0, 3 * WIDTH, WIDTH)
        )
        q = q / math.sqrt(WIDTH if fault == "scale" else WIDTH // HEADS)  # transformer: scale
        seen = np.tri(length, k=int(fault == "mask"), dtype=bool)
        scores = np.where(seen, q @ k.swapaxes(-1, -2), np.float32(-1e9))  # transformer: mask
        odds = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = odds / odds.sum(-1, keepdims=True) @ v
        order = (0, 1, 2, 3) if fault == "heads" else (0, 2, 1, 3)
        merged = mixed.transpose(order).reshape(x.shape)  # transformer: heads
        x = x + linear(merged, f"{name}.out", flipped=fault == "transposed")
        hidden = gelu(linear(norm(x, f"{name}.norm2"), f"{name}.up"), fault == "activation")
        return x + linear(hidden, f"{name}.down")

    def port(ids):
        x = np.take(weights["embed.weight"], ids, axis=0) * 0.2
        for index in range(3):
            x = block(x, f"blocks.{index}", fault if index == 1 else None)
        return linear(x, "head")

    return port


def convnet(seed=0):
    """The model, and an NCHW sample for it."""
    torch.manual_seed(seed)
    layers = []
    for channels in (3, 8, 8):
        layers += [nn.Conv2d(channels, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 10))
    return _with_trained_norms(model), torch.randn(2, 3, 12, 12)


def nhwc(images):
    return np.ascontiguousarray(images.numpy().transpose(0, 2, 3, 1))


def convnet_port(weights, fault=None):
    """It takes NHWC images."""

    def block(x, index, fault):
        order = (2, 3, 0, 1) if fault == "transposed" else (2, 3, 1, 0)
        kernel = np.ascontiguousarray(weights[f"{index}.weight"].transpose(order))
        margin = (0, 0) if fault == "padding" else (1, 1)
        mode = "edge" if fault == "edges" else "constant"
        padded = np.pad(x, ((0, 0), margin, margin, (0, 0)), mode)  # convnet: padding, edges
        windows = sliding_window_view(padded, (3, 3), axis=(1, 2))
        x = np.einsum("nhwcij,ijco->nhwo", windows, kernel)  # convnet: transposed
        x = x + weights[f"{index}.bias"]
        gain, shift, mean, variance = (
            weights[f"{index + 1}.{name}"]
            for name in ("weight", "bias", "running_mean", "running_var")
        )
        eps = 1e-3 if fault == "epsilon" else 1e-5
        x = (x - mean) / np.sqrt(np.asarray(variance) + eps)  # convnet: epsilon
        x = x * gain * (2 if fault == "scale" else 1) + shift  # convnet: scale
        return np.maximum(x, 0.1 * x if fault == "activation" else 0)  # convnet: activation

    def port(x):
        for index in range(3):
            x = block(x, 3 * index, fault if index == 1 else None)
        batch, height, width, channels = x.shape
        pooled = x.reshape(batch, 2, height // 2, 2, width // 2, channels).mean((2, 4))
        order = (0, 1, 2, 3) if fault == "flatten" else (0, 3, 1, 2)
        flat = pooled.transpose(order).reshape(batch, -1)  # convnet: flatten
        return flat @ weights["11.weight"].T + weights["11.bias"]

    return port


def gpt2_port(weights, heads=12, eps=1e-5, scale=None):
    """Hugging Face's GPT-2, for one sequence without a batch axis."""

    def norm(x, name):
        centred = x - x.mean(-1, keepdims=True)
        deviation = np.sqrt(centred.var(-1, keepdims=True) + eps)  # gpt2: epsilon
        return centred / deviation * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def block(x, name):
        parts = np.split(linear(norm(x, f"{name}.ln_1"), f"{name}.attn.c_attn"), 3, axis=-1)
        q, k, v = (part.reshape(len(x), heads, -1).swapaxes(0, 1) for part in parts)
        scores = q @ k.swapaxes(1, 2) * (scale or q.shape[-1] ** -0.5)  # gpt2: scale
        scores = scores + (1 - np.tri(len(x), dtype=np.float32)) * -1e10
        odds = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = (odds / odds.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)
        x = x + linear(mixed, f"{name}.attn.c_proj")
        h = linear(norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc")
        h = 0.5 * h * (1 + np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h * h * h)))
        return x + linear(h, f"{name}.mlp.c_proj")

    def port(ids):
        table = weights["transformer.wte.weight"]
        x = np.take(table, ids, axis=0) + weights["transformer.wpe.weight"][: len(ids)]
        for index in range(sum(name.endswith("ln_1.bias") for name in weights)):
            x = block(x, f"transformer.h.{index}")
        return norm(x, "transformer.ln_f") @ table.T

    return port
