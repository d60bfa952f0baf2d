"""Which of a fused kernel's ops an error comes from.

A kernel stores only its last value. But it was generated from a graph, which can be run an op at
a time, in float32 where the kernel also keeps that. If this gives the kernel's own result, it is a
true model. Eager's values are then put in, one op after another, and an op's share of the error is
how far the result moves.
"""

from collections.abc import Collection, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import fx

from jitviz.dialects import dialect_of
from jitviz.dialects.torch.compiled import Program
from jitviz.dialects.torch.dialect import DIALECT
from jitviz.dialects.torch.private import inductor
from jitviz.ir import Array, map_leaves
from jitviz.lowering.core.accuracy import Distance, distance
from jitviz.lowering.torch_compile.running import ProgramRun

MOST_EVALUATIONS = 20_000
_HALVES = (torch.float16, torch.bfloat16)
_TRUE_WITHIN = 0.25  # of the error that is to be explained


class Interior(NamedTuple):
    node: fx.Node
    eager: Array


def error_between(array: Array, reference: Array) -> Distance:
    pair = []
    for item in (array, reference):
        dialect = dialect_of(item)
        assert dialect is not None
        data = dialect.to_numpy(item)
        pair.append(data.ravel().view(data.real.dtype) if data.dtype.kind == "c" else data)
    return distance(*pair)


def blame(
    run: ProgramRun,
    last: fx.Node,
    known: Collection[fx.Node],
    interiors: Sequence[Interior],
    eager: Array,
) -> list[tuple[float, Any]] | None:
    """For each interior and then for `last`: its share of the error, and its value in the kernel.

    The model starts from the `known` nodes. None if it cannot be run, or is not true.
    """
    nodes = _leading_to(last, known)
    if len(nodes) * len(interiors) > MOST_EVALUATIONS:
        return None
    stored = run.values[last]
    sources = {source for node in nodes for source in node.all_input_nodes}.difference(nodes)
    values = {node: _widened(run.values[node]) for node in sources}
    try:
        with DIALECT.running():
            _evaluate(run.program, nodes, values)
            result = values[last].to(stored.dtype)
            if (
                error_between(result, stored).error
                > _TRUE_WITHIN * error_between(stored, eager).error
            ):
                return None
            modelled, found = values.copy(), []
            for node, tensor in interiors:
                if node not in nodes or node is last:
                    found.append((0.0, None))
                    continue
                nodes.remove(node)
                before, values[node] = values[node], _widened(tensor)
                if not torch.equal(before, values[node]):
                    _evaluate(run.program, _following(node, nodes), values)
                before, result = result, values[last].to(stored.dtype)
                found.append((error_between(before, result).error, modelled[node]))
    except Exception:  # a pattern's replacement, for one, exists only as generated code
        return None
    return [*found, (error_between(result, eager).error, stored)]


def _leading_to(last: fx.Node, known: Collection[fx.Node]) -> list[fx.Node]:
    found, pending = {last}, [last]
    while pending:
        for source in pending.pop().all_input_nodes:
            if source not in found and source not in known and source.op != "placeholder":
                found.add(source)
                pending.append(source)
    return sorted(found)


def _following(first: fx.Node, nodes: Sequence[fx.Node]) -> list[fx.Node]:
    found = {first: None}
    for node in nodes:
        if any(source in found for source in node.all_input_nodes):
            found[node] = None
    return list(found)[1:]


def _evaluate(program: Program, nodes: Sequence[fx.Node], values: dict[fx.Node, Any]) -> None:
    for node in nodes:
        target: Any = node.target
        if node.op == "get_attr":
            values[node] = _widened(attrgetter(target)(program.module))
            continue
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        args, kwargs = map_leaves((tuple(args), dict(kwargs)), _widened)
        if inductor.writes_operand(target):
            args = tuple(item.clone() if isinstance(item, torch.Tensor) else item for item in args)
        values[node] = target(*args, **kwargs)


def _widened(item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        return item.float() if item.dtype in _HALVES else item
    return torch.float32 if isinstance(item, torch.dtype) and item in _HALVES else item
