"""A trace as DOT, as a picture and as an offline page."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

import graphviz

from jitviz.container import write_atomically
from jitviz.views import stored
from jitviz.views.drawing import draw
from jitviz.views.graph_table import GraphTable
from jitviz.views.picture import to_digraph
from jitviz.views.trace_feed import TraceFeed

if TYPE_CHECKING:
    from jitviz.capture.trace import Trace


def to_dot(trace: Trace) -> graphviz.Digraph:
    return to_digraph(GraphTable(trace.graph))


def to_svg(
    trace: Trace,
    path: str | os.PathLike[str],
    expand: str | Iterable[str],
    layers: bool,
    plumbing: bool,
) -> None:
    globs = expand if isinstance(expand, Iterable) and not isinstance(expand, str) else [expand]
    write_atomically(path, draw(GraphTable(trace.graph), globs, layers, plumbing))


def to_html(trace: Trace, path: str | os.PathLike[str]) -> None:
    write_atomically(path, stored.page(TraceFeed(trace), trace.graph.name or "trace"))
