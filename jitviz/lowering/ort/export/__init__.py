"""Writing a lowered module as a .jvm or a standard ONNX model."""
