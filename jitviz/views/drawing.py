"""A graph as SVG, drawn by the front end's own code, so that a picture folds as the view does."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

import msgspec

from jitviz.errors import UsageError
from jitviz.ir import Graph
from jitviz.views.graph_table import GraphTable
from jitviz.views.stored import front_end


def draw(
    table: GraphTable, expand: Iterable[str] = (), layers: bool = True, plumbing: bool = False
) -> str:
    """The view as it first opens, but with the scopes open whose paths match `expand`."""
    import quickjs

    request = {
        "graph": table.read()[0],
        "look": {"layers": bool(layers), "plumbing": bool(plumbing)},
        "open": [scope for glob in expand for scope in _first_calls(table.graph, glob)],
    }
    # A context belongs to the thread that made it, so each picture gets its own.
    engine = quickjs.Context()
    engine.eval(front_end("picture.js"))
    return msgspec.json.decode(engine.get("draw")(msgspec.json.encode(request).decode()))


def _first_calls(graph: Graph, glob: str) -> list[int]:
    """The id of the first scope with each path that matches."""
    if not isinstance(glob, str):
        raise UsageError(f"expand takes the paths of scopes, such as 'h.0', not {glob!r}")
    first_by_path = {scope.path: scope.id for scope in reversed(graph.scopes[1:])}
    found = [scope for path, scope in first_by_path.items() if fnmatchcase(path, glob)]
    if not found:
        some = ", ".join(list(dict.fromkeys(scope.path for scope in graph.scopes[1:]))[:5])
        hint = f"The first paths are: {some}" if some else "This trace has no scopes"
        raise UsageError(f"no scope that ran matches {glob!r}. {hint}")
    return found
