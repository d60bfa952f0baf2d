"""What a trace answers about the nodes inside its subgraphs."""

from collections import namedtuple
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from jitviz.analysis import frames, nonfinite
from jitviz.analysis.bodies import inlined
from jitviz.analysis.bodies.course import Course, survey
from jitviz.analysis.bodies.inlined import Inlined
from jitviz.analysis.bodies.unrolled import Unrolled
from jitviz.analysis.statistics import measure_again
from jitviz.analysis.targets import Targets
from jitviz.dialects import flow_of, op_info
from jitviz.dialects.flow import Loop
from jitviz.errors import ReplayError, UsageError
from jitviz.ir import Graph, Node, Scope, Stats, Value
from jitviz.ir.nesting import Nesting, Rounds, name_of
from jitviz.runtime.value_store import ValueStore

if TYPE_CHECKING:
    import pandas as pd

_FIELDS = (*frames.COLUMNS, *inlined.COLUMNS, *frames.STATS_COLUMNS, "round", "rounds", "within")
Nonfinite = namedtuple("Nonfinite", _FIELDS)  # type: ignore[misc]


class Birth(NamedTuple):
    """Where harmful NaN or infinity starts."""

    path: list[int]  # ids, from there to a result; none if there is no harm
    rounds: Rounds = ()
    stats: Stats | None = None  # of its node, in that round
    doubt: str = ""  # a sentence on where the search could not look


