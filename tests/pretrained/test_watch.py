import pytest
import torch
import transformers

import jitviz as jv


@pytest.fixture(scope="module")
def gpt2():
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()


def decode(model, cache):
    tokens = torch.tensor([[464, 3797, 3332, 319, 262]])
    with torch.no_grad(), jv.watch() as w:
        for _ in w.each(range(7)):
            logits = model(tokens, past_key_values=cache, use_cache=True).logits
            tokens = logits[:, -1:].argmax(-1)
    return w


def test_a_growing_key_value_cache_is_named(gpt2):
    w = decode(gpt2, transformers.DynamicCache(config=gpt2.config))
    last = w.divergences().iloc[-1]
    assert w.steps().new.all()
    assert (last.cause, last.op, last.was, last.now) == ("scalar", "aten.add.Tensor", "9", "10")
    assert last.file.endswith("modeling_gpt2.py")
    assert "aten.cat was (1, 12, 9, 64), is (1, 12, 10, 64)" in last.shape_change
    assert "cache_utils.py" in last.shape_change
    assert "key-value cache" in last.message
    assert "StaticCache" in last.mend
    assert "never settles" in repr(w)


def test_a_static_cache_settles(gpt2):
    w = decode(gpt2, transformers.StaticCache(config=gpt2.config, max_cache_len=16))
    w.assert_stable()
    assert "settled on one path" in repr(w)
