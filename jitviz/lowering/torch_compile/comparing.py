"""Compiled numbers against eager ones, handle by handle.

The compiled run has left a copy of each value that a kernel stored. Three runs of the trace then
go in step. One is plain. One is fed each compiled value once that is measured, so what differs
there is the kernel's own doing. One is in float64.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import fx

from jitviz.dialects import dialect_named, op_info
from jitviz.dialects.torch.dialect import DIALECT, is_dense
from jitviz.errors import JitvizError
from jitviz.ir import Array, Kind, Node, Value, map_leaves
from jitviz.ir.passes import last_writers
from jitviz.lowering.core.findings import Remark, Row
from jitviz.lowering.torch_compile.blaming import Interior, blame, error_between
from jitviz.lowering.torch_compile.linking import is_only_view
from jitviz.lowering.torch_compile.matching import computes
from jitviz.lowering.torch_compile.running import ProgramRun
from jitviz.lowering.torch_compile.subject import Observation
from jitviz.runtime.interpreter import Arrays, Evaluate, Execution, Hooks, Step

ROUNDING = 1e-5  # float32's own noise stays below this
DRAWS = "random: it draws other numbers when compiled"
FOLLOWS = "follows a random op, which draws other numbers when compiled"
_UNSEEN = "no kernel stores a value from it that eager has too"
_NOISE = "both sides are only rounding noise: in float64 it is all but zero"
_FOLLOWS_NOISE = "it differs only since it follows a value that is rounding noise on both sides"
_NOISE_FROM = 100  # times the size of the float64 value
_NOISE_WITHIN = 100  # times the size of eager's own noise
_NAN = math.nan


class _Stored(NamedTuple):
    tensor: Any  # `_offer` keeps only tensors
    run: ProgramRun | None = None
    node: fx.Node | None = None


class _Sides(NamedTuple):
    """One value in the three runs. A run that has failed has None."""

    plain: Array
    fed: Array
    wide: Array


@dataclass(eq=False)
class _Pending:
    """An op since the last values that were measured."""

    node: Node
    parents: list["_Pending"]
    is_random: bool  # it or one of those has drawn other numbers
    sides: dict[Value, _Sides] = field(default_factory=dict)


class Comparison:
    """Handles are the ids of the observation's own trace."""

    def __init__(self, observation: Observation) -> None:
        self._graph = graph = observation.eager.trace.graph
        self._store = observation.eager.values()
        fates = observation.placement.fates()
        self._running = {h for h, fate in fates.items() if fate in ("kernel", "recomputed")}
        self._stored: dict[Value, _Stored] = {}
        self._nodes: dict[ProgramRun, dict[Value, fx.Node]] = {}
        self._take_values(observation)
        self._take_written(observation)
        self._inside = {value for nodes in self._nodes.values() for value in nodes}
        self._written = {value.buffer for node in graph.nodes for value in node.writes}
        self._measured: set[Value] = set()
        self._drawing = self._draws_that_differ()
        self._after_draws: set[Value] = set()
        self._after_noise: set[Value] = set()
        self._after_errors: set[Value] = set()  # of any other kind
        self._noise: list[torch.Tensor] = []
        self._found: dict[int, tuple[tuple[bool, bool, float], Row, Remark]] = {}

    def _take_values(self, observation: Observation) -> None:
        links = observation.links
        for run in observation.run.programs:
            nodes = self._nodes[run] = {}
            for node, step in run.program.equals.items():
                for op, index in step.results if node.op == "call_function" else ():
                    if value := links.values.get((run.graph_call, op, index)):
                        nodes[value] = node
                        self._offer(value, _Stored(run.values.get(node), run, node))
        for graph_call in observation.run.graph_calls:
            for call, tensor in graph_call.results.items():
                if value := links.results.get((graph_call, call)):
                    self._offer(value, _Stored(tensor))

    def _take_written(self, observation: Observation) -> None:
        """A weight's last state is the same on both sides, whichever ops have led to it."""
        nodes, writers = self._graph.nodes, last_writers(self._graph.nodes)
        written = observation.eager.rewind.written.items()
        buffers = {_memory_of(array): buffer for buffer, array in written if is_dense(array)}
        for run in reversed(observation.run.programs):
            inside = observation.links.inside[run.graph_call, 0]
            for node, tensor in run.written.items():
                writer = writers.get(buffer := buffers.pop(_memory_of(tensor), None))  # type: ignore[arg-type]
                if writer is None or writer.id not in inside:
                    continue
                if not any(nodes[value.node].is_view for value in writer.writes):
                    for value in (value for value in writer.outputs if value.buffer is buffer):
                        self._offer(value, _Stored(run.values[node]))

    def _offer(self, value: Value, stored: _Stored) -> None:
        is_filled = not op_info(self._graph.nodes[value.node].op).is_uninitialised
        if is_dense(stored.tensor) and is_filled and value.type.size:
            kind = DIALECT.type_of(stored.tensor)
            if (kind.dtype, kind.shape) == (value.type.dtype, value.type.shape):
                self._stored.setdefault(value, stored)

    def _draws_that_differ(self) -> set[int]:
        """After a compiled draw, the generator is elsewhere for eager ops too."""
        draws = [
            node.id
            for node in self._graph.nodes
            if node.kind is Kind.OP and node.outputs and op_info(node.op).is_random
            if dialect_named(node.outputs[0].type.library).draws(
                self._graph, node, op_info(node.op)
            )
        ]
        first = next((handle for handle in draws if handle in self._running), math.inf)
        return {handle for handle in draws if handle >= first}

    def rows(self) -> Iterator[tuple[Row, Remark]]:
        ops = [node for node in self._graph.nodes if node.kind is Kind.OP]
        ids = [node.id for node in ops]
        plain = self._store.start([], writers=ids)
        others: list[Execution | None] = [
            self._store.start([], writers=ids),
            self._store.start([], Hooks(around=_in_float64), writers=ids),
        ]
        last_reader = {source: node.id for node in ops for source in node.inputs}
        pending: dict[int, _Pending] = {}
        for node in ops:
            plain.run_through(node.id)
            others = [_advanced(run, node.id) for run in others]
            pending[node.id] = self._visit(node, pending, plain, *others)
            for source in (*node.inputs, node.id):
                if last_reader.get(source, node.id) == node.id:
                    pending.pop(source, None)
        for handle in sorted(self._running):
            if handle in self._found:
                yield self._found[handle][1:]
            elif handle in self._drawing:
                yield Row(handle, _NAN, _NAN, False), Remark(None, _NAN, _NAN, True, DRAWS)
            elif not is_only_view(self._graph.nodes[handle]):
                yield Row(handle, _NAN, _NAN, False), Remark(None, _NAN, _NAN, False, _UNSEEN)

    def is_noise(self, array: Array) -> bool:
        """Whether `rows` has found this value of the compiled run to be only rounding noise."""
        return is_dense(array) and any(
            (item.dtype, item.device) == (array.dtype, array.device)
            and torch.equal(item.flatten(), array.flatten())
            for item in self._noise
        )

    def _visit(
        self,
        node: Node,
        pending: dict[int, _Pending],
        plain: Execution,
        fed: Execution | None,
        wide: Execution | None,
    ) -> _Pending:
        sources = [*node.operands, *(v for at in node.after for v in self._graph.nodes[at].outputs)]
        open_ids = dict.fromkeys(value.node for value in sources if value not in self._measured)
        parents = [pending[at] for at in open_ids if at in pending]
        draws = node.id in self._drawing
        own = _Pending(node, parents, draws or any(parent.is_random for parent in parents))
        if draws or not self._after_draws.isdisjoint(sources):
            self._after_draws.update(node.outputs)
        for followers in (self._after_noise, self._after_errors):
            if not followers.isdisjoint(sources):
                followers.update(node.outputs)
        for value in node.outputs:
            if value not in plain.arrays or not (value in self._inside or value in self._stored):
                continue
            sides = _Sides(*(run.arrays.get(value) if run else None for run in (plain, fed, wide)))
            if stored := self._stored.get(value):
                self._measure(own, value, stored, sides)
                self._measured.add(value)
                if fed and is_dense(sides.fed):
                    fed.substitute(
                        value, DIALECT.with_strides(stored.tensor.clone(), sides.fed.stride())
                    )
            elif value.buffer in self._written:
                own.sides[value] = _Sides(*(a if a is None else a.clone() for a in sides))
            else:
                own.sides[value] = sides
        return own

    def _measure(self, last: _Pending, value: Value, stored: _Stored, sides: _Sides) -> None:
        own_error = _NAN if sides.fed is None else error_between(stored.tensor, sides.fed).error
        row, remark = _judged(value.node, stored.tensor, sides, own_error)
        if remark.note == _NOISE:  # its distance from other noise is no op's fault
            self._noise.append(stored.tensor)
            self._after_noise.add(value)
            row = row._replace(own_error=_NAN)
        elif row.error <= ROUNDING:
            self._after_noise.discard(value)
            self._after_errors.discard(value)
        elif (
            own_error <= ROUNDING and value in self._after_noise and value not in self._after_errors
        ):
            self._noise.append(stored.tensor)  # as the momentum of such a gradient is
            remark = remark._replace(note=_FOLLOWS_NOISE)
        else:
            self._after_errors.add(value)
        if row.error <= ROUNDING:  # as with `fallback_random`, which draws what eager does
            self._after_draws.discard(value)
        elif value in self._after_draws:
            is_own = last.is_random and not own_error <= ROUNDING
            row = Row(value.node, _NAN, _NAN if is_own else row.own_error, row.nonfinite)
            remark = Remark(None, _NAN, _NAN, True, FOLLOWS)
        fused = _behind(last)
        shares = None
        if row.own_error > ROUNDING and stored.run and stored.node and len(fused) > 1:
            shares = self._blamed(fused, stored, sides)
        for part in fused:
            handle = part.node.id
            its_row, its_remark = row._replace(handle=handle), remark
            if shares is not None:
                its_row, its_remark = self._of_part(part, part is last, row, remark, shares)
            if handle in self._drawing and remark.random:
                its_remark = remark._replace(note=DRAWS)
            elif remark.random and self._after_draws.isdisjoint(part.node.outputs):
                its_remark = remark._replace(note=f"fused with an op that {FOLLOWS}")
            # An op's own value tells most, and then a later one from the same pass.
            size = -1.0 if math.isnan(its_row.own_error) else its_row.own_error
            rank = part is last, part.node.stage == last.node.stage, size
            if handle in self._running and (
                handle not in self._found or rank > self._found[handle][0]
            ):
                self._found[handle] = rank, its_row, its_remark

    def _blamed(
        self, fused: list[_Pending], stored: _Stored, sides: _Sides
    ) -> dict[int, tuple[float, Value | None, Any]] | None:
        assert stored.run is not None and stored.node is not None
        nodes = self._nodes[stored.run]
        values = [(v, s) for part in fused for v, s in part.sides.items() if v in nodes]
        interiors = [Interior(nodes[value], its.fed) for value, its in values]
        known = {node for value, node in nodes.items() if value in self._stored}
        found = blame(stored.run, stored.node, known, interiors, sides.fed)
        if found is None:
            return None
        shares: dict[int, tuple[float, Value | None, Any]] = {}
        for (value, _), (share, tensor) in zip(values, found, strict=False):
            if tensor is not None and share >= shares.get(value.node, (0,))[0]:
                shares[value.node] = share, value, tensor
        shares[fused[-1].node.id] = found[-1][0], None, None
        # An op with no value of its own in the kernel shares that of the next that has one.
        for part in reversed(fused):
            for parent in part.parents:
                if parent.node.id not in shares and part.node.id in shares:
                    share = shares[part.node.id][0] if computes(parent.node) else 0.0
                    shares[parent.node.id] = max(share, 0.0), None, None
        return shares

    def _of_part(
        self,
        part: _Pending,
        is_last: bool,
        row: Row,
        remark: Remark,
        shares: dict[int, tuple[float, Value | None, Any]],
    ) -> tuple[Row, Remark]:
        share, value, tensor = shares[part.node.id]
        if value is None or is_last or value in self._after_draws:
            return row._replace(handle=part.node.id, own_error=share), remark
        return _judged(part.node.id, tensor, part.sides[value], share)


