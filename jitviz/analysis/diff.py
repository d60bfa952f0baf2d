"""What differs between two graphs, aligned by scope and structure."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from jitviz.analysis.causes import UNINITIALISED
from jitviz.analysis.cost import flops
from jitviz.analysis.outline import Item, Outline, is_source, unnumbered
from jitviz.analysis.sequences import Pair, align_sequences, gaps_between
from jitviz.ir import CONSTANT, Kind, Node, Stats, Value
from jitviz.ir.printing import format_argument
from jitviz.ir.tree import tree_values

if TYPE_CHECKING:
    import pandas as pd


class Change(NamedTuple):
    """One difference. `nodes` and `other_nodes` list all that it covers, weights included."""

    change: str
    node: int | None
    other_node: int | None
    op: str
    scope: str
    file: str | None
    line: int | None
    detail: str
    nodes: tuple[int, ...]
    other_nodes: tuple[int, ...]


@dataclass
class Alignment:
    pairs: dict[int, int]
    changes: list[Change]
    first_difference: Change | None  # of values, where no change of structure explains it

    def to_frame(self) -> "pd.DataFrame":
        import pandas as pd

        frame = pd.DataFrame(self.changes, columns=list(Change._fields))
        return frame.astype(dict.fromkeys(("node", "other_node", "line"), "Int64"))


def align(left: Outline, right: Outline) -> Alignment:
    """What is only in `right` is added."""
    return _Aligner(left, right).run()


def _score(item: Item, other: Item) -> float:
    if item.kind != other.kind:
        return 0
    same_weights = item.weights == other.weights != 0
    return 4 + 2 * (item.form == other.form) + (item.text == other.text) + 3 * same_weights


def _replaces(item: Item, other: Item) -> bool:
    if item.scope and other.scope:
        same_type = item.scope.type_name == other.scope.type_name != ""
        return same_type or unnumbered(item.scope.name) == unnumbered(other.scope.name)
    return bool(item.node and other.node and item.node.kind is other.node.kind)


def _pair_items(items: list[Item], others: list[Item]) -> list[Pair]:
    if [item.form for item in items] == [item.form for item in others]:
        return [(at, at) for at in range(len(items))]
    keys: list[Any] = [
        lambda item: (item.form, item.text, item.weights),
        lambda item: item.form,
        lambda item: item.kind,
    ]
    levels = [(list(map(key, items)), list(map(key, others))) for key in keys]
    pairs = align_sequences(levels, lambda at, other_at: _score(items[at], others[other_at]))
    for start, end, other_start, other_end in gaps_between(pairs, (0, len(items), 0, len(others))):
        if end - start == other_end - other_start:
            facing = zip(range(start, end), range(other_start, other_end), strict=True)
            pairs += [pair for pair in facing if _replaces(items[pair[0]], others[pair[1]])]
    return pairs


def _layers(items: list[Item], paired: set[int]) -> list[list[Node]]:
    """What has no partner: each scope as a whole, and each line's run of ops."""

    def place(at: int) -> Any:
        node = items[at].node
        return None if at in paired else (node.site,) if node else at

    return [
        [node for at in group for node in items[at].nodes()]
        for key, group in groupby(range(len(items)), place)
        if key is not None
    ]


