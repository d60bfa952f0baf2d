"""What each library's route to ONNX gives back."""

from dataclasses import dataclass, field

import onnx_ir

from jitviz.dialects import library_of_op
from jitviz.ir import Kind, Node, Value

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
    # Conditions on the sizes of dynamic axes, each with the id of the node that needs it.
    assumptions: list[tuple[int, str]] = field(default_factory=list)
    # Of an imported model, whose bodies keep their ops: what each of those reads and gives.
    inner: dict[Value, onnx_ir.Value] = field(default_factory=dict)


def library_of(node: Node) -> str:
    return library_of_op(node.op) if node.kind is Kind.OP else node.outputs[0].type.library
