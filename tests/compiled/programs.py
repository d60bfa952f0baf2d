"""Programs for `jv.inspect_compiled`, and what the tests ask of the result."""

import inspect

import torch
from torch import nn


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    (found,) = [number for number, line in enumerate(lines, first) if text in line]
    return found


def cancelling(x):
    doubled = x * 2
    raised = doubled + 256
    lowered = raised - 256
    return lowered.sin()


def broken(x, weight):
    hidden = (x @ weight).relu()
    if hidden.sum() > 0:
        return hidden.cos() * 2
    return hidden


def checked(x):
    hidden = x.sin()
    if not torch.compiler.is_compiling():
        assert not hidden.isnan().any()
        hidden.tolist()
        hidden = hidden.clamp(max=0.1)
    return hidden.cos()


class Trainer:
    """A whole step, with a graph break of its own, buffers to update and an optimiser."""

    def __init__(self, optimiser=torch.optim.SGD):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Linear(8, 4))
        self.optimiser = optimiser(self.model.parameters(), lr=0.1)
        self.losses = []

    def step(self, x, y):
        guess = self.model(x)
        print(end="")
        loss = nn.functional.mse_loss(guess, y)
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()
        self.losses.append(loss.detach())
        return loss.detach()

    def state(self):
        return [tensor.clone() for tensor in self.model.state_dict().values()]


def working_ops(compiled):
    """The rows of the ops that compute something, with their stages."""
    nodes = compiled.trace.graph.nodes
    frame = compiled.debug_info.to_frame().assign(stage=[node.stage for node in nodes])
    is_aten = frame.op.str.match(r"aten\.(?!empty)")
    return frame[
        is_aten & frame.handle.map(lambda at: nodes[at].kind == "op" and not nodes[at].is_view)
    ]


def ops_of(compiled, handles):
    nodes = [compiled.trace.graph.nodes[handle] for handle in handles]
    return [node.op.split(".")[1] for node in nodes if not node.is_view]


def assert_well_placed(compiled):
    kernels, ops = compiled.kernels(), working_ops(compiled)
    assert len(kernels) and all(kernels.handles) and all(kernels.code)
    assert kernels.kernel.is_unique
    assert (ops.match == "exact").mean() >= 0.95
    assert ops.fate.isin(["removed", "unmatched"]).mean() <= 0.05
    held = {handle for handles in kernels.handles for handle in handles}
    assert held.issuperset(ops.handle[ops.fate.isin(["kernel", "recomputed"])])
