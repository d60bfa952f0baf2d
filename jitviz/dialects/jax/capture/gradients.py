"""`backward=True` for JAX: JAX's own rule for each recorded primitive."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr
from jax.interpreters.partial_eval import dce_jaxpr

from jitviz.capture.interface import Gradients
from jitviz.capture.recorder import Recorder
from jitviz.dialects.jax import arrays
from jitviz.dialects.jax.capture.calls import Call, Place
from jitviz.dialects.jax.capture.emitter import (
    Application,
    Atom,
    Context,
    Emitter,
    Host,
    Outside,
    staged,
)
from jitviz.dialects.jax.capture.values import Values
from jitviz.errors import UsageError
from jitviz.ir import Array, Kind, Node, Value
from jitviz.runtime.interpreter import Arrays, Hooks


def _is_inexact(value: Value) -> bool:
    return "float" in value.type.dtype or "complex" in value.type.dtype


class JaxGradients(Gradients):
    def __init__(self, recorder: Recorder, values: Values, emitter: Emitter) -> None:
        self._recorder, self._values, self._emitter = recorder, values, emitter
        self._tape = emitter.tape = []
        self._replayed_ops = arrays.THREAD.replayed_ops
        self._sums: dict[Value, Value] = {}  # the gradient of each value so far

    def record(self, outputs: list[Array], older: object) -> dict[str, Array]:
        if arrays.THREAD.replayed_ops != self._replayed_ops:
            raise UsageError(
                "backward=True cannot differentiate the replay of a JAX trace, which has lost any "
                "custom derivative rules. Trace the function itself."
            )
        recorder = self._recorder
        ends = [recorder.value_of(array) for array in outputs]
        self._emitter.tape, first = None, len(recorder.graph)
        with arrays.unseen():
            leaves = self._leaves()
            active = self._active(set(leaves))
            if not active.intersection(ends):
                raise UsageError(
                    "backward=True found nothing to differentiate: the result follows from no "
                    "floating-point JAX array among the inputs and weights."
                )
            for end in ends:
                self._add(end, self._filled(end, 1), self._place(end))
            for call, results in reversed(self._tape):
                self._pull_back(call, results, active)
            found = [self._sums.get(leaf) or self._filled(leaf, 0) for leaf in leaves]
            computed = self._evaluate(found, first)
        gradients = {}
        for leaf, value in zip(leaves, found, strict=True):
            self._values.bind(computed[value], value)
            gradients[recorder.graph.peek(leaf.node).label or f"node {leaf.node}"] = computed[value]
        return gradients

    def _leaves(self) -> list[Value]:
        """The inputs and weights whose whole gradient can be had."""
        recorder, leaves = self._recorder, []
        hidden = set(map(self._values.known, self._emitter.hidden))
        first: dict[int, Value] = {}
        for value, array in recorder.value_store.originals.items():
            label = recorder.graph.peek(value.node).label or f"node {value.node}"
            if not _is_inexact(value) or first.setdefault(id(array), value) is not value:
                continue
            if value.type.library != "jax":
                recorder.notice(f"{label} has no gradient, since it is no JAX array.")
            elif value in hidden:
                recorder.notice(
                    f"{label} has no gradient, since a jitted function in a loop, a branch or a "
                    "custom derivative closes over it."
                )
            else:
                leaves.append(value)
        return leaves

    def _active(self, active: set[Value]) -> set[Value]:
        for call, results in self._tape:
            if not active.isdisjoint(map(self._known, call.operands)):
                active.update(item for item in results if type(item) is Value and _is_inexact(item))
        if not active.isdisjoint(map(self._values.known, self._emitter.hidden)):
            raise UsageError(
                "backward=True cannot follow an array that a jitted function closes over inside a "
                "loop, a branch or a custom derivative. Pass it to that function as an argument."
            )
        return active

    def _known(self, atom: Atom) -> Value | None:
        if isinstance(atom, Outside):
            return self._values.known(atom.array)
        return atom if type(atom) is Value else None

    def _pull_back(self, call: Application, results: list[Atom], active: set[Value]) -> None:
        operands = [self._known(atom) for atom in call.operands]
        wanted = [at for at, value in enumerate(operands) if value in active]
        live = [at for at, item in enumerate(results) if type(item) is Value and item in self._sums]
        if not wanted or not live:
            return
        last = results[live[-1]]
        assert type(last) is Value
        place = self._place(last)
        given = [at for at, atom in enumerate(call.operands) if not isinstance(atom, Host)]
        atoms = [*(call.operands[at] for at in given), *(self._sums[results[at]] for at in live)]  # type: ignore[index]
        avals = [*(call.in_avals[at] for at in given), *(call.out_avals[at] for at in live)]
        try:
            jaxpr = staged(_rule(call, given, wanted, live), avals)
        except (NotImplementedError, ValueError) as error:
            raise UsageError(
                f"backward=True cannot differentiate jax.{call.primitive.name}: {error}\n"
                f"{place.stack or ''}".rstrip()
            ) from error
        node = self._recorder.graph.peek(last.node)
        self._emitter.repeated = None if node.subgraphs else node
        for at, part in zip(wanted, self._emit(jaxpr, atoms, place), strict=True):
            self._add(operands[at], part, place)  # type: ignore[arg-type]

    def _place(self, value: Value) -> Place:
        node = self._recorder.graph.peek(value.node)
        forward = node.id if node.kind is Kind.OP else None
        return Place(Call(node.scope, path=node.scope.path), node.stack, 1, forward)

    def _emit(self, closed: ClosedJaxpr, operands: Sequence[Atom], place: Place) -> list[Value]:
        jaxpr, _ = dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=True)
        context = Context(self._values, place.stack, is_backward=True, fixed=place)
        atoms = self._emitter.jaxpr(ClosedJaxpr(jaxpr, closed.consts), operands, context)
        return [self._emitter.value_of(atom, self._values, place) for atom in atoms]

    def _filled(self, like: Value, number: int) -> Value:
        kind = like.type
        scalar = jnp.dtype(kind.dtype).type(number)
        kwargs = {"shape": kind.shape, "broadcast_dimensions": (), "sharding": None}
        call = ("jax.broadcast_in_dim", (scalar,), kwargs)
        return self._values.add(call, [kind._replace(weak=False)], self._place(like))[1][0]

    def _add(self, value: Value, part: Value, place: Place) -> None:
        if value in self._sums:
            call = ("jax.add_any", (self._sums[value], part), dict[str, Any]())
            part = self._values.add(call, [part.type], place)[1][0]
        self._sums[value] = part

    def _evaluate(self, wanted: list[Value], first: int) -> Arrays:
        recorder, observer = self._recorder, self._recorder.observer

        def see(node: Node, found: Arrays) -> None:
            if observer and node.id >= first and node.kind is Kind.OP:
                observer.see(node, [found[value] for value in node.outputs])

        new = range(first, len(recorder.graph)) if observer else ()
        return recorder.value_store.start(wanted, Hooks(after=see), writers=new).finish()


def _rule(
    call: Application, given: list[int], wanted: list[int], live: list[int]
) -> Callable[..., Any]:
    """From the `given` operands and the `live` outputs' gradients, to those of the `wanted`."""
    primitive = call.primitive

    def pull_back(*args: Any) -> Any:
        operands = {
            at: item.data for at, item in enumerate(call.operands) if isinstance(item, Host)
        }
        operands.update(zip(given, args, strict=False))

        def run(*chosen: Any) -> list[Any]:
            merged = operands | dict(zip(wanted, chosen, strict=True))
            params = primitive.get_bind_params(call.params)
            found = primitive.bind(*(merged[at] for at in sorted(merged)), **params)
            return [found[at] for at in live] if primitive.multiple_results else [found]

        return jax.vjp(run, *(operands[at] for at in wanted))[1]([*args[len(given) :]])

    return pull_back
