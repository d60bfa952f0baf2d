"""ONNX, whose graphs come from files. Importing this package imports no ONNX library."""

from collections.abc import Sequence

from jitviz.dialects.facts import OpInfo, starting
from jitviz.dialects.flow import Flow
from jitviz.dialects.onnx.control_flow import flow_of
from jitviz.dialects.registry import Library
from jitviz.ir import Graph, Node

_DROPOUT_MODE = 2  # the input that switches it on


def may_draw(op_type: str, inputs: Sequence[object]) -> bool:
    """Whether an op takes a `seed`, given its inputs or their names."""
    if op_type == "Dropout":
        return any(inputs[_DROPOUT_MODE:])
    return op_type.startswith("Random") or op_type in ("Bernoulli", "Multinomial")


def draws(graph: Graph, node: Node) -> bool:
    """In its bodies too."""
    if node.op == "onnx.Dropout" and any(node.args[_DROPOUT_MODE:]):
        mode = graph.arrays.get(node.args[_DROPOUT_MODE].node)
        return mode is None or bool(mode)
    inner = (draws(body, item) for body in node.subgraphs for item in body)
    return may_draw(node.op.removeprefix("onnx."), ()) or any(inner)


class OnnxOpInfo(OpInfo):
    is_random = starting("onnx.Random", "onnx.Bernoulli", "onnx.Multinomial")
    lowers_with_bodies = starting("onnx.")

    def __init__(self, op: str) -> None:
        super().__init__(op)
        self.dequantises = op.endswith(".DequantizeLinear")
        self.attends = op == "onnx.Attention"

    def flow(self, node: Node) -> Flow:
        return flow_of(node)

    def names(self, node: Node) -> list[str]:
        outputs = node.imported["outputs"] if isinstance(node.imported, dict) else ()
        return list(filter(None, [node.label, *outputs]))

    def place(self, node: Node) -> str:
        if not (names := self.names(node)):
            return ""
        which = f"Node {names[0]!r}" if node.label else f"The node that gives {names[0]!r}"
        return f"  {which}" + (f", in {node.scope.path}" if node.scope.path else "")


LIBRARY = Library(
    "onnx",
    __name__,
    ("onnx",),
    op_info=OnnxOpInfo,
    requires=("onnxruntime", "onnx"),
    is_lowerable=True,
    borrows_arrays="numpy",
)