class _Aligner:
    def __init__(self, left: Outline, right: Outline) -> None:
        self._left, self._right = left, right
        self._nodes, self._others = left.graph.nodes, right.graph.nodes
        self._pairs: dict[int, int] = {}
        self._partners: dict[int, int] = {}
        self._removed: list[list[Node]] = []
        self._added: list[list[Node]] = []

    def run(self) -> Alignment:
        self._pair_ops()
        self._pair_sources()
        changes = [
            *self._unpaired("removed", self._removed, self._left, self._pairs),
            *self._unpaired("added", self._added, self._right, self._partners),
            *self._changed(),
        ]
        # The backward pass follows from the forward pass.
        changes = [change for change in changes if self._is_forward(change)] or changes
        first_difference = self._first_difference(changes)
        changes += [first_difference] if first_difference else []
        return Alignment(self._pairs, self._in_running_order(changes), first_difference)

    def _is_forward(self, change: Change) -> bool:
        if change.node is not None:
            return not self._nodes[change.node].stage
        return not self._others[change.other_nodes[0]].stage

    def _pair(self, node: Node, other: Node) -> None:
        if node.id not in self._pairs and other.id not in self._partners:
            self._pairs[node.id], self._partners[other.id] = other.id, node.id

    def _pair_ops(self) -> None:
        pending = [(self._left.root, self._right.root)]
        while pending:
            item, other = pending.pop()
            if item.node and other.node:
                self._pair(item.node, other.node)
                if item.kind != other.kind:
                    continue  # their backward ops differ as a matter of course
            if item.children or other.children:
                pairs = _pair_items(item.children, other.children)
                pending += [(item.children[at], other.children[to]) for at, to in pairs]
                self._removed += _layers(item.children, {at for at, _ in pairs})
                self._added += _layers(other.children, {to for _, to in pairs})

    def _pair_sources(self) -> None:
        """By name where no name has shifted, and else by the ops that read them."""
        families, other_families = _families(self._nodes), _families(self._others)
        for family, members in families.items():
            if members.keys() == other_families[family].keys():
                for label, node in members.items():
                    self._pair(node, other_families[family][label])
        for node_id, other_id in sorted(self._pairs.items()):
            operands = zip(
                self._nodes[node_id].operands, self._others[other_id].operands, strict=False
            )
            for value, other_value in operands:
                source, other = self._nodes[value.node], self._others[other_value.node]
                if is_source(source) and source.op == other.op:
                    self._pair(source, other)
        for family, members in families.items():
            for label in members.keys() & other_families[family].keys():
                self._pair(members[label], other_families[family][label])
        spare = (node for node in self._others if node.kind is Kind.INPUT)
        spare = (node for node in spare if node.id not in self._partners)
        lone = [node for node in self._left.graph.inputs if node.id not in self._pairs]
        for node, other in zip(lone, spare, strict=False):
            if node.outputs[0].type == other.outputs[0].type:
                self._pair(node, other)

    def _unpaired(
        self, change: str, layers: list[list[Node]], outline: Outline, paired: dict[int, int]
    ) -> list[Change]:
        """A weight goes with the layer that reads it."""
        nodes = outline.graph.nodes
        layers = [layer for layer in layers if any(n.id not in outline.saved for n in layer)]
        lone = {node.id for node in nodes if is_source(node) and node.id not in paired}
        for layer in layers:
            read = {source for node in layer for source in node.inputs} & lone
            lone -= read
            layer += [nodes[source] for source in sorted(read)]
        lone -= {source for node_id in paired for source in nodes[node_id].inputs}
        changes = []
        for layer in [*layers, *([nodes[source]] for source in sorted(lone))]:
            main = max(layer, key=lambda node: (not is_source(node), -node.stage, flops(node)))
            ids = tuple(sorted(node.id for node in layer))
            ops = [node.op for node in layer if not is_source(node) and node.stage == main.stage]
            detail = f"{len(ops)} ops" if len(ops) > 4 else ", ".join(ops) or main.label or ""
            sides = (main.id, None) if change == "removed" else (None, main.id)
            covered = (ids, ()) if change == "removed" else ((), ids)
            changes.append(Change(change, *sides, *_place(main), detail, *covered))
        return changes

    def _changed(self) -> list[Change]:
        details = {
            node_id: self._detail(self._nodes[node_id], self._others[other_id])
            for node_id, other_id in sorted(self._pairs.items())
        }
        results = zip(
            tree_values(self._left.graph.result),
            tree_values(self._right.graph.result),
            strict=False,
        )
        for (path, value), (other_path, other) in results:
            if path == other_path and self._is_rewired(value, other) and not details[value.node]:
                details[value.node] = f"the result{path} is now the other's node {other.node}"
        return [self._change(node_id, detail) for node_id, detail in details.items() if detail]

    def _change(self, node_id: int, detail: str) -> Change:
        other_id = self._pairs[node_id]
        place = _place(self._nodes[node_id])
        return Change("changed", node_id, other_id, *place, detail, (node_id,), (other_id,))

    def _is_rewired(self, value: Value, other: Value) -> bool:
        """Reading from something added or removed is part of that change."""
        if value.node not in self._pairs or other.node not in self._partners:
            return False
        return (self._pairs[value.node], value.index) != (other.node, other.index)

    def _detail(self, node: Node, other: Node) -> str:
        if node.op != other.op:
            return f"op: {node.op} → {other.op}"
        types, other_types = _types(node), _types(other)
        if types != other_types:
            return f"type: {_listed(types)} → {_listed(other_types)}"
        if is_source(node):
            return "contents" if node.op == CONSTANT and self._data_differ(node, other) else ""
        if self._left.literals[node.id] != self._right.literals[other.id]:
            return f"arguments: {_arguments(node)} → {_arguments(other)}"
        if any(map(self._is_rewired, node.operands, other.operands)):
            return "reads other values"
        # A number that Python read is data, but a branch is structure.
        if type(node.expected) is bool and node.expected != other.expected:
            return f"condition: {node.expected} → {other.expected}"
        return f"error: {node.error} → {other.error}" if node.error != other.error else ""

    def _data_differ(self, node: Node, other: Node) -> bool:
        digests = {self._left.digest(node), self._right.digest(other)}
        return None not in digests and len(digests) > 1

    def _first_difference(self, changes: list[Change]) -> Change | None:
        stats, other_stats = self._left.stats, self._right.stats
        if stats is None or other_stats is None:
            return None
        explained = _downstream(self._nodes, {at for change in changes for at in change.nodes})
        other_explained = _downstream(
            self._others, {at for change in changes for at in change.other_nodes}
        )
        for node_id, other_id in sorted(self._pairs.items()):
            if node_id in explained or other_id in other_explained:
                continue
            node, other = self._nodes[node_id], self._others[other_id]
            name = f" of {node.label}" if node.label else ""
            for value, other_value in zip(node.outputs, other.outputs, strict=True):
                if self._nodes[value.buffer.node].op.startswith(UNINITIALISED):
                    continue
                was, now = stats.get(value), other_stats.get(other_value)
                if was and now and repr(was) != repr(now) and was != now:
                    return self._change(node_id, f"values{name}: {_range(was)} → {_range(now)}")
            if is_source(node) and self._data_differ(node, other):
                return self._change(node_id, f"values{name}, within the same range")
        return None

    def _in_running_order(self, changes: list[Change]) -> list[Change]:
        latest, follows = -1, []
        for other in self._others:
            latest = self._partners.get(other.id, latest)
            follows.append(latest)

        def position(change: Change) -> tuple[int, int]:
            if change.node is not None:
                return change.node, -1
            assert change.other_node is not None
            return follows[change.other_node], change.other_node

        return sorted(changes, key=position)


