"""PyTorch's ONNX exporter, with formulas for the ops that appear only during export.

No `aten` rule can catch those. The exporter is called by two private names, since
`torch.onnx.export` builds its table of ops anew at each call. That is most of the time that a small
graph takes, and the search for the ops that it lacks exports dozens of those.
"""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from inspect import signature
from typing import Any

import numpy as np
import onnx_ir
import torch
from onnxscript import opset18, version_converter
from onnxscript.function_libs.torch_lib.tensor_typing import TFloat, TTensor

from jitviz.capture.patches import Cleanup, SharedPatch, set_attribute
from jitviz.dialects.torch.releases import is_before, need
from jitviz.lowering.ort.from_torch import numbers
from jitviz.lowering.ort.translation import OPSET

op: Any = opset18  # its annotations are for scripts, and refuse plain numbers

_EXPORTER, _FEATURE = "torch.onnx._internal.exporter", "Lowering PyTorch to ONNX"
_export = need(f"{_EXPORTER}._core:export", feature=_FEATURE)
_from_torchlib = need(f"{_EXPORTER}._registration:ONNXRegistry.from_torchlib", feature=_FEATURE)


def to_onnx(
    module: torch.nn.Module, examples: tuple[torch.Tensor, ...], axes: Sequence[dict[int, Any]]
) -> onnx_ir.Model:
    """Unoptimised, so that every output of `module` keeps nodes of its own.

    `axes` has the dynamic ones of each example.
    """
    shapes = (tuple(axes),) if any(axes) else None
    program = torch.export.export(module, examples, dynamic_shapes=shapes, strict=False)
    program._guards_code = []  # the exporter would run them on symbols, and branch in their `min`
    # Older releases never optimise here, and leave the change of opset to their caller.
    options = {"optimize": False} if "optimize" in signature(_export).parameters else {}
    with closing(Cleanup()) as cleanup:
        if is_before("2.7"):
            _counting_outputs.use(cleanup)
        model = _export(program, registry=_registry(), verbose=False, **options).model
    version_converter.convert_version(model, OPSET, fallback=True)
    return model


@SharedPatch
def _counting_outputs(undo: Cleanup) -> None:
    """2.6 gives a node its schema's outputs, where ONNX Script expects those that it asks for."""
    building = need(f"{_EXPORTER}._building", feature=_FEATURE)
    construct = building._construct_node

    def construct_node(schema: Any, inputs: Any, attributes: Any, opset: Any) -> Any:
        count = attributes.get("num_outputs") if schema.name == "Split" else None
        if schema.name == "BatchNormalization" and not attributes.get("training_mode"):
            count = 1
        if count:
            schema = replace(schema, outputs=[schema.outputs[0]] * count)
        return construct(schema, inputs, attributes, opset)

    set_attribute(undo, building, "_construct_node", construct_node)


@cache
def _registry() -> Any:
    registry = _from_torchlib(OPSET) if signature(_from_torchlib).parameters else _from_torchlib()
    for name, formula in _FORMULAS.items():
        overload = getattr(torch.ops.aten, name).default
        # Older releases choose among several by their parameters' names, and would pass ours over.
        others = registry.functions.get(overload.name(), [])
        others[:] = [item for item in others if item.is_complex]
        registry.register_op(overload, formula)
    if not is_before("2.13"):  # before it, no axis is dynamic
        for function, formula in numbers.FORMULAS.items():
            registry.register_op(function, formula)
    return registry


def _log1p(x: TFloat) -> TFloat:
    """Kahan's way: scale by how far the sum was rounded."""
    one = op.CastLike(1.0, x)
    total = op.Add(x, one)
    kept = op.Sub(total, one)
    mended = op.Mul(op.Log(total), op.Where(op.Equal(kept, x), one, op.Div(x, kept)))
    return op.Where(op.Equal(total, one), x, mended)


def _expm1(x: TFloat) -> TFloat:
    return op.Mul(op.Tanh(op.Mul(x, op.CastLike(0.5, x))), op.Add(op.Exp(x), op.CastLike(1.0, x)))


def _sigmoid(x: TFloat) -> TFloat:
    """The kernel gives 0 below -18, and few digits before that."""
    return op.Reciprocal(op.Add(op.Exp(op.Neg(x)), op.CastLike(1.0, x)))


def _log_sigmoid(x: TFloat) -> TFloat:
    return op.Sub(op.Min(x, op.CastLike(0.0, x)), _log1p(op.Exp(op.Neg(op.Abs(x)))))


def _flat(x: TTensor) -> TTensor:
    return op.Reshape(x, op.Constant(value_ints=[-1]))


def _scattered(x: TTensor, places: np.ndarray, source: TTensor) -> TTensor:
    indices = op.Constant(value=onnx_ir.tensor(places.ravel()))
    return op.Reshape(op.ScatterElements(_flat(x), indices, _flat(source)), op.Shape(x))


def _diagonal_places(x: Any, *where: int) -> np.ndarray:
    shape = x.shape.numpy()
    return np.arange(math.prod(shape)).reshape(shape).diagonal(*where).copy()


def _diagonal(x: TTensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> TTensor:
    """The exporter's own sums under a mask, which spreads NaN."""
    places = _diagonal_places(x, offset, dim1, dim2)
    return op.Gather(_flat(x), op.Constant(value=onnx_ir.tensor(places)))


def _diagonal_scatter(
    x: TTensor, source: TTensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> TTensor:
    return _scattered(x, _diagonal_places(x, offset, dim1, dim2), source)


def _strided_scatter(
    x: TTensor, source: TTensor, size: Sequence[int], stride: Sequence[int], storage_offset: int = 0
) -> TTensor:
    steps = np.indices(size, sparse=True)
    places = sum(at * step for at, step in zip(steps, stride, strict=True)) + (storage_offset or 0)
    return _scattered(x, np.asarray(places), source)


_FORMULAS: dict[str, Any] = {
    **dict.fromkeys(("diagonal", "diagonal_copy"), _diagonal),
    **dict.fromkeys(("expm1", "special_expm1"), _expm1),
    "diagonal_scatter": _diagonal_scatter,
    "as_strided_scatter": _strided_scatter,
    "log1p": _log1p,
    "sigmoid": _sigmoid,
    "log_sigmoid": _log_sigmoid,
}
