"""Recording NumPy."""
