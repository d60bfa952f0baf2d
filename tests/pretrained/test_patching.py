import pytest
import torch

import jitviz as jv
from benchmarks import models
from tests.compare import assert_same


@pytest.fixture(scope="module")
def gpt2():
    return models.load("GPT-2")


def silence_head(mixed):
    mixed[..., 128:192] = 0


@torch.no_grad()
def test_patches_of_gpt2_equal_forward_hooks(gpt2):
    tokens, other = (models.sample("GPT-2", number)[:, :8] for number in range(2))
    trace = jv.trace(gpt2, tokens)
    donor = jv.trace(gpt2, other).value("transformer.h.5")
    cases = [
        ("transformer.h.5", donor, lambda _, args, out: donor),
        ("transformer.h.3.mlp", torch.zeros_like, lambda _, args, out: torch.zeros_like(out)),
        ("transformer.h.7.attn", torch.neg, lambda _, args, out: (-out[0], *out[1:])),
        ("transformer.h.2.ln_1", torch.tanh, lambda _, args, out: out.tanh()),
        ("transformer.wte", torch.neg, lambda _, args, out: -out),
    ]
    for path, patch, hook in cases:
        patched = trace.patched({path: patch})
        replayed = patched(other)
        with gpt2.get_submodule(path).register_forward_hook(hook):
            assert_same((patched.result, replayed), (gpt2(tokens), gpt2(other)))
    assert_same(trace.result, gpt2(tokens))

    frame, attention = trace.to_frame(), gpt2.transformer.h[4].attn
    (node,) = frame.node[(frame.scope == "transformer.h.4.attn") & frame.op.str.contains("flash")]
    ablated = trace.patched({node: lambda outputs: outputs[0].index_fill(1, torch.tensor(2), 0)})
    with attention.c_proj.register_forward_pre_hook(lambda _, args: silence_head(args[0])):
        assert_same(ablated.result, gpt2(tokens))


@torch.no_grad()
def test_attention_of_gpt2_equals_output_attentions(gpt2):
    tokens = models.sample("GPT-2")[:, :8]
    trace = jv.trace(gpt2, tokens)
    gpt2.set_attn_implementation("eager")
    try:
        expected = gpt2(tokens, output_attentions=True).attentions
    finally:
        gpt2.set_attn_implementation("sdpa")
    for layer in (0, 5, 11):
        torch.testing.assert_close(trace.attention(f"transformer.h.{layer}.attn"), expected[layer])
