import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import jitviz as jv
from jitviz.analysis.cost import flops, output_bytes


@pytest.mark.parametrize(
    "layer", [nn.Linear(6, 5), nn.Conv2d(4, 8, 3, groups=2), nn.ConvTranspose2d(4, 2, 3, 2)]
)
def test_flops_agree_with_pytorchs_counter(layer):
    x = torch.ones(2, 4, 6, 6)
    with FlopCounterMode(display=False) as counter:
        layer(x)
    assert sum(map(flops, jv.trace(layer, x).graph)) == counter.get_total_flops()


@pytest.mark.parametrize(
    "product",
    [
        np.matmul,
        np.dot,
        lambda a, b: np.tensordot(a, b, 1),
        lambda a, b: np.einsum("...j,jk", a, b),
    ],
)
def test_every_spelling_of_a_product_costs_the_same(product):
    graph = jv.trace(product, (np.ones((2, 3)), np.ones((3, 5)))).graph
    assert flops(graph.nodes[-1]) == 2 * 2 * 3 * 5


def test_views_cost_nothing():
    _, view, total = jv.trace(lambda x: x.T + 1, np.ones((2, 3))).graph
    assert (flops(view), output_bytes(view)) == (0, 0)
    assert (flops(total), output_bytes(total)) == (6, 48)
