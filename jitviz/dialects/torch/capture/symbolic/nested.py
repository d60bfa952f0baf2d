"""`nn.TransformerEncoder` without gradients packs a padded batch into a nested tensor.

Its result is then 0 at the padding. Nested tensors take no symbolic sizes, so a symbolic run goes
the ordinary way, and puts those zeros in itself.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from jitviz.capture.locator import Locator
from jitviz.ir import Form, Graph


def packed_layers(traced: Graph) -> set[str]:
    """The scopes of the layers that were given a nested tensor."""
    layers = (node for node in traced if node.op == "aten._transformer_encoder_layer_fwd.default")
    return {node.scope.path for node in layers if node.outputs[0].type.form is Form.IRREGULAR}


@contextmanager
def zeroed_padding(traced: Graph, locator: Locator) -> Iterator[None]:
    def zero(layer: nn.Module, args: Any, kwargs: dict[str, Any], result: Tensor) -> Any:
        mask = kwargs.get("src_key_padding_mask")
        is_layer = isinstance(layer, nn.TransformerEncoderLayer)
        if mask is None or not is_layer or locator.locate()[0].path not in paths:
            return None
        padding = mask != 0
        is_packed = ~(padding & (~padding).flip(1).cumsum(1).flip(1).bool()).any()  # all at the end
        return result.masked_fill((padding & is_packed)[..., None], 0)

    if not (paths := packed_layers(traced)):
        yield
        return
    with nn.modules.module.register_module_forward_hook(zero, with_kwargs=True):
        yield


@contextmanager
def packing_as_in(traced: Graph) -> Iterator[None]:
    """For a run on real tensors, whatever the gradient mode was."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(bool(packed_layers(traced)))
    try:
        with torch.no_grad():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)
