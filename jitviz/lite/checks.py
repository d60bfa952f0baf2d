"""Checking guards on a model's outputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jitviz.errors import ReplayError, handle_tag
from jitviz.lite.manifest import Check

_READINGS: dict[str, Callable[..., Any]] = {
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


def read(check: Check, outputs: Sequence[np.ndarray]) -> Any:
    try:
        return _READINGS[check.reading](*(outputs[position] for position in check.outputs))
    except (ValueError, IndexError):  # only a damaged file asks this of these shapes
        return None


def holds(check: Check, found: Any) -> bool:
    expected = check.expected
    if isinstance(expected, float) and isinstance(found, float):
        both_nan = math.isnan(expected) and math.isnan(found)
        return both_nan or math.isclose(found, expected, rel_tol=FLOAT_TOLERANCE)
    return found == expected


def verify(checks: Sequence[Check], outputs: Sequence[np.ndarray], module_id: str) -> None:
    for check in checks:
        found = read(check, outputs)
        if not holds(check, found):
            raise ReplayError(
                f"a guard fails: Python read {check.expected} from an array when traced, and "
                f"would read {found} now. Trace and lower again with this input.\n"
                + handle_tag(module_id, [check.handle])
            )
