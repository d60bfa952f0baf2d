"""A trace as DOT, as a picture and as an offline page."""

from collections.abc import Iterable

import graphviz

from jitviz.container import FilePath, write_atomically
from jitviz.traces.trace import Trace
from jitviz.views import stored
from jitviz.views.graph.picture import draw, to_digraph
from jitviz.views.trace.feed import TraceFeed, table_of_trace


def to_dot(trace: Trace) -> graphviz.Digraph:
    return to_digraph(table_of_trace(trace))


def to_svg(
    trace: Trace, path: FilePath, expand: str | Iterable[str], layers: bool, plumbing: bool
) -> None:
    globs = expand if isinstance(expand, Iterable) and not isinstance(expand, str) else [expand]
    write_atomically(path, draw(table_of_trace(trace), globs, layers, plumbing))


def to_html(trace: Trace, path: FilePath) -> None:
    write_atomically(path, stored.page(TraceFeed(trace), trace.graph.name or "trace"))
