"""Which node of one graph stands for which of another."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from itertools import groupby

from jitviz.analysis.outline import Item, Outline, is_source, unnumbered
from jitviz.analysis.sequences import Pair, align_sequences, gaps_between
from jitviz.ir import Kind, Node


class Pairing:
    """`removed` and `added` hold the ops that have no partner, layer by layer."""

    def __init__(self, left: Outline, right: Outline) -> None:
        self._left, self._right = left, right
        self._nodes, self._others = left.graph.nodes, right.graph.nodes
        self.pairs: dict[int, int] = {}
        self.partners: dict[int, int] = {}  # the same, from the right to the left
        self.removed: list[list[Node]] = []
        self.added: list[list[Node]] = []
        self.replaced: list[tuple[Item, Item]] = []
        self._pair_ops()
        self._pair_sources()

    def _pair(self, node: Node, other: Node) -> None:
        if node.id not in self.pairs and other.id not in self.partners:
            self.pairs[node.id], self.partners[other.id] = other.id, node.id

    def _pair_ops(self) -> None:
        pending = [(self._left.root, self._right.root)]
        while pending:
            item, other = pending.pop()
            if _are_other_layers(item, other):
                self.replaced.append((item, other))
                continue
            if item.node and other.node:
                self._pair(item.node, other.node)
                if item.kind != other.kind:
                    continue  # their backward ops differ as a matter of course
            if item.children or other.children:
                pairs = _pair_items(item.children, other.children)
                pending += [(item.children[at], other.children[to]) for at, to in pairs]
                self.removed += _layers(item.children, {at for at, _ in pairs})
                self.added += _layers(other.children, {to for _, to in pairs})

    def _pair_sources(self) -> None:
        """Pair inputs and weights by name; or, where layers were renumbered, by their readers."""
        families, other_families = _families(self._nodes), _families(self._others)
        for family, members in families.items():
            if members.keys() == other_families[family].keys():
                for label, node in members.items():
                    self._pair(node, other_families[family][label])
        for node_id, other_id in sorted(self.pairs.items()):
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
        spare = (node for node in spare if node.id not in self.partners)
        lone = [node for node in self._left.graph.inputs if node.id not in self.pairs]
        for node, other in zip(lone, spare, strict=False):
            if node.outputs[0].type == other.outputs[0].type:
                self._pair(node, other)
        # What is left may be read by no op, as a constant that is returned.
        others = _unpaired_constants(self._others, self.partners)
        for key, nodes in _unpaired_constants(self._nodes, self.pairs).items():
            for node, other in zip(nodes, others[key], strict=False):
                self._pair(node, other)


def _unpaired_constants(nodes: list[Node], paired: dict[int, int]) -> dict[Hashable, list[Node]]:
    """Those that no op reads, by scope and type."""
    lone = {node.id for node in nodes if node.kind is Kind.CONSTANT and node.id not in paired}
    for node in nodes if lone else ():
        lone.difference_update(node.inputs)
    found: dict[Hashable, list[Node]] = defaultdict(list)
    for node in map(nodes.__getitem__, sorted(lone)):
        found[node.op, node.label, node.scope.path, node.outputs[0].type].append(node)
    return found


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
    keys: list[Callable[[Item], Hashable]] = [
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

    def place(at: int) -> Hashable:
        node = items[at].node
        return None if at in paired else (node.site,) if node else at

    return [
        [node for at in group for node in items[at].nodes()]
        for key, group in groupby(range(len(items)), place)
        if key is not None
    ]


def _are_other_layers(item: Item, other: Item) -> bool:
    """Whether these are modules of different classes, with none inside them."""
    if not item.scope or not other.scope or not item.scope.parent or item.form == other.form:
        return False
    children = [*item.children, *other.children]
    return item.scope.type_name != other.scope.type_name and all(child.node for child in children)


def _families(nodes: list[Node]) -> dict[tuple[str, str], dict[str, Node]]:
    families: dict[tuple[str, str], dict[str, Node]] = defaultdict(dict)
    for node in nodes:
        if is_source(node) and node.label:
            families[node.op, unnumbered(node.label)].setdefault(node.label, node)
    return families
