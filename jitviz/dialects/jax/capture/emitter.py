"""Turning primitives and jaxprs into nodes. Calls are written out, and loops become subgraphs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, Primitive, jaxpr_as_fun

from jitviz.dialects import dialect_of, op_info
from jitviz.dialects.jax import literals, names, ops
from jitviz.dialects.jax.arrays import array_type, from_numpy, is_array_type
from jitviz.dialects.jax.capture.calls import Owners, Place
from jitviz.dialects.jax.capture.holdings import Unchanged
from jitviz.dialects.jax.capture.levels import Levels
from jitviz.dialects.jax.capture.sinks import BodySink, Sink
from jitviz.dialects.jax.capture.steps import Role, Step, StepReader, Steps, is_backward
from jitviz.ir import Array, Graph, Node, Origin, Stack, Value
from jitviz.ir.files import origin_of

# The primitives that only call a jaxpr, and the parameter that holds it.
_CALLS = {
    **dict.fromkeys(("jit", "remat2", "checkpoint", "eval_jaxpr", "composite"), "jaxpr"),
    **dict.fromkeys(("call", "closed_call", "custom_jvp_call", "custom_vjp_call"), "call_jaxpr"),
    "custom_vmap_call": "call",
}
_SOLVE = "custom_linear_solve"
# Their derivatives are not those of the ops in them.
_WITH_RULES = ("custom_jvp_call", "custom_vjp_call", _SOLVE)
_FLOW_SETTINGS = ("length", "reverse", "num_consts", "num_carry", "cond_nconsts", "body_nconsts")
_DRAWS = ("random_bits", "random_split", "random_gamma")
_UPDATES = ("add", "sub")


class Outside(NamedTuple):
    """An array that gets its node when an op first reads it, so that it lies in that op's scope."""

    array: Array
    is_baked: bool = False


class Host(NamedTuple):
    """A number or a NumPy array."""

    data: Any
    aval: Any


# An operand. None stands for what is no array, such as a mutable reference.
Atom = Value | Outside | Host | None


class Context(NamedTuple):
    """What the calls around an equation add to its own provenance."""

    sink: Sink
    base: Stack | None = None
    steps: Steps = ()
    own: Steps = ()  # the last call's share of `steps`
    is_backward: bool = False
    in_jax: bool = False  # in a function of JAX's, whose cached tracebacks are of an earlier call
    fixed: Place | None = None  # where all ops go, whatever their provenance
    is_unit: bool = False  # inside something that is differentiated as a whole
    threefry_partitionable: bool = True


class Application(NamedTuple):
    primitive: Primitive
    params: Mapping[str, Any]
    operands: Sequence[Atom]
    in_avals: Sequence[Any]
    out_avals: Sequence[Any]


def atom_of(item: Any, *, is_baked: bool = False) -> Atom:
    if dialect_of(item) and isinstance(item, jax.Array):
        return Outside(item, is_baked)
    return (
        Host(item, jax.typeof(item)) if np.isscalar(item) or isinstance(item, np.ndarray) else None
    )


