"""What each library's route to ONNX gives back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from jitviz.ir import Node, Value

if TYPE_CHECKING:
    import onnx_ir

OPSET = 20


@dataclass(eq=False)
class Translation:
    """A graph as an ONNX model, whose inputs and outputs are the graph's, in the same order.

    `values` gives each op's outputs as they were just after it ran. An ONNX node belongs to the
    first op whose values need it. `effects` names, by node id, anything else that an op made,
    such as the whole array after a write through a view. With `trusts_shapes`, the model's
    shapes were observed, and not just declared, so ops that only read them can be folded.
    """

    model: onnx_ir.Model
    values: dict[Value, onnx_ir.Value]
    effects: list[tuple[int, onnx_ir.Value]] = field(default_factory=list)
    trusts_shapes: bool = True


class Untranslatable(Exception):
    """Every node that a back end cannot run, with the reason. `jv.lower` words the error."""

    def __init__(self, reasons: list[tuple[Node, str]]) -> None:
        super().__init__("; ".join(f"{node.op}: {reason}" for node, reason in reasons))
        self.reasons = reasons
