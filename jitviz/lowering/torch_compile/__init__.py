"""`jv.inspect_compiled`: debug handles for what `torch.compile` builds."""
