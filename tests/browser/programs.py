"""Small programs for the view tests to trace."""

import numpy as np
import torch
from torch import nn

import jitviz as jv


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        hidden = torch.relu(self.up(self.norm(x)))
        return x + self.down(hidden)


class Stack(nn.Module):
    def __init__(self, depth=12):
        super().__init__()
        self.embed = nn.Linear(3, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def traced_stack(depth=12, **options):
    torch.manual_seed(0)
    with torch.set_grad_enabled(options.get("backward", False)):
        return jv.trace(Stack(depth), torch.randn(5, 3), **options)


def flat_chain(length):
    """One scope, and no two stretches alike, so that nothing folds as a repeat."""
    choices = np.random.default_rng(0).integers(4, size=length - 1).tolist()
    functions = [np.sin, np.cos, np.tanh, np.negative]

    def chain(x):
        for choice in choices:
            x = functions[choice](x)
        return np.cumsum(x)

    return jv.trace(chain, np.ones(4))


def scoped_chain(length):
    """Calls of ten ops each, in ten stages."""

    def layer(x):
        x = np.tanh(np.sin(x) * 2.0 + x)
        return np.cos(x - np.exp(-x) * 0.5) + 1.0

    def network(x):
        for stage in range(10):
            with jv.scope(f"stage{stage}"):
                for _ in range(length // 100):
                    x = layer(x)
        return np.cumsum(x)

    return jv.trace(network, np.ones(4))
