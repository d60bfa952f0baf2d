"""NumPy graphs without writes, and in few ops: what differentiating and lowering start from."""

from jitviz.transforms.functional import FunctionalGraph
from jitviz.transforms.passes.expand import expand
from jitviz.transforms.passes.remove_writes import remove_writes

__all__ = ["FunctionalGraph", "expand", "remove_writes"]
