"""Translating a PyTorch graph to ONNX."""
