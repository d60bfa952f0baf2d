"""Calls of array ops and deployed methods on a Dask cluster. Dask loads at `connect`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jitviz.rpc.cluster import Cluster as Cluster
    from jitviz.rpc.cluster import connect as connect
    from jitviz.rpc.errors import CallTimeout as CallTimeout
    from jitviz.rpc.errors import ClusterError as ClusterError
    from jitviz.rpc.script_call import ScriptCall as ScriptCall

# Workers import this package too, and need none of the client's half.
_HOMES = {
    "CallTimeout": "errors",
    "Cluster": "cluster",
    "ClusterError": "errors",
    "ScriptCall": "script_call",
    "connect": "cluster",
}

__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jitviz.rpc' has no attribute {name!r}")
    return getattr(import_module(f"jitviz.rpc.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
