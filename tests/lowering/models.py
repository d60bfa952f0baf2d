"""Small models, and what the tests of lowering ask of every lowered module."""

import inspect

import numpy as np
import torch
from torch import nn


class Stem(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm = nn.BatchNorm2d(outputs)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        x = self.conv(x)
        x = self.norm(x)
        return x.relu()


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stems = nn.Sequential(Stem(3, 8), Stem(8, 8), Stem(8, 8))
        self.head = nn.Linear(8, 40)

    def forward(self, image):
        return self.head(self.stems(image).mean((2, 3)))


class RmsNorm(nn.Module):
    def forward(self, x):
        square = x * x
        return x * torch.rsqrt(square.mean(-1, keepdim=True) + 1e-6)


class Overflowing(nn.Module):
    """In fp16 the square in `norm` overflows, and the result is finite and wrong."""

    def __init__(self):
        super().__init__()
        self.grow, self.norm, self.out = nn.Linear(8, 40), RmsNorm(), nn.Linear(40, 4)
        self.grow.weight.data *= 1000

    def forward(self, x):
        return self.out(self.norm(self.grow(x)))


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.secret_table = nn.Embedding(100, 8)

    def forward(self, ids):
        return self.secret_table(ids).tanh()


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden_lookup, self.head = Lookup(), nn.Linear(8, 3)

    def forward(self, ids, *, scale=1.0):
        features = self.hidden_lookup(ids)
        return {"logits": self.head(features) * scale, "extra": (features, None, "tag")}

    def embed(self, ids):
        return self.hidden_lookup(ids).sum(1)


def seeded(cls):
    torch.manual_seed(0)
    return cls().eval()


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def line_of(obj, text):
    lines, start = inspect.getsourcelines(obj)
    return start + next(index for index, line in enumerate(lines) if text in line)


def arrays_of(result):
    if isinstance(result, torch.Tensor):
        return [result.detach().float().numpy()]
    if isinstance(result, np.ndarray | np.generic | int | float):
        return [np.asarray(result)]
    if isinstance(result, tuple | list | dict):
        items = result.values() if isinstance(result, dict) else result
        return [array for item in items for array in arrays_of(item)]
    return arrays_of(vars(result)) if hasattr(result, "__dict__") else []


def error_of(actual, expected):
    """The worst relative L2 error, worked out apart from jitviz."""
    errors = []
    for found, wanted in zip(arrays_of(actual), arrays_of(expected), strict=True):
        assert found.shape == wanted.shape
        difference = found.astype(float) - wanted.astype(float)
        errors.append(np.linalg.norm(difference) / (np.linalg.norm(wanted) or 1))
    assert errors, "there is nothing to compare"
    return np.max(errors)


def handles_of(low, **columns):
    frame = low.debug_info.to_frame()
    for column, text in columns.items():
        frame = frame[frame[column].str.contains(text, regex=False)]
    return frame.handle[frame.fate == "kernel"].tolist()


def kernel_of(low, handle):
    """The one kernel that has this handle, conversions aside."""
    kernels = low.kernels()
    (kernel,) = [
        kernel
        for kernel in kernels[~kernels.op_type.str.endswith("uantizeLinear")].itertuples()
        if handle in kernel.handles
    ]
    return kernel


def assert_handles_add_up(low):
    frame, kernels = low.debug_info.to_frame(), low.kernels()
    assert frame.handle.is_unique and kernels.kernel.is_unique
    assert len(frame) and all(kernels.handles)
    running = {handle for handles in kernels.handles for handle in handles}
    assert running == set(frame.handle[frame.fate == "kernel"])
    assert set(frame.fate[frame.op != "input"]) <= {"kernel", "folded", "removed"}
