"""A graph as one run went: the branches that it took, and each round of each loop.

It holds for that run's inputs alone, and its `store` gives that run's values again.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, cast

from jitviz.analysis.bodies.course import Course
from jitviz.analysis.bodies.flat import Flat, Visit
from jitviz.dialects import flow_of, op_info, type_inside
from jitviz.dialects.flow import GLUE, Call, Exit, Flow, Loop, Port
from jitviz.ir import ArrayType, Graph, Kind, Node, Scope, Value, values_in
from jitviz.ir.nesting import Nesting, Rounds, nodes_inside, results_of
from jitviz.ir.passes import last_writers
from jitviz.runtime import control_flow
from jitviz.runtime.interpreter import function_of
from jitviz.runtime.patches import Patch, PatchSet, constant_change
from jitviz.runtime.value_store import ValueStore
from jitviz.storage.arrays import Deferred, undisturbed

MOST_NODES = 500_000

_SAME = f"{GLUE}identity"


class Unrolled(Flat):
    """A node whose bodies cannot be opened stays whole, and `closed` says why."""

    def __init__(self, nesting: Nesting, course: Course, source: ValueStore) -> None:
        super().__init__(nesting)
        self.closed: dict[Node, str] = {}
        self._course, self._source, self._runs = course, source, course.runs(nesting)
        self._glue: dict[int, Callable[..., Any]] = {}  # by position
        self._functions: dict[Node, Callable[..., Any]] = {}
        self._shared: dict[Node, Value] = {}  # the weights and constants inside bodies
        self._written: dict[Graph, set[Value]] = {}
        self._build()
        self.store = self._store()

    def start_of(self, node: Node) -> int:
        """The first position of all that stands for a node of the graph itself."""
        before = self.nesting.graph.nodes[node.id - 1]
        return self.position(before) + 1 if node.id else 0

    def _expand(self, node: Node, visit: Visit) -> None:
        flow = flow_of(node)
        if reason := self._why_closed(node, flow, visit):
            self.closed[node] = reason
            self._copy(node, visit)
            return
        frame, taken = self._frame(node, visit), self._course.taken[node, visit.rounds]
        deciders = list(values_in(visit.mapped(flow.deciders)))
        run = partial(self._run_body, node, flow, visit, frame)
        rows: list[list[Any]] = []
        if isinstance(flow, Loop):
            results = visit.mapped(flow.starts)
            for number in range(taken + 1):
                tests = run(0, number, results) if node.subgraphs[1:] else []
                if number < taken:
                    rows.append(run(len(node.subgraphs) - 1, number, results))
                    results = dict(enumerate(rows[-1]))
            deciders += values_in([*tests, results.get(flow.goes_on)])
        else:
            results = dict(enumerate(run(taken, None, {})))
        for value, item in zip(node.outputs, flow.exits, strict=True):
            if item.axis is None:
                made = self._same(node, visit, frame, value.type, results[item.result], *deciders)
            else:
                args = ([row[item.result] for row in rows], *deciders)
                stack = partial(_stacked, node, item)
                made = self._add_glue(node, visit, frame, f"{GLUE}stack", args, value.type, stack)
            visit.values[value] = made
        self.positions.setdefault(node, {})[visit.rounds] = len(self.origins) - 1

    def _why_closed(self, node: Node, flow: Flow, visit: Visit) -> str | None:
        if not flow.is_interpreted:
            return "only its library knows how it runs them"
        if visit is self.top and node.id in self._source.barred:
            return self._source.barred[node.id]
        if (node, visit.rounds) not in self._course.taken:
            return "the random numbers that it drew were not kept"
        if visit is self.top:
            bodies = (body for item in (node, *nodes_inside(node)) for body in item.subgraphs)
            size = sum((len(body) + 1) * self._runs.get(body, 0) for body in bodies)
            if len(self.origins) + size > MOST_NODES:
                return f"their rounds come to more than {MOST_NODES:,} steps"
        return None

    def _run_body(
        self,
        node: Node,
        flow: Flow,
        outer: Visit,
        frame: Scope,
        index: int,
        number: int | None,
        state: dict[int, Any],
    ) -> list[Any]:
        body, rounds = node.subgraphs[index], outer.rounds
        inner = self._enter(
            node, body, outer, frame, rounds if number is None else (*rounds, number)
        )
        for entry, port in zip(body.inputs, flow.ports[index], strict=True):
            source = outer.mapped(port.source) if port.carried is None else state[port.carried]
            is_own = not port.is_plain
            made = self._port(node, entry, inner, port, source) if is_own else source
            inner.values[entry.outputs[0]] = made
        self._copy_graph(inner)
        return inner.mapped(results_of(body))

    def _port(self, node: Node, entry: Node, inner: Visit, port: Port, source: Any) -> Value:
        kind, number = type_inside(node, entry.outputs[0].type), inner.rounds[-1]
        if port.carried is not None:
            return self._same(entry, inner, inner.scope, kind, source)
        add = partial(self._add_glue, entry, inner, inner.scope)
        if port.counts:
            return add(f"{GLUE}round", (number,), kind, partial(_counter, node, kind))
        return add(f"{GLUE}row", (source, number), _like(kind, source), partial(_row, node, port))

    def _same(self, origin: Node, visit: Visit, scope: Scope, kind: ArrayType, *args: Any) -> Value:
        """The first of `args` under another name. The others only decided that it is this one."""
        value = self._add_glue(origin, visit, scope, _SAME, args, _like(kind, args[0]), _first)
        value.base = args[0].buffer if type(args[0]) is Value else None
        return value

    def _add_glue(
        self,
        origin: Node,
        visit: Visit,
        scope: Scope,
        op: str,
        args: tuple[Any, ...],
        kind: ArrayType,
        function: Callable[..., Any],
    ) -> Value:
        made = self._add(origin, visit, scope, op, args, [kind])
        self._glue[made.id] = function
        return made.outputs[0]

    def _copy(self, node: Node, visit: Visit) -> None:
        """All rounds share a weight, and a constant that nothing writes."""
        if node in self._shared:
            value = visit.values[node.outputs[0]] = self._shared[node]
            self.positions[node][visit.rounds] = value.node
            return
        super()._copy(node, visit)
        if node.kind is Kind.CONSTANT and visit.rounds:
            if visit.graph not in self._written:
                self._written[visit.graph] = set(last_writers(visit.graph.nodes))
            if node.outputs[0].buffer not in self._written[visit.graph]:
                self._shared[node] = visit.values[node.outputs[0]]

    def _function(self, node: Node) -> Callable[..., Any]:
        """All copies of an op share its function, which may be dear to make."""
        if node.id in self._glue:
            return self._glue[node.id]
        origin = self.origins[node.id]
        if origin not in self._functions:
            flows = (flow_of(holder.node) for holder in self.nesting.holders(origin))
            calls, function = (
                [item for item in flows if isinstance(item, Call)],
                function_of(origin),
            )
            self._functions[origin] = partial(_within, calls, function) if calls else function
        return self._functions[origin]

    def _store(self) -> ValueStore:
        source, nodes = self._source, self.nesting.graph.nodes
        store = self.store_like(source)
        store.functions = self._function
        opened = {node.id for node in nodes if node.subgraphs and node not in self.closed}
        kept, drawn = (
            self._by_copy({v: a for v, a in undisturbed(arrays).items() if v.node not in opened})
            for arrays in (source.kept, source.patches.drawn)
        )
        states = {
            self.position(nodes[node_id]): state
            for node_id, state in undisturbed(source.random_states).items()
            if node_id not in opened
        }
        store.barred = {
            node_id if node_id is None else self.position(nodes[node_id]): reason
            for node_id, reason in source.barred.items()
        }
        for node, origin, rounds in zip(self.graph.nodes, self.origins, self.rounds, strict=True):
            if origin not in self.nesting.holder or not node.outputs or node.id in self._glue:
                continue
            if (origin, rounds) in self._course.drawn:
                drawn.update(zip(node.outputs, self._course.drawn[origin, rounds], strict=True))
            elif self.nesting.outermost(origin).id in source.random_states and any(
                op_info(item.op).is_random for item in (origin, *nodes_inside(origin))
            ):
                states[node.id] = (node.outputs[0].type.library, node.outputs[0].type.device, None)
        store.kept, store.random_states = cast(Any, Deferred(kept)), cast(Any, Deferred(states))
        store.patches = PatchSet(list(self._patches()), cast(Any, Deferred(drawn)))
        return store

    def _patches(self) -> Iterator[Patch]:
        for patch in self._source.patches.patches:
            if not patch.inside:
                yield from self._moved(patch, self.top)
            elif (node := self.nesting.graph.nodes[patch.at]) in self.closed:
                values = self.top.mapped(patch.values)
                yield replace(patch, values=values, at=self.position(node))
            else:
                for inner in patch.inside:
                    for rounds, given in (inner.given or {}).items():
                        yield from self._moved(given, self.visits[inner.body, rounds])

    def _moved(self, patch: Patch, visit: Visit) -> Iterator[Patch]:
        """A settled patch, as one for each value, since each output of a loop has its own node."""
        at = self.position(visit.graph.nodes[patch.at], visit.rounds)
        for value, array in zip(patch.values, patch.change([]), strict=True):
            copy = visit.values[value]
            yield replace(
                patch,
                values=(copy,),
                at=copy.node if value.node == patch.at else at,
                change=constant_change([array]),
                in_place=frozenset([copy] * (value in patch.in_place)),
            )

    def rounds_of(self, node: Node) -> list[Rounds]:
        """Each time that a node inside a body ran."""
        body = self.nesting.holder[node].body
        return [rounds for graph, rounds in self.visits if graph is body]


def _like(kind: ArrayType, source: Any) -> ArrayType:
    """A file need not declare the dtypes inside a body."""
    if kind.itemsize or type(source) is not Value:
        return kind
    return kind._replace(dtype=source.type.dtype, itemsize=source.type.itemsize)


def _first(*args: Any) -> Any:
    return args[0]


def _counter(node: Node, kind: ArrayType, number: int) -> Any:
    return control_flow.counter(control_flow.dialect_of_flow(node), kind, number)


def _row(node: Node, port: Port, array: Any, number: int) -> Any:
    return control_flow.row_of(control_flow.dialect_of_flow(node), port, array, number)


def _stacked(node: Node, item: Exit, rows: list[Any], *_: Any) -> Any:
    return control_flow.stacked(node, item, rows)


def _within(calls: list[Call], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        for call in calls:
            stack.enter_context(call.context())
        return function(*args, **kwargs)
