"""A trie folded for the eye: each straight run of nodes is one box, and few boxes are shown.

The loop may change the trie while this reads it, so nothing here counts on what it saw before.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

from jitviz.trie.cache import TrieCache, TrieNode

MOST_RUNS = 80
MOST_BRANCHES = 3
MORE_BRANCHES = 8


@dataclass(slots=True, eq=False)
class Run:
    """Nodes with no fork between them, and no step's end. The root is a run of its own."""

    nodes: list[TrieNode]
    parent: Run | None
    branches: int = 0  # of its last node
    shown: int = 0
    is_spare: bool = False  # held back until its parent is opened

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
        self._firsts: set[TrieNode] = set()
        self._grow(deque([(cache.root, None, True)]), most_runs)

    def add_spares(self, opened: Iterable[int]) -> None:
        """Add branches that the view holds back until a click: some anywhere, more where asked.

        They go with the snapshot, so that they open during a cell, and with no kernel.
        """
        for run in self.runs.copy():
            if len(self.runs) < 2 * MOST_RUNS:
                self._add_branches(run)
        for run_id in opened:
            if asked := next((run for run in self.runs if run.id == run_id), None):
                self._add_branches(asked)

    def _add_branches(self, parent: Run) -> None:
        children = list(parent.nodes[-1]._children.values())
        unlisted = (child for child in reversed(children) if child not in self._firsts)
        pending = deque((child, parent, False) for child in islice(unlisted, MORE_BRANCHES))
        first = len(self.runs)
        self._grow(pending, first + MORE_BRANCHES * MOST_BRANCHES)
        for run in self.runs[first:]:
            run.is_spare = run.parent is parent

    def _grow(self, pending: deque[Any], most_runs: int) -> None:
        """`pending` has each run's first node, its parent, and whether the newest step ran it."""
        while pending and len(self.runs) < most_runs:
            first, parent, is_newest = pending.popleft()
            run = Run(straight_from(first) if parent else [first], parent)
            self.runs.append(run)
            self._firsts.add(first)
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
