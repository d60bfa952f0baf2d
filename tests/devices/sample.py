"""`python -m tests.devices.sample` wrote `samples/standin-v1.jvt`. Every release must open it."""

from pathlib import Path

import torch
from torch.nn import functional

import jitviz as jv

PATH = Path(__file__).with_name("samples") / "standin-v1.jvt"
SHAPE = (1, 2, 5, 8)


def attend(x, dropout=0.5):
    steps = torch.arange(8.0, device=x.device.type)
    mixed = functional.scaled_dot_product_attention(x, x.sin(), x + steps, is_causal=True)
    return mixed, functional.dropout(mixed - 4, dropout).sqrt()


def sample_input():
    return torch.linspace(-1, 1, 80).reshape(SHAPE)


if __name__ == "__main__":
    from tests.devices.plugin import use

    use("standin")
    jv.trace(attend, sample_input(), stats=True, device_time=True).save(PATH)
