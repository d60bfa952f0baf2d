import copy

import pytest
import torch

import jitviz as jv
from benchmarks import models
from tests.compare import assert_same, seed


@pytest.fixture(scope="module")
def gpt2():
    return models.load("GPT-2")


@pytest.mark.parametrize("name", models.MODELS)
def test_pretrained_models_trace_and_replay_with_the_same_bits(name):
    model, x, fresh = models.load(name), models.sample(name), models.sample(name, seed=1)
    trace = jv.trace(model, x, stats=True)
    assert_same(trace.result, model(x))
    trace.graph.verify()
    assert {node.scope.path for node in trace.graph} <= dict(model.named_modules()).keys()
    weights = {node.label for node in trace.graph.parameters}
    assert weights >= dict(model.named_parameters()).keys()
    assert_same(trace(fresh), model(fresh))


@pytest.mark.parametrize("do_sample", [False, True])
def test_generate_keeps_its_bits_and_its_random_stream(gpt2, do_sample):
    tokens = models.sample("GPT-2")[:, :6]
    options = {"max_new_tokens": 4, "do_sample": do_sample, "pad_token_id": 50256}
    seed(0)
    expected = gpt2.generate(tokens, **options), torch.rand(1)
    seed(0)
    trace = jv.trace(gpt2.generate, tokens, options)
    assert_same((trace.result, torch.rand(1)), expected)
    assert "transformer.h.11.attn" in set(trace.to_frame().scope)
    seed(0)
    assert_same(trace(tokens, **options), expected[0])


@torch.no_grad()
def test_a_replay_updates_a_key_value_cache(gpt2):
    def cache_after(number):
        return gpt2(models.sample("GPT-2", number)[:, :5]).past_key_values

    token = torch.tensor([[7]])
    trace = jv.trace(gpt2, jv.Args(token, past_key_values=cache_after(0)))
    cache = cache_after(1)
    twin = copy.deepcopy(cache)
    result = trace(token + 1, past_key_values=cache)
    assert_same(result, gpt2(token + 1, past_key_values=twin))
    assert result.past_key_values is cache


def test_a_training_step_keeps_its_bits():
    model, x = models.load("DistilBERT").train(), models.sample("DistilBERT")[:, :8]

    def gradients():
        seed(0)
        model.zero_grad()
        model(x).last_hidden_state.square().mean().backward()
        return [parameter.grad for parameter in model.parameters()]

    expected = gradients()
    trace = jv.trace(gradients)
    assert_same(trace.result, expected)
    assert_same(trace(), expected)
