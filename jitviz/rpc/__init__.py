"""Calls of array ops and deployed methods on a Dask cluster. Dask loads at `connect`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jitviz.rpc.errors import CallTimeout, ClusterError
from jitviz.rpc.script_call import ScriptCall

if TYPE_CHECKING:
    from jitviz.rpc.cluster import Cluster, connect

__all__ = ["CallTimeout", "Cluster", "ClusterError", "ScriptCall", "connect"]


def __getattr__(name: str) -> Any:
    """Workers import this package too, and need none of the client's half."""
    if name not in __all__:
        raise AttributeError(f"module 'jitviz.rpc' has no attribute {name!r}")
    return getattr(import_module("jitviz.rpc.cluster"), name)


def __dir__() -> list[str]:
    return __all__
