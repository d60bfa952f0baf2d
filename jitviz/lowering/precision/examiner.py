"""The measurements that `compare_many` and `fit_precision` make on each sample.

Requests and answers are plain data, so that a worker can make them as well as the client.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial, singledispatch
from typing import Any

import numpy as np
from msgspec import Struct

from jitviz import container, storage
from jitviz.errors import BackendError, UsageError
from jitviz.ir import CONSTANT, Kind
from jitviz.ir.nesting import all_nodes
from jitviz.lite import checks
from jitviz.lite.manifest import Check, SizeLimits
from jitviz.lite.values import elements
from jitviz.lowering.backends import BUILT_IN, backend_named
from jitviz.lowering.core.accuracy import distance, to_half
from jitviz.lowering.core.backend import Build, Executable, Inputs, Outputs
from jitviz.lowering.core.findings import digest_of
from jitviz.lowering.core.lowering import CompiledMethod, Lowering
from jitviz.lowering.core.program import Program, as_numpy
from jitviz.lowering.debug.comparison import CheckGuards, compare, source_run
from jitviz.lowering.interpreter.backend import Interpreted
from jitviz.lowering.precision.influence import influences

_FORMAT = container.Format("examiner", 1, "module to examine")
_CACHED_BYTES = 2**29  # of the source's outputs, which every trial of a fit needs again

# A measurement's name, the handles to keep in fp32, and the inputs.
Measurement = tuple[str, list[int], Inputs]
# Answers requests in order, here or on a cluster. Each comes after its sample's index.
Examine = Callable[[Iterable[tuple[int, Measurement]]], Iterator[Any]]


@dataclass(eq=False)
class Examiner:
    """Call it with the items of a `Measurement`."""

    program: Program
    build: Build
    check_guards: CheckGuards
    given: dict[frozenset[int], Executable] = field(default_factory=dict)  # by what they keep
    _latest: dict[frozenset[int], Executable] = field(default_factory=dict)
    _references: dict[str, list[np.ndarray]] = field(default_factory=dict)
    _cached_bytes: int = 0

    def __call__(self, measurement: str, keep: Sequence[int], inputs: Inputs) -> Any:
        kept = frozenset(keep)
        if kept not in self.given and kept not in self._latest:
            self._latest = {kept: self.build(kept)}
        measure: dict[str, Callable[[Executable, Inputs], Any]] = {
            "compare": self._compare,
            "error": lambda *given: self._outputs(*given)[0],
            "influence": self._influence,
            "outputs": self._outputs,
            "rounding": self._rounding,
        }
        return measure[measurement]((self.given | self._latest)[kept], inputs)

    def _compare(self, executable: Executable, inputs: Inputs) -> list[object]:
        """Each handle's row, and the worst output's error."""
        values, reference = source_run(self.program, inputs, self.check_guards)
        rows = {row.handle: list(row) for row in compare(self.program, executable, inputs, values)}
        return [
            list(rows.values()),
            output_error(self.program, executable.run_seeded(inputs), reference),
        ]

    def _outputs(self, executable: Executable, inputs: Inputs) -> list[Any]:
        """The worst output's error, the outputs unless the call would fail, and the source's."""
        reference = self._reference(inputs)
        try:
            outputs = executable.run_seeded(inputs)
        except BackendError as error:
            if not error.handles:
                raise
            return [math.inf, None, reference]  # the source ran, so a wrong value broke a kernel
        is_refused = any(checks.failures(self.program.checks, outputs))
        worst = output_error(self.program, outputs, reference)
        return [worst, None if is_refused else outputs, reference]

    def _influence(self, executable: Executable, inputs: Inputs) -> list[list[float]]:
        values, reference = source_run(self.program, inputs, self.check_guards)
        error_of = partial(output_error, self.program, reference=reference)
        return [
            list(pair) for pair in influences(self.program, executable, inputs, values, error_of)
        ]

    def _reference(self, inputs: Inputs) -> list[np.ndarray]:
        digest = digest_of(inputs)
        if (outputs := self._references.get(digest)) is None:
            outputs = Interpreted(self.program.widened).run_seeded(inputs)
            self.check_guards(outputs)
            self._cached_bytes += sum(elements(item).nbytes for item in outputs)
            if self._cached_bytes <= _CACHED_BYTES:
                self._references[digest] = outputs
        return outputs

    def _rounding(self, executable: Executable, inputs: Inputs) -> list[list[float]]:
        """For each op, the most that any of its operands loses in fp16."""
        graph = self.program.graph
        values, results = source_run(self.program, inputs, self.check_guards)
        # A mask that reaches a result must keep its value all the way there.
        is_strict = any(_loss(item, is_strict=True) > _loss(item) for item in results)
        arrays = dict(values)
        arrays.update(zip((node.outputs[0] for node in graph.inputs), inputs, strict=True))
        losses = {value: _loss(array, is_strict=is_strict) for value, array in arrays.items()}
        for node in graph.nodes:
            if node.op == CONSTANT and node.outputs[0].type.dtype.startswith("float"):
                array = as_numpy(node.outputs[0], graph.arrays[node.id])
                # A weight's extremes tell enough, at a fraction of the cost.
                extremes = np.array([array.min(initial=0), array.max(initial=0)])
                losses[node.outputs[0]] = _loss(extremes, constant=True, is_strict=is_strict)
        ops = [node for node in all_nodes(graph) if node.kind is Kind.OP]
        worst = {node: max([0.0, *(losses.get(v, 0.0) for v in node.operands)]) for node in ops}
        return [[self.program.handle_of(node), loss] for node, loss in worst.items()]


def _loss(array: np.ndarray, *, constant: bool = False, is_strict: bool = False) -> float:
    if not (isinstance(array, np.ndarray) and array.dtype.kind == "f"):
        return 0.0
    return distance(to_half(array, constant=constant), array, is_result=is_strict).error


def output_error(program: Program, outputs: Outputs, reference: Outputs) -> float:
    """The worst result's error. It is infinite if the lowered module would refuse the call."""
    if any(checks.failures(program.checks, outputs)):
        return math.inf
    read = {position for check in program.checks for position in check.outputs}
    pairs = enumerate(zip(outputs, reference, strict=True))
    errors = (distance(*pair, is_result=True).error for at, pair in pairs if at not in read)
    return max(errors, default=0.0)


