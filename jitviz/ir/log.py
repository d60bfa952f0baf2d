"""A recorded graph: a flat log, from which nodes are built when they are first read."""

from __future__ import annotations

import threading
from dataclasses import fields
from functools import cached_property
from itertools import count
from typing import Any

from jitviz.ir.graph import Graph, Layout
from jitviz.ir.node import Array, Node
from jitviz.ir.packing import Packed, attribute_of_each, pack, pack_dict
from jitviz.ir.scope import Scope

# A row of the log has a node's fields in order, but for its id and those that only files fill.
COLUMNS = tuple(field.name for field in fields(Node))[1:-2]
WIDTH = len(COLUMNS)

_SCOPE = COLUMNS.index("scope")
_SCOPE_COLUMNS = Scope.__struct_fields__[1:]
_FEWEST_PACKED = 64


class LoggedGraph(Graph):
    """The recorder adds a row to `log` for each node, in one step, so any thread may read.

    Reading `nodes` builds those that are missing. `len`, `peek` and `amend` build none.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.log: list[Any] = []
        # Few nodes have subgraphs, so they are no column. A node's go here before its row.
        self.bodies: dict[int, tuple[Graph, ...]] = {}
        self.is_revised = False  # whether a scope was renamed after a view may have read it
        self._packed: tuple[list[Packed], list[Packed]] | None = None  # scopes and nodes
        self._closed_at = -1  # the number of nodes, once no more can come
        self._building = threading.RLock()
        super().__init__(*args, **kwargs)

    @property
    def nodes(self) -> list[Node]:
        if self.log or self._packed:
            self._build(len(self))
        return self._nodes

    @nodes.setter
    def nodes(self, nodes: list[Node]) -> None:
        self._nodes = nodes

    @property
    def scopes(self) -> list[Scope]:
        if self._packed:
            self._build(len(self))
        return self._scopes

    @scopes.setter
    def scopes(self, scopes: list[Scope]) -> None:
        self._scopes = scopes

    # These two are plain attributes, but between `close` and their next reading.
    @cached_property
    def arrays(self) -> dict[int, Array]:  # type: ignore[override]
        return dict(self._arrays())

    @cached_property
    def layouts(self) -> dict[int, Layout]:  # type: ignore[override]
        return dict(self._layouts())

    def __len__(self) -> int:
        return max(len(self.log) // WIDTH, self._closed_at, len(self._nodes))

    def between(self, start: int, stop: int) -> list[Node]:
        self._build(min(stop, len(self)))
        return self._nodes[start:stop]

    def peek(self, node_id: int) -> Node:
        row = self.log[node_id * WIDTH : (node_id + 1) * WIDTH]
        if self.bodies and row:
            return self._with_bodies([Node(node_id, *row)])[0]
        return Node(node_id, *row) if row else self.nodes[node_id]

    def column(self, name: str) -> list[Any]:
        """While recording: that field of every node."""
        return self.log[COLUMNS.index(name) :: WIDTH]

    def amend(self, node_id: int, name: str, item: object) -> None:
        """While recording: set a field that was not known when the node was logged."""
        with self._building:
            self.log[node_id * WIDTH + COLUMNS.index(name)] = item
            if node_id < len(self._nodes):
                setattr(self._nodes[node_id], name, item)

    def close(self) -> None:
        """Call when the recording has ended. A log that nobody has read is packed."""
        with self._building:
            self._closed_at = size = len(self)
            if self._nodes or size < _FEWEST_PACKED:
                self._build(len(self._nodes))  # which drops the log if it has all been read
            elif not self._packed:
                columns = [self.log[at : size * WIDTH : WIDTH] for at in range(WIDTH)]
                columns[_SCOPE] = attribute_of_each(columns[_SCOPE], "id")
                root, *inner = self._scopes
                described = [attribute_of_each(inner, name) for name in _SCOPE_COLUMNS]
                described[0] = attribute_of_each(described[0], "id")  # of the parents
                self._packed = [*map(pack, described)], [*map(pack, columns)]
                self.log, self._scopes = [], [root]
                self._arrays, self._layouts = pack_dict(self.arrays), pack_dict(self.layouts)
                del self.arrays, self.layouts

    def _with_bodies(self, nodes: list[Node]) -> list[Node]:
        for node in nodes if self.bodies else ():
            node.subgraphs = self.bodies.get(node.id, ())
        return nodes

    def _build(self, stop: int) -> None:
        """An interrupt loses nothing: each list grows in one step, before its source is dropped."""
        with self._building:
            start, scopes = len(self._nodes), self._scopes
            if self._packed and not start:
                described, columns = ([unpack() for unpack in part] for part in self._packed)
                del scopes[1:]
                for parent, *rest in zip(*described, strict=True):
                    scopes.append(Scope(len(scopes), scopes[parent], *rest))
                columns[_SCOPE] = map(scopes.__getitem__, columns[_SCOPE])
                self._nodes += self._with_bodies(list(map(Node, count(), *columns)))
            elif start < stop:
                rows = iter(self.log[start * WIDTH : stop * WIDTH])
                self._nodes += self._with_bodies(list(map(Node, count(start), *[rows] * WIDTH)))
            if len(self._nodes) == self._closed_at:
                self._packed, self.log = None, []
