"""PyTorch ops that the exporter lacks or gets wrong, in terms of ops that it gets right."""

from jitviz.lowering.ort.aten import (
    elementwise,
    fused,
    indexing,
    integers,
    losses,
    norms,
    ordering,
    reductions,
    resizing,
    special,
    windows,
)
from jitviz.lowering.ort.aten.fused import Padded
from jitviz.lowering.ort.aten.rules import apply_rule

__all__ = [
    "Padded",
    "apply_rule",
    "elementwise",
    "fused",
    "indexing",
    "integers",
    "losses",
    "norms",
    "ordering",
    "reductions",
    "resizing",
    "special",
    "windows",
]
