"""Attention weights as a small map for each head, and a larger one for the chosen head."""

import numpy as np

from jitviz.errors import UsageError
from jitviz.views.feed import Data

SMALL, LARGE = 32, 128  # the most cells along a side
MOST_HEADS = 128


def heads_of(weights: np.ndarray, batch: int, head: int) -> Data:
    """The last three axes are taken for head, query and key, and the others for the batch."""
    if not weights.size:
        raise UsageError("these attention weights are empty")
    shape = (1, 1, *weights.shape)[-3:]
    batches = weights.reshape(-1, *shape)
    batch, head = np.clip((batch, head), 0, np.subtract(batches.shape[:2], 1)).tolist()
    return {
        "shape": batches.shape,
        "hasHeads": weights.ndim > 3,
        "heads": [_pooled(plane, SMALL) for plane in batches[batch, :MOST_HEADS]],
        "chosen": _pooled(batches[batch, head], LARGE),
    }


def _pooled(plane: np.ndarray, most: int) -> list[list[float]]:
    """A cell is the largest weight of its block, since a mean would wash out a sharp head."""
    for axis, length in enumerate(plane.shape):
        cells = min(length, most)
        plane = np.maximum.reduceat(plane, np.arange(cells) * length // cells, axis)
    return plane.astype(np.float64).round(4).tolist()
