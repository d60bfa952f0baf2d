"""What no back end can be given, and the one error that lists it all."""

from collections.abc import Collection, Iterator, Sequence
from importlib import import_module

from jitviz.dialects import library_of_op
from jitviz.errors import LoweringError
from jitviz.ir import PARAMETER, Form, Graph, Kind, Node, Value
from jitviz.lowering.program import is_portable
from jitviz.runtime.interpreter import RUNTIME_OPS
from jitviz.runtime.tasks import FORK, WAIT

Reasons = list[tuple[Node, str]]

_READINGS = {
    **dict.fromkeys(("aten._local_scalar_dense.default", "aten.item.default"), "item"),
    **dict.fromkeys(("numpy.ndarray.item", "python.float"), "item"),
    **dict.fromkeys(("python.bool", "aten.is_nonzero.default"), "bool"),
    **dict.fromkeys(("python.int", "python.index"), "int"),
    **dict.fromkeys(("python.shape", "numpy.shape"), "shape"),
    "numpy.ndim": "ndim",
    **dict.fromkeys(("aten.equal.default", "numpy.array_equal"), "equal"),
    **dict.fromkeys(("aten.allclose.default", "numpy.allclose"), "allclose"),
    "aten._nested_tensor_from_mask_left_aligned.default": "left_aligned",
}
# Their answers follow from shapes and dtypes, which each call checks anyway.
_ABOUT_TYPES = (
    *("numpy.iscomplexobj", "numpy.isrealobj", "numpy.size", "numpy.can_cast"),
    *("aten.is_same_size.default", "aten._fused_sdp_choice.default"),
)
_ONNX_DRAWS = ("onnx.Random", "onnx.Bernoulli", "onnx.Multinomial")

STATE = (
    "it changes the state {}, and a lowered module's weights are fixed. "
    "Call .eval() before tracing, or pass the state in and return it"
)
_RANDOM = (
    "it draws random numbers, which a back end would not draw alike. "
    "Call .eval() before tracing, or pass the numbers in"
)
_ESCAPE = (
    "data that depends on an input escapes to untraced code. Compute this with array ops; "
    "if it indexes a plain array, pass that array in, or make it an attribute of the module"
)


def reading_of(guard: Node) -> str | None:
    """How a lowered module checks this guard, if it can."""
    plain_call = not guard.kwargs and all(type(item) is Value for item in guard.args)
    comparable = type(guard.expected) in (bool, int, float, tuple)
    return _READINGS.get(guard.op) if plain_call and comparable else None


def always_holds(graph: Graph, guard: Node) -> bool:
    """Whether the guard reads only what shapes and dtypes settle."""
    if guard.op == "python.ndim" or (guard.op == "python.index" and guard.error):
        return True
    if guard.op == "python.shape" and guard.expected == (0,):
        # `unique` gives empty tensors for the parts that it was not asked for.
        value = guard.args[0]
        return value.index > 0 and "unique" in graph.nodes[value.node].op
    return guard.op in _ABOUT_TYPES and not any(value.type.dynamic for value in guard.operands)


def find_obstacles(
    graph: Graph, needed: Sequence[Node], live: set[int], results: Sequence[Value]
) -> Reasons:
    reasons = list(_effects(graph))
    changing = {value.buffer for node in needed if node.id in live for value in node.writes}
    for node in needed:
        if reason := _fault(graph, node, node.id in live, changing):
            reasons.append((node, reason))
    for value in [*(node.outputs[0] for node in graph.inputs), *results]:
        if not is_portable(value):
            reasons.append((graph.nodes[value.node], f"a back end takes or gives no {value.type}"))
    return reasons


def _effects(graph: Graph) -> Iterator[tuple[Node, str]]:
    """What matters even where no result needs it."""
    weights = {node.outputs[0].buffer: node for node in graph.nodes if node.op == PARAMETER}
    for node in graph.nodes:
        if node.op in RUNTIME_OPS and node.op not in (FORK, WAIT):
            yield node, "it is no array op"
        for value in node.writes:
            if value.buffer in weights and value.type.form is not Form.GENERATOR:
                yield node, STATE.format(weights[value.buffer].label or "that it was given")


def rebound_state(graph: Graph, state: Collection[str]) -> Reasons:
    """`self.h = ...` is a write too, if some method reads `self.h`."""
    makers = {name: graph.nodes[value.node] for name, value in graph.side_results.items()}
    return [
        (node, STATE.format(name))
        for name, node in makers.items()
        if name in state and (node.op, node.label) != (PARAMETER, name)
    ]


def _fault(graph: Graph, node: Node, live: bool, changing: set[Value]) -> str | None:
    if node.op.endswith("random_state") or _draws(graph, node):
        return _RANDOM
    if node.kind in (Kind.INPUT, Kind.CONSTANT):
        value = node.outputs[0]
        if value.base in changing:
            return "it shares memory with another array, and that memory is written. Pass a copy"
    if not live:
        return None
    if node.kind is Kind.ESCAPE:
        return _ESCAPE
    if node.error and node.op != "python.index":  # NumPy tries that on every index array
        return "it raised an error that the program caught, which a back end cannot repeat"
    if node.kind is Kind.GUARD and not (reading_of(node) or always_holds(graph, node)):
        return "Python reads its answer, in a way that a lowered module cannot check"
    return None


def _draws(graph: Graph, node: Node) -> bool:
    if node.kind is not Kind.OP or node.op in RUNTIME_OPS:
        return False
    if node.op == "numpy.random.default_rng":
        return all(seed is None for seed in (*node.args, *node.kwargs.values()))
    if node.op.startswith("numpy.random."):
        # A generator that the program made itself gives the same numbers at each call.
        makers = [graph.nodes[value.buffer.node] for value in node.operands[:1]]
        return [maker.op for maker in makers] != ["numpy.random.default_rng"]
    if library_of_op(node.op) != "torch":
        return node.op.startswith(_ONNX_DRAWS)
    ops = import_module("jitviz.dialects.torch.ops")
    overload = ops.overload_named(node.op)
    if overload is None:
        return node.op in ("torch.get_rng_state", "torch.set_rng_state")
    idle_dropout = "dropout" in node.op and node.args[2:3] == (False,)
    return not idle_dropout and ops.facts_of(overload).draws(node.args)


def refusal(name: str, reasons: Reasons) -> LoweringError:
    """One error for all of them, in the order they ran."""
    first_reasons = dict(reversed(reasons))
    by_node = dict(sorted(first_reasons.items(), key=lambda pair: pair[0].id))
    count = "1 op stops" if len(by_node) == 1 else f"{len(by_node)} ops stop"
    lines = [f"{name} cannot be lowered: {count} it."]
    for node, reason in by_node.items():
        scope = f" in {node.scope.path}" if node.scope.path else ""
        lines += ["", f"{node.op}{scope}: {reason.rstrip('.')}."]
        lines += [str(node.stack)] if node.stack else []
    return LoweringError("\n".join(lines))
