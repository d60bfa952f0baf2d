"""Writing a net again, with ops added or replaced."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import helper

from jitviz.lowering.ort.graph.net import Net, Op, Role


class Rewriter:
    """Collects the new net's `ops`. A new op serves an old one, whose handles it gets.

    Iterating visits the old ops. All methods but `emit` serve the one that is being visited.
    """

    def __init__(self, net: Net) -> None:
        self.ops: list[Op] = []
        self.weights, self.types = dict(net.weights), dict(net.types)
        self._old = net
        self._count = max((int(op.name.rpartition("_")[2]) for op in net.ops), default=0)

    def __iter__(self) -> Iterator[Op]:
        for op in self._old.ops:
            self._op = op
            yield op

    def net(self) -> Net:
        return replace(self._old, ops=self.ops, weights=self.weights, types=self.types)

    def emit(
        self, op: Op, op_type: str, inputs: Iterable[str], output: str, role: Role, **settings: Any
    ) -> str:
        self._count += 1
        name = f"h{op.handles[0]}_{self._count}"
        attributes = tuple(helper.make_attribute(*pair) for pair in settings.items())
        new = Op(name, op_type, tuple(inputs), (output,), op.handles, attributes)
        self.ops.append(replace(new, precision=op.precision, role=role))
        return output

    def name(self, element: int) -> str:
        name = f"{self._op.outputs[0]}_part{len(self.types)}"
        self.types[name] = element
        return name

    def constant(self, value: ArrayLike, element: int = 0) -> str:
        """It has the type of the op's first input, unless `element` is another."""
        name = self.name(element or self.types[self._op.inputs[0]])
        self.weights[name] = np.array(value, helper.tensor_dtype_to_np_dtype(self.types[name]))
        return name

    def add(self, op_type: str, *inputs: str, gives: int = 0, **settings: Any) -> str:
        """A part of the op. Its result has the first input's type, unless it `gives` another."""
        result = self.name(gives or self.types[inputs[0]])
        return self.emit(self._op, op_type, inputs, result, Role.WORK, **settings)

    def cast(self, name: str, element: int) -> str:
        return self.add("Cast", name, gives=element, to=element)

    def repeat(self, *inputs: str, gives: int = 0) -> str:
        """As `add`, for the op itself on these inputs."""
        result = self.name(gives or self.types[inputs[0]])
        self.ops.append(replace(self._op, inputs=inputs, outputs=(result,)))
        return result

    def finish(self, op_type: str, *inputs: str, **settings: Any) -> None:
        """The last part of the op, which gives its result."""
        self.emit(self._op, op_type, inputs, self._op.outputs[0], Role.WORK, **settings)
