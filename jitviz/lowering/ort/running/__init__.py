"""Running a net on ONNX Runtime, whole or a kernel at a time."""
