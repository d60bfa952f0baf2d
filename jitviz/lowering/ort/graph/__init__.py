"""An ONNX graph whose ops have debug handles, and sessions that run it."""
