"""The one calling convention: from a Python call to a graph's arrays, and back to its result.

A replay, a lowered module and a remote method differ only in what runs between the two.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from inspect import Signature
from typing import Any

from jitviz.dialects import dialect_named
from jitviz.errors import RETRACE, ReplayError, UsageError
from jitviz.ir import Array, Graph, Kind, Node, Value
from jitviz.ir.passes import last_writers
from jitviz.runtime.inputs import check_aliasing, check_array, has_symbolic_inputs
from jitviz.runtime.interpreter import Arrays, refusal
from jitviz.runtime.state.captured import CapturedState, Visit
from jitviz.runtime.state.objects import is_module
from jitviz.runtime.state.trees import Binding

# Gives the array of an input that a call has left out.
Fallback = Callable[[Node], Array]


class CallError(ReplayError, UsageError, TypeError):
    """The arguments do not fit the signature."""


class CallingConvention:
    """Checks calls against what `graph` was traced with.

    A call gathers the weights from `state` as it is just then. If the weights are `frozen`, in a
    back end or on a worker, it gathers only the inputs. `addressed` are the buffers that ops
    address directly, so that an array's place in its storage matters.
    """

    _MISSING_WEIGHT = ("is not at hand", "Save the trace with weights=True to replay it.")

    def __init__(
        self,
        graph: Graph,
        state: CapturedState | None = None,
        fallback: Fallback | None = None,
        *,
        frozen: bool = False,
        addressed: Collection[Value] = (),
    ) -> None:
        self.graph = graph
        self.state = state = state or CapturedState()
        self.fallback = fallback
        self._addressed = addressed
        self._frozen = state.revisit().arrays() if frozen else None
        holders = [] if frozen else state.holders
        self._modules = {id(holder.obj) for holder in holders if is_module(holder.obj)}
        self._leaves = graph.inputs if frozen else [*graph.inputs, *graph.parameters]
        self.inputs = [node.outputs[0] for node in graph.inputs]
        buffers = last_writers(graph)
        # The caller's arrays that a call changes.
        self.written = [v for node in self._leaves for v in node.outputs if v.buffer in buffers]
        self.is_exported = has_symbolic_inputs(graph)  # by torch.export, with dynamic axes

    def bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> "BoundCall":
        """Raises `ReplayError` unless the graph holds for this call."""
        binding = self.match(args, kwargs)
        self.state.check_arguments(binding.arrays)
        visit = self.state.revisit(binding.substitutes) if self._frozen is None else None
        named = visit.arrays() if visit else self._frozen or {}
        for value, array in binding.arrays.items():
            if named.get(value, array) is not array:
                raise ReplayError(
                    f"argument {self.graph.nodes[value.node].label} was, when traced, also "
                    f"{self.state.slots[value].label}, and is not now. {RETRACE}"
                )
        arrays = (named if visit else {}) | binding.arrays
        for node in self._leaves:
            value = node.outputs[0]
            if value not in arrays:
                arrays[value] = self._default(node, arrays)
            self._check(node, arrays[value])
        if len(binding.arrays) > 1 or self.written:
            check_aliasing(self.graph, arrays, writes=bool(self.written))
        return BoundCall(self, binding, visit, arrays, [arrays[value] for value in self.inputs])

    def match(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Binding:
        """Take the arguments apart as the traced ones were. Their arrays are not yet checked."""
        graph, binding = self.graph, Binding(self._modules)
        callee = f"the trace of {graph.name}"
        given = named_arguments(graph.signature.bind_partial, args, kwargs, callee, graph.arguments)
        for name, parameter in graph.signature.parameters.items():
            argument = given.get(name, parameter.default)
            if name not in graph.arguments:
                if not _is_default(argument, parameter.default):
                    raise ReplayError(f"argument {name} was not given when traced. {RETRACE}")
            elif argument is not Signature.empty:
                binding.match(graph.arguments[name], argument, name)
            elif self.fallback is None:
                raise CallError(f"missing argument {name}, which was given when traced")
        return binding

    def result(self, binding: Binding, arrays: Arrays) -> Any:
        return None if self.graph.result is None else binding.build(self.graph.result, arrays)

    def _check(self, node: Node, array: Array) -> None:
        offsets_matter = node.outputs[0].buffer in self._addressed
        check_array(self.graph, node, array, offsets_matter=offsets_matter)

    def _default(self, node: Node, arrays: Arrays) -> Array:
        """The array of an input or weight that neither the arguments nor the state hold."""
        layout = self.graph.layouts.get(node.id)
        if layout and layout.repeats is not None:
            return arrays[self.graph.nodes[layout.repeats].outputs[0]]
        if node.kind is Kind.INPUT:
            if self.fallback is None:
                raise ReplayError(f"input {node.label} is not an argument")
            return self.fallback(node)
        if node.id not in self.graph.arrays:
            fate, mend = self._MISSING_WEIGHT
            raise refusal(node, f"the weight {node.label or node.id} {fate}", mend)
        return self.graph.arrays[node.id]


@dataclass(eq=False)
class BoundCall:
    """A checked call. `arrays` are those of its inputs, and of its weights unless frozen."""

    convention: CallingConvention
    binding: Binding
    visit: Visit | None
    arrays: Arrays
    inputs: list[Array]  # as they were given, since a run drops what it no longer needs

    def finish(self) -> Any:
        """Once a run has filled `arrays`: change the caller's objects, and build the result."""
        for branch in self.convention.graph.updates:
            if branch.index in self.binding.containers:
                self.binding.update(branch, self.arrays)
        result = self.convention.result(self.binding, self.arrays)
        if self.visit:
            self.convention.state.store(self.visit, self.binding, self.arrays)
        if self.convention.is_exported:
            from jitviz.lite.sizes import warn_if_unexamined  # a first trace need not load `lite`

            nodes = self.convention.graph.inputs
            shapes = [(node.label, node.outputs[0].type.shape) for node in nodes]
            warn_if_unexamined(shapes, self.inputs)
        return result

    def finish_with(self, outputs: Arrays) -> Any:
        """After a run on copies, whose `outputs` include the written inputs' new contents."""
        originals = {}
        for value in self.convention.written:
            if value in outputs:
                dialect_named(value.type.library).assign(self.arrays[value], outputs[value])
                originals[id(outputs[value])] = self.arrays[value]
        self.arrays |= {value: originals.get(id(array), array) for value, array in outputs.items()}
        return self.finish()


def named_arguments(
    bind: Callable[..., Any],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    callee: str,
    names: Iterable[str],
) -> dict[str, Any]:
    """Apply a signature's `bind` or `bind_partial`. An error says that `callee` takes `names`."""
    try:
        return bind(*args, **kwargs).arguments
    except TypeError as error:
        raise CallError(f"{error}: {callee} takes {', '.join(names) or 'no arguments'}") from None


def _is_default(given: object, default: object) -> bool:
    return given is default or (type(given) is type(default) and (given == default) is True)
