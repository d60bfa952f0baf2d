"""A graph as DOT, and an outline as a small graph of its own."""

import graphviz
import numpy as np

from jitviz.ir import NO_KWARGS, ArrayType, Graph, Kind, Node, ScopeKind, Value
from jitviz.ir.printing import format_argument
from jitviz.views.dot import printable
from jitviz.views.graph_table import GraphTable
from jitviz.views.outline import Outline, Part, short_name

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


def _label(*lines: str) -> str:
    """Graphviz reads backslashes and entities even in plain labels, so both are escaped."""
    texts = [graphviz.escape(printable(line).replace("&", "&amp;")) for line in lines]
    return graphviz.nohtml("\\n".join(texts))


def _shape_text(array: ArrayType) -> str:
    if array.shape is None:
        return "?"
    return "×".join("?" if length is None else str(length) for length in array.shape) or "scalar"


def _group_title(part: Part) -> str:
    return part.title + (f"  ×{part.repeats:,}" if part.repeats > 1 else "")


def _box(outline: Outline, part: Part) -> dict[str, str]:
    node = outline.graph.nodes[part.nodes[0]]
    details = [
        f"{short_name(weight).rpartition('.')[2]}  {_shape_text(weight.outputs[0].type)}"
        for weight in outline.weights_of(node)[:MOST_WEIGHT_ROWS]
    ]
    fill, border = FAILED if node.error else WEIGHTED if details else KIND_COLOURS[node.kind]
    if node.kind is Kind.GUARD:
        details.append(f"guard: {format_argument(node.expected)}")
    if node.kind is Kind.ESCAPE:
        details.append("escape")
    if node.error:
        details.append(node.error)
    label = _label(short_name(node), *details)
    return {"label": label, "fillcolor": fill, "color": border, "tooltip": _label(node.op)}


def to_digraph(table: GraphTable) -> graphviz.Digraph:
    """Every op, in clusters by scope."""
    outline = Outline(table, most=len(table.graph))
    dot = graphviz.Digraph(
        "trace",
        graph_attr={"fontname": FONT, "fontsize": "10", "ranksep": "0.16", "nodesep": "0.2"}
        | {"pad": "0.15", "labeljust": "l", "style": "rounded", "color": "#d5d8dd", "nslimit": "4"},
        node_attr={"fontname": FONT, "fontsize": "10", "shape": "box", "style": "rounded,filled"}
        | {"height": "0.3", "margin": "0.08,0.06"},
        edge_attr={"fontname": FONT, "fontsize": "8", "fontcolor": MUTED, "color": "#9aa0aa"}
        | {"arrowsize": "0.5"},
    )
    # Clusters are written straight to the body, since nesting `subgraph` calls would recurse.
    pending: list[Part | None] = list(reversed(outline.root.parts))
    clusters = 0
    while pending:
        part = pending.pop()
        if part is None:
            dot.body.append("\t}\n")
        elif not part.parts:
            dot.node(f"n{part.nodes[0]}", **_box(outline, part))
        else:
            if part.is_scope:
                clusters += 1
                names = dict.fromkeys(filter(None, [part.title, part.scope.type_name]))
                dot.body.append(f"\tsubgraph cluster_{clusters} {{\n")
                dot.attr(label=_label("  ".join(names)))
                pending.append(None)
            pending += reversed(part.parts)
    names_of = [f"n{box.nodes[0]}" for box in outline.boxes]
    for source, reader, value in outline.wires():
        looks = {"label": _label(f" {_shape_text(value.type)}")} if value else {"style": "dashed"}
        dot.edge(names_of[source], names_of[reader], **looks)
    owners = outline.owners()
    for index, (name, values) in enumerate(outline.table.results().items()):
        fill, border = KIND_COLOURS[Kind.INPUT]
        dot.node(f"result{index}", _label(name), fillcolor=fill, color=border)
        boxes = owners[[value.node for value in values]].tolist()
        for box, value in dict(zip(boxes, values, strict=True)).items():
            if box >= 0:
                dot.edge(names_of[box], f"result{index}", _label(f" {_shape_text(value.type)}"))
    return dot


def to_graph(outline: Outline) -> Graph:
    """A graph with one node for each box, which keeps the box's time and first source line."""
    source = outline.graph
    graph = Graph(source.name)
    scopes = {source.root: graph.root}
    for part in outline.walk()[1:]:
        if part.parts and part.is_scope and part.scope.parent:
            scope = part.scope
            scopes[scope] = graph.add_scope(
                scopes[part.scope.parent], scope.name, ScopeKind.NAMED, scope.type_name
            )
    reads: list[list[int]] = [[] for _ in outline.boxes]
    for wire in outline.wires():
        reads[wire.reader].append(wire.source)
    tenths = np.array(outline.table.columns["time"])  # of a microsecond
    unknown = ArrayType("numpy", "", None)
    for index, box in enumerate(outline.boxes):
        first, last = source.nodes[box.nodes[0]], source.nodes[box.nodes[-1]]
        title = f"{_group_title(box)} ({len(box.nodes):,} nodes)"
        graph.nodes.append(
            Node(
                index,
                first.kind if box.is_node else Kind.OP,
                first.op if box.is_node else f"group.{title}",
                tuple(graph.nodes[read].outputs[0] for read in reads[index]),
                NO_KWARGS,
                (Value(index, 0, last.outputs[0].type if last.outputs else unknown),),
                next(scopes[scope] for scope in box.scope.lineage() if scope in scopes),
                first.stack,
                time_ns=int(tenths[box.nodes].sum()) * 100,
                label=first.label if box.is_node else None,
                expected=first.expected,
                error=last.error,
            )
        )
    return graph
