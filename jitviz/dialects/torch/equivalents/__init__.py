"""Ops that only some devices have, or that differ between them, in terms of those that all have.

They run the nodes of a graph that was moved to another kind of device, and serve lowering too.
"""

from jitviz.dialects.torch.equivalents import attention, layers, recurrent  # noqa: F401
from jitviz.dialects.torch.equivalents.table import EQUIVALENTS, call_of

__all__ = ["EQUIVALENTS", "call_of"]
