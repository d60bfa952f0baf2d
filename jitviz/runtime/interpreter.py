"""The one interpreter. Whatever runs a graph does so here, and adds its own work as `Hooks`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from jitviz.dialects import arrays_in, dialect_named, flow_of, library_of_op, op_info
from jitviz.dialects.flow import Flow
from jitviz.errors import RETRACE, JitvizError, PatchError, ReplayError, refused_at
from jitviz.ir import (
    CONSTANT,
    Array,
    Form,
    Graph,
    Kind,
    Node,
    Value,
    leaves_in,
    map_leaves,
    map_values,
)
from jitviz.ir.nesting import Rounds, name_of, results_of
from jitviz.runtime.control_flow import run_flow
from jitviz.runtime.state.objects import same_primitive
from jitviz.runtime.state.trees import resolve_symbol

Arrays = dict[Value, Array]
# Runs a step on the operands in the arrays, and adds its outputs to them.
Evaluate = Callable[["Step", Arrays], None]

# Ops that belong to no array library, such as forks and remote calls: name -> node -> function.
RUNTIME_OPS: dict[str, Callable[[Node], Callable[..., Any]]] = {}

_SHAPE_GUARDS = ("python.shape", "python.ndim")


@dataclass(slots=True)
class Step:
    """A node made ready to run. `frees` are the values that nothing later reads."""

    node: Node
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    nested: bool  # whether a value lies inside a list, tuple or slice
    frees: list[Value] = field(default_factory=list)

    def _evaluate(self, arrays: Arrays) -> None:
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


class BodyRun(NamedTuple):
    """One run of the subgraph `index` of `node`, about to start."""

    node: Node
    flow: Flow
    index: int  # type: ignore[assignment]
    body: Graph
    rounds: Rounds
    inputs: Sequence[Value]
    results: Sequence[Value]
    arrays: Arrays  # its inputs and weights


Inside = Callable[[BodyRun], "Hooks | None"]


@dataclass(frozen=True, slots=True)
class Hooks:
    """What a run does at each step, in the order of these fields.

    `around` runs in the step's place. It may call the `Evaluate` that it is given on any arrays
    and any number of times, or compute the outputs itself. `substitute` is shown each output, and
    returns that array or the one that later steps are to read instead.

    To these four, a loop or a branch is one step. `inside` is asked before each run of one of its
    bodies, and gives the hooks for that body's steps, whose ids count from 0 again.
    """

    before: Callable[[Node, Arrays], None] | None = None
    around: Callable[[Step, Arrays, Evaluate], None] | None = None
    substitute: Callable[[Value, Array], Array] | None = None
    after: Callable[[Node, Arrays], None] | None = None
    inside: Inside | None = None


class Interpreter:
    """Runs a graph's nodes in order, freeing each value after its last use.

    `wanted` values are never freed; they default to the graph's outputs. `nodes` restricts the
    run to a part of the graph. A `nested` graph runs in the libraries' settings as it finds them.
    `functions` gives what evaluates each node, if not its library.
    The caller supplies the arrays of inputs and parameters. To zero one value:

        Interpreter(graph).run(arrays, Hooks(substitute=lambda v, a: a * 0 if v is head else a))
    """

    def __init__(
        self,
        graph: Graph,
        wanted: Iterable[Value] | None = None,
        nodes: Sequence[Node] | None = None,
        *,
        nested: bool = False,
        functions: Callable[[Node], Callable[..., Any]] | None = None,
    ) -> None:
        kept = set(graph.outputs if wanted is None else wanted)
        nodes = graph.nodes if nodes is None else nodes
        self.written = {value.buffer for node in nodes for value in node.writes}
        exposed = self.written | {value.buffer for value in kept}
        libraries = {value.type.library for node in nodes for value in node.outputs}
        self._libraries = set() if nested else libraries
        self.steps: list[Step] = []
        last_step: dict[Value, Step] = {}
        for node in nodes:
            if node.op == CONSTANT:
                step = _constant_step(node, graph, copied=node.outputs[0].buffer in exposed)
            elif node.kind in (Kind.INPUT, Kind.CONSTANT):
                continue
            else:
                step = _call_step(node, (functions or function_of)(node))
            self.steps.append(step)
            for value in (*node.operands, *node.outputs):
                last_step[value] = step
        for value, step in last_step.items():
            if value not in kept:
                step.frees.append(value)

    def start(self, arrays: Arrays, *hooks: Hooks) -> Execution:
        """A run, paused before its first step. Each of `hooks` encloses those that follow it."""
        return Execution(self, arrays, hooks)

    def run(self, arrays: Arrays, *hooks: Hooks) -> Arrays:
        return self.start(arrays, *hooks).finish()

    def _settings(self) -> ExitStack:
        stack = ExitStack()
        for library in self._libraries:
            stack.enter_context(dialect_named(library).running())
        return stack


class Execution:
    """One run, which can pause after any step.

    During a pause, `arrays` holds that step's operands and outputs, and the libraries' settings
    (such as `torch.no_grad`) are the caller's again. So two runs can go in step:

        for ours, theirs in zip(first, second):
            compare(first.arrays[ours.outputs[0]], second.arrays[theirs.outputs[0]])
    """

    def __init__(
        self, interpreter: Interpreter, arrays: Arrays, hooks: Sequence[Hooks], rounds: Rounds = ()
    ) -> None:
        self.arrays = arrays
        self._interpreter = interpreter
        self._position = 0
        self._unread: Sequence[Value] = ()  # freed when the run goes on
        self._evaluate: Evaluate = Step._evaluate
        insides = [item.inside for item in hooks if item.inside]
        if insides:
            self._evaluate = partial(_looking_inside, insides, rounds)
        for outer in reversed(hooks):
            self._evaluate = partial(_with_hooks, outer, self._evaluate, interpreter.written)

    def __iter__(self) -> Iterator[Node]:
        """Run a step at a time, and yield its node."""
        steps = self._interpreter.steps
        while self._position < len(steps):
            node = steps[self._position].node
            self.run_through(node.id)
            yield node

    def run_through(self, last: float) -> None:
        """Run the steps that remain, up to and including the node with the id `last`."""
        steps, arrays, evaluate = self._interpreter.steps, self.arrays, self._evaluate
        with self._interpreter._settings():
            while self._position < len(steps) and (step := steps[self._position]).node.id <= last:
                for value in self._unread:
                    del arrays[value]
                self._unread = ()
                evaluate(step, arrays)
                self._unread = step.frees
                self._position += 1

    def finish(self) -> Arrays:
        """Run to the end. The arrays include those of the wanted values."""
        self.run_through(float("inf"))
        for value in self._unread:
            del self.arrays[value]
        self._unread = ()
        return self.arrays

    def run_step(self, step: Step) -> None:
        """For a scheduler, which chooses the order and the thread, and frees values itself."""
        with self._interpreter._settings():
            self._evaluate(step, self.arrays)

    def substitute(self, value: Value, array: Array) -> None:
        """Let later steps read `array` for an output of the step that has just run."""
        _substitute(self.arrays, value, array, self._interpreter.written)


class _Body:
    """A subgraph made ready to run, in the settings of the run around it."""

    def __init__(self, graph: Graph) -> None:
        self.interpreter = Interpreter(graph, nested=True)
        self.inputs = [node.outputs[0] for node in graph.inputs]
        self.results = results_of(graph)
        self.weights = {}
        for node in graph.parameters:
            if node.id not in graph.arrays:
                raise refusal(node, f"the weight {node.label} is not at hand")
            self.weights[node.outputs[0]] = graph.arrays[node.id]


class _ControlFlow:
    """The function of a node whose subgraphs run here, step by step."""

    def __init__(self, node: Node, flow: Flow) -> None:
        self._node, self._flow = node, flow
        self._leaves = leaves_in((node.args, dict(node.kwargs)))
        self._bodies: dict[int, _Body] = {}  # a branch that is never taken costs nothing

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run((), (), *args, **kwargs)

    def run(self, insides: Sequence[Inside], rounds: Rounds, /, *args: Any, **kwargs: Any) -> Any:
        node, pairs = self._node, zip(self._leaves, leaves_in((args, kwargs)), strict=True)
        operands = {leaf: array for leaf, array in pairs if type(leaf) is Value}
        results = run_flow(node, self._flow, operands, partial(self._run_body, insides, rounds))
        # A body may give back what it was given, and an op's outputs have memory of their own.
        weights = (array for body in self._bodies.values() for array in body.weights.values())
        taken = {*map(id, operands.values()), *map(id, weights)}
        for at, (value, array) in enumerate(zip(node.outputs, results, strict=True)):
            if id(array) in taken and value.type.form is Form.ARRAY:
                results[at] = dialect_named(value.type.library).copy(array)
            taken.add(id(array))
        return results[0] if len(results) == 1 else results

    def _run_body(
        self,
        insides: Sequence[Inside],
        rounds: Rounds,
        index: int,
        number: int | None,
        inputs: list[Array],
    ) -> list[Array]:
        node, graph = self._node, self._node.subgraphs[index]
        rounds = rounds if number is None else (*rounds, number)
        try:
            if (body := self._bodies.get(index)) is None:
                body = self._bodies[index] = _Body(graph)
            arrays = dict(zip(body.inputs, inputs, strict=True)) | body.weights
            run = BodyRun(node, self._flow, index, graph, rounds, body.inputs, body.results, arrays)
            hooks = [found for inside in insides if (found := inside(run))]
            Execution(body.interpreter, arrays, hooks, rounds).finish()
        except PatchError:
            raise
        except ReplayError as error:
            part = name_of(graph) if number is None else f"round {number}"
            text = f"{error}\nThat was in {part} of {node.label or node.op}."
            raise refused_at(node.id, text) from error.__cause__
        return [arrays[value] for value in body.results]


def _looking_inside(insides: Sequence[Inside], rounds: Rounds, step: Step, arrays: Arrays) -> None:
    if type(step.function) is _ControlFlow:
        step = replace(step, function=partial(step.function.run, insides, rounds))
    step._evaluate(arrays)


def _with_hooks(
    hooks: Hooks, evaluate: Evaluate, written: set[Value], step: Step, arrays: Arrays
) -> None:
    node = step.node
    if hooks.before:
        hooks.before(node, arrays)
    if hooks.around:
        hooks.around(step, arrays, evaluate)
    else:
        evaluate(step, arrays)
    if hooks.substitute:
        for value in node.outputs:
            _substitute(arrays, value, hooks.substitute(value, arrays[value]), written)
    if hooks.after:
        hooks.after(node, arrays)


def _substitute(arrays: Arrays, value: Value, new: Array, written: set[Value]) -> None:
    old, arrays[value] = arrays[value], new
    if new is old or value.type.form is not Form.ARRAY or new.shape != old.shape:
        return
    dialect = dialect_named(value.type.library)
    if value.buffer in written:  # in place, so that its views and later writes still meet
        arrays[value] = old
    elif dialect.strides_matter and value.base is None:  # later views count on its strides
        arrays[value] = dialect.copy(old)
    else:
        return
    dialect.assign(arrays[value], new)


def _constant_step(node: Node, graph: Graph, copied: bool) -> Step:
    if node.id not in graph.arrays:
        raise refusal(node, "this constant was not saved with the trace")
    array = graph.arrays[node.id]
    dialect = dialect_named(node.outputs[0].type.library)
    return Step(node, dialect.copy if copied else lambda same: same, (array,), {}, nested=False)


def function_of(node: Node) -> Callable[..., Any]:
    """What evaluates an op, a guard or an escape."""
    if node.kind is Kind.ESCAPE:
        return dialect_named(node.args[0].type.library).digest_for(node)
    if node.op in RUNTIME_OPS:
        return RUNTIME_OPS[node.op](node)
    if node.subgraphs and (flow := flow_of(node)).is_interpreted:
        return _ControlFlow(node, flow)
    return dialect_named(library_of_op(node.op)).function(node)


def _call_step(node: Node, function: Callable[..., Any]) -> Step:
    args, kwargs = map_leaves((node.args, dict(node.kwargs)), resolve_symbol)
    nested = len(node.operands) != sum(type(item) is Value for item in args)
    return Step(node, function, args, kwargs, nested)


def refusal(node: Node, reason: str, mend: str = "") -> ReplayError:
    lines = [f"{reason}.", op_info(node.op).place(node), str(node.stack or ""), mend]
    return refused_at(node.id, "\n".join(filter(None, lines)))


def check_guard(node: Node, result: Any) -> None:
    """Raise `ReplayError` unless a guard's op gave what it gave when traced."""
    if same_primitive(node.expected, result):
        return
    change = f"was {node.expected} when traced, and is {result} now"
    if node.op in _SHAPE_GUARDS:
        raise refusal(node, f"a shape depends on the data: it {change}", RETRACE)
    if words := op_info(node.op).refusal:
        raise refusal(node, words[0], words[1] or RETRACE)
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


def _check_type(node: Node, value: Value, array: Array) -> None:
    """Later steps were chosen for the traced types, even where no guard foresaw a change."""
    dialect = dialect_named(value.type.library)
    if not dialect.has_type(array, value.type):
        change = f"gave {value.type} when traced, and gives {dialect.type_of(array)} now"
        raise refusal(node, f"a shape or dtype depends on the data: {node.op} {change}", RETRACE)
