"""Translating a NumPy graph to ONNX, with no use of PyTorch."""
