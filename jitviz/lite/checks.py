"""Checking guards on a model's outputs."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jitviz.errors import GuardError
from jitviz.lite.manifest import Check, Reading

_READINGS: dict[str, Callable[..., Reading]] = {
    "item": lambda array: array.item(),
    "bool": lambda array: bool(array.item()),
    "int": lambda array: math.trunc(array.item()) if np.isfinite(array) else array.item(),
    "shape": lambda array: list(array.shape),
    "ndim": lambda array: array.ndim,
    "equal": np.array_equal,
    "allclose": np.allclose,
    "left_aligned": lambda _, mask: bool((mask[..., :-1] >= mask[..., 1:]).all()),
}
OF_TWO_ARRAYS = ("equal", "allclose", "left_aligned")

# Other kernels round in other ways, so a float that Python read cannot keep its last bits.
FLOAT_TOLERANCE = 1e-5


def _holds(expected: Reading, found: Reading | None) -> bool:
    if isinstance(expected, float) and isinstance(found, float):
        both_nan = math.isnan(expected) and math.isnan(found)
        return both_nan or math.isclose(found, expected, rel_tol=FLOAT_TOLERANCE)
    return found == expected


def failures(checks: Sequence[Check], outputs: Sequence[np.ndarray]) -> Iterator[tuple[Check, Any]]:
    """Each guard that does not hold, with what it reads now."""
    for check in checks:
        try:
            found = _READINGS[check.reading](*(outputs[position] for position in check.outputs))
        except (ValueError, IndexError):  # only a damaged file asks this of these shapes
            found = None
        if not _holds(check.expected, found):
            yield check, found


def verify(checks: Sequence[Check], outputs: Sequence[np.ndarray], module_id: str = "") -> None:
    for check, found in failures(checks, outputs):
        was = f"Python read {check.expected} from an array when traced, and would read {found} now"
        message = f"a guard fails: {was}. Trace and lower again with this input."
        raise GuardError(message, [check.handle], module_id)
