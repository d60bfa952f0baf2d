"""A trie as its view draws it: each chain of nodes is one box, and only some boxes are listed.

The loop may change the trie while this reads it, so nothing here counts on what it saw before.
"""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, pairwise

from jitviz.trie.cache import TrieCache, TrieNode
from jitviz.trie.op import TrieOp

MOST_CHAINS = 80
MOST_BRANCHES = 3
MORE_BRANCHES = 8


@dataclass(slots=True, eq=False)
class Chain:
    """Nodes with no fork between them, and no step's end. The root is a chain of its own."""

    nodes: list[TrieNode]
    parent: "Chain | None"
    branches: int = 0  # of its last node
    shown: int = 0
    ends_step: bool = False
    is_spare: bool = False  # held back until its parent is opened

    @property
    def id(self) -> int:
        return self.nodes[0].unique_id

    def offset_of(self, node: TrieNode) -> int:
        """How far `node` lies below the chain's first node."""
        return node._depth - self.nodes[0]._depth

    def id_ranges(self) -> list[list[int]]:
        """Its nodes' ids, as first and last. A child's id is above its parent's."""
        first, last = self.id, self.nodes[-1].unique_id
        if last - first == len(self.nodes) - 1:
            return [[first, last]]
        ranges = [[first, first]]
        for before, node in pairwise(self.nodes):
            if node.unique_id != before.unique_id + 1:
                ranges.append([node.unique_id, 0])
            ranges[-1][1] = node.unique_id
        return ranges


def op_of(node: TrieNode) -> TrieOp:
    return node._op


def chain_from(cache: TrieCache, unique_id: int) -> list[TrieNode]:
    """The nodes of the chain with this id, or none if the trie has lost it."""
    firsts = (node for _, node in cache._edges() if node.unique_id == unique_id)
    return next(map(_straight_from, firsts), [])


def _straight_from(node: TrieNode) -> list[TrieNode]:
    nodes = [node]
    while not node._ended and len(node._children) == 1 and (following := node._newest):
        nodes.append(node := following)
    return nodes


def _chosen(children: list[TrieNode]) -> list[TrieNode]:
    """The most recent, and the most used, of a node's successors."""
    recent, older = children[: MOST_BRANCHES - 1], children[MOST_BRANCHES - 1 :]
    return [*recent, max(reversed(older), key=lambda node: node.hit_counter)] if older else recent


class FoldedTrie:
    """`chains` has the newest step's path first, then the rest breadth first."""

    def __init__(self, cache: TrieCache, most: int = MOST_CHAINS) -> None:
        self.chains: list[Chain] = []
        self._cache = cache
        self._by_last: dict[TrieNode, Chain] = {}
        self._found: dict[TrieNode | None, tuple[Chain, bool] | None] = {}
        self._grow(deque([(cache.root, None, True)]), most)

    def add_spares(self, opened: Iterable[int]) -> None:
        """Add branches that the view holds back until a click: some anywhere, more where asked.

        They go with the snapshot, so that they open during a cell, and with no kernel.
        """
        for chain in self.chains.copy():
            if len(self.chains) < 2 * MOST_CHAINS:
                self._add_branches(chain)
        for chain_id in opened:
            if asked := next((chain for chain in self.chains if chain.id == chain_id), None):
                self._add_branches(asked)

    def _add_branches(self, parent: Chain) -> None:
        listed = {chain.nodes[0] for chain in self.chains}
        unlisted = (child for child in parent.nodes[-1].successors if child not in listed)
        pending = [(child, parent, False) for child in islice(unlisted, MORE_BRANCHES)]
        first = len(self.chains)
        self._grow(deque(pending), first + MORE_BRANCHES * MOST_BRANCHES)
        for chain in self.chains[first:]:
            chain.is_spare = chain.parent is parent

    def _grow(self, pending: deque[tuple[TrieNode, Chain | None, bool]], most: int) -> None:
        """`pending` has each chain's first node, its parent, and whether the newest step ran it."""
        while pending and len(self.chains) < most:
            first, parent, is_newest = pending.popleft()
            chain = Chain(_straight_from(first) if parent else [first], parent)
            self.chains.append(chain)
            self._by_last[chain.nodes[-1]] = chain
            if parent:
                parent.shown += 1
            children = chain.nodes[-1].successors
            chain.branches, chain.ends_step = len(children), bool(chain.nodes[-1]._ended)
            for rank, child in enumerate(_chosen(children)):
                if is_newest and not rank and len(self.chains) < most // 2:
                    pending.appendleft((child, chain, True))
                else:
                    pending.append((child, chain, False))

    def place_of(self, node: TrieNode | None) -> tuple[Chain, bool] | None:
        """The chain that holds `node`; or the one that it is hidden below, and True."""
        if node is not None and node not in self._found:
            self._found[node] = self._search(node)
        return self._found.get(node)

    def place_of_end(self, unique_id: int) -> tuple[Chain, bool] | None:
        """Of the node with this id, if a step ended there and the trie still has it."""
        return self.place_of(self._cache._ends.get(unique_id))

    def _search(self, node: TrieNode) -> tuple[Chain, bool] | None:
        if chain := self._by_last.get(node):
            return chain, False
        for chain in self.chains:
            offset = chain.offset_of(node)
            if 0 <= offset < len(chain.nodes) and chain.nodes[offset] is node:
                return chain, False
        above = node._parent
        while above is not None and above not in self._by_last:
            above = above._parent
        return None if above is None else (self._by_last[above], True)
