"""JAX's part in a trace."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, find_top_trace, set_current_trace

from jitviz.capture.frames import outwards
from jitviz.capture.interface import Gradients, Labelled, LibraryCapture, Settings
from jitviz.capture.patches import discard
from jitviz.capture.recorder import Recorder
from jitviz.capture.stand_ins import StandIn
from jitviz.dialects import dialect_of, plain
from jitviz.dialects.jax import names, private
from jitviz.dialects.jax.arrays import duplicate, unseen
from jitviz.dialects.jax.capture import hooks, key_order
from jitviz.dialects.jax.capture.calls import Place
from jitviz.dialects.jax.capture.emitter import (
    Application,
    Atom,
    Context,
    Emitter,
    Outside,
    atom_of,
)
from jitviz.dialects.jax.capture.gradients import JaxGradients
from jitviz.dialects.jax.capture.holdings import held_by, is_traceable
from jitviz.dialects.jax.capture.interceptor import Interceptor
from jitviz.dialects.jax.capture.steps import is_backward
from jitviz.dialects.jax.capture.values import Values
from jitviz.dialects.jax.dialect import DIALECT
from jitviz.errors import ReplayError
from jitviz.ir import Array, Kind, Node, Value
from jitviz.ir.tree import Branch, Leaf, Tree
from jitviz.runtime.interpreter import Arrays, Evaluate, Hooks, Interpreter, Step

# Code that is traced under another value of one of these runs other ops.
_SETTINGS = (
    *("jax_enable_x64", "jax_default_matmul_precision"),
    *("jax_default_prng_impl", "jax_threefry_partitionable"),
)
# JAX caches their functions' jaxprs, with what those close over, and passes that as operands.
_CACHING = names.FLOWS | {"remat2", "checkpoint"}
_UNSEEN = (
    "Some JAX arrays met code that the trace could not see, such as a function that was "
    "compiled ahead of time, shard_map outside jit, or another thread. Its results are constants "
    "here, and the trace replays only on the same inputs."
)
_TRANSFORMED = (
    "this code ran under a JAX transformation such as jit, whose ops were not recorded. "
    "Trace the transformed function from outside"
)


class JaxCapture(LibraryCapture):
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._values = Values(recorder)
        self._emitter = Emitter(self._values.owners, has_root=False)
        self._outer = [frame.f_code for frame in outwards(recorder.locator.root)]
        self._is_used = False
        self._function: object = None
        self.trace = Interceptor(self, find_top_trace(()))

    def start(self) -> None:
        cleanup = self._recorder.cleanup
        hooks.patch.use(cleanup)
        for listeners in (hooks.THREAD.listeners, hooks.LISTENERS):
            cleanup.callback(discard, listeners, self)
            listeners.append(self)
        cleanup.callback(self._leave)
        set_current_trace(self.trace).__enter__()

    def _leave(self) -> None:
        """Tasks may end their traces in any order."""
        self.trace.recording = None
        current = find_top_trace(())
        while isinstance(current, Interceptor) and current.recording is None:
            current = current.stands_for
        set_current_trace(current).__enter__()

    def sees(self) -> bool:
        owner = self._recorder.owner
        return self._recorder.recording and not (owner and owner.is_elsewhere())

    def needs_rules(self) -> bool:
        return self._emitter.tape is not None

    # What the session asks

    def see_callable(self, function: object) -> Labelled:
        self._emitter.levels.has_root = True
        self._function = function
        return list(_held_by(function))

    def enter(self, array: Array, kind: Kind, label: str | None) -> tuple[Value, Array]:
        self._is_used = True
        return self._values.enter(array, kind, label), array

    def known(self, array: Array) -> Value | None:
        return self._values.known(array)

    def bind(self, array: Array, value: Value) -> Array:
        self._values.bind(array, value)
        return array

    def value_of(self, array: Array) -> Value:
        return self.known(array) or self._values.outside(array, self._here(), is_baked=False)

    def name(self, array: Array, label: str) -> None:
        self._values.name(array, label)

    def named_scope(self, name: str) -> AbstractContextManager[object]:
        return jax.named_scope(name)

    def paused(self) -> AbstractContextManager[object]:
        return unseen()

    def gradients(self, settings: ExitStack) -> Gradients:
        return JaxGradients(self._recorder, self._values, self._emitter)

    def settings(self, weights: Labelled, *, modules: bool, optimisers: bool) -> Settings:
        return [(name, partial(getattr, jax.config, name)) for name in _SETTINGS if self._is_used]

    def settle(self) -> None:
        self._recorder.graph.is_revised |= self._values.calls.has_renamed
        if self._values.met_unseen_code:  # it may have read any weight
            self._recorder.baked.update(self._values.names)

    def conclude(self, inputs: Mapping[Value, Array], unplaced: Sequence[Value]) -> None:
        recorder, graph = self._recorder, self._recorder.graph
        if self._is_used:
            graph.arguments = key_order.loosened(self._function, graph.arguments)
            self._check_result()
        if self._values.met_unseen_code:
            recorder.notice(_UNSEEN)
            for value, array in inputs.items():
                recorder.escape("jax.unseen_code", value, self._held(value, array))

    def _check_result(self) -> None:
        """A replay updates an object around the call, and hands any other back as it is."""
        recorder, graph = self._recorder, self._recorder.graph
        around = {id(part) for part, _ in recorder.parts()}
        for whole in _opaque_in([graph.result, *graph.updates]):
            held = () if id(whole) in around else filter(is_traceable, held_by(whole))
            if any(map(self._follows_inputs, held)):
                kind = type(whole).__name__
                recorder.obstruct(f"the result holds a {kind}, with arrays of the traced call")

    def _follows_inputs(self, array: Array) -> bool:
        value = self._recorder.known(array)
        return bool(value and self._recorder.graph.peek(value.node).kind is not Kind.CONSTANT)

    def _held(self, value: Value, array: Array) -> Array:
        is_ours = value.type.library == DIALECT.name
        return self._recorder.value_store.originals[value] if is_ours else array

    # What the hooks report

    def guard(self, op: str, array: Array, result: object) -> None:
        value = self.value_of(array)
        with self._values.located(self._here()):
            self._recorder.guard(op, (value,), result)

    def escape(self, op: str, array: Array) -> None:
        value = self.value_of(array)
        with self._values.located(self._here()):
            self._recorder.escape(op, value, array)

    def note_read_elsewhere(self, array: Array) -> None:
        """It is called in the other thread, so it records no node."""
        values = self._values
        if self._follows_inputs(array) or (self._is_used and values.is_stray(array)):
            values.met_unseen_code = True
        elif id(array) in values.names:
            self._recorder.baked.add(id(array))

    def convert(self, stand_in: StandIn, array: Array) -> None:
        recorder, self._is_used = self._recorder, True
        with self._values.located(self._here()):
            source = recorder.known(stand_in) or recorder.constant(plain(stand_in))
            recorder.prepare([source])
            output = (array, DIALECT.type_of(array), None)
            self.bind(array, *recorder.record(f"jax.{names.ASARRAY}", (source,), [output]))

    def run(self, what: Any, args: Sequence[Any], run: Callable[[], Any]) -> list[Any]:
        recorder, values, self._is_used = self._recorder, self._values, True
        is_jaxpr = isinstance(what, ClosedJaxpr)
        try:
            donated = () if is_jaxpr else what[1].get("donated_invars", ())
            for array, is_donated in zip(args, donated, strict=False):
                if is_donated and dialect_of(array) is DIALECT and not array.is_deleted():
                    values.keep_spare(array)
            results = hooks.unheard(run)  # compiling reads what a jaxpr closes over
            if any(isinstance(item, jax.core.Tracer) for item in results):
                recorder.obstruct(_TRANSFORMED, notice=True)
                return results
            try:
                with unseen():
                    return self._record(what, args, results)
            except Exception as error:  # a package's primitive may hold anything
                reason = f"a JAX call could not be recorded ({recorder.describe(error)})"
                recorder.obstruct(reason, notice=True)
                return results
        finally:
            values.spares.clear()

    def _record(self, what: Any, args: Sequence[Any], results: list[Any]) -> list[Any]:
        values, emitter, first = self._values, self._emitter, len(self._recorder.graph)
        context, operands = self._context(), [self._atom_of(item) for item in args]
        if isinstance(what, ClosedJaxpr):
            atoms = emitter.jaxpr(what, operands, context)
        elif what[0].name in ("device_put", "stage") and _are_moved(operands, args, results):
            atoms = operands
        else:
            if what[0].name in _CACHING:
                self._recorder.baked.update(id(item) for item in args if id(item) in values.names)
            avals = ([*map(jax.typeof, part)] for part in (args, results))
            atoms = emitter.apply(Application(what[0], what[1], operands, *avals), context)
        known: Arrays = {}
        for at, atom in enumerate(atoms):
            if atom is None or dialect_of(results[at]) is not DIALECT:
                continue
            value = atom if type(atom) is Value else emitter.value_of(atom, values, self._here())
            if values.known(results[at]) not in (None, value):  # as `stop_gradient` gives it back
                results[at] = duplicate(results[at])
            values.bind(results[at], value)
            known[value] = results[at]
        if self._recorder.observer:
            for array in args:
                if dialect_of(array) is DIALECT and (given := values.known(array)):
                    known.setdefault(given, values.spares.get(id(array), array))
            self._observe(first, known)
        return results

    def _atom_of(self, item: Any) -> Atom:
        atom = atom_of(item)
        return self.known(item) or atom if isinstance(atom, Outside) else atom

    def _observe(self, first: int, known: Arrays) -> None:
        """A compiled call shows only its results, so its ops run once more for their values."""
        recorder, observer = self._recorder, self._recorder.observer
        assert observer is not None
        graph, store = recorder.graph, recorder.value_store
        nodes = [graph.peek(at) for at in range(first, len(graph))]
        made = {value for node in nodes for value in node.outputs}
        read = {value for node in nodes for value in node.operands}
        arrays = {
            value: store.originals[value] for value in made | read if value in store.originals
        }
        arrays |= self._values.arrays_of(read - made - arrays.keys() - known.keys()) | known

        def unless_known(step: Step, found: Arrays, evaluate: Evaluate) -> None:
            if all(value in known for value in step.node.outputs):
                found.update({value: known[value] for value in step.node.outputs})
            else:
                evaluate(step, found)

        def see(node: Node, found: Arrays) -> None:
            if node.kind is Kind.OP:
                observer.see(node, [known.get(value, found[value]) for value in node.outputs])

        try:
            Interpreter(graph, (), nodes).run(arrays, Hooks(around=unless_known, after=see))
        except ReplayError as error:
            cause = str(error).partition("\n")[0]
            recorder.notice(f"Some ops under jit have no statistics or kept values: {cause}")

    def _context(self) -> Context:
        source, locator = source_info_util.current(), self._recorder.locator
        steps, base = self._emitter.reader.read(source, self._outer[not self._has_root :]), None
        if self._has_root and locator.root:
            base = locator.locate(locator.root)[1]
        return Context(
            self._values,
            base,
            steps,
            steps,
            is_backward(source.name_stack),
            threefry_partitionable=jax.config.jax_threefry_partitionable,
        )

    @property
    def _has_root(self) -> bool:
        """If not, the trace is of a block, whose own frame runs the ops."""
        return self._emitter.levels.has_root

    def _here(self) -> Place:
        context = self._context()._replace(is_backward=False)
        return self._emitter.place(context)


def _are_moved(operands: Sequence[Atom], args: Sequence[Any], results: Sequence[Any]) -> bool:
    """Whether a transfer gives host data as arrays, or arrays as they are. Neither is an op."""
    triples = zip(operands, args, results, strict=True)
    return all(
        given is made or not isinstance(atom, Value | Outside) for atom, given, made in triples
    )


def _held_by(function: Any) -> Iterator[tuple[str, object]]:
    """The arrays and objects inside `partial` and `jit`, under their names."""
    is_jitted = False
    for _ in range(20):
        if isinstance(function, partial):
            with suppress(TypeError, ValueError):
                bound = inspect.signature(function.func).bind_partial
                given = bound(*function.args, **function.keywords).arguments
                yield from (pair for pair in given.items() if _has_arrays(pair[1]))
            function = function.func
        elif type(function).__module__.startswith("equinox.") and hasattr(function, "__wrapped__"):
            function, is_jitted = function.__wrapped__, True  # it holds a model's weights unnamed
        elif not inspect.ismethod(function) and "__wrapped__" in getattr(function, "__dict__", ()):
            is_jitted |= type(function) is private.JITTED
            function = function.__wrapped__
        else:
            owner = getattr(function, "__self__", function)
            if is_jitted and not inspect.isroutine(owner):
                yield "", owner
            return


def _has_arrays(tree: object) -> bool:
    with suppress(TypeError, ValueError):  # as for a dict whose keys do not sort
        return any(dialect_of(leaf) is DIALECT for leaf in jax.tree.leaves(tree))
    return False


def _opaque_in(trees: Iterable[Tree | None]) -> Iterator[object]:
    for tree in trees:
        if isinstance(tree, Branch):
            yield from _opaque_in(tree.children.values())
        elif isinstance(tree, Leaf):
            yield tree.value
