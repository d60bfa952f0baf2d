"""ONNX, whose graphs come from files. Importing this package imports no ONNX library."""

from jitviz.dialects.facts import OpInfo, starting
from jitviz.dialects.flow import Flow
from jitviz.dialects.onnx.control_flow import flow_of
from jitviz.dialects.registry import Library
from jitviz.ir import Node


class OnnxOpInfo(OpInfo):
    is_random = starting("onnx.Random", "onnx.Bernoulli", "onnx.Multinomial")
    lowers_with_bodies = starting("onnx.")

    def __init__(self, op: str) -> None:
        super().__init__(op)
        self.attends = op == "onnx.Attention"

    def flow(self, node: Node) -> Flow:
        return flow_of(node)


LIBRARY = Library(
    "onnx",
    __name__,
    ("onnx",),
    op_info=OnnxOpInfo,
    requires=("onnxruntime", "onnx"),
    is_lowerable=True,
    borrows_arrays="numpy",
)
