"""Runs a saved lowered module on NumPy arrays, with ONNX Runtime and nothing of the IR."""

from jitviz.lite.module import LiteModule, from_bytes, load

__all__ = ["LiteModule", "from_bytes", "load"]
