"""The DOT files of `torch._lazy.ir_cache.dump` and `TrieCache.dump_to_dot_file`."""

import os
import re

import pygraphviz

from jitviz import container
from jitviz.errors import FormatError
from jitviz.trie.cache import TrieCache, cache_from_rows

MAX_BYTES = 2**28
_LABEL = re.compile(r"(.+), (\d{1,18}) hits", re.DOTALL)


def load(path: container.FilePath) -> TrieCache:
    name = os.fspath(path)
    with container.reading(path) as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise FormatError(f"{name} is past the limit of {MAX_BYTES:,} bytes for a trie dump")
    try:
        graph = pygraphviz.AGraph().from_string(data.decode("utf-8-sig"))
    except ValueError as error:
        raise FormatError(f"{name} is truncated, or is not a DOT file in UTF-8") from error
    try:
        return cache_from_rows(_rows(graph))
    except ValueError as error:
        raise FormatError(f"{name} is a DOT file, but not a trie dump: {error}") from error


def _rows(graph: pygraphviz.AGraph) -> list[tuple[int, int, str, int]]:
    rows = []
    for node in graph.nodes():
        if not node.isdecimal():
            raise ValueError(f"the node {str(node)!r} has no number for a name")
        parents = [parent for parent, _ in graph.in_edges_iter(node)]
        if node == "0" and not parents:
            continue
        label = _LABEL.fullmatch(node.attr.get("label") or "")
        if label is None or len(parents) != 1:
            raise ValueError(f'node {node} needs one parent, and a label like "aten::mm, 4 hits"')
        rows.append((int(node), int(parents[0]), label[1], int(label[2])))
    return rows
