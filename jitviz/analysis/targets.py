"""Targets: how a user names a value of a run, by a node's id or by a scope's path."""

import difflib
import re
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from jitviz.analysis.saved_outputs import saved_outputs
from jitviz.dialects import op_info
from jitviz.errors import UsageError
from jitviz.ir import PARAMETER, Form, Graph, Kind, Node, Scope, Stack, Value

_NUMBERED = re.compile(r"(.*)#(\d+)", re.ASCII | re.DOTALL)
_UNCOUNTED = "A call that runs no op does not count."


class Target(NamedTuple):
    """`values` as they are just after the node `at`.

    For a scope, that is the last of its nodes to read the value or to write to its memory.
    """

    name: str  # for messages
    values: tuple[Value, ...]
    at: Node
    scope: Scope | None = None

    @property
    def stack(self) -> Stack | None:
        return (self.scope and self.scope.call_site) or self.at.stack


class Targets:
    """Resolves the targets of one finished graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def resolve(self, target: int | str) -> Target:
        found = self.find(target)
        if isinstance(found, Scope):
            return self.of_scope(found)
        values, names = found.outputs, op_info(found.op).names(found)[bool(found.label) :]
        if target != found.label and target in names:  # one of its outputs
            values = (values[names.index(str(target))],)
        return Target(f"node {found.id} ({found.label or found.op})", values, found)

    def find(self, target: int | str) -> Node | Scope:
        """The call at a path, the node of that name, or the node with an id."""
        if not isinstance(target, str):
            return self._graph.node(target)
        numbered = None if target in self._calls else _NUMBERED.fullmatch(target)
        path = numbered[1] if numbered else target
        if path not in self._calls:
            return self._node_named(target, path)
        calls = self._calls[path]
        names = f"{f'{path}#0'!r} to {f'{path}#{len(calls) - 1}'!r}"
        if not numbered and len(calls) > 1:
            raise UsageError(
                f"{path!r} is called {len(calls)} times: choose one of {names}. {_UNCOUNTED}"
            )
        number = int(numbered[2]) if numbered else 0
        if number >= len(calls):
            known = f"its calls are {names}" if calls[1:] else f"{path!r} is called only once"
            raise UsageError(f"there is no call {target!r}: {known}. {_UNCOUNTED}")
        return calls[number]

    def path_of(self, scope: Scope) -> str:
        """The text that names this call."""
        calls = self._calls.get(scope.path, [])
        own = next((outer for outer in scope.lineage() if outer in calls), None)
        return f"{scope.path}#{calls.index(own)}" if own and calls[1:] else scope.path

    def nodes_in(self, scope: Scope) -> list[Node]:
        """What ran in a call and the calls inside it, without the backward pass."""
        inside = {scope}
        for other in self._graph.scopes[scope.id + 1 :]:
            if other.parent in inside:
                inside.add(other)
        return [node for node in self._forward if node.scope in inside]

    def of_scope(self, scope: Scope) -> Target:
        """The last value that the call makes, and that is read outside it or returned."""
        graph, name, nodes = self._graph, repr(self.path_of(scope)), self.nodes_in(scope)
        own = {node.id for node in nodes}
        read = {value for node in self._forward if node.id not in own for value in node.operands}
        used = read.union(graph.returned)
        made = [value for node in nodes for value in node.outputs if self._is_result(value)]
        # A result that nothing reads may still be kept, as by `self.latest = y`.
        found = [value for value in made if value in used] or [
            value for value in made if value in graph.side_results.values()
        ]
        if not found:
            last = f" Its last op is node {nodes[-1].id} ({nodes[-1].op})." if nodes else ""
            raise UsageError(
                f"{name} makes no value that is read outside it or returned: it may give back "
                f"its input, or its result may be unused. Name a node instead.{last}"
            )
        value = found[-1]
        touching = [node for node in nodes if node.id > value.node and _touches(node, value)]
        return Target(name, (value,), touching[-1] if touching else graph.nodes[value.node], scope)

    def _is_result(self, value: Value) -> bool:
        """As opposed to updated state, such as a norm's running mean."""
        nodes = self._graph.nodes
        is_state = bool(nodes[value.node].writes) and nodes[value.buffer.node].op == PARAMETER
        return not is_state and value.type.form is not Form.GENERATOR

    @cached_property
    def _forward(self) -> list[Node]:
        """An input or weight has the scope of its first reader, which did not make it."""
        saved = saved_outputs(self._graph)
        return [
            node
            for node in self._graph.nodes
            if not node.stage and not is_leaf(node) and node.id not in saved
        ]

    @cached_property
    def _calls(self) -> dict[str, list[Scope]]:
        """By path, the calls that ran an op, in order."""
        calls: dict[str, list[Scope]] = {"": [self._graph.root]}
        seen = {self._graph.root}
        for node in self._forward:
            for scope in node.scope.lineage():
                if scope in seen:
                    break
                seen.add(scope)
                if scope.parent and scope.path != scope.parent.path:
                    calls.setdefault(scope.path, []).append(scope)
        return calls

    def _node_named(self, name: str, path: str) -> Node:
        """An input or weight, or an op by what its file calls it or one of its outputs."""
        ops = {n: names for n in self._forward if (names := op_info(n.op).names(n))}
        leaves = [node for node in self._graph.nodes if is_leaf(node) and node.label]
        named = [node for node in leaves if node.label == name]
        named = named or [node for node in ops if node.label == name]
        named = named or [node for node in ops if name in ops[node]]
        if len(named) > 1:
            ids = ", ".join(str(node.id) for node in named)
            raise UsageError(f"several arrays are named {name!r}: choose one of the nodes {ids}")
        if not named:
            known = [*filter(None, self._calls), *(str(n.label) for n in leaves)]
            if ops:
                raise _not_in_file(path, [*known, *(names[0] for names in ops.values())])
            raise _unknown(path, known)
        return named[0]


def is_leaf(node: Node) -> bool:
    """Whether a run is given this node's array."""
    return node.kind is Kind.INPUT or node.op == PARAMETER


def _touches(node: Node, value: Value) -> bool:
    return value in node.operands or any(item.buffer is value.buffer for item in node.writes)


def _not_in_file(name: str, known: Sequence[str]) -> UsageError:
    near = [item for item in known if name in item] or difflib.get_close_matches(name, known)
    hint = f"Did you mean {_listed(near)}?" if near else "See the label and scope in to_frame()."
    return UsageError(f"the file has no node, value or scope {name!r}. {hint}")


def _unknown(path: str, known: Sequence[str]) -> UsageError:
    inner = [item for item in known if item.startswith((f"{path}.", f"{path}["))]
    if inner:
        inner.sort(key=lambda item: item.count("."))
        return UsageError(
            f"{path!r} is never called itself. It holds {_listed(inner)}. If a layer around it "
            "runs as one fused op, as PyTorch's transformer layers do in eval mode without "
            "gradients, name that layer or trace with gradients on."
        )
    longer = [item for item in known if item.endswith(f".{path}")]
    near = longer or difflib.get_close_matches(path, known, cutoff=0.5)
    hint = f"Did you mean {_listed(near)}?" if near else "The paths are in to_frame().scope."
    return UsageError(
        f"no op ran in a scope {path!r}. {hint} A module that returns its input, such as Identity "
        "or a dropout in eval mode, makes no value: name what comes before it."
    )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:3])) + ", …" * (len(names) > 3)
