"""What differs between two graphs, aligned by scope and structure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from jitviz.analysis.arguments import changed_arguments
from jitviz.analysis.consequences import Consequences
from jitviz.analysis.cost import flops
from jitviz.analysis.frames import frame_of
from jitviz.analysis.outline import Item, Outline, is_source
from jitviz.analysis.pairing import Pairing
from jitviz.analysis.value_diff import ValueDiff
from jitviz.ir import CONSTANT, PARAMETER, ArrayType, Node, Value
from jitviz.ir.tree import tree_values

if TYPE_CHECKING:
    import pandas as pd


_CONTENTS = "contents"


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
    follows: int | None = None  # the index of the change that explains this one


@dataclass
class Alignment:
    pairs: dict[int, int]
    changes: list[Change]
    not_compared: str | None  # a sentence on what the changes cannot tell
    has_same_data: bool  # whether all inputs and weights are known to be equal
    # For a side whose bodies were inlined, the id by which users know each node.
    ids: Sequence[Sequence[int] | None] = (None, None)

    def to_frame(self) -> "pd.DataFrame":
        rows = map(self._with_ids, self.changes)
        frame = frame_of(rows, Change._fields, node="Int64", other_node="Int64", follows="Int64")
        frame.attrs["not_compared"] = self.not_compared
        return frame

    def _with_ids(self, change: Change) -> Change:
        def known(side: int, node: int | None) -> Any:
            ids = self.ids[side]
            return node if ids is None or node is None else ids[node]

        return change._replace(
            node=known(0, change.node),
            other_node=known(1, change.other_node),
            nodes=tuple(known(0, node) for node in change.nodes),
            other_nodes=tuple(known(1, node) for node in change.other_nodes),
        )


def align(left: Outline, right: Outline) -> Alignment:
    """What is only in `right` is added."""
    return _Aligner(left, right).run()


class _Aligner:
    def __init__(self, left: Outline, right: Outline) -> None:
        self._left, self._right = left, right
        self._nodes, self._others = left.graph.nodes, right.graph.nodes
        self._pairing = Pairing(left, right)
        self._pairs, self._partners = self._pairing.pairs, self._pairing.partners
        self._values = ValueDiff(left, right, self._pairs)

    def run(self) -> Alignment:
        pairing = self._pairing
        changes = [
            *self._unpaired("removed", pairing.removed, self._left, self._pairs),
            *self._unpaired("added", pairing.added, self._right, self._partners),
            *self._changed(),
            *(self._replaced(item, other) for item, other in pairing.replaced),
        ]
        # The backward pass follows from the forward pass.
        changes = [change for change in changes if self._is_forward(change)] or changes
        changes = self._with_causes(self._in_running_order(changes))
        values = self._values
        if found := values.first_difference(
            {at for change in changes for at in change.nodes},
            {at for change in changes for at in change.other_nodes},
        ):
            changes.append(self._change(*found))
        return Alignment(self._pairs, changes, values.not_compared(), values.has_same_data)

    def _with_causes(self, changes: list[Change]) -> list[Change]:
        consequences, explained = Consequences(), []
        for index, change in enumerate(changes):
            cause = None
            if change.node is not None and change.other_node is not None:
                node, other = self._nodes[change.node], self._others[change.other_node]
                if not any(map(self._is_rewired, node.operands, other.operands)):
                    cause = consequences.cause_of(node, other, set(change.nodes) - {node.id})
            consequences.add(
                index if cause is None else cause,
                [self._nodes[at] for at in change.nodes],
                [self._others[at] for at in change.other_nodes],
            )
            explained.append(change._replace(follows=cause))
        return explained

    def _is_forward(self, change: Change) -> bool:
        if change.node is not None:
            return not self._nodes[change.node].stage
        return not self._others[change.other_nodes[0]].stage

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
        in_layers = {node.id for layer in layers for node in layer}
        lone -= {source for node in nodes if node.id not in in_layers for source in node.inputs}
        changes = []
        for layer in [*layers, *([nodes[source]] for source in sorted(lone))]:
            main = _main(layer)
            ids = tuple(sorted(node.id for node in layer))
            work = [n for n in layer if not is_source(n) and n.id not in outline.saved]
            ops = [node.op for node in work if node.stage == main.stage]
            place = _place(main, _common_scope(work or layer))
            detail = f"{len(ops)} ops" if len(ops) > 4 else ", ".join(ops) or main.label or ""
            if change == "removed":
                changes.append(Change(change, main.id, None, *place, detail, ids, ()))
            else:
                changes.append(Change(change, None, main.id, *place, detail, (), ids))
        return changes

    def _replaced(self, item: Item, other: Item) -> Change:
        assert item.scope and other.scope
        nodes, others = item.nodes(), other.nodes()
        main, other_main = _main(nodes), _main(others)
        self._pairs[main.id], self._partners[other_main.id] = other_main.id, main.id
        detail = f"layer: {item.scope.type_name} → {other.scope.type_name}"
        ids, other_ids = (tuple(node.id for node in layer) for layer in (nodes, others))
        return Change("changed", main.id, other_main.id, *_place(main), detail, ids, other_ids)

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
        details = {at: text for at, text in details.items() if text and at not in self._left.saved}
        changes = {at: self._change(at, detail) for at, detail in details.items()}
        self._fold_weights(changes)
        return list(changes.values())

    def _fold_weights(self, changes: dict[int, Change]) -> None:
        """A weight of another shape, and its transpose, are part of the op that uses them."""
        weights: set[int] = set()
        for node in self._nodes if changes else ():
            if node.op == PARAMETER or (
                node.is_view and node.inputs and weights.issuperset(node.inputs)
            ):
                weights.add(node.id)
            for source in node.inputs:
                if source in weights and source in changes and node.id in self._pairs:
                    folded = changes.pop(source)
                    own = changes.get(node.id) or self._change(node.id, folded.detail)
                    changes[node.id] = own._replace(
                        detail=self._with_weight(own, folded),
                        nodes=folded.nodes + own.nodes,
                        other_nodes=folded.other_nodes + own.other_nodes,
                    )

    def _with_weight(self, change: Change, weight: Change) -> str:
        """Describe the op by the weight that differs, which says more than its output's type."""
        if len(change.nodes) > 1 or change.detail == weight.detail:
            # Name the largest weight: `addmm` reads its bias before its matrix.
            sizes = (self._nodes[item.nodes[0]].outputs[0].type.size for item in (change, weight))
            if next(sizes) >= next(sizes):
                return change.detail
        own = [part for part in change.detail.split("; ") if not part.startswith("type")]
        return "; ".join(dict.fromkeys([*own, weight.detail]))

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
        arguments = []
        if not is_source(node) and self._left.literals[node.id] != self._right.literals[other.id]:
            arguments = changed_arguments(node, other)
        types, other_types = _types(node), _types(other)
        if types != other_types:
            arguments = [argument for argument in arguments if not argument.is_size]
        if arguments:
            return "; ".join(map(str, arguments))
        if types != other_types:
            name = f" of {node.label}" if node.label else ""
            if len(types) == len(other_types):
                pairs = [
                    pair for pair in zip(types, other_types, strict=True) if pair[0] != pair[1]
                ]
                types, other_types = map(list, zip(*pairs, strict=True))
            return f"type{name}: {_listed(types)} → {_listed(other_types)}"
        patches = self._left.patches.get(node.id), self._right.patches.get(other.id)
        if patches[0] != patches[1]:
            side = "the first" if patches[0] else "the second"
            where = "separately in each" if all(patches) else f"in {side}"
            return f"{node.label or ''} patched {where} trace".lstrip()
        if is_source(node):
            is_other_constant = node.op == CONSTANT and self._values.data_differ(node, other)
            return _CONTENTS if is_other_constant else ""
        if any(map(self._is_rewired, node.operands, other.operands)):
            return "reads other values"
        # A number that Python read is data, but a branch is structure.
        if type(node.expected) is bool and node.expected != other.expected:
            return f"condition: {node.expected} → {other.expected}"
        return f"error: {node.error} → {other.error}" if node.error != other.error else ""

    def _in_running_order(self, changes: list[Change]) -> list[Change]:
        """In the order they ran, but with changes of a constant's data last."""
        latest, follows = -1, []
        for other in self._others:
            latest = self._partners.get(other.id, latest)
            follows.append(latest)

        def position(change: Change) -> tuple[bool, int, int]:
            if change.node is not None:
                return change.detail == _CONTENTS, change.node, -1
            assert change.other_node is not None
            return False, follows[change.other_node], change.other_node

        return sorted(changes, key=position)


def _main(layer: list[Node]) -> Node:
    return max(layer, key=lambda node: (not is_source(node), -node.stage, flops(node)))


def _common_scope(nodes: list[Node]) -> str:
    scopes = {node.scope for node in nodes}
    shared = set.intersection(*(set(scope.lineage()) for scope in scopes))
    return max(shared, key=lambda scope: scope.id).path


def _place(node: Node, scope: str | None = None) -> tuple[str, str, str | None, int | None]:
    site = node.site
    path = node.scope.path if scope is None else scope
    return node.op, path, site.file if site else None, site.line if site else None


def _types(node: Node) -> list[ArrayType]:
    return [
        value.type._replace(dynamic=False) if value.type.dynamic else value.type
        for value in node.outputs
    ]


def _listed(types: list[ArrayType]) -> str:
    return ", ".join(map(str, types))
