"""The function that is inspected, and its runs: eager and compiled, from the same state."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch

from jitviz.capture.frames import outwards
from jitviz.capture.function import trace_call
from jitviz.capture.gradients import float_arrays_of
from jitviz.capture.patches import Cleanup, SharedPatch, set_attribute
from jitviz.capture.sample import Args
from jitviz.dialects import dialect_of
from jitviz.dialects.torch.compiled import ACTIVE, Hook, Place, Refused
from jitviz.dialects.torch.private import dynamo, inductor, steps
from jitviz.errors import ReplayError, UsageError
from jitviz.ir import Array, map_leaves
from jitviz.ir.timed import path_of
from jitviz.lowering.torch_compile.failures import explaining_failures
from jitviz.lowering.torch_compile.history import (
    UsesHistory,
    refusing_backward_into,
    without_history,
)
from jitviz.lowering.torch_compile.kernels import Placement
from jitviz.lowering.torch_compile.linking import Links, link
from jitviz.lowering.torch_compile.rewinding import Rewind
from jitviz.lowering.torch_compile.running import Run
from jitviz.runtime.state.objects import MAX_DEPTH, children_of, holds_data
from jitviz.runtime.value_store import ValueStore, copy_all
from jitviz.traces.trace import Trace, data_of

Outcome = list[Array | None]


def hooks() -> list[Hook]:
    return [*dynamo.hooks(), *steps.hooks(), *inductor.hooks()]


@SharedPatch
def _hooks(undo: Cleanup) -> None:
    for owner, name, replacement_for in hooks():
        set_attribute(undo, owner, name, replacement_for(getattr(owner, name)))


def _callers() -> set[Place]:
    return {(path_of(frame.f_code), frame.f_lineno or 0) for frame in outwards(sys._getframe())}


@dataclass(eq=False)
class EagerRun:
    """A traced call, whose effects are still there until `rewind` is called."""

    trace: Trace
    call: Args  # as both sides are given it
    rewind: Rewind
    leaves: dict[str, torch.Tensor] | None  # with `backward`: those whose gradients are taken
    callers: set[Place] = field(default_factory=_callers)  # the lines that asked for it

    def values(self) -> ValueStore:
        """Call it once the call is rewound."""
        store = data_of(self.trace).value_store
        for value, fingerprint in list(store.fingerprints.items()):
            if fingerprint is None:  # a weight that was written, and too large to copy
                store.remember(value, store.originals[value])
        return store

    def own_outcome(self) -> Outcome:
        return self.outcome(self.trace.result, data_of(self.trace).gradients)

    def outcome(self, result: object, gradients: Mapping[str, Any] | None) -> Outcome:
        """Copies of all that a run leaves: its result, its gradients and what it wrote."""
        taken = [(gradients or {}).get(name) for name in self.leaves or ()]
        left = [*taken, *self.rewind.written.values(), *self.rewind.replaced()]
        return [*_numbers_in(result, set()), *map(_copy_of, left)]


@dataclass(eq=False)
class Observation:
    """One call, made both ways."""

    eager: EagerRun
    run: Run

    @cached_property
    def links(self) -> Links:
        graph, leaves = self.eager.trace.graph, self.eager.leaves
        wanted = None if leaves is None else [graph.side_results[f"{n}.grad"] for n in leaves]
        return link(graph, self.run, wanted)

    @cached_property
    def placement(self) -> Placement:
        return Placement(self.eager.trace.graph, self.run, self.links)


class Subject:
    def __init__(self, fn: Callable[..., Any], backward: bool, options: Mapping[str, Any]) -> None:
        if options and dynamo.is_compiled(fn):
            raise UsageError(
                f"this is compiled already, with options of its own, so it cannot take "
                f"{', '.join(options)}. Leave them out, or pass what you gave to torch.compile."
            )
        self.fn = dynamo.uncompiled(fn)
        self.backward = backward
        self.build = dynamo.new_build()
        own = dynamo.with_own_code(fn)
        try:
            self._compiled = own if dynamo.is_compiled(fn) else torch.compile(own, **options)
        except (TypeError, RuntimeError, ValueError) as error:
            cause = str(error).partition(", known options")[0].strip()
            raise UsageError(f"torch.compile does not take these options: {cause}") from error
        self._has_gradients = torch.is_grad_enabled()
        self._is_inference = torch.is_inference_mode_enabled()
        devices = {"cpu", getattr(torch.accelerator.current_accelerator(), "type", "cpu")}
        self._autocast = {
            device: (torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
            for device in devices
            if torch.amp.is_autocast_available(device)
        }

    def __call__(self, call: Args) -> Any:
        with self._compiling():
            return self._compiled(*call.args, **call.kwargs)

    @contextmanager
    def as_inspected(self) -> Iterator[None]:
        """The settings that decide what is compiled. A view's button knows none of them."""
        with ExitStack() as settings:
            settings.enter_context(torch.inference_mode(self._is_inference))
            settings.enter_context(torch.set_grad_enabled(self._has_gradients))
            for device, (dtype, is_on) in self._autocast.items():
                if is_on or torch.is_autocast_enabled(device):
                    settings.enter_context(torch.autocast(device, dtype, is_on))
            yield

    def run_eagerly(self, call: Args, *, undoes_failure: bool = True) -> EagerRun:
        rewind = Rewind(self.fn, call.args, call.kwargs)
        if self.backward and not rewind.finds_trainable:
            args, kwargs = map_leaves((call.args, call.kwargs), _differentiable)
            call = Args(*args, **kwargs)
        try:
            with refusing_backward_into(() if self.backward else rewind.computed.values()):
                trace = trace_call(
                    self.fn, self._for_trial(call), backward=self.backward, prepare=rewind.follow
                )
        except BaseException as error:
            if undoes_failure or isinstance(error, UsesHistory):
                rewind()
            raise
        _keep_late_aliases(data_of(trace).value_store, rewind)
        return EagerRun(trace, call, rewind, _leaves_of(trace) if self.backward else None)

    def _for_trial(self, call: Args) -> Args:
        """With `backward`, the gradients are taken at the arguments, and go no further."""
        return call if self.backward else without_history(call)

    def run_compiled(
        self, eager: EagerRun, run: Run, *, may_compile: bool = True, is_trial: bool = True
    ) -> tuple[Any, dict[str, Any] | None]:
        """Returns the result, and with `backward` the gradients."""
        call, outer = self._for_trial(eager.call) if is_trial else eager.call, ACTIVE.listener
        try:
            ACTIVE.listener, self.build.may_compile = run, may_compile
            run.breaks = self.build.breaks
            # A device's backward pass would run on a thread of its own, which nobody hears.
            with (
                explaining_failures(self.build),
                self._compiling(),
                inductor.without_graph_caches(),
                torch.autograd.set_multithreading_enabled(False),
                torch.set_grad_enabled(self.backward or torch.is_grad_enabled()),
            ):
                with run.logging_eager_ops():
                    result = self._compiled(*call.args, **call.kwargs)
                return result, None if eager.leaves is None else _gradients(result, eager.leaves)
        except Refused:
            raise ReplayError(
                "torch.compile needs other graphs for this sample than those that were inspected. "
                "Inspect it on this sample. With dynamic=True a graph takes other sizes, but a "
                "size of 1 stays 1, and sizes that were equal must stay equal."
            ) from None
        finally:
            ACTIVE.listener, self.build.may_compile = outer, True

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        cleanup = Cleanup()
        try:
            _hooks.use(cleanup)
            with dynamo.compiling_into(self.build):
                yield
        finally:
            cleanup.close()


