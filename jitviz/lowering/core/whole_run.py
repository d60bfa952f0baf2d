"""Measuring a back end that cannot step, by its results."""

from collections.abc import Sequence

import numpy as np

from jitviz.ir import Kind, Value
from jitviz.ir.passes import last_writers
from jitviz.lowering.core.backend import Executable, Inputs, Kernel, Run, lacks
from jitviz.lowering.core.program import Program


def stepped(program: Program, executable: Executable) -> Executable:
    """The executable if it can step, or else the same as a single kernel."""
    return _OneKernel(program, executable) if "step" in lacks(executable) else executable


class _OneKernel(Executable):
    def __init__(self, program: Program, whole: Executable) -> None:
        self._graph = program.graph
        self._whole = whole

    @property
    def kernels(self) -> Sequence[Kernel]:
        parts = self._whole.kernels
        handles = sorted({handle for kernel in parts for handle in kernel.handles})
        precisions = sorted({kernel.precision for kernel in parts}, key="fp32".__eq__)
        return [Kernel("Program", tuple(handles), precisions[0])] if parts else []

    def run(self, inputs: Inputs) -> list[np.ndarray]:
        return self._whole.run(inputs)

    def start(self, inputs: Inputs) -> Run:
        graph, writers = self._graph, last_writers(self._graph)
        # An output is read when the run ends, so a later write makes it another value.
        comparable = {
            position: value
            for position, value in enumerate(graph.outputs)
            if graph.nodes[value.node].kind is Kind.OP
            if value.buffer not in writers or writers[value.buffer].id <= value.node
        }
        return _WholeRun(self._whole, inputs, comparable)


class _WholeRun(Run):
    def __init__(self, whole: Executable, inputs: Inputs, values: dict[int, Value]) -> None:
        self._whole = whole
        self._inputs = inputs
        self._values = values  # by their positions among the outputs

    def step(self) -> dict[Value, np.ndarray]:
        outputs = self._whole.run(self._inputs)
        return {value: outputs[position] for position, value in self._values.items()}

    def substitute(self, value: Value, array: np.ndarray) -> None:
        """No later kernel reads it."""
