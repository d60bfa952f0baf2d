"""The measurements that `compare_many` and `fit_precision` make on each sample.

Requests and answers are plain data, so that a worker can make them as well as the client.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import xxhash
from msgspec import Struct

from jitviz import container, storage
from jitviz.errors import BackendError, UsageError
from jitviz.ir import CONSTANT, Kind
from jitviz.lite import checks
from jitviz.lite.manifest import Check
from jitviz.lowering.accuracy import distance, to_half
from jitviz.lowering.backend import Build, Executable, Inputs
from jitviz.lowering.backends import BUILT_IN, backend_named
from jitviz.lowering.comparison import Values, compare, source_run
from jitviz.lowering.interpreted import Interpreted
from jitviz.lowering.program import Program, as_numpy

_FORMAT = container.Format("examiner", 1, "module to examine")
_CACHED_BYTES = 2**29  # of the source's outputs, which every trial of a fit needs again


class Examiner:
    """Call it with the name of a measurement, the handles to keep in fp32, and the inputs."""

    def __init__(
        self,
        program: Program,
        build: Build,
        check_guards: Callable[[Sequence[np.ndarray]], None],
        built: tuple[frozenset[int], Executable] | None = None,
    ) -> None:
        self._program = program
        self._build = build
        self._check_guards = check_guards
        self._first = self._last = built
        self._references: dict[bytes, list[np.ndarray]] = {}
        self._cached_bytes = 0

    def __call__(self, measurement: str, keep: Sequence[int], inputs: Inputs) -> Any:
        measure = {"compare": self._compare, "error": self._error, "rounding": self._rounding}
        return measure[measurement](self._executable(frozenset(keep)), inputs)

    def _executable(self, keep: frozenset[int]) -> Executable:
        for built in (self._first, self._last):
            if built and built[0] == keep:
                return built[1]
        self._last = (keep, self._build(keep))
        return self._last[1]

    def _source(self, inputs: Inputs) -> Values:
        values, outputs = source_run(self._program, inputs)
        self._check_guards(outputs)
        return values

    def _compare(self, executable: Executable, inputs: Inputs) -> list[Any]:
        """Each handle's row, and the worst output's error."""
        values, reference = source_run(self._program, inputs)
        self._check_guards(reference)
        rows = {row.handle: list(row) for row in compare(self._program, executable, inputs, values)}
        return [list(rows.values()), output_error(self._program, executable.run(inputs), reference)]

    def _error(self, executable: Executable, inputs: Inputs) -> float:
        reference = self._reference(inputs)
        try:
            return output_error(self._program, executable.run(inputs), reference)
        except BackendError as error:
            if not error.handles:
                raise
            return math.inf  # the source ran, so a wrong value broke a kernel

    def _reference(self, inputs: Inputs) -> list[np.ndarray]:
        digest = xxhash.xxh3_128(repr([array.shape for array in inputs]).encode())
        for array in inputs:
            digest.update(array.tobytes())
        if (outputs := self._references.get(digest.digest())) is None:
            outputs = Interpreted(self._program).run(inputs)
            self._check_guards(outputs)
            self._cached_bytes += sum(array.nbytes for array in outputs)
            if self._cached_bytes <= _CACHED_BYTES:
                self._references[digest.digest()] = outputs
        return outputs

    def _rounding(self, executable: Executable, inputs: Inputs) -> list[list[Any]]:
        """For each op, the most that any of its operands loses in fp16."""
        graph = self._program.graph
        arrays = dict(self._source(inputs))
        arrays.update(zip((node.outputs[0] for node in graph.inputs), inputs, strict=True))
        losses = {value: _loss(array, constant=False) for value, array in arrays.items()}
        for node in graph.nodes:
            if node.op == CONSTANT and node.outputs[0].type.dtype.startswith("float"):
                array = as_numpy(node.outputs[0], graph.arrays[node.id])
                # A weight's extremes tell enough, at a fraction of the cost.
                extremes = np.array([array.min(initial=0), array.max(initial=0)])
                losses[node.outputs[0]] = _loss(extremes, constant=True)
        return [
            [
                self._program.handle_of(node),
                max([0.0, *(losses.get(v, 0.0) for v in node.operands)]),
            ]
            for node in graph.nodes
            if node.kind is Kind.OP
        ]


def _loss(array: np.ndarray, constant: bool) -> float:
    if array.dtype.kind != "f":
        return 0.0
    return distance(to_half(array, constant=constant), array).error


def output_error(
    program: Program, outputs: Sequence[np.ndarray], reference: Sequence[np.ndarray]
) -> float:
    """The worst result's error. It is infinite if the lowered module would refuse the call."""
    if not all(checks.holds(check, checks.read(check, outputs)) for check in program.checks):
        return math.inf
    read = {position for check in program.checks for position in check.outputs}
    pairs = enumerate(zip(outputs, reference, strict=True))
    return max((distance(*pair).error for at, pair in pairs if at not in read), default=0.0)


class _Content(Struct):
    module_id: str
    graph: int
    handles: list[int]
    checks: list[Check]
    backend: str
    precision: str
    calibration: Any


def to_bytes(
    program: Program, module_id: str, backend: str, precision: str, calibration: Sequence[Inputs]
) -> bytes:
    """All that a worker needs to lower the program again."""
    if backend not in BUILT_IN:
        raise UsageError(f"a cluster has only the back ends {' and '.join(BUILT_IN)}")
    packer = storage.Packer()
    graph, samples = packer.graph(program.graph), packer.literal(list(map(list, calibration)))
    content = _Content(
        module_id, graph, program.handles, program.checks, backend, precision, samples
    )
    return container.pack(_FORMAT, packer.parts(content), storage.COMPRESSED)


def from_bytes(data: container.Bytes, *, threads: int | None = None) -> Examiner:
    unpacker = storage.Unpacker(container.unpack(data, _FORMAT))
    content = unpacker.content(_Content)
    program = Program(unpacker.graph(content.graph), content.handles, content.checks)
    backend = backend_named(content.backend, None, threads)
    build = backend.prepare(program, content.precision, unpacker.literal(content.calibration))
    return Examiner(
        program, build, partial(checks.verify, content.checks, module_id=content.module_id)
    )