def _families(nodes: list[Node]) -> dict[tuple[str, str], dict[str, Node]]:
    families: dict[tuple[str, str], dict[str, Node]] = defaultdict(dict)
    for node in nodes:
        if is_source(node) and node.label:
            families[node.op, unnumbered(node.label)].setdefault(node.label, node)
    return families


def _downstream(nodes: list[Node], reached: set[int]) -> set[int]:
    if reached:
        for node in nodes[min(reached) :]:
            if not reached.isdisjoint(node.inputs):
                reached.add(node.id)
    return reached


def _place(node: Node) -> tuple[str, str, str | None, int | None]:
    site = node.site
    return node.op, node.scope.path, site.file if site else None, site.line if site else None


def _types(node: Node) -> list[Any]:
    return [
        value.type._replace(dynamic=False) if value.type.dynamic else value.type
        for value in node.outputs
    ]


def _listed(types: list[Any]) -> str:
    return ", ".join(map(str, types))


def _arguments(node: Node) -> str:
    keywords = [f"{name}={format_argument(item)}" for name, item in node.kwargs.items()]
    return f"({', '.join([*map(format_argument, node.args), *keywords])})"


def _range(stats: Stats) -> str:
    counts = [
        f"{count} {name}" for name, count in (("NaN", stats.nan), ("inf", stats.inf)) if count
    ]
    return ", ".join([f"{stats.min:.9g} to {stats.max:.9g}", *counts])
