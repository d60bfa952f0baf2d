"""The array libraries: how their arrays are described, and their ops named and evaluated."""

# ruff: noqa: F401
from collections.abc import Callable, Sequence
from contextlib import suppress

from jitviz.dialects import jax, numpy, onnx, torch
from jitviz.dialects.base import Dialect, Wrapper, per_class, plain
from jitviz.dialects.flow import Flow, Port
from jitviz.dialects.registry import (
    LIBRARIES,
    Library,
    dialect_named,
    dialect_of,
    find_library,
    imported_dialects,
    library_of_op,
    op_info,
    register,
)
from jitviz.ir import Array, ArrayType, Graph, Kind, Node, Stats, Value

register(numpy.LIBRARY)
register(onnx.LIBRARY)
register(torch.LIBRARY)
register(jax.LIBRARY)


def draws(graph: Graph, node: Node) -> bool:
    """Whether running the node reads a generator that the program did not seed itself."""
    info = op_info(node.op)
    if node.kind is Kind.OP and (library := find_library(node.op)):
        return dialect_named(library.name).draws(graph, node, info)
    return node.kind is Kind.GUARD and info.is_random and info.has_hidden_state


def flow_of(node: Node) -> Flow:
    """How a node runs its subgraphs. Of an unknown or malformed one, only that it has them."""
    with suppress(LookupError, TypeError, ValueError):
        if (flow := op_info(node.op).flow(node)) and flow.fits(node):
            return flow
    return Flow([[Port()] * len(body.inputs) for body in node.subgraphs])


def type_inside(node: Node, kind: ArrayType) -> ArrayType:
    """The type of a body's input as one of `node`'s own library, if that only borrows arrays."""
    library = find_library(node.op)
    is_borrowed = library and library.borrows_arrays == kind.library
    return kind._replace(library=library.name) if library and is_borrowed else kind


def start_stats(value: Value, array: Array, op: str) -> Stats | Callable[[], Stats] | None:
    """`Dialect.stats` of what `op` gave, without what is no part of the program's data."""
    info = op_info(op)
    found = None if info.is_opaque(value) else dialect_named(value.type.library).stats(array)
    if found is None or not info.is_log_sum(value):
        return found
    return (lambda: found()._replace(inf=0)) if callable(found) else found._replace(inf=0)


def arrays_in(result: object) -> list[Array]:
    """The arrays that an op returned, in order."""
    if isinstance(result, tuple | list):
        return [array for item in result for array in arrays_in(item)]
    return [result] if dialect_of(result) else []


def overlap_groups(arrays: Sequence[Array]) -> list[list[tuple[int, int]]]:
    """Group arrays whose memory may overlap. A group lists `(index, address)` by index."""
    groups: list[list[tuple[int, int]]] = []
    extents = []
    for index, array in enumerate(arrays):
        dialect = dialect_of(array)
        if extent := dialect and dialect.extent(array):
            extents.append((*extent, index))
        else:
            groups.append([(index, 0)])
    reach = 0
    for start, end, index in sorted(extents):
        if start >= reach:
            groups.append([])
        groups[-1].append((index, start))
        reach = max(reach, end)
    return [sorted(group) for group in groups]
