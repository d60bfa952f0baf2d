"""One side of a comparison: its values, how they flow, and a pass over them."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from jitviz.analysis.comparison.axes import Shape
from jitviz.analysis.cost import output_bytes
from jitviz.analysis.outline import is_source
from jitviz.dialects import dialect_named, op_info, plain
from jitviz.ir import CONSTANT, Array, Form, Kind, Node, Value
from jitviz.ir.tree import Leaf, tree_values
from jitviz.runtime.interpreter import Arrays, Evaluate, Hooks, Step, refusal
from jitviz.runtime.value_store import ValueStore

if TYPE_CHECKING:
    from jitviz.analysis.bodies.flat import Flat

# The relative error that one rounding to a dtype brings.
_ROUNDING = {"float64": 2e-16, "complex128": 2e-16, "float16": 5e-4, "bfloat16": 4e-3}
_SINGLE, _QUANTISED, _FLOAT8 = 1.2e-7, 1e-2, 4e-2
_BYTES = ("int8", "uint8", "int4", "uint4")


class Run:
    """`failure` is the name of what the traced code raised, if it did.

    If its loops were unrolled, `flat` leads back to the nodes that users know.
    """

    def __init__(
        self,
        store: ValueStore,
        *,
        is_block: bool = False,
        failure: str = "",
        flat: "Flat | None" = None,
    ) -> None:
        self.flat = flat
        self.store, self.graph, self.nodes = store, store.graph, store.graph.nodes
        self.is_block, self.failure = is_block, failure
        self.shapes: dict[Value, Shape] = {}  # as seen, since a file may leave them open
        self.readers: dict[Value, list[Node]] = defaultdict(list)
        self._writers: dict[Value, list[int]] = defaultdict(list)
        self._operands = [node.operands for node in self.nodes]
        for node, operands in zip(self.nodes, self._operands, strict=True):
            if node.outputs:
                for value in operands:
                    self.readers[value].append(node)
            for value in node.writes:
                self._writers[value.buffer].append(node.id)
        self.returned, self.side_results = self._results()
        # It raised, or gave only Python's own objects. Its last value helps to find a fault.
        self.returns_no_array = not self.returned
        if self.returns_no_array:
            last = [node for node in self.nodes if node.outputs and not is_source(node)]
            self.returned = {"": last[-1].outputs[0]} if last else {}
        self.results = {*self.returned.values(), *self.side_results.values()}
        # The id of the node after which each value is read, in that order.
        times = {value: self._time(value) for node in self.nodes for value in node.outputs}
        self.times = dict(sorted(times.items(), key=lambda item: item[1]))
        self.final: dict[Value, Array] = {}  # the results, after a whole pass
        self._sources: dict[Value, Array] = {}
        self._products: dict[int, list[Array]] = {}
        self._spare_bytes = 0
        self._roots: dict[Value, Value] = {}

    def known_id(self, node_id: int) -> int:
        return self.flat.ids[node_id] if self.flat else node_id

    def known_op(self, node_id: int) -> str:
        return (self.flat.origins if self.flat else self.nodes)[node_id].op

    def round_of(self, node_id: int) -> int | None:
        """In the innermost loop around it."""
        return self.flat.rounds[node_id][-1] if self.flat and self.flat.rounds[node_id] else None

    def number_of(self, node_id: int) -> str:
        """Such as "node 7, round 3"."""
        rounds = self.flat.rounds[node_id] if self.flat else ()
        return ", ".join([f"node {self.known_id(node_id)}", *(f"round {at}" for at in rounds)])

    def _results(self) -> tuple[dict[str, Value], dict[str, Value]]:
        graph = self.graph
        returned = dict(tree_values(graph.result))
        others = dict(graph.side_results)
        for index, update in enumerate(graph.updates):
            others |= tree_values(update, f"argument {index}")
        uses: Counter[str | None] = Counter()  # an optimiser's states share their labels
        for node in (*graph.inputs, *graph.parameters):
            if writers := self._writers.get(node.outputs[0].buffer):
                uses[node.label] += 1
                number = f" ({uses[node.label]})" if uses[node.label] > 1 else ""
                outputs = self.nodes[writers[-1]].outputs
                written = [value for value in outputs if value.buffer is node.outputs[0].buffer]
                others[f"{node.label}{number}, as written"] = (written or outputs)[0]
        return (returned, others) if returned else (others, {})

    @property
    def returns_nothing(self) -> bool:
        result = self.graph.result
        return result is None or (isinstance(result, Leaf) and result.value is None)

    def escape_before(self, node_ids: Iterable[int]) -> Node | None:
        """The last escape before a constant that these nodes are or read, if there is one."""
        near = (item for node_id in node_ids for item in (node_id, *self.nodes[node_id].inputs))
        constant = max((item for item in near if self.nodes[item].op == CONSTANT), default=0)
        earlier = reversed(self.nodes[:constant])
        return next((node for node in earlier if node.kind is Kind.ESCAPE), None)

    def _time(self, value: Value) -> int:
        """An array that is filled through its views is read when it is full."""
        writers = self._writers.get(value.buffer)
        if not writers or self.is_source(value):
            return value.node
        readers = self.readers.get(value)
        end = len(self.nodes) if value in self.results else readers[-1].id if readers else 0
        count = bisect_left(writers, end)
        return max(value.node, writers[count - 1]) if count else value.node

    def is_source(self, value: Value) -> bool:
        return is_source(self.nodes[value.node])

    def is_input(self, value: Value) -> bool:
        return self.nodes[value.node].kind is Kind.INPUT

    def size(self, value: Value) -> int:
        return prod(self.shapes[value])

    def operands(self, value: Value) -> list[Value]:
        return self._operands[value.node]

    @cached_property
    def parents(self) -> dict[Value, list[Value]]:
        """What each value is made of, writes included. A parent is earlier in `times`."""
        parents: dict[Value, list[Value]] = {}
        for value, time in self.times.items():
            node = self.nodes[value.node]
            writers = [*node.after, time] if time > node.id else node.after
            found = [item for writer in writers for item in self.nodes[writer].outputs]
            for operand in self._operands[node.id]:
                is_later = operand not in parents
                found += self.operands(operand) if is_later else [operand]
            parents[value] = [item for item in found if item in parents]
        return parents

    @cached_property
    def rounding(self) -> dict[Value, float]:
        """For each value, the coarsest rounding on the way to it."""
        found: dict[Value, float] = {}
        for value, parents in self.parents.items():
            inherited = max((found[parent] for parent in parents), default=0.0)
            found[value] = max(inherited, self._own_rounding(value))
        return found

    def _own_rounding(self, value: Value) -> float:
        dtype, node = value.type.dtype, self.nodes[value.node]
        if op_info(node.op).is_quantised:
            return _QUANTISED
        if dtype in _BYTES and node.kind is not Kind.INPUT:
            from_floats = any(is_float(item) for item in self.operands(value))
            is_weight = dtype.startswith("int") and is_source(node)
            return _QUANTISED if from_floats or is_weight else 0.0
        if dtype.startswith("float8"):
            return _FLOAT8
        return _ROUNDING.get(dtype, _SINGLE) if is_float(value) else 0.0

    def root(self, value: Value) -> Value:
        """The value that this one only reshapes, transposes or copies; or else itself."""
        return self._roots.get(value, value)

    def is_compared(self, value: Value) -> bool:
        """Memory that is not yet filled is not, nor what is about to be quantised or restored."""
        if value in self.results or self.is_input(value):
            return True
        if self._is_half_written(value) or op_info(self.nodes[value.node].op).is_opaque(value):
            return False
        if op_info(self.nodes[value.buffer.node].op).is_uninitialised:
            return self.times[value] >= self._filled_at.get(value.buffer, len(self.nodes))
        readers = self.readers.get(value)
        return not readers or not all(op_info(node.op).requantises for node in readers)

    def _is_half_written(self, value: Value) -> bool:
        """To read all of an array after each `out[i] = ...` of a loop would take quadratic time."""
        node = self.nodes[value.node]
        if not (node.writes and op_info(node.op).slices) or value in self.results:
            return False
        writers = self._writers[value.buffer]
        following = bisect_left(writers, node.id + 1)
        return following < len(writers) and self.nodes[writers[following]].op == node.op

    @cached_property
    def _filled_at(self) -> dict[Value, int]:
        """For each buffer, its last write that does not update what is there; else its first."""

        def fills(node_id: int) -> bool:
            node = self.nodes[node_id]
            return op_info(node.op).overwrites or op_info(node.op).slices or "out" in node.kwargs

        writes = self._writers.items()
        return {buffer: max(filter(fills, ids), default=ids[0]) for buffer, ids in writes}

    def release(self) -> None:
        """Let go of the arrays. A later `fetch` checks again that the weights are as traced."""
        self.final, self._sources, self._products = {}, {}, {}

    def is_at_hand(self, value: Value) -> bool:
        return value in self.final or self.is_source(value)

    def source(self, value: Value) -> np.ndarray | None:
        """An input, weight or constant, which needs no run."""
        if value not in self._sources:
            node = self.nodes[value.node]
            if node.op != CONSTANT:
                self._sources[value] = self.store.original(node, node)
            elif node.id in self.graph.arrays:
                self._sources[value] = self.graph.arrays[node.id]
            else:
                raise refusal(node, "this constant was not saved with the trace")
        return self.numbers(value, self._sources[value])

    def numbers(self, value: Value, array: Array) -> np.ndarray | None:
        """The array as real NumPy numbers, or None if it holds something else."""
        kind = value.type
        if kind.form is Form.GENERATOR or kind.device == "meta":
            return None
        if kind.form is Form.IRREGULAR and value not in self.results:
            return None  # its dense form may not fit in memory
        try:
            data = dialect_named(kind.library).to_numpy(array)
        except ValueError:  # a sequence of arrays with different shapes
            return None
        if data.dtype.kind == "c":
            data = np.stack([data.real, data.imag], axis=-1)
        elif data.dtype.type.__module__.startswith("ml_dtypes"):
            data = data.astype(np.float32)
        if data.dtype.kind not in "biuf":
            return None
        self.shapes[value] = data.shape
        return self._dequantised(value, data) if kind.dtype in _BYTES else data

    def _dequantised(self, value: Value, data: np.ndarray) -> np.ndarray:
        """A quantised op takes its operand's scale and zero point right after it."""
        for node in self.readers.get(value, ()):
            operands = self._operands[node.id]
            after = operands[operands.index(value) + 1 :][:2]
            if op_info(node.op).is_quantised and len(after) == 2 and data.size > 1:
                are_numbers = all(self.is_source(item) and item.type.size == 1 for item in after)
                scale, zero = map(self.source, after) if are_numbers else (None, None)
                if scale is not None and zero is not None and scale.dtype.kind == "f":
                    return (data.astype(np.float32) - zero.item()) * scale.item()
        return data

    def fetch(self, value: Value) -> np.ndarray | None:
        """One value: at hand, or from a run of just what it needs."""
        if value in self.final:
            return self.numbers(value, self.final[value])
        if self.is_source(value):
            return self.source(value)
        at = self.nodes[self.times[value]]
        writers = self._writers.get(value.buffer, [])
        needed = writers[: bisect_left(writers, at.id + 1)]
        return self.numbers(value, self.store.start([value], at=at, writers=needed).finish()[value])

    def as_python(self, value: Value) -> object:
        """A result that `fetch` has found to hold no numbers, with lists in place of arrays."""
        held = plain(self.final.get(value, self._sources.get(value)))
        return held.tolist() if isinstance(held, np.ndarray) and held.dtype.kind in "OSU" else held

    def computed(self, wanted: Iterable[Value] | None = None) -> Iterator[tuple[Value, np.ndarray]]:
        """Run, and pause at each wanted value that an op makes, in order of `times`.

        The arrays stay as they are when the run goes on. The first pass goes to the end, and
        keeps the results.
        """
        everything = [node.id for node in self.nodes if node.outputs]
        ends = [] if self.final else self._ends()
        execution = self.store.start(ends, Hooks(around=self._reusing), writers=everything)
        kept = dict(execution.arrays)
        chosen = self.times.keys() if wanted is None else set(wanted)
        for value, time in self.times.items():
            if value not in chosen or self.is_source(value) or self._is_half_written(value):
                continue
            execution.run_through(time)
            array = kept[value] if value in kept else execution.arrays[value]
            if self._writers.get(value.buffer, [0])[-1] > time:
                array = dialect_named(value.type.library).copy(array)
            if (data := self.numbers(value, array)) is not None:
                self._note_root(value)
                yield value, data
            del array, data
        self._spare_bytes = 0
        if ends:
            arrays = execution.finish()
            self.final = {value: arrays[value] for value in ends}

    def _reusing(self, step: Step, arrays: Arrays, evaluate: Evaluate) -> None:
        """A pass leaves some of its products to the next, since they are dear and small."""
        node = step.node
        if node.id in self._products:
            arrays.update(zip(node.outputs, self._products.pop(node.id), strict=True))
            return
        evaluate(step, arrays)
        if self._spare_bytes and op_info(node.op).category == "product":
            size = output_bytes(node)
            is_written = any(value.buffer in self._writers for value in node.outputs)
            if 0 < size <= self._spare_bytes and not is_written:
                self._spare_bytes -= size
                self._products[node.id] = [arrays[value] for value in node.outputs]

    def keep_products(self) -> None:
        """Before a pass that another will follow. It costs less memory than the results do."""
        held = sum(value.type.size * value.type.itemsize for value in self.results)
        self._spare_bytes = held * 2 // 3

    def _ends(self) -> list[Value]:
        """The results, and what they are views of. A last layer is often the dearest."""
        bases = {value.buffer for value in self.results} - self._writers.keys()
        return [*self.results, *(base for base in bases if not self.is_source(base))]

    def _note_root(self, value: Value) -> None:
        node = self.nodes[value.node]
        info, operands = op_info(node.op), self._operands[node.id]
        if not (info.is_plumbing or info.rearranges) or not operands or node.after or node.writes:
            return
        first = operands[0]
        is_alike = first.type.dtype == value.type.dtype and first in self.shapes
        is_settled = self.times[value] == node.id > self.times[first]
        if is_alike and is_settled and self.size(first) == self.size(value):
            self._roots[value] = self.root(first)

    def parts(self, value: Value) -> list[tuple[slice, ...]]:
        """Where each operand lies in a value that joins several."""
        if not op_info(self.nodes[value.node].op).joins:
            return []
        shape = self.shapes[value]
        shapes = [self.shapes.get(item, item.type.shape or ()) for item in self.operands(value)]
        shapes = [item for item in shapes if len(item) == len(shape)]
        for axis, length in enumerate(shape):
            widths = [width for item in shapes if isinstance(width := item[axis], int) and width]
            if len(widths) > 1 and sum(widths) == length:
                ends = np.cumsum(widths).tolist()
                return [
                    (slice(None),) * axis + (slice(end - width, end),)
                    for width, end in zip(widths, ends, strict=True)
                ]
        return []


def is_float(value: Value) -> bool:
    return "float" in value.type.dtype or "complex" in value.type.dtype
