"""PyTorch's ONNX exporter, by two private names.

`torch.onnx.export` builds its table of ops anew at each call. That is most of the time that a small
graph takes, and the search for the ops that it lacks exports dozens of those.
"""

from functools import cache

import onnx_ir
import torch
from torch.onnx._internal.exporter._core import export
from torch.onnx._internal.exporter._registration import ONNXRegistry

from jitviz.lowering.ort.torch_formulas import FORMULAS
from jitviz.lowering.translation import OPSET


def to_onnx(module: torch.nn.Module, examples: tuple[torch.Tensor, ...]) -> onnx_ir.Model:
    """Unoptimised, so that every output of `module` keeps nodes of its own."""
    program = torch.export.export(module, examples, strict=False)
    made = export(program, registry=_registry(), opset_version=OPSET, optimize=False, verbose=False)
    return made.model


@cache
def _registry() -> ONNXRegistry:
    registry = ONNXRegistry.from_torchlib(OPSET)
    for target, formula in FORMULAS.items():
        registry.register_op(target, formula)
    return registry
