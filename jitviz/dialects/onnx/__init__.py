"""ONNX, whose graphs come from files. Importing this package imports no ONNX library."""

from jitviz.dialects.facts import OpInfo, starting
from jitviz.dialects.registry import Library


class OnnxOpInfo(OpInfo):
    is_random = starting("onnx.Random", "onnx.Bernoulli", "onnx.Multinomial")

    def __init__(self, op: str) -> None:
        super().__init__(op)
        self.attends = op == "onnx.Attention"


LIBRARY = Library(
    "onnx",
    __name__,
    ("onnx",),
    op_info=OnnxOpInfo,
    requires=("onnxruntime", "onnx"),
    is_lowerable=True,
    borrows_arrays="numpy",
)
