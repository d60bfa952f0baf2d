"""An exported autocast block as plain ops, with the casts that autocast would add written out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx


def with_casts(block: fx.Node, args: Sequence[Any]) -> fx.GraphModule | None:
    """The block's body as a trace would record it. `args` are those of `wrap_with_autocast`.

    None if only a real run can tell its ops, or if its device's autocast is not available here.
    """
    device, dtype, is_on, _, body = args[:5]
    examples: list[Any] = [
        item.meta.get("val") if isinstance(item, fx.Node) else item for item in block.args[5:]
    ]
    modes = [item.fake_mode for item in examples if hasattr(item, "fake_mode")]
    if not modes or not torch.get_device_module(device).is_available():
        return None

    def run(*operands: object) -> object:
        with torch.autocast(device, dtype, is_on, cache_enabled=False):
            return fx.Interpreter(body).run(*operands)

    try:
        with modes[0], torch.no_grad(), fx.traceback.preserve_node_meta():
            return make_fx(run)(*examples)
    except RuntimeError:
        return None
