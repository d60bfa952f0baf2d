"""The order and scopes of a graph's nodes.

Optimisers and quantisers list nodes in any order that runs, and add some without a name. Taken as
listed, one layer would be drawn as a dozen pieces.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from heapq import heapify, heappop, heappush
from itertools import groupby

import onnx

from jitviz.importers.onnx.describing import as_text, levels_of
from jitviz.importers.onnx.functions import subgraphs_of
from jitviz.importers.provenance import ScopeLevel
from jitviz.storage.records import check

Path = tuple[ScopeLevel, ...]
# A node, its metadata and its scopes.
Placed = tuple[onnx.NodeProto, dict[str, str], Path]
_Sources = list[set[int]]  # for each node, the nodes that make its operands


def arrange(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> list[Placed]:
    """In an order that runs, with each scope in as few pieces as it can be."""
    listed = list(_runnable(nodes))
    makers = {name: at for at, (node, _) in enumerate(listed) for name in node.output if name}
    sources = [{makers[name] for name in reads if name in makers} for _, reads in listed]
    metadata = [{item.key: as_text(item.value) for item in n.metadata_props} for n, _ in listed]
    named = [levels_of(as_text(node.name), metadata[at]) for at, (node, _) in enumerate(listed)]
    ends = {item.name for item in (*graph.input, *graph.output)}
    ends -= {item.name for item in graph.initializer}
    for at, (node, reads) in enumerate(listed):
        if named[at] is None and not ends.isdisjoint([*reads, *node.output]):
            named[at] = ()
    paths = _completed(named, sources)
    order = _gathered(list(range(len(listed))), paths, sources, depth=0)
    return [(listed[at][0], metadata[at], paths[at]) for at in order]


def free_names(graph: onnx.GraphProto) -> list[str]:
    """The names that a subgraph reads from the graphs around it."""
    own = {"", *(item.name for item in (*graph.input, *graph.initializer))}
    own.update(item.values.name for item in graph.sparse_initializer)
    own.update(name for node in graph.node for name in node.output)
    read = [name for node in graph.node for name in _reads(node)]
    read += [item.name for item in graph.output]
    return [name for name in dict.fromkeys(read) if name not in own]


def _reads(node: onnx.NodeProto) -> list[str]:
    return [*node.input, *(name for graph in subgraphs_of(node) for name in free_names(graph))]


def _runnable(nodes: Sequence[onnx.NodeProto]) -> Iterator[tuple[onnx.NodeProto, list[str]]]:
    """The nodes as listed, with what they read. One listed before its operands waits for them.

    The standard forbids such a list. Graph editors write it, and ONNX Runtime takes it.
    """
    unmade = {name for node in nodes for name in node.output if name}
    waiting = defaultdict(list)
    pending = deque((node, _reads(node)) for node in nodes)
    while pending:
        node, reads = entry = pending.popleft()
        if missing := next((name for name in reads if name in unmade), None):
            waiting[missing].append(entry)
            continue
        yield entry
        for name in node.output:
            unmade.discard(name)
            pending.extendleft(reversed(waiting.pop(name, [])))
    check(not waiting, f"its nodes form a cycle through {next(iter(waiting), '')!r}")


def _completed(named: list[Path | None], sources: _Sources) -> list[Path]:
    """A node without a path goes in the scope around its nearest neighbours that have one."""
    above, below = list(named), list(named)
    for at, own in enumerate(named):
        if own is None:
            for source in sources[at]:
                above[at] = _shared(above[at], above[source])
    for at in reversed(range(len(named))):
        for source in sources[at]:
            if named[source] is None:
                below[source] = _shared(below[source], below[at])
    return [_shared(*pair) or () for pair in zip(above, below, strict=True)]


def _shared(one: Path | None, other: Path | None) -> Path | None:
    if one is None or other is None or one == other:
        return other if one is None else one
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return one[: next(differing, len(other))]


def _gathered(nodes: list[int], paths: list[Path], sources: _Sources, depth: int) -> list[int]:
    """The file's own order stands unless another leaves fewer pieces."""
    if len(nodes) == 1:
        return nodes
    groups = {at: paths[at][depth] if depth < len(paths[at]) else at for at in nodes}
    pieces = [list(piece) for _, piece in groupby(nodes, groups.__getitem__)]
    if len(pieces) > len(set(groups.values())):
        pieces = min(pieces, list(_scheduled(groups, sources)), key=len)
    return [at for piece in pieces for at in _gathered(piece, paths, sources, depth + 1)]


def _scheduled(groups: dict[int, ScopeLevel | int], sources: _Sources) -> Iterator[list[int]]:
    """Each group whole, once it waits for no other. Groups that wait for each other take turns."""
    readers = defaultdict(list)
    missing = dict.fromkeys(groups, 0)
    foreign: dict[Hashable, int] = defaultdict(int)
    ready: dict[Hashable, list[int]] = defaultdict(list)
    firsts = {group: at for at, group in reversed(groups.items())}
    for at, group in groups.items():
        for source in sources[at] & groups.keys():
            readers[source].append(at)
            missing[at] += 1
            foreign[group] += groups[source] != group
        if not missing[at]:
            ready[group].append(at)
    whole = [at for group, at in firsts.items() if not foreign[group]]
    heapify(whole)
    earliest = (at for at in groups if at in missing)
    while missing:
        group, piece = groups[heappop(whole) if whole else next(earliest)], []
        while ready[group]:
            piece.append(ready[group].pop())
            del missing[piece[-1]]
            for reader in readers[piece[-1]]:
                other = groups[reader]
                missing[reader] -= 1
                if not missing[reader]:
                    ready[other].append(reader)
                if other != group:
                    foreign[other] -= 1
                    if not foreign[other]:
                        heappush(whole, firsts[other])
        yield sorted(piece)
