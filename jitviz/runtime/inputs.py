"""Checking that a call's arrays are of the kind that a graph was traced with."""

from collections.abc import Mapping, Sequence

from jitviz.dialects import dialect_named, dialect_of, overlap_groups, plain
from jitviz.errors import RETRACE, ReplayError
from jitviz.ir import PARAMETER, Array, ArrayType, Graph, Kind, Layout, Node, Value


def check_array(graph: Graph, node: Node, array: Array, *, offsets_matter: bool = False) -> None:
    """Raise `ReplayError` unless `array` can stand for this input or parameter."""
    expected = node.outputs[0].type
    dialect = dialect_of(array)
    if dialect is None:
        raise _differs(graph, node, "type", expected, type(array).__name__)
    found = dialect.type_of(array)
    if found != expected:
        for aspect in ("library", "form", "dtype", "device"):
            if getattr(found, aspect) != getattr(expected, aspect):
                was, now = getattr(expected, aspect), getattr(found, aspect)
                raise _differs(graph, node, aspect, was, now)
        if found.weak != expected.weak:
            was, now = ("weak" if kind.weak else "strong" for kind in (expected, found))
            raise _differs(graph, node, "type", was, now)
        if not _fits(found, expected):
            raise _differs(graph, node, "shape", expected.shape, found.shape)
    traced = graph.layouts.get(node.id)
    if traced and dialect.strides_matter:
        layout = dialect.layout(array)
        if layout.strides != traced.strides and _steps(layout, found) != _steps(traced, found):
            raise _differs(graph, node, "stride", traced.strides, layout.strides)
        if offsets_matter and layout.storage_offset != traced.storage_offset:
            was, now = traced.storage_offset, layout.storage_offset
            raise _differs(graph, node, "storage offset", was, now)


def has_symbolic_inputs(graph: Graph) -> bool:
    """True of a torch.export program with dynamic axes, and of no ONNX file."""
    kinds = [node.outputs[0].type for node in graph.inputs]
    named = {kind.library for kind in kinds if str in map(type, kind.shape or ())}
    return any(dialect_named(library).symbolic_capture for library in named)


def _fits(found: ArrayType, expected: ArrayType) -> bool:
    if expected.shape is None or found.shape is None:
        return expected.shape is None
    return len(found.shape) == len(expected.shape) and all(
        length == wanted or not isinstance(wanted, int)
        for length, wanted in zip(found.shape, expected.shape, strict=True)
    )


def _steps(layout: Layout, array_type: ArrayType) -> list[int]:
    """The strides that are ever taken."""
    lengths = array_type.shape if array_type.size else ()
    return [step for step, n in zip(layout.strides, lengths or (), strict=False) if n != 1]


def _differs(graph: Graph, node: Node, aspect: str, was: object, now: object) -> ReplayError:
    role = "argument" if node.kind is Kind.INPUT else "parameter"
    reader = next((other for other in graph.nodes if node.id in other.inputs), node)
    name = f"the {aspect} of {role} {node.label or node.id}"
    reason = f"{name} was {was} when traced, and is {now} now."
    return ReplayError("\n".join(filter(None, [reason, str(reader.stack or ""), RETRACE])))


def aliasing_of(
    nodes: Sequence[Node], arrays: Sequence[Array]
) -> tuple[dict[int, int], dict[int, tuple[int, int]]]:
    """What `Layout.repeats` and `Layout.overlaps` say of these arrays, by node id."""
    repeats, overlaps = {}, {}
    first_nodes: dict[int, int] = {}
    for node, array in zip(nodes, arrays, strict=True):
        # NumPy scalars are immutable, and each gets a value of its own.
        if node.outputs[0].type.form != "scalar":
            first = first_nodes.setdefault(id(plain(array)), node.id)
            if first != node.id:
                repeats[node.id] = first
    for (leader, origin), *others in overlap_groups(arrays):
        for index, address in others:
            overlaps[nodes[index].id] = (nodes[leader].id, address - origin)
    return repeats, overlaps


def check_aliasing(graph: Graph, arrays: Mapping[Value, Array], *, writes: bool) -> None:
    """Overlap matters only to a graph that `writes` to arrays from outside."""
    inputs = [graph.nodes[value.node] for value in arrays]
    inputs = sorted((node for node in inputs if node.kind is Kind.INPUT), key=lambda node: node.id)
    repeats, overlaps = aliasing_of(inputs, [arrays[node.outputs[0]] for node in inputs])
    for node in inputs:
        if (traced := graph.layouts.get(node.id)) is None:
            continue
        if repeats.get(node.id) != traced.repeats:
            raise _other_aliasing(graph, node, traced.repeats, repeats.get(node.id))
        if writes and overlaps.get(node.id) != traced.overlaps:
            partners = (p[0] if p else None for p in (traced.overlaps, overlaps.get(node.id)))
            raise _other_aliasing(graph, node, *partners)
    if writes:
        values = list(arrays)
        for group in overlap_groups(list(arrays.values())):
            members = [values[index] for index, _ in group]
            nodes = [graph.nodes[value.node] for value in members]
            has_parameter = any(node.op == PARAMETER for node in nodes)
            if has_parameter and len({value.buffer for value in members}) > 1:
                raise _other_aliasing(graph, nodes[0], None, nodes[-1].id)


def _other_aliasing(graph: Graph, node: Node, was: int | None, now: int | None) -> ReplayError:
    before, after = ("nothing" if at is None else graph.nodes[at].label for at in (was, now))
    change = "in another way" if was == now else f"with {after}"
    return ReplayError(
        f"the arguments alias differently: {node.label} shared memory with {before} when traced, "
        f"and shares it {change} now. {RETRACE}"
    )
