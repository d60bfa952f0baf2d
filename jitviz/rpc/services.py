"""The client's half of a deployed module: what to send, and what a reply or failure means."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jitviz.capture.trace import Trace
from jitviz.errors import BackendError, FormatError, ReplayError, UsageError, handle_tag
from jitviz.ir import Stack
from jitviz.lowering.module import LoweredModule
from jitviz.lowering.symbolicate import tags_in
from jitviz.rpc.errors import RemoteReplayError
from jitviz.rpc.graphs import FlatMethod, pack_methods
from jitviz.rpc.message import Failure
from jitviz.runtime.method import GraphFunction
from jitviz.runtime.module import Module

Bound = tuple[list[Any], Callable[[Any], Any]]

_OWN_ERRORS = {error.__name__: error for error in (FormatError, ReplayError, UsageError)}


def error_of(failure: Failure) -> Exception:
    """What a worker raised, as one of our errors."""
    if failure.kind in _OWN_ERRORS:
        return _OWN_ERRORS[failure.kind](failure.text)
    for module_id, handles in tags_in(failure.text):
        cause = failure.text.replace(handle_tag(module_id, handles), "").strip()
        return BackendError(cause, handles, module_id)
    return BackendError(failure.text)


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


class LoweredService(Service):
    """The workers get no debug info. Their errors hold handles, which are looked up here."""

    kind = "lowered"

    def __init__(self, lowered: LoweredModule) -> None:
        self._lowered = lowered
        self.title, self.names = lowered._recipe.type_name, list(lowered._methods)

    def main_method(self) -> str:
        if self._lowered._recipe.main is None:
            raise UsageError(f"{self.title} has no forward: call one of {', '.join(self.names)}")
        return self._lowered._recipe.main

    def pack(self) -> bytes:
        return self._lowered._to_bytes()

    def bind(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Bound:
        call = self._lowered._method(method).bind(args, kwargs)
        return call.numpy_inputs(), call.finish

    def explain(self, method: str, failure: Failure) -> tuple[Exception, Stack | None]:
        error, info = self._lowered._explain(failure.text), self._lowered.debug_info
        if not error.handles:
            return error_of(failure), None
        if failure.kind == ReplayError.__name__:
            error = self._lowered._symbolicated(RemoteReplayError(error.args[0], error.handles))
        return error, info._places[info._leading(error.handles)].node.stack


def service_of(module: Any) -> Service:
    if isinstance(module, LoweredModule):
        return LoweredService(module)
    if isinstance(module, Trace):
        function = GraphFunction("forward", module.graph, module._surroundings)
        module = Module(module.graph.name, functions={"forward": function})
    if isinstance(module, Module):
        return GraphService(module)
    raise UsageError(
        f"deploy takes a Module, LoweredModule or Trace, not a {type(module).__name__}. "
        'Trace it first: jv.trace_module(model, {"forward": sample})'
    )
