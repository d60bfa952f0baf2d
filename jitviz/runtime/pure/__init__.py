"""NumPy graphs without writes, and in few ops: what differentiating and lowering start from."""

from jitviz.runtime.pure.builder import Pure
from jitviz.runtime.pure.expand import expand
from jitviz.runtime.pure.writes import remove_writes

__all__ = ["Pure", "expand", "remove_writes"]
