"""Translating a NumPy graph to ONNX, with no use of PyTorch."""

from jitviz.lowering.numpy_onnx.translator import translate

__all__ = ["translate"]
