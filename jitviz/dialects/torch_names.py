"""Which PyTorch ops a file or message may name. It needs no PyTorch, so that any reader can ask."""

import re

# What the dispatcher never sees, so that a trace records it under a name of our own.
UNDISPATCHED = (
    *("torch.from_numpy", "torch.as_tensor", "torch.tensor", "torch.asarray"),
    *("torch.manual_seed", "torch.get_rng_state", "torch.set_rng_state", "torch.set_generator"),
    *("torch.set_data", "torch.set_storage", "torch.assign"),
    *("torch.set_grad", "torch.accumulate_grad", "torch.has_grad", "torch.random_state"),
)

_ARRAY_OP = re.compile(r"(aten|prims|quantized)\.(\w+)\.\w+", re.ASCII)
# They reach files or the console.
_NOT_ARRAY_OPS = frozenset({"from_file", "save", "_print", "warn", "wait", "backward"})


def is_torch_array_op(op: str) -> bool:
    match = _ARRAY_OP.fullmatch(op)
    return match[2] not in _NOT_ARRAY_OPS if match else op in UNDISPATCHED
