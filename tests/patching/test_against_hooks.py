"""A path's value is what a forward hook sees, and a patch does what that hook would."""

import copy
import random
from contextlib import ExitStack, contextmanager

import pytest
import torch
from torch import nn

import jitviz as jv
from tests.compare import assert_same, seed


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def filled_through_a_view(x):
    out = torch.zeros_like(x)
    out[:, :3] = x[:, 3:]
    return out


class ReadsItsResult(nn.Module):
    def forward(self, x):
        y = x.sigmoid()
        assert y.min() >= 0
        return y


class Aliasing(nn.Module):
    """Each submodule's result shares memory with something else, in its own way."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.norm = nn.BatchNorm1d(6)
        self.relu = nn.ReLU(inplace=True)
        self.left = Call(lambda x: x[:, :3])
        self.flipped = Call(lambda x: x.t())
        self.spread = Call(lambda x: x[:1].expand(4, 6))
        self.filled = Call(filled_through_a_view)
        self.reads = ReadsItsResult()
        self.block = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.Dropout(0.3))

    def forward(self, x):
        h = self.relu(self.norm(self.first(x)))
        out = self.second(h)
        out += h
        left = self.left(out)
        left *= 2
        flipped = self.flipped(out)
        out -= 1
        out = out + flipped.t().view(4, 6) + self.spread(x) + self.filled(h)
        out = self.block(self.reads(out))
        return out, left.sum()


def aliasing():
    seed(0)
    return Aliasing().requires_grad_(False), torch.randn(4, 6)


PATHS = [name for name, _ in Aliasing().named_modules() if name]


@contextmanager
def hooked(model, functions):
    with ExitStack() as stack:
        for path, function in functions.items():

            def hook(module, args, output, function=function):
                own = output.clone()
                result = function(own)
                return own if result is None else result

            stack.enter_context(model.get_submodule(path).register_forward_hook(hook))
        yield


def with_hooks(model, functions, x):
    seed(1)
    with hooked(model, functions):
        return model(x)


def clear_a_row(value):
    value[0] = 0


@pytest.mark.parametrize("keep", [(), "*"])
@pytest.mark.parametrize("path", PATHS)
def test_each_module_is_patched_as_by_a_hook(path, keep):
    model, x = aliasing()
    twin, seen = copy.deepcopy(model), []
    with_hooks(copy.deepcopy(model), {path: lambda value: seen.append(value.clone())}, x)
    seed(1)
    trace = jv.trace(model, x, keep=keep)
    before = copy.deepcopy((trace.result, x, model.state_dict(), torch.get_rng_state()))
    noise = torch.randn(seen[0].shape, generator=torch.Generator().manual_seed(2))

    def with_noise(value):
        return value.copy_(noise)

    assert_same(trace.value(path), seen[0])
    for patch, function in [(noise, with_noise), (clear_a_row,) * 2, (torch.cos,) * 2]:
        state = torch.get_rng_state()
        patched = trace.patched({path: patch})
        result = patched.result
        assert_same((trace.result, x, model.state_dict(), state), (*before[:3], state))
        assert_same(torch.get_rng_state(), state)
        assert_same(result, with_hooks(copy.deepcopy(twin), {path: function}, x))
        assert_same(patched.value(patched.graph.returned[0].node), result[0])
    assert_same(patched.value(path), seen[0].cos())
    assert_same(trace.value(path), seen[0])

    fresh = torch.randn(4, 6)
    expected = with_hooks(copy.deepcopy(model), {path: torch.cos}, fresh)
    seed(1)
    assert_same(patched(fresh), expected)


@pytest.mark.parametrize("number", range(12))
def test_patches_combine_in_any_order(number):
    model, x = aliasing()
    twin = copy.deepcopy(model)
    seed(1)
    trace = jv.trace(model, x)
    paths = random.Random(number).sample([path for path in PATHS if path != "block"], 3)
    functions = dict(zip(paths, [torch.cos, torch.neg, torch.sigmoid], strict=True))
    expected = with_hooks(twin, functions, x)
    assert_same(trace.patched(functions).result, expected)
    for path, function in functions.items():
        trace = trace.patched({path: function})
    assert_same(trace.result, expected)


def test_a_patch_that_changes_nothing_loses_no_write():
    model, x = aliasing()
    trace = jv.trace(model, x)
    for node in trace.graph:
        if node.outputs:
            assert_same(trace.patched({node.id: lambda value: value}).result, trace.result)
        else:
            with pytest.raises(ValueError, match="it gives no array"):
                trace.patched({node.id: torch.neg})


def test_an_outer_call_is_patched_after_the_inner_one():
    model, x = nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.Tanh()), nn.ELU()), torch.ones(2)
    trace, functions = jv.trace(model, x), {"0": torch.exp, "0.1": torch.neg}
    expected = with_hooks(model, functions, x).detach()
    assert_same(trace.patched(functions).result, expected)
    assert_same(trace.patched({"0.1": torch.neg}).patched({"0": torch.exp}).result, expected)
    # Autograd's own copy of the result, which follows it in the scope, does not delay the patch.
    patched = trace.patched({"0.1": torch.neg})
    node = next(node.id for node in trace.graph if node.op == "aten.tanh.default")
    assert_same(patched.value(node), -trace.value(node))


def test_a_cache_among_the_arguments_comes_back_as_a_new_one():
    from transformers import GPT2Config, GPT2Model

    seed(0)
    model = GPT2Model(GPT2Config(n_embd=8, n_layer=2, n_head=2, vocab_size=9)).eval()
    token = torch.tensor([[3]])
    with torch.no_grad():
        cache = model(torch.tensor([[1, 2]])).past_key_values
        twin = copy.deepcopy(cache)
        trace = jv.trace(model, jv.Args(token, past_key_values=cache))
        before = copy.deepcopy(cache)
        with hooked(model, {"h.0.mlp": torch.neg}):
            expected = model(token, past_key_values=twin)
    assert_same(trace.patched({"h.0.mlp": torch.neg}).result, expected)
    assert_same(cache, before)


def test_an_encoder_on_nested_tensors():
    seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False] * 3])
    with torch.no_grad():
        trace = jv.trace(model, x, {"src_key_padding_mask": padding})
        halved = model.layers[1](model.layers[0](x, None, padding) / 2, None, padding)
    result = trace.patched({"layers.0": lambda value: value / 2}).result
    torch.testing.assert_close(result, halved.masked_fill(padding[..., None], 0))
