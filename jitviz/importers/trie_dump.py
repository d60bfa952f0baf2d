"""The DOT files of `torch._lazy.ir_cache.dump` and `TrieCache.dump_to_dot_file`."""

import os
import re

from jitviz import container
from jitviz.errors import FormatError
from jitviz.importers import dot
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
        graph = dot.parse(data.decode("utf-8-sig"))
    except ValueError as error:
        raise FormatError(f"{name} is truncated, or is no dump in UTF-8: {error}") from error
    try:
        return cache_from_rows(_rows(graph))
    except ValueError as error:
        raise FormatError(f"{name} is a DOT file, but not a trie dump: {error}") from error


def _rows(graph: dot.Digraph) -> list[tuple[int, int, str, int]]:
    parents_of: dict[str, list[str]] = {}
    for parent, child in graph.edges:
        parents_of.setdefault(child, []).append(parent)
    rows = []
    for node, text in graph.labels.items():
        if not node.isdecimal():
            raise ValueError(f"the node {node!r} has no number for a name")
        parents = parents_of.get(node, [])
        if node == "0" and not parents:
            continue
        label = _LABEL.fullmatch(text)
        if label is None or len(parents) != 1:
            raise ValueError(f'node {node} needs one parent, and a label like "aten::mm, 4 hits"')
        rows.append((int(node), int(parents[0]), label[1], int(label[2])))
    return rows
