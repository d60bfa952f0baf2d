"""Small models of the common shapes, each with the call that traces it. `gallery.py` draws them."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

import jitviz as jv


class DoubleConv(nn.Sequential):
    def __init__(self, before: int, after: int) -> None:
        super().__init__(
            nn.Conv2d(before, after, 3, padding=1, bias=False),
            nn.BatchNorm2d(after),
            nn.ReLU(inplace=True),
            nn.Conv2d(after, after, 3, padding=1, bias=False),
            nn.BatchNorm2d(after),
            nn.ReLU(inplace=True),
        )


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (8, 16, 32, 64)) -> None:
        super().__init__()
        self.downs = nn.ModuleList(DoubleConv(a, b) for a, b in pairwise((3, *widths)))
        self.pool = nn.MaxPool2d(2)
        self.bottom = DoubleConv(widths[-1], 2 * widths[-1])
        self.ups = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, stride=2) for n in widths[::-1])
        self.merges = nn.ModuleList(DoubleConv(2 * n, n) for n in widths[::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for down in self.downs:
            x = down(x)
            skips.append(x)
            x = self.pool(x)
        x = self.bottom(x)
        for up, merge in zip(self.ups, self.merges, strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], dim=1))
        mask: Tensor = self.head(x)
        return mask


def unet() -> jv.Trace:
    return jv.trace(UNet().eval(), torch.randn(1, 3, 64, 64))


def convnet() -> jv.Trace:
    layers: list[nn.Module] = [nn.Conv2d(3, 64, 7, stride=2), nn.BatchNorm2d(64), nn.ReLU()]
    for before, after in pairwise((64, 32, 16, 8)):
        layers += [nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()]
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)]
    return jv.trace(nn.Sequential(*layers).eval(), torch.randn(1, 3, 32, 32))


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(100, 16)
        self.cell = nn.LSTMCell(16, 32)
        self.head = nn.Linear(32, 5)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens)
        h = c = torch.zeros(len(tokens), 32)
        states = []
        for step in range(tokens.shape[1]):
            h, c = self.cell(x[:, step], (h, c))
            states.append(h)
        logits: Tensor = self.head(torch.stack(states, dim=1))
        return logits


def lstm() -> jv.Trace:
    model = Tagger()

    def train_step(tokens: Tensor, tags: Tensor) -> Tensor:
        logits = model(tokens)
        loss = nn.functional.cross_entropy(logits.transpose(1, 2), tags)
        torch.autograd.backward(loss)
        return loss

    return jv.trace(train_step, (torch.randint(100, (4, 20)), torch.randint(5, (4, 20))))


Array = NDArray[np.float64]


def orbit(
    pos: Array, vel: Array, mass: Array, dt: float = 0.01
) -> tuple[Array, Array, list[Array]]:
    energies = []
    for _ in range(200):
        offset = pos[None] - pos[:, None]
        distance = np.sqrt((offset**2).sum(axis=-1) + 0.01)
        force = (offset * (mass / distance**3)[..., None]).sum(axis=1)
        vel = vel + dt * force
        pos = pos + dt * vel
        kinetic = 0.5 * mass @ (vel**2).sum(axis=1)
        energies.append(kinetic)
    return pos, vel, energies


def simulation() -> jv.Trace:
    random = np.random.default_rng(0)
    return jv.trace(orbit, (random.normal(size=(50, 3)), np.zeros((50, 3)), np.ones(50)))


class Inception(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.branch1 = nn.Conv2d(width, 8, 1)
        self.branch3 = nn.Sequential(
            nn.Conv2d(width, 8, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, padding=1)
        )
        self.branch5 = nn.Sequential(
            nn.Conv2d(width, 4, 1), nn.ReLU(), nn.Conv2d(4, 8, 5, padding=2)
        )
        self.branch_pool = nn.Sequential(nn.MaxPool2d(3, 1, 1), nn.Conv2d(width, 8, 1))

    def forward(self, x: Tensor) -> Tensor:
        branches = [self.branch1(x), self.branch3(x), self.branch5(x), self.branch_pool(x)]
        return torch.relu(torch.cat(branches, dim=1))


def inception() -> jv.Trace:
    return jv.trace(Inception(), torch.randn(1, 16, 28, 28))


class MixtureOfExperts(nn.Module):
    def __init__(self, width: int = 16, experts: int = 4) -> None:
        super().__init__()
        self.gate = nn.Linear(width, experts)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 64), nn.GELU(), nn.Linear(64, width))
            for _ in range(experts)
        )

    def forward(self, x: Tensor) -> Tensor:
        weights, chosen = self.gate(x).softmax(dim=-1).topk(2)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            tokens, slot = torch.where(chosen == number)
            y = expert(x[tokens])
            out.index_add_(0, tokens, y * weights[tokens, slot, None])
        return out


def experts() -> jv.Trace:
    return jv.trace(MixtureOfExperts(), torch.randn(32, 16))


class Translator(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.source_embed = nn.Embedding(100, width)
        self.target_embed = nn.Embedding(100, width)
        self.transformer = nn.Transformer(width, 4, 3, 3, 64, batch_first=True)
        self.head = nn.Linear(width, 100)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        decoded = self.transformer(self.source_embed(source), self.target_embed(target))
        logits: Tensor = self.head(decoded)
        return logits


def translator() -> jv.Trace:
    return jv.trace(Translator().eval(), (torch.randint(100, (2, 9)), torch.randint(100, (2, 7))))


class MessagePassing(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.message = nn.Linear(2 * width, width)
        self.update = nn.GRUCell(width, width)

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        senders, receivers = edges
        messages = self.message(torch.cat([nodes[senders], nodes[receivers]], dim=1)).relu()
        inbox = torch.zeros_like(nodes).index_add(0, receivers, messages)
        updated: Tensor = self.update(inbox, nodes)
        return updated


class GraphNetwork(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.encode = nn.Linear(5, width)
        self.rounds = nn.ModuleList(MessagePassing(width) for _ in range(3))
        self.readout = nn.Linear(width, 1)

    def forward(self, features: Tensor, edges: Tensor) -> Tensor:
        nodes = self.encode(features)
        for message_passing in self.rounds:
            nodes = message_passing(nodes, edges)
        score: Tensor = self.readout(nodes.mean(dim=0))
        return score


def graph_network() -> jv.Trace:
    return jv.trace(GraphNetwork(), (torch.randn(10, 5), torch.randint(10, (2, 30))))


TRACES: dict[str, Callable[[], jv.Trace]] = {
    make.__name__: make
    for make in (unet, lstm, simulation, convnet, inception, experts, translator, graph_network)
}
