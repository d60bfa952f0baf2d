"""What no back end can be given, and the one error that lists it all."""

from collections.abc import Collection, Iterable, Sequence

from jitviz.dialects import draws, op_info
from jitviz.ir import PARAMETER, Form, Graph, Kind, Node, Value
from jitviz.lowering.core.program import is_native, is_portable
from jitviz.runtime.exported_ops import SIZE
from jitviz.runtime.interpreter import RUNTIME_OPS
from jitviz.runtime.tasks import FORK, WAIT

Reasons = list[tuple[Node, str]]

_STATE = (
    "it changes the state {}, and a lowered module's weights are fixed. "
    "Call .eval() before tracing or exporting, or pass the state in and return it"
)
_RANDOM = (
    "it draws random numbers, which a back end would not draw alike. "
    "Call .eval() before tracing or exporting, or pass the numbers in"
)
_ESCAPE = (
    "data that depends on an input escapes to untraced code. Compute this with array ops; "
    "if it indexes a plain array, pass that array in, or make it an attribute of the module"
)


def reading_of(guard: Node) -> str | None:
    """How a lowered module checks this guard, if it can."""
    plain_call = not guard.kwargs and all(type(item) is Value for item in guard.args)
    comparable = type(guard.expected) in (bool, int, float, tuple)
    return op_info(guard.op).reading if plain_call and comparable else None


def always_holds(graph: Graph, guard: Node) -> bool:
    """Whether the guard reads only what shapes and dtypes settle."""
    if guard.op == SIZE:  # a call's sizes are checked before it runs
        return True
    if guard.op == "python.ndim" or (guard.op == "python.index" and guard.error):
        return True
    if guard.op == "python.shape" and guard.expected == (0,):
        # `unique` gives empty tensors for the parts that it was not asked for.
        value = guard.args[0]
        return value.index > 0 and "unique" in graph.nodes[value.node].op
    return op_info(guard.op).reads_types_only and not any(v.type.dynamic for v in guard.operands)


def unfolded(graph: Graph, needed: Sequence[Node]) -> set[int]:
    """The ops of an ONNX model that must run at each call, though they may read no input.

    They draw, give what no weight can be, or keep a quantised weight small until it is used.
    """
    return {
        node.id
        for node in needed
        if node.kind is Kind.OP and any(map(is_native, node.outputs))
        if draws(graph, node)
        or op_info(node.op).dequantises
        or any(value.type.form is Form.IRREGULAR for value in node.outputs)
    }


def find(graph: Graph, needed: Sequence[Node], live: set[int], state: Collection[str]) -> Reasons:
    foreign = RUNTIME_OPS.keys() - {FORK, WAIT, SIZE}
    # Effects matter even where no result needs them.
    reasons = [(node, "it is no array op") for node in graph.nodes if node.op in foreign]
    reasons += changes_of_state(graph, state)
    bodies = "only the loops and branches of an ONNX model can be lowered"
    reasons += [(n, bodies) for n in graph if n.subgraphs and not op_info(n.op).lowers_with_bodies]
    changing = {value.buffer for node in needed if node.id in live for value in node.writes}
    for node in needed:
        if reason := _fault(graph, node, node.id in live, changing):
            reasons.append((node, reason))
    for value in [*(node.outputs[0] for node in graph.inputs), *graph.returned]:
        if not (is_portable(value) or is_native(value)):
            reasons.append((graph.nodes[value.node], f"a back end takes or gives no {value.type}"))
    return reasons


def state_names(graphs: Iterable[Graph]) -> set[str]:
    """The names of the weights that any of a module's methods reads."""
    return {node.label for graph in graphs for node in graph.parameters if node.label}


def changes_of_state(graph: Graph, state: Collection[str]) -> Reasons:
    reasons = []
    weights = {node.outputs[0].buffer: node for node in graph.nodes if node.op == PARAMETER}
    for node in graph.nodes:
        for value in node.writes:
            if value.buffer in weights and value.type.form is not Form.GENERATOR:
                label = weights[value.buffer].label or "that it was given"
                reasons.append((node, _STATE.format(label)))
    # `self.h = ...` is a write too, if some method reads `self.h`.
    for name, value in graph.side_results.items():
        node = graph.nodes[value.node]
        if name in state and (node.op, node.label) != (PARAMETER, name):
            reasons.append((node, _STATE.format(name)))
    return reasons


def _fault(graph: Graph, node: Node, live: bool, changing: set[Value]) -> str | None:
    if draws(graph, node) and not any(map(is_native, node.outputs)):
        return _RANDOM
    if node.kind in (Kind.INPUT, Kind.CONSTANT) and node.outputs[0].base in changing:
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


def refusal(name: str, reasons: Reasons) -> str:
    """One message for all of them, in the order they ran."""
    by_node = dict(reversed(reasons))  # each node's first
    count = "1 op stops" if len(by_node) == 1 else f"{len(by_node)} ops stop"
    lines = [f"{name} cannot be lowered: {count} it."]
    for node, reason in sorted(by_node.items(), key=lambda pair: pair[0].id):
        scope = f" in {node.scope.path}" if node.scope.path else ""
        lines += ["", f"{node.op}{scope}: {reason.rstrip('.')}."]
        lines += filter(None, [op_info(node.op).place(node), str(node.stack or "")])
    return "\n".join(lines)
