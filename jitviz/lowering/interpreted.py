"""The "interpreter" back end: each op is a kernel, run by the library that it was traced in."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from time import perf_counter_ns
from typing import Any

import numpy as np

from jitviz.dialects import dialect_named
from jitviz.errors import BackendError, ReplayError
from jitviz.ir import CONSTANT, Form, Kind, Value
from jitviz.lowering.accuracy import to_half
from jitviz.lowering.backend import Backend, Build, Executable, Inputs, Kernel, Run
from jitviz.lowering.program import Program, as_numpy, in_library, is_portable
from jitviz.runtime.interpreter import Interpreter, Step

_PROFILED_RUNS = 3


def _is_rounded(value: Value) -> bool:
    return value.type.dtype in ("float32", "float64") and is_portable(value)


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
        self.steps = [step for step in self.interpreter.steps if step.node.kind is Kind.OP]
        self.outputs = program.graph.outputs
        self.used = {v for step in self.steps for v in step.node.operands} | {*self.outputs}
        positions = {step.node.id: index for index, step in enumerate(self.steps)}
        self._kernels = [
            Kernel(
                step.node.op,
                (handle,),
                "fp32" if handle in keep else precision,
                tuple(positions[source] for source in step.node.inputs if source in positions),
            )
            for step in self.steps
            for handle in [program.handle_of(step.node)]
        ]

    @property
    def kernels(self) -> Sequence[Kernel]:
        return self._kernels

    def start(self, inputs: Inputs) -> InterpretedRun:
        return InterpretedRun(self, inputs)

    def run(self, inputs: Inputs) -> list[np.ndarray]:
        run = self.start(inputs)
        with self.interpreter.settings():
            for _ in self.steps:
                run.advance()
        return run.outputs()

    def profile(self, inputs: Inputs) -> list[float]:
        times = np.zeros((_PROFILED_RUNS, len(self.steps)))
        for row in times:
            run = self.start(inputs)
            with self.interpreter.settings():
                for index in range(len(row)):
                    start = perf_counter_ns()
                    run.advance()
                    row[index] = (perf_counter_ns() - start) / 1000
        return np.median(times, axis=0).tolist()


class InterpretedRun(Run):
    def __init__(self, executable: Interpreted, inputs: Inputs) -> None:
        self._executable = executable
        self._position = 0
        self._arrays = executable.program.enter(inputs)
        self._spent: list[Value] = []
        for step in executable.interpreter.steps:
            if step.node.op == CONSTANT:
                step.evaluate(self._arrays)

    def step(self) -> dict[Value, np.ndarray]:
        interpreter = self._executable.interpreter
        with interpreter.settings():
            node = self.advance().node
        made = {}
        for value in node.outputs:
            # An output that nothing reads may be a kernel's workspace.
            is_used = value in self._executable.used or node.writes
            if is_used and value.type.form in (Form.ARRAY, Form.SCALAR):
                data = as_numpy(value, self._arrays[value])
                if data.dtype.kind in "biuf":
                    made[value] = data.copy() if value.buffer in interpreter.written else data
        return made

    def substitute(self, value: Value, array: np.ndarray) -> None:
        if not np.array_equal(as_numpy(value, self._arrays[value]), array, equal_nan=True):
            self._arrays[value] = self._holding(value, array)

    def outputs(self) -> list[np.ndarray]:
        return [as_numpy(value, self._arrays[value]).copy() for value in self._executable.outputs]

    def advance(self) -> Step:
        executable = self._executable
        step, kernel = executable.steps[self._position], executable.kernels[self._position]
        for value in self._spent:
            del self._arrays[value]
        self._spent = []
        try:
            if kernel.precision == "fp16":
                self._evaluate_in_half(step)
            else:
                step.evaluate(self._arrays)
        except ReplayError as error:
            if error.__cause__ is None:  # a refusal, and no failure
                raise
            raise BackendError(str(error).partition("\n")[0], kernel.handles) from error.__cause__
        self._spent = step.frees
        self._position += 1
        return step

    def _evaluate_in_half(self, step: Step) -> None:
        node, arrays = step.node, self._arrays
        if not node.writes and any(value.base for value in node.outputs):
            step.evaluate(arrays)  # a view moves no data
            return
        nodes = self._executable.program.graph.nodes
        local = {value: arrays[value] for value in node.operands}
        for value in local.keys() - set(node.writes):
            if _is_rounded(value):
                constant = nodes[value.buffer.node].op == CONSTANT
                rounded = to_half(as_numpy(value, local[value]), constant=constant)
                local[value] = in_library(value, rounded)
        with np.errstate(all="ignore"):
            step.evaluate(local)
        for value in node.outputs:
            arrays[value] = local[value]
            if _is_rounded(value):
                arrays[value] = self._holding(value, to_half(as_numpy(value, local[value])))

    def _holding(self, value: Value, data: np.ndarray) -> Any:
        """The value's array with other contents. Written memory keeps its views."""
        new, old = in_library(value, np.array(data)), self._arrays[value]
        # Only PyTorch's views refuse other strides, and only writes can tell a view from a copy.
        is_written = value.buffer in self._executable.interpreter.written
        if not is_written and (value.base is not None or value.type.library != "torch"):
            return new
        if value.type.form is Form.SCALAR or new.shape != old.shape:
            return new
        dialect_named(value.type.library).assign(old, new)
        return old
