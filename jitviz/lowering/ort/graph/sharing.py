"""Storing a weight once, though the net has it under several names, or also transposed.

Lowering freezes each use of a weight by itself, so an embedding that is tied to the last layer
arrives as two arrays.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jitviz.lowering.ort.graph.net import Net, Op

_SAMPLED = 8  # rows and columns, by which most unequal weights are told apart


class Repeat(NamedTuple):
    of: str
    is_transposed: bool


def repeated_weights(weights: Mapping[str, np.ndarray]) -> dict[str, Repeat]:
    """Each weight that has the bits of an earlier one."""
    firsts: dict[object, list[str]] = {}
    repeats = {}
    for name, array in weights.items():
        if array.dtype.kind not in "fiu" or not array.ndim:
            continue
        forms = {False: array, True: array.T} if array.ndim == 2 else {False: array}
        matches = (
            Repeat(first, is_transposed)
            for is_transposed, form in forms.items()
            for first in firsts.get(_glimpse(form), ())
            if np.array_equal(_bits(weights[first]), _bits(form))
        )
        if repeat := next(matches, None):
            repeats[name] = repeat
        else:
            firsts.setdefault(_glimpse(array), []).append(name)
    return repeats


def _glimpse(array: np.ndarray) -> object:
    steps = tuple(slice(None, None, length // _SAMPLED + 1) for length in array.shape[:2])
    return array.dtype, array.shape, array[steps].tobytes()


def _bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.itemsize}")


def stored_once(net: Net) -> Net:
    """For a file. A session makes the transposed copies when it loads the model."""
    repeats = repeated_weights(net.large_weights())
    fixed = net.captured() | {*net.outputs}
    same = {name: r.of for name, r in repeats.items() if not r.is_transposed and name not in fixed}
    copies = [
        Op(f"to {name}", "Transpose" if repeat.is_transposed else "Identity", (repeat.of,), (name,))
        for name, repeat in repeats.items()
        if name not in same
    ]
    ops = [replace(op, inputs=tuple(same.get(name, name) for name in op.inputs)) for op in net.ops]
    weights = {name: array for name, array in net.weights.items() if name not in repeats}
    return replace(net, ops=[*copies, *ops], weights=weights)
