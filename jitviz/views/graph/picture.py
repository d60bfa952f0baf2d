"""Pictures of a graph: as DOT, as SVG, and an overview as a small graph of its own."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

import graphviz
import msgspec
import numpy as np

from jitviz.dialects.flow import GLUE
from jitviz.errors import UsageError
from jitviz.ir import ArrayType, Graph, GraphBuilder, Kind, ScopeKind
from jitviz.ir.printing import format_argument
from jitviz.views.dot import label
from jitviz.views.graph.body_table import BodyTable
from jitviz.views.graph.overview import Overview, Region, short_name
from jitviz.views.graph_table import GraphTable
from jitviz.views.stored import front_end

FONT = "Helvetica"
MUTED = "#6b7280"
MOST_WEIGHT_ROWS = 4
# Fill and border.
WEIGHTED = ("#dce7f9", "#8fb2ed")
FAILED = ("#fadedf", "#e5484d")
KIND_COLOURS = {
    Kind.INPUT: ("#e9eaec", "#e9eaec"),
    Kind.CONSTANT: ("#e9eaec", "#e9eaec"),
    Kind.OP: ("#f4f5f6", "#c5c9cf"),
    Kind.GUARD: ("#fdf3e0", "#d98a0b"),
    Kind.ESCAPE: ("#fbe6f3", "#d6409f"),
}


def _shape_text(array: ArrayType) -> str:
    if array.shape is None:
        return "?"
    return "×".join("?" if length is None else str(length) for length in array.shape) or "scalar"


def _box(overview: Overview, region: Region) -> dict[str, str]:
    node = overview.graph.nodes[region.nodes[0]]
    details = [
        f"{short_name(weight).rpartition('.')[2]}  {_shape_text(weight.outputs[0].type)}"
        for weight in overview.weights_of(node)[:MOST_WEIGHT_ROWS]
    ]
    fill, border = FAILED if node.error else WEIGHTED if details else KIND_COLOURS[node.kind]
    if node.op.startswith(GLUE):
        fill, border = KIND_COLOURS[Kind.INPUT]
    if node.kind is Kind.GUARD:
        details.append(f"guard: {format_argument(node.expected)}")
    if node.kind is Kind.ESCAPE:
        details.append("escape")
    if node.error:
        details.append(node.error)
    text = label(short_name(node), *details)
    return {"label": text, "fillcolor": fill, "color": border, "tooltip": label(node.op)}


def to_digraph(table: GraphTable) -> graphviz.Digraph:
    """Every op, in clusters by scope."""
    overview = Overview(table, most=len(table.graph))
    dot = graphviz.Digraph(
        "trace",
        graph_attr={"fontname": FONT, "fontsize": "10", "ranksep": "0.16", "nodesep": "0.2"}
        | {"pad": "0.15", "labeljust": "l", "style": "rounded", "color": "#d5d8dd", "nslimit": "4"},
        node_attr={"fontname": FONT, "fontsize": "10", "shape": "box", "style": "rounded,filled"}
        | {"height": "0.3", "margin": "0.08,0.06"},
        edge_attr={"fontname": FONT, "fontsize": "8", "fontcolor": MUTED, "color": "#9aa0aa"}
        | {"arrowsize": "0.5"},
    )
    # Names have the frame's ids, which inside subgraphs are not the table's.
    ids = table.inlined.ids if isinstance(table, BodyTable) else range(len(table.graph))
    # Clusters are written straight to the body, since nesting `subgraph` calls would recurse.
    pending: list[Region | None] = list(reversed(overview.root.regions))
    clusters = 0
    while pending:
        region = pending.pop()
        if region is None:
            dot.body.append("\t}\n")
        elif not region.regions:
            dot.node(f"n{ids[region.nodes[0]]}", **_box(overview, region))
        else:
            if region.is_scope:
                clusters += 1
                names = dict.fromkeys(filter(None, [region.title, region.scope.type_name]))
                dot.body.append(f"\tsubgraph cluster_{clusters} {{\n")
                dot.attr(label=label("  ".join(names)))
                pending.append(None)
            pending += reversed(region.regions)
    names_of = [f"n{ids[box.nodes[0]]}" for box in overview.boxes]
    for source, reader, value in overview.wires():
        looks = {"label": label(f" {_shape_text(value.type)}")} if value else {"style": "dashed"}
        dot.edge(names_of[source], names_of[reader], **looks)
    owners = overview.owners()
    for port, (_, following) in table.inlined.ports.items() if isinstance(table, BodyTable) else ():
        if following is not None and owners[following] >= 0:
            ends = names_of[owners[following]], names_of[owners[port]]
            dot.edge(*ends, label(" next round"), style="dotted", constraint="false")
    for index, (name, values) in enumerate(overview.table.results().items()):
        fill, border = KIND_COLOURS[Kind.INPUT]
        dot.node(f"result{index}", label(name), fillcolor=fill, color=border)
        boxes = owners[[value.node for value in values]].tolist()
        for box, value in dict(zip(boxes, values, strict=True)).items():
            if box >= 0:
                dot.edge(names_of[box], f"result{index}", label(f" {_shape_text(value.type)}"))
    return dot


def to_graph(overview: Overview, notable: int | None = None) -> Graph:
    """A graph with one node for each box, which keeps the box's time and first source line.

    The box that holds the node `notable` gets that node's line.
    """
    source = overview.graph
    builder = GraphBuilder(source.name)
    graph = builder.graph
    scopes = {source.root: graph.root}
    for region in overview.walk()[1:]:
        scope = region.scope
        if region.regions and region.is_scope and scope.parent:
            parent = scopes[scope.parent]
            scopes[scope] = graph.add_scope(parent, scope.name, ScopeKind.NAMED, scope.type_name)
    reads: list[list[int]] = [[] for _ in overview.boxes]
    for wire in overview.wires():
        reads[wire.reader].append(wire.source)
    tenths = np.array(overview.table.columns["time"])  # of a microsecond
    unknown = ArrayType("numpy", "", None)
    for index, box in enumerate(overview.boxes):
        first, last = source.nodes[box.nodes[0]], source.nodes[box.nodes[-1]]
        repeats = f"  ×{box.repeats:,}" if box.repeats > 1 else ""
        title = f"{box.title}{repeats} ({len(box.nodes):,} nodes)"
        builder.scope = next(scopes[scope] for scope in box.scope.lineage() if scope in scopes)
        builder.stack = next(
            (source.nodes[at] for at in box.nodes[box.nodes == notable]), first
        ).stack
        builder.add(
            first.op if box.is_node else f"group.{title}",
            tuple(graph.nodes[read].outputs[0] for read in reads[index]),
            types=[last.outputs[0].type if last.outputs else unknown],
            kind=first.kind if box.is_node else Kind.OP,
            time_ns=int(tenths[box.nodes].sum()) * 100,
            label=first.label if box.is_node else None,
            expected=first.expected,
            error=last.error,
        )
    return builder.finish()


def draw(
    table: GraphTable, expand: Iterable[str] = (), layers: bool = True, plumbing: bool = False
) -> str:
    """The view as it first opens, but with the scopes open whose paths match `expand`.

    The front end's own code draws it, so that a picture folds as the view does.
    """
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
