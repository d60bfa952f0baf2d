import pytest
import torch
from torch import nn

import jitviz as jv
from tests.compare import assert_same


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.unused = nn.Linear(3, 3), nn.LayerNorm(3), nn.Linear(1, 1)

    def forward(self, x, index):
        x[:, 0] *= 2
        hidden = self.norm(self.first(x))
        return hidden[index].sin()


def test_gradients_agree_with_autograd_and_touch_no_grad():
    net, x, index = Net(), torch.randn(4, 3), torch.tensor([0, 2])
    leaf, before = x.clone().requires_grad_(), x.clone()
    names = ["first.weight", "first.bias", "norm.weight", "norm.bias"]
    expected = torch.autograd.grad(
        net(leaf * 1, index).sum(), [leaf, *map(net.get_parameter, names)]
    )

    with torch.no_grad():
        trace = jv.trace(net, (x, index), backward=True)

    assert set(trace.gradients) == {"x", *names}
    assert_same(tuple(trace.gradients[name] for name in ["x", *names]), expected)
    assert all(p.grad is None for p in net.parameters()) and not x.requires_grad
    assert_same(x[:, 0], before[:, 0] * 2)
    assert_same(trace(before, index), trace.result)
    trace.graph.verify()


def test_gradients_agree_with_finite_differences():
    def fn(x):
        return (x.softmax(0) * x.cumsum(0)).tanh()

    x, step = torch.randn(5, dtype=torch.float64), torch.eye(5, dtype=torch.float64) * 1e-6
    expected = torch.stack([(fn(x + h).sum() - fn(x - h).sum()) / 2e-6 for h in step])
    torch.testing.assert_close(jv.trace(fn, x, backward=True).gradients["x"], expected)


@pytest.mark.parametrize("asked", [True, False])
def test_each_backward_op_has_the_scope_and_line_of_its_forward_op(asked):
    net, sample = Net(), (torch.randn(4, 3), torch.tensor([0, 2]))
    if asked:
        trace = jv.trace(net, sample, backward=True)
    else:
        trace = jv.trace(lambda *args: net(*args).sum().backward(), sample)
    nodes = trace.graph.nodes
    pairs = {(node.op, nodes[node.forward].op) for node in nodes if node.stage == 1}
    assert {
        ("aten.cos.default", "aten.sin.default"),
        ("aten.native_layer_norm_backward.default", "aten.native_layer_norm.default"),
        ("aten.mm.default", "aten.addmm.default"),
    } <= pairs
    for node in nodes:
        if node.stage == 1:
            forward = nodes[node.forward]
            assert forward.stage == 0 and (node.scope, node.site) == (forward.scope, forward.site)


def test_a_result_without_history_is_explained():
    with pytest.raises(jv.JitvizError, match="nothing to differentiate"):
        jv.trace(lambda x: x.detach() * 2, torch.ones(2), backward=True)
    with pytest.raises(jv.JitvizError, match="backward=True"):
        _ = jv.trace(abs, torch.ones(2)).gradients
