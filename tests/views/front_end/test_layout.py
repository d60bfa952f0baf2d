"""Where boxes and wires go."""

import numpy as np
import pytest
import torch
from torch import nn

import jitviz as jv
from examples import architectures
from tests.views.tangles import tangled_trace


def skips_in(picture):
    """The labels of the wires that run level, top first."""
    level = [wire for wire in picture.wires if np.ptp(wire[:, 1]) < 1]
    return [
        text
        for wire in sorted(level, key=lambda wire: wire[0, 1])
        for text, x, y in picture.labels
        if wire[0, 0] < x < wire[-1, 0] and 0 < wire[0, 1] - y < 10
    ]


@pytest.mark.parametrize("expand", [(), "downs.1", "merges.*", "*"])
def test_a_unet_is_a_u_with_each_skip_and_its_shape(draw, expand):
    picture = draw(architectures.unet(), expand=expand)

    assert skips_in(picture) == ["1×8×64×64", "1×16×32×32", "1×32×16×16", "1×64×8×8"]
    frames = [frame.text for frame in picture.frames]
    assert {"downs.0–3 ×4", "ups.0–3, merges.0–3 ×4"} <= set(frames)
    picture.check_geometry()


class Down(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.stages = nn.ModuleList(architectures.DoubleConv(2, 2) for _ in range(depth))

    def forward(self, x):
        maps = []
        for stage in self.stages:
            maps.append(stage(x))
            x = maps[-1][..., ::2, ::2] * 2
        return x, maps


class Up(Down):
    def forward(self, x, maps):
        for stage in self.stages:
            x = stage(nn.functional.interpolate(x, scale_factor=2) + maps.pop())
        return x


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("depth", [2, 3, 5])
def test_a_unet_in_two_modules_is_a_u_within_its_callers_frame(draw, depth, backward):
    down, up = Down(depth), Up(depth)

    def network(x):
        return up(*down(x))

    trace = jv.trace(lambda x: network(x).sum(), torch.randn(2, 2, 64, 64), backward=backward)
    picture = draw(trace)

    assert skips_in(picture) == [f"2×2×{64 >> level}×{64 >> level}" for level in range(depth)]
    picture.check_geometry()


def test_residual_connections_make_no_u(draw):
    assert skips_in(draw(architectures.translator(), expand="*")) == []


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (architectures.experts, [f"experts.{number}" for number in range(4)]),
        (architectures.inception, ["branch3", "branch5", "branch_pool"]),
    ],
)
def test_branches_are_side_by_side(draw, make, names):
    picture = draw(make())
    branches = [box for box in picture.boxes + picture.frames if box.text.split()[0] in names]

    assert len(branches) == len(names)
    assert len({box.top for box in branches}) == 1
    assert branches == sorted(branches, key=lambda box: box.left)


@pytest.mark.parametrize("name", architectures.TRACES)
def test_nothing_overlaps_in_any_look(draw, name):
    trace = architectures.TRACES[name]()
    draw(trace).check_geometry()
    draw(trace, layers=False, plumbing=True).check_geometry()
    draw(trace, plumbing=True, expand="*" if len(trace.graph.scopes) > 1 else ()).check_geometry()


@pytest.mark.parametrize("seed", range(20))
def test_a_random_graph_keeps_every_wire_and_nothing_overlaps(draw, seed):
    trace = tangled_trace(seed)
    picture = draw(trace, expand="*", layers=False)

    picture.check_geometry()
    # Boxes are written in running order, so a box's index is its node's id.
    drawn = {tuple(map(picture.boxes.index, link)) for link in picture.links()}
    last = len(trace.graph) - 1
    reads = {(source, node.id) for node in trace.graph for source in node.inputs}
    assert drawn == reads | {(last, last + 1)}