class Interior:
    """Of one finished run of a graph that has subgraphs. `course` is given if the run noted it."""

    def __init__(
        self, store: ValueStore, stats: dict[Value, Stats] | None, course: Course | None
    ) -> None:
        self.nesting = Nesting(store.graph)
        self.birth: Birth | None = None  # once it is known
        self._store, self._stats, self._course = store, stats, course

    @cached_property
    def inlined(self) -> Inlined:
        return Inlined(self.nesting)

    @cached_property
    def course(self) -> Course | None:
        """As far as the run noted it. One that has statistics has them inside too."""
        if self._course is None and self._stats is not None:
            with suppress(ReplayError):
                return survey(self._store, with_stats=True)
        return self._course

    @cached_property
    def runs(self) -> dict[Graph, int]:
        return self.course.runs(self.nesting) if self.course else _fixed_runs(self.nesting)

    @cached_property
    def unrolled(self) -> Unrolled:
        """Raises `ReplayError` where the course of the run cannot be had."""
        course = self.course or survey(self._store, with_stats=False)
        return Unrolled(self.nesting, course, self._store)

    @cached_property
    def stats(self) -> dict[Value, Stats] | None:
        """Of the values inside bodies too, over all their rounds."""
        inner = self.course and self.course.stats
        return None if self._stats is None else self._stats | (inner or {})

    def to_frame(self) -> "pd.DataFrame":
        return self.inlined.to_frame(self.runs, self.stats)

    def within(self, node: Node, rounds: Rounds) -> str:
        """Such as "then_branch of If (node 9), in round 3 of Loop (node 4)"."""
        numbers, places = iter(rounds), []
        for holder, body in self.nesting.holders(node):
            name = f"{holder.label or holder.op} (node {self.nesting.ids[holder]})"
            number = next(numbers, None) if isinstance(flow_of(holder), Loop) else None
            part = name_of(body) if number is None else f"round {number}"
            if number is not None and body is not holder.subgraphs[-1]:
                part = f"the test before {part}"
            places.append(f"{part} of {name}")
        return ", in ".join(reversed(places))

    # Targets

    def is_inside(self, target: object) -> bool:
        """Whether it names something in a body, or a path that is called there too."""
        if not isinstance(target, str):
            return self.nesting.node(target) in self.nesting.holder  # type: ignore[arg-type]
        return bool(self.scopes_at(target) or (self.named(target) and not self.is_outside(target)))

    def is_outside(self, target: str) -> bool:
        """Whether the graph's own scopes and names have it, once or more."""
        targets = Targets(self.nesting.graph)
        for name in (target, f"{target}#0"):
            with suppress(UsageError):
                targets.find(name)
                return True
        return False

    def holds_bodies(self, path: str) -> bool:
        """Whether a call of the graph's own has a loop or branch in it."""
        targets = Targets(self.nesting.graph)
        found = targets.find(path)
        return isinstance(found, Scope) and any(node.subgraphs for node in targets.nodes_in(found))

    def named(self, target: int | str) -> list[Node]:
        """The nodes inside bodies that have this id or label. Two branches may use one label."""
        if not isinstance(target, str):
            return [self.nesting.node(target)]
        if self.scopes_at(target):
            return []
        own = self.inlined.positions
        return [node for node in self.nesting.holder if node in own and _is_called(node, target)]

    def scopes_at(self, target: str) -> list[Scope]:
        """The inlined graph's calls inside bodies that have this path, whatever its `#number`."""
        paths, top = (target, target.rpartition("#")[0] or target), self.nesting.graph
        called = self.inlined.called.items()
        return [
            scope for scope, (graph, _, _) in called if scope.path in paths and graph is not top
        ]

    def value(self, target: int | str, round: int | Sequence[int] | None) -> Any:
        unrolled = self.unrolled
        store, found = unrolled.store, self._find(target, round)
        if isinstance(found, Scope):
            call = Targets(unrolled.graph).of_scope(found)
            return store.values(list(call.values), call.at)[0]
        node, rounds = found
        copies = unrolled.visits[self.nesting.holder[node].body, rounds].mapped(node.outputs)
        if not node.outputs:
            return store.value(unrolled.graph.nodes[unrolled.position(node, rounds)])
        if type(copies[0]) is not Value:
            return copies[0]  # a number that the program gave the body
        arrays = store.values(list(copies), unrolled.graph.nodes[copies[-1].node])
        return arrays[0] if len(arrays) == 1 else tuple(arrays)

    def in_unrolled(self, target: int | str) -> int | str:
        """The same target, for the unrolled graph."""
        found = self._find(target, None)
        if isinstance(found, Scope):
            return Targets(self.unrolled.graph).path_of(found)
        if found[0] not in self.unrolled.positions:
            raise UsageError(f"{self.nesting.described(found[0])} is an input of its body")
        return self.unrolled.position(*found)

    def _find(
        self, target: int | str, round: int | Sequence[int] | None
    ) -> Scope | tuple[Node, Rounds]:
        wanted = _as_rounds(round)
        if nodes := self.named(target):
            return self._find_node(nodes, wanted)
        assert isinstance(target, str)
        unrolled, scopes = self.unrolled, self.scopes_at(target)
        calls = {
            scope: called.rounds
            for scope, called in unrolled.called.items()
            if scope.path == scopes[0].path
        }
        if not calls:
            raise self.did_not_run(repr(target), self.inlined.called[scopes[0]].graph)
        if wanted is None:
            found = Targets(unrolled.graph).find(target)
            assert isinstance(found, Scope)
            return found
        matches = [scope for scope, rounds in calls.items() if rounds == wanted]
        if not matches:
            raise _no_such_round(repr(target), wanted, list(calls.values()))
        if matches[1:] or target != scopes[0].path:
            raise UsageError(f"name one call of {scopes[0].path!r} by its #number, with no round")
        return matches[0]

    def _find_node(self, nodes: list[Node], wanted: Rounds | None) -> tuple[Node, Rounds]:
        ran = {node: rounds for node in nodes if (rounds := self.unrolled.rounds_of(node))}
        if not ran:
            body = self.nesting.holder[nodes[0]].body
            raise self.did_not_run(self.nesting.described(nodes[0]), body)
        if len(ran) > 1:
            ids = ", ".join(str(self.nesting.ids[node]) for node in ran)
            raise UsageError(f"several nodes are named {nodes[0].label!r}: choose one of {ids}")
        ((node, rounds),) = ran.items()
        if wanted is not None and wanted not in rounds:
            raise _no_such_round(self.nesting.described(node), wanted, rounds)
        return node, rounds[-1] if wanted is None else wanted

    def did_not_run(self, name: str, body: Graph) -> UsageError:
        """For something in `body` of which the unrolled graph has nothing."""
        owner = next(node for node in self.nesting.nodes if body in node.subgraphs)
        for node in [*(holder.node for holder in self.nesting.holders(owner)), owner]:
            if node in self.unrolled.closed:
                return UsageError(f"{name} is out of reach. {self._unopened(node)}")
        place = f"{name_of(body)} of {self.nesting.described(owner)}"
        return UsageError(f"{name} has no value in this run: it lies in {place}, which did not run")

    def _unopened(self, node: Node, reason: str = "") -> str:
        reason = reason or self.unrolled.closed[node]
        return f"The bodies of {self.nesting.described(node)} were not looked into: {reason}."

    def not_looked_into(self) -> list[str]:
        return list(map(self._unopened, self.unrolled.closed))

    # The first NaN

    def search(self, path: list[int], stats: dict[Value, Stats], is_block: bool) -> Birth:
        """`path` and `stats` are of the graph's own nodes, with each loop and branch as one op."""
        nodes = self.nesting.nodes
        outer = Birth(path, (), frames.node_stats(nodes[path[0]], stats) if path else None)
        flows = [node for node in self.nesting.graph.nodes if node.subgraphs]
        spoilt = [node for node in flows if not frames.node_stats(node, stats).finite]
        if not spoilt:
            return outer
        try:
            unrolled = self.unrolled
            inner, reads = measure_again(unrolled.store, unrolled.graph.nodes)
        except ReplayError as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            blamed = path and nodes[path[0]] in spoilt
            return outer._replace(doubt=self._unopened(nodes[path[0]], reason) if blamed else "")
        found = nonfinite.nonfinite_path(
            unrolled.graph, inner, reads, unrolled.store, is_block=is_block
        )
        if not found:
            return Birth([])
        first = unrolled.origins[found[0]]
        return Birth(
            list(dict.fromkeys(unrolled.ids[position] for position in found)),
            unrolled.rounds[found[0]],
            frames.node_stats(unrolled.graph.nodes[found[0]], inner),
            self._unopened(first) if first in unrolled.closed else "",
        )

    def record(self, birth: Birth) -> Nonfinite:
        """The frame's row, with that round's statistics, and where in the run it is."""
        node, rounds = self.nesting.nodes[birth.path[0]], birth.rounds
        place = rounds[-1] if rounds else None, rounds, self.within(node, rounds)
        return Nonfinite._make((*self.inlined.row(node, self.runs), *(birth.stats or ()), *place))


