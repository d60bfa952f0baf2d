"""The one interpreter, behind replay, recalled values, stepping and comparing."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from jitviz.dialects import arrays_in, dialect_named, library_of_op
from jitviz.errors import JitvizError, ReplayError
from jitviz.ir import CONSTANT, Form, Graph, Kind, Node, Value, map_leaves, map_values
from jitviz.runtime.objects import same_primitive
from jitviz.runtime.trees import RETRACE, resolve_symbol

Arrays = dict[Value, Any]

# Ops that belong to no array library, such as forks and remote calls: name -> node -> function.
RUNTIME_OPS: dict[str, Callable[[Node], Callable[..., Any]]] = {}

_ARRAY = Form.ARRAY
_SHAPE_GUARDS = ("python.shape", "python.ndim")
_STATE_GUARDS = {
    "torch.has_grad": ("a tensor's .grad is not the one that it had when traced", RETRACE),
    "python.random_state": (
        "the traced code drew from Python's random module, which would give other numbers now",
        "Draw with NumPy or PyTorch, whose draws are recorded.",
    ),
    "torch.random_state": (
        "PyTorch's generator was used out of the trace's sight, and would give other numbers now",
        "Draw with PyTorch's own ops, in the thread that is traced.",
    ),
    "python.numpy_random_state": (
        "a library drew from np.random, which would give other numbers now",
        "Draw in your own code, whose draws are recorded, or give the library a seed.",
    ),
}


@dataclass(slots=True)
class Step:
    """A node made ready to run. `frees` are the values that nothing later reads."""

    node: Node
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    nested: bool  # whether a value lies inside a list, tuple or slice
    frees: list[Value] = field(default_factory=list)

    def evaluate(self, arrays: Arrays) -> None:
        """Run the node on `arrays`, and add its outputs to them."""
        node = self.node
        if self.nested:
            args, kwargs = map_values((self.args, self.kwargs), arrays.__getitem__)
        else:
            args = [arrays[item] if type(item) is Value else item for item in self.args]
            kwargs = self.kwargs
        try:
            result = self.function(*args, **kwargs)
        except JitvizError:
            raise
        except Exception as error:
            if node.error and node.error.startswith(type(error).__name__):
                return  # the traced code caught this, and went on
            raise refusal(node, f"{node.op} raised {type(error).__name__}: {error}") from error
        if node.error:
            raise refusal(node, f"{node.op} raised when traced, and does not now", RETRACE)
        if node.kind is Kind.GUARD:
            check_guard(node, result)
        elif node.kind is Kind.ESCAPE:
            check_escape(node, result)
        else:
            self._store(result, arrays)

    def _store(self, result: Any, arrays: Arrays) -> None:
        node = self.node
        outputs = node.outputs
        several = result is None or isinstance(result, tuple | list) or not outputs
        results = arrays_in(result) if several else [result]
        if node.writes and len(results) < len(outputs):
            for value in node.writes:
                if not any(arrays[value] is array for array in results):
                    results.append(arrays[value])
        if len(results) != len(outputs):
            count = f"{len(outputs)} arrays when traced, and gives {len(results)} now"
            raise refusal(node, f"{node.op} gave {count}", RETRACE)
        for value, array in zip(outputs, results, strict=True):
            arrays[value] = array
            _check_type(node, value, array)


class Interpreter:
    """Runs a graph's nodes in order, freeing each value after its last use.

    `wanted` values are never freed; they default to the graph's outputs. `nodes` restricts the
    run to a part of the graph. The caller supplies the arrays of inputs and parameters.
    """

    def __init__(
        self,
        graph: Graph,
        wanted: Iterable[Value] | None = None,
        nodes: Sequence[Node] | None = None,
    ) -> None:
        kept = set(graph.outputs if wanted is None else wanted)
        nodes = graph.nodes if nodes is None else nodes
        self.written = {value.buffer for node in nodes for value in node.writes}
        exposed = self.written | {value.buffer for value in kept}
        self._libraries = {value.type.library for node in nodes for value in node.outputs}
        self.steps: list[Step] = []
        last_step: dict[Value, Step] = {}
        for node in nodes:
            if node.op == CONSTANT:
                step = _constant_step(node, graph, copied=node.outputs[0].buffer in exposed)
            elif node.kind in (Kind.INPUT, Kind.CONSTANT):
                continue
            else:
                step = _call_step(node)
            self.steps.append(step)
            for value in (*node.operands, *node.outputs):
                last_step[value] = step
        for value, step in last_step.items():
            if value not in kept:
                step.frees.append(value)

    def settings(self) -> ExitStack:
        """The context that `iterate` and `Step.evaluate` must run in."""
        stack = ExitStack()
        for library in self._libraries:
            stack.enter_context(dialect_named(library).running())
        return stack

    def iterate(self, arrays: Arrays) -> Iterator[Node]:
        """Yield each node once it has run, while its operands and outputs are in `arrays`."""
        for step in self.steps:
            step.evaluate(arrays)
            yield step.node
            for value in step.frees:
                del arrays[value]

    def run(self, arrays: Arrays) -> Arrays:
        with self.settings():
            for _ in self.iterate(arrays):
                pass
        return arrays


def _constant_step(node: Node, graph: Graph, copied: bool) -> Step:
    if node.id not in graph.arrays:
        raise refusal(node, "this constant was not saved with the trace")
    array = graph.arrays[node.id]
    dialect = dialect_named(node.outputs[0].type.library)
    return Step(node, dialect.copy if copied else lambda same: same, (array,), {}, nested=False)


def _call_step(node: Node) -> Step:
    if node.kind is Kind.ESCAPE:
        function: Callable[..., Any] = dialect_named(node.args[0].type.library).digest
    elif node.op in RUNTIME_OPS:
        function = RUNTIME_OPS[node.op](node)
    else:
        function = dialect_named(library_of_op(node.op)).function(node)
    args, kwargs = map_leaves((node.args, dict(node.kwargs)), resolve_symbol)
    nested = len(node.operands) != sum(type(item) is Value for item in args)
    return Step(node, function, args, kwargs, nested)


def refusal(node: Node, reason: str, mend: str = "") -> ReplayError:
    error = ReplayError("\n".join(filter(None, [f"{reason}.", str(node.stack or ""), mend])))
    error._node = node.id
    return error


def check_guard(node: Node, result: Any) -> None:
    """Raise `ReplayError` unless a guard's op gave what it gave when traced."""
    if same_primitive(node.expected, result):
        return
    change = f"was {node.expected} when traced, and is {result} now"
    if node.op in _SHAPE_GUARDS:
        raise refusal(node, f"a shape depends on the data: it {change}", RETRACE)
    if node.op in _STATE_GUARDS:
        raise refusal(node, *_STATE_GUARDS[node.op])
    if type(result) is bool:
        mend = "Trace again with this input, or use where(condition, a, b) to record both outcomes."
        raise refusal(node, f"this input takes another branch: the condition {change}", mend)
    mend = "Trace again with this input, or keep the number in an array."
    raise refusal(node, f"a number that Python read from an array {change}", mend)


def check_escape(node: Node, digest: str) -> None:
    if digest != node.expected:
        reason = f"data that escaped to untraced code ({node.op}) is not what it was when traced"
        mend = (
            "Trace again with this input. If it indexes or fills a plain array here, "
            "pass that array in as an argument."
        )
        raise refusal(node, reason, mend)


def _check_type(node: Node, value: Value, array: Any) -> None:
    """Later steps were chosen for the traced types, even where no guard foresaw a change."""
    expected = value.type
    if expected.library == "torch":
        if expected.form is not _ARRAY or array.shape == expected.shape:
            return
    elif expected.library != "numpy":
        return
    found = dialect_named(expected.library).type_of(array)
    if found == expected or (
        expected.dynamic
        and (found.dtype, len(found.shape or ())) == (expected.dtype, len(expected.shape or ()))
    ):
        return
    change = f"gave {expected} when traced, and gives {found} now"
    raise refusal(node, f"a shape or dtype depends on the data: {node.op} {change}", RETRACE)
