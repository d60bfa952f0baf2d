"""Small models for other tools to export. TorchScript needs them in a file."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 32)

    def forward(self, x):
        return torch.relu(self.linear(x)) + x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(32, 3)

    def forward(self, x):
        return self.head(self.blocks(x)).reshape(x.shape[0] * 3) * 2


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()
        self.register_buffer("offset", torch.ones(32))

    def forward(self, x, repeats: int = 2):
        for _ in range(repeats):
            x = self.block(x)
        if x.sum() > 0:
            x = x + self.offset
        return x

    @torch.jit.export
    def embed(self, x):
        first, second = self.block(x).chunk(2, dim=-1)
        return torch.cat([second, first], -1), x.size(0)


class Inner(nn.Module):
    def forward(self, x, h):
        return x + h


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Inner()

    def forward(self, x, h):
        return self.inner(x, h) - h
