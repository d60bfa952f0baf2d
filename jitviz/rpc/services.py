"""The client's half of a deployed module: what to send, and what a reply or failure means."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jitviz.capture.trace import Trace
from jitviz.errors import BackendError, FormatError, ReplayError, UsageError
from jitviz.ir import Stack
from jitviz.rpc.errors import RemoteReplayError
from jitviz.rpc.graphs import FlatMethod, pack_methods
from jitviz.rpc.message import Failure
from jitviz.runtime.method import GraphFunction
from jitviz.runtime.module import Module

Bound = tuple[list[Any], Callable[[Any], Any]]

_OWN_ERRORS = {error.__name__: error for error in (FormatError, ReplayError, UsageError)}


def error_of(failure: Failure) -> Exception:
    """What a worker raised, as one of our errors."""
    return _OWN_ERRORS.get(failure.kind, BackendError)(failure.text)


class Service(ABC):
    kind: str  # which of the worker's loaders reads `pack`
    keeps_strides = False  # whether the worker checks them
    title: str
    names: list[str]

    @abstractmethod
    def main_method(self) -> str: ...

    @abstractmethod
    def pack(self) -> bytes: ...

    @abstractmethod
    def bind(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Bound:
        """Check a call. Returns the stack to send, and what makes the result of the reply."""

    @abstractmethod
    def explain(self, method: str, failure: Failure) -> tuple[Exception, Stack | None]:
        """The error to raise here, and the line that it blames."""


class GraphService(Service):
    kind = "graphs"
    keeps_strides = True

    def __init__(self, module: Module) -> None:
        self._module = module
        self._methods = {name: FlatMethod(method) for name, method in module.named_methods()}
        self.title, self.names = module._type_name, list(self._methods)

    def main_method(self) -> str:
        return self._module._main_method()

    def pack(self) -> bytes:
        return pack_methods(self._methods)

    def bind(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Bound:
        return self._methods[method].bind(args, kwargs)

    def explain(self, method: str, failure: Failure) -> tuple[Exception, Stack | None]:
        if failure.node is None:
            return error_of(failure), None
        node = self._methods[method].graph.node(failure.node)
        place = ".".join(filter(None, [self.title, method, node.scope.path]))
        return RemoteReplayError(f"in {place}: {failure.text}", (node.id,)), node.stack


def service_of(module: Any) -> Service:
    if isinstance(module, Trace):
        function = GraphFunction("forward", module.graph, module._surroundings)
        module = Module(module.graph.name, functions={"forward": function})
    if isinstance(module, Module):
        return GraphService(module)
    raise UsageError(
        f"deploy takes a Module, LoweredModule or Trace, not a {type(module).__name__}. "
        'Trace it first: jv.trace_module(model, {"forward": sample})'
    )
