"""A traced module on a worker. Only arrays travel: the client takes apart and rebuilds the rest.

So a worker needs neither the user's code nor the classes of the arguments and results.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from inspect import Parameter, Signature
from typing import Any

from jitviz import container
from jitviz.dialects import dialect_named
from jitviz.errors import ReplayError
from jitviz.ir import Graph, Value
from jitviz.ir.tree import Branch, BranchKind, tree_values
from jitviz.rpc.script_call import ScriptCall
from jitviz.runtime.executor import Executor
from jitviz.runtime.inputs import bind_arguments, check_aliasing, check_array
from jitviz.runtime.interpreter import refusal
from jitviz.runtime.method import Method
from jitviz.runtime.surroundings import Surroundings
from jitviz.storage import COMPRESSED, Packer, Unpacker

_FORMAT = container.Format("methods", 1, "deployed module")


class FlatMethod:
    """The client's half of one method."""

    def __init__(self, method: Method) -> None:
        graph = self.graph = method.graph
        self._written = method.get_executor().interpreter.written
        self._surroundings = method.function._surroundings or Surroundings()
        self._inputs = [node.outputs[0] for node in graph.inputs]
        self._changed = [value for value in self._inputs if value.buffer in self._written]
        returned = [v for tree in (graph.result, *graph.updates) for _, v in tree_values(tree)]
        self._outputs = list(dict.fromkeys([*returned, *self._changed]))
        self._state = self._changed_state()

    def flat_graph(self) -> Graph:
        """The graph from arrays to arrays, with the weights as they are now."""
        graph = self.graph
        live = self._surroundings.revisit().arrays()
        weights = {value.node: live[value] for value in live if value.node in graph.arrays}
        names = [f"_{value.node}" for value in self._inputs]
        return replace(
            graph,
            arrays=dict(graph.arrays) | weights,
            signature=Signature([Parameter(name, Parameter.POSITIONAL_ONLY) for name in names]),
            arguments=dict(zip(names, self._inputs, strict=True)),
            result=Branch(0, BranchKind.LIST, list, dict(enumerate(self._outputs))),
            updates=[],
            side_results={},
        )

    def bind(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[list[Any], Callable[[list[Any]], Any]]:
        """The arrays to send, and what turns the reply's into the result."""
        graph = self.graph
        if self._state is not None:
            raise refusal(
                graph.nodes[self._state[1].node],
                f"{graph.name} changes {self._state[0]}, so each worker's copy would drift apart",
                "Call model.eval() before tracing, or pass changing state in and return it.",
            )
        binding = bind_arguments(graph, args, kwargs)
        for value in self._inputs:
            if value not in binding.arrays:
                raise ReplayError(f"input {graph.nodes[value.node].label} is not an argument")
            check_array(graph, graph.nodes[value.node], binding.arrays[value])
        check_aliasing(graph, binding.arrays, writes=bool(self._changed))

        def finish(outputs: list[Any]) -> Any:
            arrays = dict(zip(self._outputs, outputs, strict=True))
            for value in self._changed:
                copy, own = arrays[value], binding.arrays[value]
                dialect_named(value.type.library).assign(own, copy)
                arrays = {key: own if item is copy else item for key, item in arrays.items()}
            for branch in graph.updates:
                if branch.index in binding.containers:
                    binding.update(branch, arrays)
            return None if graph.result is None else binding.build(graph.result, arrays)

        return [binding.arrays[value] for value in self._inputs], finish

    def _changed_state(self) -> tuple[str, Value] | None:
        """The name and new value of a weight that a call writes or rebinds."""
        graph = self.graph
        weights = {node.outputs[0].buffer: node for node in graph.parameters}
        for node in graph.nodes:
            for value in node.writes:
                if value.buffer in weights and node.outputs:
                    return weights[value.buffer].label or "a weight", node.outputs[0]
        read = {slot.label for slot in self._surroundings.slots.values()}
        for slot, tree in self._surroundings.stores:
            for label, value in tree_values(tree, slot.label):
                if label in read:
                    return label, value
        return None


def pack_methods(methods: Mapping[str, FlatMethod]) -> bytes:
    packer = Packer()
    indices = {name: packer.graph(method.flat_graph()) for name, method in methods.items()}
    return container.pack(_FORMAT, packer.parts(indices), COMPRESSED)


def load_methods(data: bytes) -> dict[str, Callable[[ScriptCall], Any]]:
    unpacker = Unpacker(container.unpack(data, _FORMAT))
    graphs = {name: unpacker.graph(at) for name, at in unpacker.content(dict[str, int]).items()}
    for graph in graphs.values():
        graph.arrays = dict(graph.arrays)  # built now, and not by several threads at once
    return {name: partial(_run, Executor(graph)) for name, graph in graphs.items()}


def _run(executor: Executor, call: ScriptCall) -> Any:
    if call.is_async_execution:
        return executor.run_async(call.stack, {}).result()
    return executor(*call.stack)
