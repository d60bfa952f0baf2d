"""The stand-in's versions of the kernels that only GPUs have.

They have the outputs, padding and strides of CUDA's and MPS's, as PyTorch's source gives them. The
numbers come from CPU ops. Only the fused cells and the backward passes use jitviz's own
equivalents, so tests hold those to the same module on the CPU.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch.nn import functional

from jitviz.dialects.torch.equivalents import EQUIVALENTS, call_of
from jitviz.ir import map_leaves

aten = torch.ops.aten
AUTOCAST = torch._C.DispatchKey.AutocastPrivateUse1
LIBRARIES = []  # a kernel lasts as long as its library


def register():
    library = torch.library.Library("aten", "IMPL")
    LIBRARIES.append(library)
    for name, kernel in KERNELS.items():
        library.impl(name, partial(on_host, kernel), "PrivateUse1")
    # The CPU's has no memory to copy.
    library.impl("_efficientzerotensor", torch.zeros, "PrivateUse1")
    for key in ("Conjugate", "Negative"):  # to resolve these bits is itself a copy
        library.impl("_copy_from", torch.library.fallthrough_kernel, key)
    others = torch.library.Library("_", "IMPL")
    LIBRARIES.append(others)
    others.fallback(torch.library.fallthrough_kernel, AUTOCAST.name)
    for name in ("linear", "matmul", "scaled_dot_product_attention"):
        library.impl(name, partial(autocast, getattr(aten, name).default), AUTOCAST.name)


def autocast(op, *args, **kwargs):
    def cast(item):
        is_single = torch.is_tensor(item) and item.dtype is torch.float32
        return item.to(torch.get_autocast_dtype(item.device.type)) if is_single else item

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(AUTOCAST)):
        return op(*map(cast, args), **kwargs)


def on_host(kernel, *args, **kwargs):
    """A new thread has none of the caller's modes, and can use autograd."""
    device = next(item.device for item in args if isinstance(item, torch.Tensor))

    def moved(tree, target):
        return map_leaves(tree, lambda x: x.detach().to(target) if torch.is_tensor(x) else x)

    def run():
        with torch.no_grad():
            return moved(kernel(*moved(args, "cpu"), **kwargs), device)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def garbage(*shape, dtype=torch.int64):
    """Like unfilled memory, it is other numbers each time."""
    garbage.calls = getattr(garbage, "calls", 0) + 1
    return torch.full(shape, garbage.calls % 100).to(dtype)


def attend(query, key, value, mask, is_causal, scale, from_end=False):
    groups = query.shape[1] // key.shape[1]
    key, value = (item.float().repeat_interleave(groups, 1) for item in (key, value))
    scores = query.float() @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype is torch.bool else scores + mask
    if is_causal:
        rows, columns = scores.shape[-2:]
        seen = torch.ones(rows, columns, dtype=torch.bool).tril(columns - rows if from_end else 0)
        scores = scores.where(seen, -math.inf)
    return (aten._safe_softmax(scores, -1) @ value).to(query.dtype), scores.logsumexp(-1)


def efficient(query, key, value, bias, keeps_sums, dropout=0.0, is_causal=False, *, scale=None):
    result, sums = attend(query, key, value, bias, is_causal, scale)
    sums = functional.pad(sums, (0, -sums.shape[-1] % 32), value=math.inf)
    result = result.transpose(1, 2).contiguous().transpose(1, 2)
    return result, sums if keeps_sums else sums[..., :0], garbage(), garbage()


def flash(query, key, value, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    result, sums = attend(query, key, value, None, is_causal, scale, from_end=True)
    seeds = garbage(2, dtype=torch.uint64), garbage(dtype=torch.uint64)
    result = torch.empty_like(query).copy_(result)
    return result, sums, None, None, query.shape[2], key.shape[2], *seeds, query.new_empty(0)


def cudnn(query, key, value, bias, keeps_sums, dropout=0.0, is_causal=False, *, scale=None):
    result, sums = attend(query, key, value, bias, is_causal, scale)
    result, sums = torch.empty_like(query).copy_(result), sums[..., None] if keeps_sums else None
    return result, sums, None, None, query.shape[2], key.shape[2], garbage(), garbage(), None


def mps(query, key, value, mask=None, dropout=0.0, is_causal=False, *, scale=None, **_):
    unfilled = torch.full((*query.shape[:3], key.shape[2]), math.nan)
    return attend(query, key, value, mask, is_causal, scale)[0], unfilled


def cudnn_batch_norm(*args):
    return *aten.native_batch_norm(*args), garbage(0, dtype=torch.uint8)


def cudnn_rnn(x, weights, count, flat, hidden, cell, mode, size, projection, layers, *rest):
    batch_first, _, _, both_ways, sizes, _ = rest
    network = [torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru][mode]
    state = hidden if cell is None else (hidden, cell)
    settings = weights, count > 3, layers, 0.0, False, both_ways
    if sizes:
        found = network(x, torch.tensor(sizes), state, *settings)
    else:
        found = network(x, state, *settings, batch_first)
    flat = torch.cat([weight.flatten() for weight in weights])
    return *(*found, x.new_empty(0))[:3], garbage(64, dtype=torch.uint8), flat


def mps_lstm(*args):
    result, hidden, cell = torch.lstm(*args)
    return result.contiguous(), hidden, cell, *(garbage(3, dtype=torch.float32) for _ in range(3))


def by_equivalent(name, regroup=lambda found, call: tuple(found)):
    def kernel(*args, **kwargs):
        call = call_of(getattr(aten, name).default, args, kwargs)
        return regroup(EQUIVALENTS[f"aten.{name}.default"](call), call)

    return {name: kernel}


def rnn_gradients(found, call):
    has_cell = call["cx"] is not None
    return *found[:2], found[2] if has_cell else None, found[2 + has_cell :]


KERNELS = {
    "_scaled_dot_product_efficient_attention": efficient,
    "_scaled_dot_product_flash_attention": flash,
    "_scaled_dot_product_cudnn_attention": cudnn,
    "_scaled_dot_product_attention_math_for_mps": mps,
    "cudnn_batch_norm": cudnn_batch_norm,
    "_cudnn_rnn": cudnn_rnn,
    "_lstm_mps": mps_lstm,
    **by_equivalent("_scaled_dot_product_efficient_attention_backward"),
    **by_equivalent("_scaled_dot_product_flash_attention_backward", lambda found, _: (*found[:3],)),
    **by_equivalent("_scaled_dot_product_cudnn_attention_backward", lambda found, _: (*found[:3],)),
    **by_equivalent("cudnn_batch_norm_backward"),
    **by_equivalent("_cudnn_rnn_backward", rnn_gradients),
    **by_equivalent("lstm_mps_backward", lambda found, _: (found[0], found[1:3], found[3:])),
    **by_equivalent("_thnn_fused_lstm_cell"),
    **by_equivalent("_thnn_fused_lstm_cell_backward_impl"),
    **by_equivalent("_thnn_fused_gru_cell"),
    **by_equivalent("_thnn_fused_gru_cell_backward"),
    **by_equivalent("_fused_rms_norm"),
    **by_equivalent("_fused_rms_norm_backward"),
}