class Emitter:
    """`owners` gives the objects on the way to the weight with a name."""

    def __init__(self, owners: Callable[[str], Owners], *, has_root: bool) -> None:
        self.reader, self.levels = StepReader(), Levels(has_root=has_root)
        # With `backward=True`: all that is differentiated as a whole, with its results.
        self.tape: list[tuple[Application, list[Atom]]] | None = None
        self.hidden: list[Array] = []  # baked into one of those, where no gradient reaches them
        self.repeated: Node | None = None  # an op to take the outputs of, if it comes again
        self._owners = owners
        self._weights: dict[Value, str] = {}  # the name of the weight that each stands for

    def jaxpr(self, jaxpr: Any, operands: Sequence[Atom], context: Context) -> list[Atom]:
        """The results of an open or closed jaxpr."""
        consts = jaxpr.consts if isinstance(jaxpr, ClosedJaxpr) else []
        jaxpr = jaxpr.jaxpr if isinstance(jaxpr, ClosedJaxpr) else jaxpr
        given = [*(atom_of(item, is_baked=True) for item in consts), *operands]
        if context.is_unit and self.tape is not None:
            self.hidden += consts
        atoms = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def read(item: Any) -> Atom:
            if not isinstance(item, Literal):
                return atoms[item]
            is_held = isinstance(item.val, jax.Array)
            return atom_of(item.val, is_baked=True) if is_held else Host(item.val, item.aval)

        for equation in jaxpr.eqns:
            inputs, outputs = equation.invars, equation.outvars
            avals = ([item.aval for item in part] for part in (inputs, outputs))
            call = Application(equation.primitive, equation.params, [*map(read, inputs)], *avals)
            results = self.apply(call, self._context_of(equation, context))
            atoms.update(zip(outputs, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _context_of(self, equation: Any, outer: Context) -> Context:
        steps = self.reader.read(equation.source_info)
        if outer.in_jax:
            steps = tuple(step for step in steps if step.role is Role.COMPOSITE)
        elif steps == outer.own:  # a rule that JAX traced later, under the call's own traceback
            steps = ()
        return outer._replace(
            steps=outer.steps + steps,
            own=steps or outer.own,
            is_backward=outer.is_backward or is_backward(equation.source_info.name_stack),
            threefry_partitionable=equation.ctx.threefry_partitionable,
        )

    def apply(self, call: Application, context: Context) -> list[Atom]:
        name = call.primitive.name
        if name in _CALLS and name not in _WITH_RULES:
            return self._call(call.params[_CALLS[name]], call.operands, context)
        inner = context._replace(is_unit=True)
        if name == _SOLVE:
            *others, own, _ = call.params["const_lengths"]
            first, last = sum(others), sum(call.params["const_lengths"])
            operands = [*call.operands[first : first + own], *call.operands[last:]]
            results = self._call(call.params["jaxprs"].solve, operands, inner)
        elif name in _CALLS:
            results = self._call(call.params[_CALLS[name]], call.operands, inner)
        elif name == "while" and call.params["cond_jaxpr"].out_avals[0].shape:
            results = self.jaxpr(_with_one_test(call), call.operands, inner)
        else:
            results = self._node(call, inner)
        if self.tape is not None and not context.is_unit:
            results = self._own(call, results, inner)
            self.tape.append((call, results))
        return results

    def _own(self, call: Application, results: list[Atom], context: Context) -> list[Atom]:
        """A custom rule may give an operand back, or one value twice, with other gradients."""
        taken = {id(atom) for atom in call.operands}
        for at, (atom, aval) in enumerate(zip(results, call.out_avals, strict=True)):
            if isinstance(atom, Value | Outside) and id(atom) in taken:
                copy = Application(jax.lax.copy_p, {}, [atom], [aval], [aval])
                results[at] = self._node(copy, context)[0]
            taken.add(id(atom))
        return results

    def _call(self, jaxpr: Any, operands: Sequence[Atom], context: Context) -> list[Atom]:
        described = (jaxpr.jaxpr if isinstance(jaxpr, ClosedJaxpr) else jaxpr).debug_info
        path = described and described.func_filename
        in_jax = context.in_jax or bool(path and origin_of(path) is Origin.FRAMEWORK)
        return self.jaxpr(jaxpr, operands, context._replace(in_jax=in_jax))

    def _node(self, call: Application, context: Context) -> list[Atom]:
        name, sink = call.primitive.name, context.sink
        if number := _as_number(call):
            return [number]
        weights = [self._weight_of(atom, sink) for atom in call.operands]
        place = self.place(context, call.operands, next(filter(None, reversed(weights)), None))
        is_plain = all(map(is_array_type, (*call.in_avals, *call.out_avals)))
        subgraphs: tuple[Graph, ...] = ()
        if name in names.FLOWS and is_plain:
            args = [self.value_of(atom, sink, place) for atom in call.operands]
            kwargs, subgraphs = self._bodies(call, args, weights, place, context)
        else:
            args = [self._argument(atom, sink, place) for atom in call.operands]
            kwargs = _keywords(call, context, is_plain)
        op = f"jax.{name}"
        if (node := self.repeated) and (node.op, [*node.args], node.kwargs) == (op, args, kwargs):
            return list(node.outputs)
        types = [array_type(aval) for aval in call.out_avals if is_array_type(aval)]
        node_id, values = sink.add((op, tuple(args), kwargs), types, place, subgraphs)
        if not place.stage:
            sink.calls.note_forward(node_id, context.steps, place.call)
        if weights and weights[0] and values and _keeps_weight(op, place):
            self._weights[values[0]] = weights[0]
        made = iter(values)
        return [next(made) if is_array_type(aval) else None for aval in call.out_avals]

    def place(
        self, context: Context, operands: Sequence[Atom] = (), weight: str | None = None
    ) -> Place:
        if context.fixed:
            return context.fixed
        calls, stage = context.sink.calls, int(context.is_backward)
        levels, stack = self.levels.of(context.steps, context.base)
        read = [atom.node for atom in operands if type(atom) is Value]
        if stage and (found := calls.forward_of(context.steps, read)):
            return Place(found[1], stack, stage, found[0])
        owners = self._owners(weight) if weight and any(item.cls for item in levels) else ()
        return Place(calls.enter(levels, owners, is_backward=bool(stage)), stack, stage)

    def _weight_of(self, atom: Atom, sink: Sink) -> str | None:
        if isinstance(atom, Outside):
            return sink.label_of(atom.array)
        return self._weights.get(atom) or sink.label_of(atom) if type(atom) is Value else None

    def value_of(self, atom: Atom, sink: Sink, place: Place) -> Value:
        if isinstance(atom, Outside):
            return sink.outside(atom.array, place, is_baked=atom.is_baked)
        if isinstance(atom, Host):
            return sink.constant(from_numpy(np.asarray(atom.data), array_type(atom.aval)), place)
        assert atom is not None
        return atom

    def _argument(self, atom: Atom, sink: Sink, place: Place) -> Any:
        if isinstance(atom, Host) and not atom.aval.shape:
            return literals.written(atom.data, atom.aval.dtype)
        return ... if atom is None else self.value_of(atom, sink, place)

    def _bodies(
        self,
        call: Application,
        args: list[Value],
        weights: list[str | None],
        place: Place,
        context: Context,
    ) -> tuple[dict[str, Any], tuple[Graph, ...]]:
        """The keywords and subgraphs of a loop or branch. It appends what they close over."""
        graphs, counts = [], []
        for name, jaxpr, given in _bodies_of(call, weights):
            sink = BodySink(name, context.sink, place)
            inputs = [
                sink.input(aval, label or weight)
                for aval, label, weight in zip(jaxpr.in_avals, _names(jaxpr), given, strict=True)
            ]
            self._weights.update({v: w for v, w in zip(inputs, given, strict=True) if w})
            steps = (*context.steps, Step(Role.BODY))
            inner = context._replace(sink=sink, steps=steps, own=(), fixed=None)
            end = Place(sink.calls.root, place.stack)
            results = [self.value_of(atom, sink, end) for atom in self.jaxpr(jaxpr, inputs, inner)]
            graphs.append(sink.finish(results))
            counts.append(len(sink.closed))
            args += sink.closed
            context.sink.calls.has_renamed |= sink.calls.has_renamed
        kwargs = {
            key: literals.encode(call.params[key]) for key in call.params if key in _FLOW_SETTINGS
        }
        return kwargs | ({"closed": tuple(counts)} if any(counts) else {}), tuple(graphs)


def _as_number(call: Application) -> Host | None:
    """The 2 in `x * 2` is converted to the dtype of `x`, which is no op to its author."""
    if call.primitive.name != "convert_element_type":
        return None
    (atom,), (aval,) = call.operands, call.out_avals
    if not isinstance(atom, Host) or aval.shape:
        return None
    given = np.asarray(atom.data, atom.aval.dtype)
    with np.errstate(all="ignore"):
        made = given.real.astype(aval.dtype)
    return Host(made, aval) if made == given else None


def _keeps_weight(op: str, place: Place) -> bool:
    """Whether the output is still that weight: rearranged, or after an optimiser's update."""
    if op_info(op).is_plumbing:
        return True
    is_outside = all(scope.type_name == "" for scope in place.call.scope.lineage())
    return is_outside and op_info(op).stem in _UPDATES


def _names(jaxpr: ClosedJaxpr) -> Sequence[str | None]:
    """What the body's function calls its inputs, as far as JAX still knows.

    A package's names, such as the `xs[0][0][0]` of Flax's scan, say less than the weights' own.
    """
    described = jaxpr.jaxpr.debug_info
    is_packages = described.func_filename and origin_of(described.func_filename) is Origin.PACKAGE
    found = () if is_packages else described.arg_names or ()
    return found if len(found) == len(jaxpr.in_avals) else [None] * len(jaxpr.in_avals)


def _bodies_of(call: Application, given: list[Any]) -> list[tuple[str, ClosedJaxpr, list[Any]]]:
    """Each body's name and jaxpr, and those of `given` that belong to its operands."""
    params = call.params
    if call.primitive.name == "scan":
        return [("body", params["jaxpr"], given)]
    if call.primitive.name == "while":
        first = params["cond_nconsts"]
        test = given[:first] + given[first + params["body_nconsts"] :]
        return [("cond", params["cond_jaxpr"], test), ("body", params["body_jaxpr"], given[first:])]
    branches = params["branches"]
    titles = (
        ["false", "true"] if len(branches) == 2 else [f"branch {n}" for n in range(len(branches))]
    )
    return [(title, jaxpr, given[1:]) for title, jaxpr in zip(titles, branches, strict=True)]


def _with_one_test(call: Application) -> ClosedJaxpr:
    """Under `vmap` a loop has a test for each row. It runs while any holds, and moves those."""
    test, body = (jaxpr_as_fun(call.params[key]) for key in ("cond_jaxpr", "body_jaxpr"))
    first = call.params["cond_nconsts"]
    second = first + call.params["body_nconsts"]

    def loop(*args: Any) -> Any:
        def goes_on(state: list[Any]) -> Any:
            return test(*args[:first], *state)[0]

        def step(state: list[Any]) -> list[Any]:
            rows, pairs = goes_on(state), zip(body(*args[first:second], *state), state, strict=True)
            axes = range(rows.ndim)
            return [
                jax.lax.select(jax.lax.broadcast_in_dim(rows, old.shape, axes), new, old)
                for new, old in pairs
            ]

        return jax.lax.while_loop(lambda state: jnp.any(goes_on(state)), step, [*args[second:]])

    return staged(loop, call.in_avals)


def staged(function: Callable[..., Any], avals: Sequence[Any]) -> ClosedJaxpr:
    examples = (jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals)
    return jax.make_jaxpr(function)(*examples)


def _keywords(call: Application, context: Context, is_plain: bool) -> dict[str, Any]:
    name, params, sink = call.primitive.name, dict(call.params), context.sink
    if name in names.PRINTS:
        return {"fmt": params["fmt"]} if "fmt" in params else {}
    if not is_plain:
        sink.obstruct(f"jax.{name} takes or gives what is no array, such as a mutable reference")
    elif name in names.IDENTITIES:
        return {}
    elif name in names.SCATTERS:
        del params["update_jaxpr"], params["update_consts"]
    if is_plain and name in names.KNOWN and not any(map(_jaxprs_in, params.values())):
        kwargs = {key: literals.encode(item) for key, item in params.items()}
        is_drawn = name in _DRAWS
        return kwargs | ({ops.PARTITIONABLE: context.threefry_partitionable} if is_drawn else {})
    inside = list(_with_inner(name, params))
    if effect := next((inner for inner, _ in inside if inner in names.UNREPEATABLE), None):
        sink.obstruct(f"running jax.{effect} again would repeat its effect")
        return params | {ops.REFUSED: effect}
    callbacks = [own["callback"] for _, own in inside if "callback" in own]
    check = Unchanged(callbacks) if callbacks else None
    if any(map(_closes_over_arrays, params.values())) or (check and check.has_arrays):
        sink.obstruct(f"the function that jax.{name} calls closes over an array")
    return params | {ops.LIVE: call.primitive} | ({ops.CHECK: check} if check else {})


def _with_inner(name: str, params: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """A primitive's name and parameters, and those of each in its jaxprs."""
    yield name, params
    for jaxpr in (jaxpr for item in params.values() for jaxpr in _jaxprs_in(item)):
        for equation in jaxpr.eqns:
            yield from _with_inner(equation.primitive.name, equation.params)


def _jaxprs_in(item: Any) -> list[Any]:
    parts = item if isinstance(item, tuple) else [item]
    return [part for part in parts if isinstance(part, Jaxpr | ClosedJaxpr)]


def _closes_over_arrays(item: Any) -> bool:
    for jaxpr in _jaxprs_in(item):
        inner = (param for equation in jaxpr.eqns for param in equation.params.values())
        consts = getattr(jaxpr, "consts", ())
        if any(isinstance(c, jax.Array) for c in consts) or any(map(_closes_over_arrays, inner)):
            return True
    return False
