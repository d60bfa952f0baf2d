"""Live bytes as a small SVG, for hosts that run no scripts."""

from itertools import pairwise

import numpy as np

from jitviz.analysis.memory.buffers import Buffer, live_bytes
from jitviz.analysis.memory.wording import size_text
from jitviz.ir.lifetimes import Role

_WIDTH, _HEIGHT, _LEGEND, _TOP = 480, 160, 150, 24
_STEPS = 160
# Those of memory.css.
_COLOURS = ("#8b98a9", "#a084e8", "#2bb3a3", "#e0709f", "#f0a63a", "#4f93f0", "#56b870")


def fullest_nodes(live: np.ndarray, count: int) -> list[int]:
    """The node with the most bytes in each of `count` stretches of the run."""
    bounds = np.linspace(0, len(live), min(count, len(live)) + 1).astype(int).tolist()
    return [start + int(live[start:end].argmax()) for start, end in pairwise(bounds) if start < end]


def draw(buffers: list[Buffer], size: int, peak: int, resident: int) -> str:
    total = live_bytes(buffers, size)
    nodes = fullest_nodes(total, _STEPS)
    edges, floor = np.linspace(0, _WIDTH, len(nodes) + 1), _TOP + _HEIGHT
    stacked, areas, legend = np.zeros(len(nodes)), [], list[str]()
    for role, colour in zip(Role, _COLOURS, strict=True):
        if own := [buffer for buffer in buffers if buffer.role is role]:
            stacked += live_bytes(own, size)[nodes]
            tops = floor - _HEIGHT * stacked / max(total.max(), 1)
            steps = "".join(f"V{y:.0f}H{x:.0f}" for x, y in zip(edges[1:], tops, strict=True))
            areas.append(f'<path d="M0 {floor}{steps}V{floor}Z" fill="{colour}"/>')
            y = floor - 18 * len(legend) - 4
            legend.append(f'<text x="{_WIDTH + 10}" y="{y}" fill="{colour}">{role}</text>')
    title = f"Peak {size_text(peak)}, on top of {size_text(resident)} resident"
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH + _LEGEND}" height="{floor}" '
        f'font-family="sans-serif" font-size="12"><text y="14" fill="#808080">{title}</text>'
        f"{''.join(reversed(areas))}{''.join(legend)}</svg>"
    )
