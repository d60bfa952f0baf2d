"""See what a NumPy or PyTorch program really ran, live in the notebook."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jitviz import lazy as lazy
    from jitviz import rpc as rpc
    from jitviz import testing as testing
    from jitviz.capture.block import tracing as tracing
    from jitviz.capture.fork import fork as fork
    from jitviz.capture.fork import wait as wait
    from jitviz.capture.function import trace as trace
    from jitviz.capture.module import trace_module as trace_module
    from jitviz.capture.sample import Args as Args
    from jitviz.capture.scopes import scope as scope
    from jitviz.display import show as show
    from jitviz.errors import BackendError as BackendError
    from jitviz.errors import FormatError as FormatError
    from jitviz.errors import JitvizError as JitvizError
    from jitviz.errors import JitvizWarning as JitvizWarning
    from jitviz.errors import LoweringError as LoweringError
    from jitviz.errors import NonFiniteError as NonFiniteError
    from jitviz.errors import ReplayError as ReplayError
    from jitviz.importers import load as load
    from jitviz.ir import Graph as Graph
    from jitviz.ir import Node as Node
    from jitviz.ir import Value as Value
    from jitviz.ir.files import declare_packages as declare_packages
    from jitviz.lowering.debug.info import BackendDebugInfo as BackendDebugInfo
    from jitviz.lowering.debug.symbolicate import symbolicate as symbolicate
    from jitviz.lowering.lower import lower as lower
    from jitviz.lowering.module import LoweredModule as LoweredModule
    from jitviz.lowering.torch_compile.function import CompiledFunction as CompiledFunction
    from jitviz.lowering.torch_compile.function import inspect_compiled as inspect_compiled
    from jitviz.rpc.script_call import ScriptCall as ScriptCall
    from jitviz.runtime.module import Method as Method
    from jitviz.runtime.module import Module as Module
    from jitviz.traces.state import FunctionTracingState as FunctionTracingState
    from jitviz.traces.state import TracingState as TracingState
    from jitviz.traces.trace import Trace as Trace
    from jitviz.traces.trace import last_trace as last_trace
    from jitviz.trie.cache import TrieCache as TrieCache
    from jitviz.trie.cache import TrieNode as TrieNode
    from jitviz.trie.lazy.queue import mark_step as mark_step
    from jitviz.trie.watch.watch import Watch as Watch
    from jitviz.trie.watch.watch import watch as watch

__version__ = "0.1.0"

# The public names, and where each lives. They load on first use, to keep `import jitviz` light.
_HOMES = {
    "BackendError": "errors",
    "FormatError": "errors",
    "JitvizError": "errors",
    "JitvizWarning": "errors",
    "LoweringError": "errors",
    "NonFiniteError": "errors",
    "ReplayError": "errors",
    "Graph": "ir",
    "Node": "ir",
    "Value": "ir",
    "declare_packages": "ir.files",
    "Args": "capture.sample",
    "FunctionTracingState": "traces.state",
    "Trace": "traces.trace",
    "TracingState": "traces.state",
    "last_trace": "traces.trace",
    "scope": "capture.scopes",
    "trace": "capture.function",
    "tracing": "capture.block",
    "Method": "runtime.module",
    "Module": "runtime.module",
    "fork": "capture.fork",
    "trace_module": "capture.module",
    "wait": "capture.fork",
    "TrieCache": "trie.cache",
    "TrieNode": "trie.cache",
    "Watch": "trie.watch.watch",
    "mark_step": "trie.lazy.queue",
    "watch": "trie.watch.watch",
    "load": "importers",
    "ScriptCall": "rpc.script_call",
    "BackendDebugInfo": "lowering.debug.info",
    "LoweredModule": "lowering.module",
    "lower": "lowering.lower",
    "CompiledFunction": "lowering.torch_compile.function",
    "inspect_compiled": "lowering.torch_compile.function",
    "symbolicate": "lowering.debug.symbolicate",
    "show": "display",
}

_SUBMODULES = ("lazy", "rpc", "testing")

__all__ = sorted([*_HOMES, *_SUBMODULES])


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"jitviz.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'jitviz' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"jitviz.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext jitviz`."""
    import_module("jitviz.views.magics").register(shell)
