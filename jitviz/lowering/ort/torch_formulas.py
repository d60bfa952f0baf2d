"""ONNX formulas that keep their digits near 0, for ops that PyTorch's decompositions also use."""

import torch
from onnxscript import opset20 as op
from onnxscript.function_libs.torch_lib.tensor_typing import TFloat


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


FORMULAS = {
    torch.ops.aten.log1p.default: _log1p,
    torch.ops.aten.expm1.default: _expm1,
    torch.ops.aten.special_expm1.default: _expm1,
    torch.ops.aten.sigmoid.default: _sigmoid,
    torch.ops.aten.log_sigmoid.default: _log_sigmoid,
}
