"""NumPy, with SciPy's special functions and what Python itself does to arrays."""

from jitviz.dialects.base import Wrapper
from jitviz.dialects.numpy.facts import NumpyOpInfo
from jitviz.dialects.registry import Library


def _is_array_class(cls: type) -> bool:
    return issubclass(cls, Wrapper) or str(cls.__module__).startswith("numpy")


# `pure.` marks the ops that `transforms` puts in the place of writes.
LIBRARY = Library(
    "numpy",
    __name__,
    ("numpy", "scipy", "python", "pure"),
    _is_array_class,
    module="numpy",
    kin=("scipy",),
    remote_prefixes=("numpy.", "numpy."),
    op_info=NumpyOpInfo,
    is_lowerable=True,
)
