"""The "interpreter" back end: each op is a kernel, run by the library that it was traced in."""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from time import perf_counter_ns

import numpy as np

from jitviz.errors import BackendError, ReplayError
from jitviz.ir import CONSTANT, Array, Form, Kind, Node, Value
from jitviz.ir.nesting import nodes_inside
from jitviz.ir.passes import used_values
from jitviz.lowering.core.accuracy import over_rounds, to_half
from jitviz.lowering.core.backend import Backend, Build, Executable, Inputs, Kernel, Run
from jitviz.lowering.core.program import (
    Program,
    as_numpy,
    copied,
    in_library,
    is_native,
    is_portable,
)
from jitviz.runtime.interpreter import (
    Arrays,
    BodyRun,
    Evaluate,
    Execution,
    Hooks,
    Interpreter,
    Step,
)

_PROFILED_RUNS = 3


def _is_rounded(value: Value) -> bool:
    return value.type.dtype in ("float32", "float64") and is_portable(value)


def _dtype_of(node: Node) -> str | None:
    """That of its arithmetic: the first float type among its results and operands, if any."""
    dtypes = [value.type.dtype for value in (*node.outputs, *node.operands)]
    return next((dtype for dtype in dtypes if "float" in dtype), next(iter(dtypes), None))


class InterpreterBackend(Backend):
    name = "interpreter"
    precisions = ("fp32", "fp16")

    def prepare(self, program: Program, precision: str, calibration: Sequence[Inputs]) -> Build:
        return partial(Interpreted, program, precision)


class Interpreted(Executable):
    def __init__(
        self, program: Program, precision: str = "fp32", keep: frozenset[int] = frozenset()
    ) -> None:
        self.program = program
        self.interpreter = Interpreter(program.graph)
        self.ops = [node for node in program.graph.nodes if node.kind is Kind.OP]
        self.used = used_values(program.graph)
        self._precisions = {
            node: precision if has_floats and program.handle_of(node) not in keep else "fp32"
            for node in self.ops
            for has_floats in ["float" in (_dtype_of(node) or "")]
        }
        self._rounds_inside = precision == "fp16"
        held = [
            n for node in self.ops if program.handle_of(node) in keep for n in nodes_inside(node)
        ]
        self._keep = keep.union(map(program.handle_of, held))
        self._in_half = {
            node.id
            for node in self.ops
            if self._precisions[node] == "fp16" and not node.subgraphs
            if node.writes or not any(value.base for value in node.outputs)  # a view moves no data
        }

    @cached_property
    def kernels(self) -> Sequence[Kernel]:
        positions = {node.id: index for index, node in enumerate(self.ops)}
        return [
            Kernel(
                node.op,
                (self.program.handle_of(node),),
                self._precisions[node],
                reads,
                _dtype_of(node),
            )
            for node in self.ops
            for reads in [tuple(positions[maker] for maker in node.inputs if maker in positions)]
        ]

    def start(self, inputs: Inputs) -> "InterpretedRun":
        interpreter = Interpreter(self.program.seeded()) if self.program.random_handles else None
        inner: dict[Value, list[np.ndarray]] = {}
        noting = [Hooks(inside=partial(_noting, inner))] if self.program.inner else []
        return InterpretedRun(
            self, self._execution(inputs, *noting, interpreter=interpreter), inner
        )

    def run(self, inputs: Inputs) -> list[np.ndarray]:
        return InterpretedRun(self, self._execution(inputs), {}).outputs()

    def run_seeded(self, inputs: Inputs) -> list[np.ndarray]:
        return self.start(inputs).outputs() if self.program.random_handles else self.run(inputs)

    def profile(self, inputs: Inputs) -> list[float]:
        times: dict[Node, list[float]] = {node: [] for node in self.program.graph.nodes}

        def timed(step: Step, arrays: Arrays, evaluate: Evaluate) -> None:
            start = perf_counter_ns()
            evaluate(step, arrays)
            times[step.node].append((perf_counter_ns() - start) / 1000)

        for _ in range(_PROFILED_RUNS):
            self._execution(inputs, Hooks(around=timed)).finish()
        return [float(np.median(times[node])) for node in self.ops]

    def _execution(
        self, inputs: Inputs, *hooks: Hooks, interpreter: Interpreter | None = None
    ) -> Execution:
        half = [Hooks(around=self._on_rounded_operands, substitute=self._rounded)]
        hooks += (Hooks(around=self._as_kernel), *(half if self._in_half else ()))
        if self._rounds_inside and self.program.inner:
            hooks += (Hooks(inside=self._in_half_inside),)
        return (interpreter or self.interpreter).start(self.program.enter(inputs), *hooks)

    def _in_half_inside(self, run: BodyRun) -> Hooks:
        def around(step: Step, arrays: Arrays, evaluate: Evaluate) -> None:
            node = step.node
            if (
                node.kind is not Kind.OP
                or node.subgraphs
                or self.program.handle_of(node) in self._keep
            ):
                evaluate(step, arrays)
                return
            local = {v: _in_half(v, arrays[v], constant=True) for v in node.operands}
            evaluate(step, local)
            arrays.update({value: _in_half(value, local[value]) for value in node.outputs})

        return Hooks(around=around, inside=self._in_half_inside)

    def _as_kernel(self, step: Step, arrays: Arrays, evaluate: Evaluate) -> None:
        try:
            evaluate(step, arrays)
        except ReplayError as error:
            if error.__cause__ is None:  # a refusal, and no failure
                raise
            handles = [self.program.handle_of(step.node)]
            raise BackendError(str(error).partition("\n")[0], handles) from error.__cause__

    def _on_rounded_operands(self, step: Step, arrays: Arrays, evaluate: Evaluate) -> None:
        node = step.node
        if node.id not in self._in_half:
            evaluate(step, arrays)
            return
        local = {value: arrays[value] for value in node.operands}
        for value in local.keys() - set(node.writes):
            if _is_rounded(value):
                constant = self.program.graph.nodes[value.buffer.node].op == CONSTANT
                rounded = to_half(as_numpy(value, local[value]), constant=constant)
                local[value] = in_library(value, rounded)
        with np.errstate(all="ignore"):
            evaluate(step, local)
        arrays.update({value: local[value] for value in node.outputs})

    def _rounded(self, value: Value, array: Array) -> Array:
        return _in_half(value, array) if value.node in self._in_half else array


