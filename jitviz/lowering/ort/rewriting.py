"""Writing a net again with some ops replaced by several, and the types of their values."""

from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

from jitviz.lowering.ort.net import Additions, Net, Op, Role


class Rewriter:
    """Each method takes the op that is being replaced, whose handles the new ones get."""

    def __init__(self, net: Net) -> None:
        self._old, self._new, self.types = net, Additions(net), dict(net.types)

    def net(self) -> Net:
        return replace(self._old, ops=self._new.ops, weights=self._new.weights, types=self.types)

    def keep(self, op: Op) -> None:
        self._new.ops.append(op)

    def name(self, op: Op, element: int) -> str:
        name = f"{op.outputs[0]}_part{len(self.types)}"
        self.types[name] = element
        return name

    def constant(self, op: Op, value: Any, element: int) -> str:
        name = self.name(op, element)
        self._new.weights[name] = np.array(value, helper.tensor_dtype_to_np_dtype(element))
        return name

    def add(self, op: Op, op_type: str, *inputs: str, gives: int = 0, **settings: Any) -> str:
        """Its result has the first input's type, unless it `gives` another."""
        result = self.name(op, gives or self.types[inputs[0]])
        return self._new.add(op_type, inputs, result, op, Role.WORK, **settings)

    def cast(self, op: Op, name: str, element: int) -> str:
        return self.add(op, "Cast", name, gives=element, to=element)

    def finish(self, op: Op, op_type: str, *inputs: str, **settings: Any) -> None:
        """The last of the new ops, which gives the old one's result."""
        self._new.add(op_type, inputs, op.outputs[0], op, Role.WORK, **settings)