class _StoredProgram(Struct):
    graph: int
    handles: list[int]
    checks: list[Check]
    backend: str
    precision: str
    calibration: Any
    limits: SizeLimits | None = None


def to_bytes(method: CompiledMethod, backend: str) -> bytes:
    """All that a worker needs to lower the method again."""
    if backend not in BUILT_IN:
        raise UsageError(f"a cluster has only the back ends {' and '.join(BUILT_IN)}")
    packer, program = storage.Packer(), method.source.program
    graph, samples = packer.graph(program.graph), packer.literal([*map(list, method.calibration)])
    content = _StoredProgram(
        graph, program.handles, program.checks, backend, method.precision, samples, program.limits
    )
    return container.pack(_FORMAT, packer.parts(content), storage.COMPRESSED)


def from_bytes(data: container.Bytes, *, threads: int | None = None) -> Examiner:
    unpacker = storage.Unpacker(container.unpack(data, _FORMAT))
    content = unpacker.content(_StoredProgram)
    program = Program(
        unpacker.graph(content.graph), content.handles, content.checks, content.limits
    )
    backend = backend_named(content.backend, None, threads)
    build = backend.prepare(program, content.precision, unpacker.literal(content.calibration))
    return Examiner(program, build, partial(checks.verify, content.checks))


@singledispatch
def examine_on(cluster: object, lowering: Lowering, method: CompiledMethod) -> Examine:
    """With no cluster, in this process. `jitviz.rpc` registers what a `Cluster` does."""
    if cluster is not None:
        raise UsageError(f"cluster takes what jv.rpc.connect gives, not a {type(cluster).__name__}")
    source, built = method.source, {method.keep: method.executable}
    local = Examiner(source.program, method.build, source.check_guards, built)
    return lambda requests: (local(*request) for _, request in requests)