def _as_rounds(given: object) -> Rounds | None:
    if given is None:
        return None
    numbers: Sequence[Any] = given if isinstance(given, tuple | list) else [given]
    if not all(hasattr(number, "__index__") for number in numbers):
        raise UsageError(f"round is a number, or one for each loop around the node: not {given!r}")
    return tuple(map(int, numbers))


def _no_such_round(name: str, wanted: Rounds, known: list[Rounds]) -> UsageError:
    def text(rounds: Rounds) -> str:
        return str(rounds[0] if len(rounds) == 1 else rounds)

    if not known[0]:
        return UsageError(f"{name} is in no loop, so it has no rounds")
    return UsageError(
        f"{name} did not run in round {text(wanted)}: "
        f"it first ran in round {text(known[0])}, and last in round {text(known[-1])}"
    )


def _is_called(node: Node, name: str) -> bool:
    return node.label == name or name in op_info(node.op).names(node)


def _fixed_runs(nesting: Nesting) -> dict[Graph, int]:
    """How often each body runs where no data decides that, as in a scan."""
    runs: dict[Graph, int] = {}
    for node in (node for node in nesting.nodes if node.subgraphs):
        flow, holder = flow_of(node), nesting.holder.get(node)
        outer = runs.get(holder.body) if holder else 1
        if outer is None or not isinstance(flow, Loop):
            continue
        if type(flow.trips) is int and flow.goes_on is None and not node.subgraphs[1:]:
            runs[node.subgraphs[0]] = outer * flow.trips
    return runs