def _keep_late_aliases(store: ValueStore, rewind: Rewind) -> None:
    """A tensor that was first read after a write to its memory has numbers that are put back."""
    held = (value for value, mark in store.fingerprints.items() if mark is not None)
    late = {value: store.originals[value] for value in held if value.buffer in rewind.written}
    store.originals |= copy_all(late)
    for value in late:
        del store.fingerprints[value]


def _copy_of(item: Any) -> Array | None:
    dialect = dialect_of(item)
    return dialect.copy(item) if dialect else None


def _numbers_in(obj: Any, seen: set[int], depth: int = 0) -> Iterator[Array]:
    """Copies of its arrays, and Python's own numbers, as `item` and `tolist` give them."""
    if type(obj) in (bool, int, float, complex):
        if type(obj) is not int or obj.bit_length() < 64:
            yield np.array(obj)
    elif dialect := dialect_of(obj):
        yield dialect.copy(obj)
    elif type(obj) in (list, tuple) and obj and {float, int, bool}.issuperset(map(type, obj)):
        yield np.array(obj, float)
    elif id(obj) not in seen and depth < MAX_DEPTH and holds_data(type(obj)):
        seen.add(id(obj))
        for child in (children_of(obj) or {}).values():
            yield from _numbers_in(child, seen, depth + 1)


def _differentiable(item: object) -> object:
    is_float = isinstance(item, torch.Tensor) and item.is_floating_point()
    return item.detach().requires_grad_() if is_float else item  # type: ignore[attr-defined]


def _leaves_of(trace: Trace) -> dict[str, torch.Tensor]:
    """The weights and inputs that ask for gradients, by the names that the trace gives those."""
    graph = trace.graph
    originals = data_of(trace).value_store.originals
    arrays = [(node, originals.get(node.outputs[0])) for node in graph.inputs]
    arrays += [(node, graph.arrays.get(node.id)) for node in graph.parameters]
    named: dict[str, Any] = {node.label or f"node {node.id}": array for node, array in arrays}
    found = {name: array for name, array in named.items() if getattr(array, "requires_grad", False)}
    if not found:
        raise UsageError("backward=True found no weight or input that requires gradients")
    return {name: array for name, array in found.items() if name in (trace.gradients or ())}


def _gradients(result: object, leaves: dict[str, torch.Tensor]) -> dict[str, Any]:
    """As a trace takes them: of the sum of the results, and without touching any `.grad`."""
    outputs = [output for output in float_arrays_of(result) if output.requires_grad]
    seeds = [torch.ones_like(output) for output in outputs]
    found = torch.autograd.grad(outputs, list(leaves.values()), seeds, materialize_grads=True)
    return dict(zip(leaves, found, strict=True))
