"""The "onnxruntime" back end."""