def _in_half(value: Value, array: Array, *, constant: bool = False) -> Array:
    if not _is_rounded(value):
        return array
    return in_library(value, np.array(to_half(as_numpy(value, array), constant=constant)))


def _noting(inner: dict[Value, list[np.ndarray]], run: BodyRun) -> Hooks:
    """Note what a body's ops give in each round, and what the loop hands it."""

    def note(values: Iterable[Value], arrays: Arrays) -> None:
        for value in values:
            inner.setdefault(value, []).append(as_numpy(value, arrays[value]))

    ports = zip(run.inputs, run.flow.ports[run.index], strict=True)
    note((value for value, port in ports if not port.is_plain), run.arrays)
    return Hooks(
        after=lambda node, arrays: note(node.outputs if node.kind is Kind.OP else (), arrays),
        inside=partial(_noting, inner),
    )


class InterpretedRun(Run):
    def __init__(
        self, executable: Interpreted, execution: Execution, inner: dict[Value, list[np.ndarray]]
    ) -> None:
        self._inner = inner
        self._executable = executable
        self._execution = execution
        self._ahead = iter(executable.ops)

    def step(self) -> dict[Value, np.ndarray]:
        node, executable = next(self._ahead), self._executable
        self._execution.run_through(node.id)
        joined = {value: over_rounds(arrays) for value, arrays in self._inner.items()}
        made = {value: array for value, array in joined.items() if array is not None}
        self._inner.clear()
        for value in node.outputs:
            is_used = value in executable.used or node.writes
            if is_used and is_native(value):
                made[value] = as_numpy(value, self._execution.arrays[value])
            elif is_used and value.type.form in (Form.ARRAY, Form.SCALAR):
                data = as_numpy(value, self._execution.arrays[value])
                if data.dtype.kind in "biuf":
                    changes = value.buffer in executable.interpreter.written
                    made[value] = data.copy() if changes else data
        return made

    def substitute(self, value: Value, array: np.ndarray) -> None:
        if value in self._executable.program.inner:  # its body has run as a whole
            return
        if is_native(value) and not is_portable(value):
            self._execution.arrays[value] = in_library(value, array)
            return
        own = as_numpy(value, self._execution.arrays[value])
        if not np.array_equal(own, array, equal_nan=True):
            self._execution.substitute(value, in_library(value, np.array(array)))

    def outputs(self) -> list[np.ndarray]:
        """Runs the kernels that remain."""
        arrays, graph = self._execution.finish(), self._executable.program.graph
        return [copied(as_numpy(value, arrays[value])) for value in graph.outputs]