def _memory_of(tensor: torch.Tensor) -> object:
    return DIALECT.extent(tensor), tensor.stride()


def _behind(last: _Pending) -> list[_Pending]:
    found, waiting = {last}, [last]
    while waiting:
        fresh = [parent for parent in waiting.pop().parents if parent not in found]
        found.update(fresh)
        waiting += fresh
    return sorted(found, key=lambda part: part.node.id)


def _judged(handle: int, compiled: Array, sides: _Sides, own_error: float) -> tuple[Row, Remark]:
    error, nonfinite = error_between(compiled, sides.plain)
    row = Row(handle, error, own_error, nonfinite)
    if sides.wide is None:
        return row, Remark(None, _NAN, _NAN, note="the trace does not run this far in float64")
    ours, eager = (error_between(side, sides.wide).error for side in (compiled, sides.plain))
    is_tie = ours == eager or math.isclose(ours, eager, rel_tol=0.01)
    nearer = "neither" if is_tie else "compiled" if ours < eager else "eager"
    # As for the gradient of a bias before a batch norm.
    is_noise = min(ours, eager) > _NOISE_FROM and ours <= _NOISE_WITHIN * eager < math.inf
    return row, Remark(nearer, ours, eager, note=_NOISE if is_noise else "")


def _advanced(run: Execution | None, last: int) -> Execution | None:
    """Other numbers may give a shape other lengths, and an op may have no kernel for float64."""
    try:
        if run:
            run.run_through(last)
    except JitvizError:
        return None
    return run


def _in_float64(step: Step, arrays: Arrays, evaluate: Evaluate) -> None:
    def widen(values: Any) -> None:
        for value in values:
            array = arrays.get(value)
            if isinstance(array, torch.Tensor) and array.dtype is not _wider(array.dtype):
                arrays[value] = array.to(_wider(array.dtype))

    widen(step.node.operands)
    if step.node.kind is Kind.OP:
        args, kwargs = map_leaves((step.args, dict(step.kwargs)), _wider)
        step = replace(step, args=args, kwargs=kwargs)
    evaluate(step, arrays)
    widen(step.node.outputs)


def _wider(item: Any) -> Any:
    if not isinstance(item, torch.dtype):
        return item
    return (
        torch.complex128 if item.is_complex else torch.float64 if item.is_floating_point else item
    )
