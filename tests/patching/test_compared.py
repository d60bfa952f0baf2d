"""A trace against its patched copy parts at the patch."""

import numpy as np
import pytest
import torch

import jitviz as jv
from tests.cases import ports

GAINS = np.array([1.0, 2.0, 3.0])


def parting(trace, other):
    found, back = trace.first_divergence(other), other.first_divergence(trace)
    assert (found.node, found.other_node) == (back.other_node, back.node)
    return found


def with_backward():
    model, ids = ports.transformer()
    return jv.trace(lambda ids: model(ids).square().mean(), ids, backward=True)


@pytest.mark.parametrize(
    ("program", "x"),
    [
        (lambda x: np.tanh(x * GAINS).sum(0), np.linspace(0.1, 0.6, 6).reshape(2, 3)),
        (lambda x: (x * torch.tensor([1.0, 2, 3])).tanh().sum(), torch.tensor([0.1, 0.2, 0.3])),
    ],
    ids=["numpy", "torch"],
)
def test_inputs_constants_and_ops(program, x):
    trace = jv.trace(program, x)
    assert "constant" in [node.op for node in trace.graph]
    for node in trace.graph:
        found = parting(trace, trace.patched({node.id: lambda value: value * 1.25}))

        assert (found.node, found.other_node) == (node.id, node.id)
        assert found.error == pytest.approx(0.25)


def test_a_weight_is_named_and_its_gradients_are_compared():
    trace = with_backward()
    weight = next(node for node in trace.graph.parameters if "1.up.weight" in node.label)
    patched = trace.patched({weight.id: lambda value: value * 1.1})

    found, frame = parting(trace, patched), trace.compare(patched)

    assert (found.kind, found.node) == ("weights", weight.id)
    assert frame.attrs["not_compared"] is None
    assert any(trace.graph.node(node).stage for node in frame.node)


def test_the_forward_pass_is_compared_where_a_patch_bars_the_gradients():
    trace = with_backward()
    gelu = [node.id for node in trace.graph if node.op == "aten.gelu.default"][1]
    patched = trace.patched({gelu: torch.zeros_like})

    for original in (trace, with_backward()):
        assert parting(original, patched).node == gelu
        frame = original.compare(patched)
        assert "Gradients were not compared" in frame.attrs["not_compared"]
        assert not any(trace.graph.node(node).stage for node in frame.other_node)
    with pytest.raises(jv.JitvizError, match="recorded without the patch"):
        patched.value(len(trace.graph) - 1)
