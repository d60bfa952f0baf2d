"""A trie folded for the eye: each straight run of nodes is one box, and few boxes are shown.

The loop may change the trie while this reads it, so nothing here counts on what it saw before.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from itertools import pairwise

from jitviz.trie.cache import TrieCache, TrieNode

MOST_RUNS = 80
MOST_BRANCHES = 3


@dataclass(slots=True, eq=False)
class Run:
    """Nodes with no fork between them, and no step's end. The root is a run of its own."""

    nodes: list[TrieNode]
    parent: Run | None
    branches: int = 0  # of its last node
    shown: int = 0

    @property
    def id(self) -> int:
        return self.nodes[0].unique_id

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


def straight_from(node: TrieNode) -> list[TrieNode]:
    nodes = [node]
    while not node._ended and len(node._children) == 1 and (following := node._newest):
        nodes.append(node := following)
    return nodes


def _chosen(children: list[TrieNode]) -> list[TrieNode]:
    """The most recent, and the most used, of children that are listed oldest first."""
    if len(children) <= MOST_BRANCHES:
        return children[::-1]
    older, recent = children[: 1 - MOST_BRANCHES], children[1 - MOST_BRANCHES :]
    return [*recent[::-1], max(older, key=lambda node: node.hit_counter)]


class Folded:
    """`runs` has the newest step's path first, then the rest breadth first."""

    def __init__(self, cache: TrieCache, most_runs: int = MOST_RUNS) -> None:
        self.runs: list[Run] = []
        self._by_last: dict[TrieNode, Run] = {}
        self._found: dict[TrieNode, tuple[Run, bool] | None] = {}
        pending: deque[tuple[TrieNode, Run | None, bool]] = deque([(cache.root, None, True)])
        while pending and len(self.runs) < most_runs:
            first, parent, is_newest = pending.popleft()
            run = Run(straight_from(first) if parent else [first], parent)
            self.runs.append(run)
            self._by_last[run.nodes[-1]] = run
            if parent:
                parent.shown += 1
            children = list(run.nodes[-1]._children.values())
            run.branches = len(children)
            for rank, child in enumerate(_chosen(children)):
                if is_newest and not rank and len(self.runs) < most_runs // 2:
                    pending.appendleft((child, run, True))
                else:
                    pending.append((child, run, False))

    def place_of(self, node: TrieNode) -> tuple[Run, bool] | None:
        """The run that holds `node`; or the one that it is hidden below, and True."""
        if node not in self._found:
            self._found[node] = self._search(node)
        return self._found[node]

    def _search(self, node: TrieNode) -> tuple[Run, bool] | None:
        if run := self._by_last.get(node):
            return run, False
        for run in self.runs:
            offset = node._depth - run.nodes[0]._depth
            if 0 <= offset < len(run.nodes) and run.nodes[offset] is node:
                return run, False
        above = node._parent
        while above is not None and above not in self._by_last:
            above = above._parent
        return None if above is None else (self._by_last[above], True)
