"""Recording PyTorch code on tensors that have symbolic sizes, and no data."""
