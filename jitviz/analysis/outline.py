"""A graph as a tree of scopes and ops, with the keys by which two such trees are aligned."""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from jitviz.analysis.saved_outputs import saved_outputs
from jitviz.dialects import dialect_named
from jitviz.errors import MissingExtraError
from jitviz.ir import CONSTANT, Form, Graph, Kind, Node, Scope, Stats, Value, map_leaves
from jitviz.runtime.patches import Patch
from jitviz.runtime.value_store import ValueStore

_NUMBER = re.compile(r"\d+")
_SAMPLED_ELEMENTS = 16


def unnumbered(name: str) -> str:
    """Inserting a layer renumbers those after it."""
    return _NUMBER.sub("#", name)


def is_source(node: Node) -> bool:
    return node.kind is Kind.INPUT or node.kind is Kind.CONSTANT


def literals_of(node: Node) -> str:
    """The arguments without their arrays. As text, `1` differs from `1.0` and NaN equals NaN."""
    arguments = (node.args, dict(sorted(node.kwargs.items())))
    return repr(map_leaves(arguments, lambda leaf: ... if type(leaf) is Value else leaf))


@dataclass(slots=True, eq=False)
class Item:
    """A scope with what ran in it, or an op with its backward ops."""

    node: Node | None = None
    scope: Scope | None = None
    children: list["Item"] = field(default_factory=list)
    kind: Hashable = None
    # Hashes of all that is in it: shapes and literals; the source text; samples of the weights.
    form: int = 0
    text: int = 0
    weights: int = 0

    def nodes(self) -> list[Node]:
        found, pending = [], [self]
        while pending:
            item = pending.pop()
            found += [item.node] if item.node else []
            pending += item.children
        return sorted(found, key=lambda node: node.id)


class Outline:
    def __init__(
        self,
        graph: Graph,
        stats: Mapping[Value, Stats] | None = None,
        value_store: ValueStore | None = None,
        patches: Mapping[int, list[Patch]] | None = None,
    ) -> None:
        self.graph = graph
        self.stats = stats
        self.patches = patches or {}  # by node
        self._value_store = value_store
        originals = value_store.originals if value_store else {}
        self.arrays = graph.arrays | {value.node: array for value, array in originals.items()}
        self.literals: dict[int, str] = {}
        self._samples: dict[int, int] = defaultdict(int)
        self._scopes = {0: Item(scope=graph.root)}
        ops: dict[int, Item] = {}
        self.saved = saved_outputs(graph)
        for node in graph.nodes:
            if is_source(node):
                self._samples[node.id] = self._sample(node)
                continue
            ops[node.id] = self._op_item(node)
            owner = node.inputs[0] if node.id in self.saved else node.forward
            parent = None if owner is None else ops.get(owner)
            (parent or self._scope_item(node.scope)).children.append(ops[node.id])
        for scope_id in sorted(self._scopes, reverse=True):
            item = self._scopes[scope_id]
            item.form = hash((item.kind, *(child.form for child in item.children)))
            item.text = hash(tuple(child.text for child in item.children))
            item.weights = sum(child.weights for child in item.children)
        self.root = self._scopes[0]

    def _op_item(self, node: Node) -> Item:
        literals = self.literals[node.id] = literals_of(node)
        form = hash((node.op, literals, *(value.type.shape for value in node.outputs)))
        weights = sum(self._samples.get(value.node, 0) for value in node.operands)
        text = hash(node.site.text) if node.site else 0
        return Item(node, kind=node.op, form=form, text=text, weights=weights)

    def _scope_item(self, scope: Scope) -> Item:
        if scope.id not in self._scopes:
            missing = [outer for outer in scope.lineage() if outer.id not in self._scopes]
            for inner in reversed(missing):
                assert inner.parent is not None
                item = Item(scope=inner, kind=(inner.type_name, unnumbered(inner.name)))
                self._scopes[inner.id] = item
                self._scopes[inner.parent.id].children.append(item)
        return self._scopes[scope.id]

    def _sample(self, node: Node) -> int:
        """What tells one of several equal layers from another."""
        if node.id not in self.arrays or node.outputs[0].type.form is not Form.ARRAY:
            return 0
        observed = node.outputs[0].type
        is_data = node.kind is Kind.INPUT and (node.label or "").isidentifier()
        if is_data or observed.device == "meta" or node.id in self.patches:
            return 0
        try:
            data = dialect_named(observed.library).first_elements(
                self.arrays[node.id], _SAMPLED_ELEMENTS
            )
        except MissingExtraError:
            return 0
        return hash(data.tobytes())

    def digest(self, node: Node) -> str | None:
        """A hash of an input, weight or constant, if it is still as it was traced."""
        if node.id not in self.arrays or node.outputs[0].type.form is Form.GENERATOR:
            return None
        try:
            if node.op != CONSTANT and not (
                self._value_store and self._value_store.is_intact(node.outputs[0])
            ):
                return None
            return dialect_named(node.outputs[0].type.library).digest(self.arrays[node.id])
        except MissingExtraError:
            return None
