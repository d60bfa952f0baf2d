"""`TrieCache`: every sequence of ops that a loop has run, with a cursor that follows the loop."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from jitviz.analysis.frames import frame_of
from jitviz.container import FilePath, write_atomically
from jitviz.display import Displayable
from jitviz.errors import UsageError
from jitviz.trie import counters
from jitviz.trie.op import Key, TrieOp, file_and_line, named_op

if TYPE_CHECKING:
    import pandas as pd

    from jitviz.trie.watch.stepper import Stepper

DEFAULT_LIMIT = 100_000


@dataclass(slots=True, eq=False)
class TrieNode:
    """One op after one sequence of ops. `hit_counter` counts its reuses.

    >>> with jv.watch() as w:
    ...     doubled = [jv.lazy.array([x]) * 2 for x in w.each([1.0, 2.0, 3.0])]
    >>> w.cache.root.successors[0].hit_counter
    2
    """

    unique_id: int
    ir_node: Any
    _op: TrieOp  # `ir_node`, or a name for one of a class that we don't know
    _parent: TrieNode | None = None
    _depth: int = 0
    hit_counter: int = 0
    _children: dict[Key, TrieNode] = field(default_factory=dict)  # the most recently used last
    _newest: TrieNode | None = None
    _ended: int = 0  # the cache's clock when a step last ended here
    _lost: bool = False  # whether a successor was evicted

    @property
    def successors(self) -> list[TrieNode]:
        """The most recently used first."""
        return list(self._children.values())[::-1]

    def __repr__(self) -> str:
        return f"<TrieNode {self.unique_id}: {self._op.op}, {self.hit_counter} hits>"

    def _promote(self, child: TrieNode) -> None:
        key = child._op.key
        try:
            self._children.pop(key, None)
        finally:
            self._children[key] = self._newest = child

    def _path(self) -> list[TrieNode]:
        """The nodes from below the root down to this one."""
        path, node = [], self
        while node._parent is not None:
            path.append(node)
            node = node._parent
        return path[::-1]


class TrieCache(Displayable):
    """Holds at most `limit` nodes, and past that evicts the least recently used branches.

    >>> cache = jv.TrieCache(limit=100)
    >>> len(cache), cache.current is cache.root
    (0, True)
    """

    def __init__(self, limit: int = DEFAULT_LIMIT) -> None:
        self._root = self._current = TrieNode(0, None, named_op("root", -1, None))
        self._leaves: dict[TrieNode, None] = {}  # the least recently used first
        self._ends: dict[int, TrieNode] = {}  # where steps ended, by id
        self._size = self._last_id = self._evicted = 0
        self._clock = 1
        self._walked = 0  # the ops of the steps that have ended
        self._inserted = 0
        self._was_cleared = False
        self._first_miss: TrieNode | None = None  # of this step
        self._last_end: TrieNode | None = None
        self._stamp = object()  # marks the arrays that this step has met
        self._thread: threading.Thread | None = None  # whose own cache this is
        self.limit = limit

    @staticmethod
    def get() -> TrieCache:
        """This thread's cache.

        >>> jv.TrieCache.get() is jv.TrieCache.get()
        True
        """
        return THREAD.own

    @property
    def root(self) -> TrieNode:
        return self._root

    @property
    def current(self) -> TrieNode:
        return self._current

    @property
    def evicted(self) -> int:
        """How many nodes the limit has cost."""
        return self._evicted

    @property
    def limit(self) -> int:
        return self._limit

    @limit.setter
    def limit(self, limit: int) -> None:
        if type(limit) is not int or limit < 1:
            raise UsageError(f"a trie's limit is a number of nodes, at least 1, not {limit!r}")
        self._limit = limit
        if self._current._depth > limit:
            self.reset_current()
        self._evict()

    def lookup(self, cls: str | type, *args: object) -> Any:
        """Move to the successor that can be reused, and return its IR node; or return None.

        `cls` is an op's name, or the class of IR nodes of your own that have `can_be_reused`.
        """
        if isinstance(cls, str):
            found = self._current._children.get((cls, *args))
        else:
            alike = (node for node in self._current.successors if isinstance(node.ir_node, cls))
            found = next((node for node in alike if node.ir_node.can_be_reused(*args)), None)
        if found is None:
            return None
        self._hit(found)
        return found.ir_node

    def set_current(self, node: TrieNode) -> None:
        """Move a successor of `current` to the front, and make it current."""
        if not isinstance(node, TrieNode) or node._parent is not self._current:
            raise UsageError(f"{node!r} is not a successor of the current node, {self._current!r}")
        self._current._promote(node)
        self._current = node

    def insert(self, ir_node: Any) -> None:
        """Put a new successor in front, and make it current."""
        if self._is_full():
            self.reset_current()
        parent = self._current
        op = ir_node
        if not isinstance(op, TrieOp) or op.key in parent._children:
            name = getattr(ir_node, "op", type(ir_node).__name__)
            op = named_op(str(name), parent._depth, object())
        if parent._children:
            counters.FORKED[0] += 1
        self._last_id += 1
        self._current = self._attach(parent, self._last_id, ir_node, op)
        self._first_miss = self._first_miss or self._current
        if self._size > self._limit:
            self._evict()

    def reset_current(self) -> None:
        """Return to the root."""
        end = self._current
        if end._parent is not None:
            end._ended = self._clock
            self._ends[end.unique_id] = self._last_end = end
        self._rewind()

    def clear(self) -> None:
        """Drop every node. Ids and the process-wide counters go on."""
        root = self._current = self._root
        root._lost = root._lost or bool(root._children)
        root._children, root._newest = {}, None
        self._leaves, self._ends, self._first_miss, self._last_end = {}, {}, None, None
        self._size = self._walked = self._inserted = 0
        self._was_cleared = True

    def dump_to_dot_file(self, path: FilePath) -> None:
        """Write the trie as `torch._lazy.ir_cache.dump` does."""
        write_atomically(path, dot_of(self))

    def to_frame(self) -> pd.DataFrame:
        """One row for each node but the root, depth first.

        >>> with jv.watch() as w:
        ...     negated = [-jv.lazy.array([x]) for x in w.each([1.0, 2.0])]
        >>> w.cache.to_frame().op.tolist()
        ['numpy.negative']
        """
        rows = []
        for parent, node in self._edges():
            op, ids = node._op, (node.unique_id, parent.unique_id)
            rows.append((*ids, op.op, node.hit_counter, *file_and_line(op.site)))
        columns = ["unique_id", "parent", "op", "hit_counter", "file", "line"]
        return frame_of(rows, columns, unique_id="int64", parent="int64", hit_counter="int64")

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        evicted = f", {self._evicted:,} evicted" if self._evicted else ""
        return f"<TrieCache: {self._size:,} nodes, {self._hits:,} hits{evicted}>"

    @property
    def _hits(self) -> int:
        return max(self._walked + self._current._depth - self._inserted, 0)

    def _hit(self, node: TrieNode) -> None:
        if self._current._newest is not node:
            self._current._promote(node)
        node.hit_counter += 1
        node._op.reuses[0] += 1
        self._current = node

    def _is_full(self) -> bool:
        """Whether this step alone fills the trie."""
        return self._current._depth >= self._limit

    def _rewind(self) -> None:
        end = self._current
        self._stamp = object()
        self._current, self._first_miss = self._root, None
        self._clock += 1
        self._walked += end._depth
        if end in self._leaves:
            self._leaves[end] = self._leaves.pop(end)

    def _abandon(self) -> None:
        """Return to the root, and forget what this step inserted."""
        end, inserted = self._current, self._first_miss
        self._rewind()
        if inserted is not None:
            before = self._size
            self._prune(end)
            self._walked -= before - self._size
            self._inserted -= before - self._size

    def _attach(self, parent: TrieNode, unique_id: int, ir_node: Any, op: TrieOp) -> TrieNode:
        node = TrieNode(unique_id, ir_node, op, parent, parent._depth + 1)
        self._leaves[node] = None
        parent._promote(node)
        self._size += 1
        self._inserted += 1
        self._leaves.pop(parent, None)
        return node

    def _evict(self) -> None:
        while self._size > self._limit:
            oldest = next((leaf for leaf in self._leaves if leaf is not self._current), None)
            if oldest is None:
                return
            before = self._size
            self._prune(oldest)._lost = True
            self._evicted += before - self._size
            counters.EVICTED[0] += before - self._size

    def _prune(self, leaf: TrieNode) -> TrieNode:
        """Remove a leaf, and the nodes above that only it needs. Return the first that stays."""
        node, used = leaf, leaf._ended
        self._leaves.pop(leaf, None)
        while (parent := node._parent) is not None and not node._children:
            if node is self._current or node._ended > used:
                self._leaves[node] = None
                break
            parent._children.pop(node._op.key, None)
            parent._newest = next(reversed(parent._children.values()), None)
            self._ends.pop(node.unique_id, None)
            self._size -= 1
            node._parent = None
            node = parent
        return node

    def _edges(self) -> Iterator[tuple[TrieNode, TrieNode]]:
        """Each parent and child, depth first in the order of `successors`."""
        pending = [(self._root, child) for child in list(self._root._children.values())]
        while pending:
            parent, node = pending.pop()
            yield parent, node
            pending += [(node, child) for child in list(node._children.values())]


class CacheStatus(NamedTuple):
    """What views read of a cache beyond its public members. Any thread may ask."""

    hits: int
    misses: int
    last_id: int
    last_end: TrieNode | None  # where the newest step ended
    was_cleared: bool
    has_thread: bool  # whether it is the own cache of a living thread


def status_of(cache: TrieCache) -> CacheStatus:
    counts = cache._hits, cache._inserted, cache._last_id
    has_thread = cache._thread is not None and cache._thread.is_alive()
    return CacheStatus(*counts, cache._last_end, cache._was_cleared, has_thread)


def dot_of(cache: TrieCache) -> str:
    lines = ["digraph G {"]
    for parent, node in cache._edges():
        name = node._op.op.replace("\\", "\\\\").replace('"', '\\"')
        lines.append(f"{parent.unique_id} -> {node.unique_id}")
        lines.append(f'{node.unique_id}[label="{name}, {node.hit_counter} hits"]')
    return "\n".join([*lines, "}\n"])


def cache_from_rows(rows: Iterable[tuple[int, int, str, int]]) -> TrieCache:
    """A cache from `(unique_id, parent, op, hit_counter)`, with siblings most recent first.

    The root has the id 0 and no row. Raises `ValueError` unless the rows form a tree under it.
    """
    below: dict[int, list[tuple[int, str, int]]] = {}
    ids = {0}
    for unique_id, parent_id, op, hits in rows:
        if unique_id in ids:
            raise ValueError(f"node {unique_id} has more than one place in the trie")
        ids.add(unique_id)
        below.setdefault(parent_id, []).append((unique_id, op, hits))
    cache = TrieCache(max(DEFAULT_LIMIT, len(ids)))
    pending = [cache.root]
    while pending:
        parent = pending.pop()
        for unique_id, op, hits in reversed(below.pop(parent.unique_id, [])):
            ir_node = named_op(op, parent._depth, unique_id)
            pending.append(cache._attach(parent, unique_id, ir_node, ir_node))
            pending[-1].hit_counter = hits
            cache._walked += hits + 1
    if below:
        raise ValueError(f"node {next(iter(below))} is not connected to the root")
    cache._last_id = max(ids)
    return cache


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.own = TrieCache()
        self.own._thread = threading.current_thread()
        self.cache = self.own  # where lazy ops go: the innermost watch's cache, or else `own`
        self.steppers: list[Stepper] = []  # those of the open watches, outermost first


THREAD = _ThreadState()
