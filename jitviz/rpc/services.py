"""The client's half of a deployed module: what to send, and what a reply or failure means."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from inspect import Parameter, Signature

from jitviz import container
from jitviz.errors import BackendError, FormatError, GuardError, ReplayError, UsageError, explained
from jitviz.ir import Array, Graph, Stack, Value
from jitviz.ir.tree import Branch, BranchKind, tree_values
from jitviz.lite import manifest
from jitviz.lowering.backends import exporter_of
from jitviz.lowering.core.lowering import Lowering
from jitviz.lowering.module import LoweredModule, lowering_of
from jitviz.rpc.errors import RemoteReplayError
from jitviz.rpc.message import DEPLOYED_GRAPHS, Failure
from jitviz.runtime.calling import CallingConvention
from jitviz.runtime.interpreter import refusal
from jitviz.runtime.module import GraphFunction, Method, Module, main_method_of, parts_of
from jitviz.storage import COMPRESSED, Packer
from jitviz.traces.trace import Trace, data_of

# The stack to send, and what makes the result of the reply.
Bound = tuple[list[Array], Callable[[list[Array]], object]]

_OWN_ERRORS = {error.__name__: error for error in (FormatError, ReplayError, UsageError)}


def error_of(failure: Failure, module_id: str = "") -> Exception:
    """What a worker raised, as one of our errors."""
    if failure.kind in _OWN_ERRORS:
        return _OWN_ERRORS[failure.kind](failure.text)
    kind = GuardError if failure.kind == GuardError.__name__ else BackendError
    return kind(failure.text, failure.handles, module_id)


class _FlatMethod:
    """A method of which only arrays travel: the client takes apart and rebuilds the rest.

    So a worker needs neither the user's code nor the classes of the arguments and results.
    """

    def __init__(self, method: Method) -> None:
        graph = self.graph = method.graph
        method.get_executor()  # raises here, and not on a worker, if the graph cannot run
        self._convention = CallingConvention(graph, method.function.captured_state, frozen=True)
        self._outputs = list(dict.fromkeys([*graph.returned, *self._convention.written]))
        self._change = self._changed_state()

    def flat_graph(self) -> Graph:
        """The graph from arrays to arrays, with the weights as they are now."""
        graph, live = self.graph, self._convention.state.revisit().arrays()
        weights = {value.node: live[value] for value in live if value.node in graph.arrays}
        inputs = {f"_{value.node}": value for value in self._convention.inputs}
        return replace(
            graph,
            arrays=dict(graph.arrays) | weights,
            signature=Signature([Parameter(name, Parameter.POSITIONAL_ONLY) for name in inputs]),
            arguments=dict(inputs),
            result=Branch(0, BranchKind.LIST, list, dict(enumerate(self._outputs))),
            updates=[],
            side_results={},
        )

    def bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Bound:
        if self._change:
            label, changed = self._change
            raise refusal(
                self.graph.nodes[changed.node],
                f"{self.graph.name} changes {label}, so each worker's copy would drift apart",
                "Call model.eval() before tracing, or pass changing state in and return it.",
            )
        call = self._convention.bind(args, kwargs)

        def finish(outputs: list[Array]) -> object:
            return call.finish_with(dict(zip(self._outputs, outputs, strict=True)))

        return [call.arrays[value] for value in self._convention.inputs], finish

    def _changed_state(self) -> tuple[str, Value] | None:
        """The name and new value of a weight that a call writes or rebinds."""
        graph, state = self.graph, self._convention.state
        weights = {node.outputs[0].buffer: node for node in graph.parameters}
        for node in graph.nodes:
            for value in node.writes:
                if value.buffer in weights and node.outputs:
                    return weights[value.buffer].label or "a weight", node.outputs[0]
        read = {slot.label for slot in state.slots.values()}
        for slot, tree in state.stores:
            for label, value in tree_values(tree, slot.label):
                if label in read:
                    return label, value
        return None


class GraphService:
    kind = "graphs"  # which of the worker's loaders reads `pack`
    keeps_strides = True  # since the worker checks them

    def __init__(self, module: Module) -> None:
        self._module = module
        self._methods = {name: _FlatMethod(method) for name, method in module.named_methods()}
        self.title, self.names = parts_of(module).type_name, list(self._methods)

    def main_method(self) -> str:
        return main_method_of(self._module)

    def pack(self) -> bytes:
        packer = Packer()
        indices = {name: packer.graph(flat.flat_graph()) for name, flat in self._methods.items()}
        return container.pack(DEPLOYED_GRAPHS, packer.parts(indices), COMPRESSED)

    def bind(self, method: str, args: Sequence[object], kwargs: Mapping[str, object]) -> Bound:
        return self._methods[method].bind(args, kwargs)

    def explain(self, method: str, failure: Failure) -> tuple[Exception, Stack | None]:
        """The error to raise here, and the line that it blames."""
        if failure.node is None:
            return error_of(failure), None
        node = self._methods[method].graph.node(failure.node)
        place = ".".join(filter(None, [self.title, method, node.scope.path]))
        return RemoteReplayError(f"in {place}: {failure.text}", (node.id,)), node.stack


class LoweredService:
    """The workers get no debug info. Their errors hold handles, which are looked up here."""

    kind = "lowered"
    keeps_strides = False

    def __init__(self, lowering: Lowering) -> None:
        self._lowering = lowering
        self.title, self.names = lowering.type_name, list(lowering.methods)

    def main_method(self) -> str:
        if self._lowering.main is None:
            raise UsageError(f"{self.title} has no forward: call one of {', '.join(self.names)}")
        return self._lowering.main

    def pack(self) -> bytes:
        exporter = exporter_of(self._lowering, "run on the lite runtime")
        return container.pack(manifest.FORMAT, exporter.module_parts(self._lowering))

    def bind(self, method: str, args: Sequence[object], kwargs: Mapping[str, object]) -> Bound:
        return self._lowering.methods[method].source.bind(args, kwargs)

    def explain(self, method: str, failure: Failure) -> tuple[Exception, Stack | None]:
        table, handles = self._lowering.table, failure.handles
        if not handles:
            return error_of(failure), None
        kind = RemoteReplayError if failure.kind == GuardError.__name__ else BackendError
        error = explained(kind(failure.text, handles), table.module_id, table.explanation(handles))
        return error, table.leading_node(handles).stack


Service = GraphService | LoweredService


def service_of(module: object) -> Service:
    if isinstance(module, LoweredModule):
        return LoweredService(lowering_of(module))
    if isinstance(module, Trace):
        data_of(module).require_unpatched("deployed")
        function = GraphFunction("forward", module.graph, data_of(module).captured_state)
        module = Module(module.graph.name, functions={"forward": function})
    if isinstance(module, Module):
        return GraphService(module)
    raise UsageError(
        f"deploy takes a Module, LoweredModule or Trace, not a {type(module).__name__}. "
        'Trace it first: jv.trace_module(model, {"forward": sample})'
    )
