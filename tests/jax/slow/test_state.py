"""A replay moves an NNX module's state as the module itself does."""

import jax
from flax import nnx

import jitviz as jv
from tests.jax.support import assert_alike, numbers


def test_a_module_that_a_jitted_call_closes_over():
    ours = nnx.Sequential(nnx.BatchNorm(3, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
    twin, call = nnx.clone(ours), nnx.jit(lambda module, x: module(x))
    t = jv.trace(lambda x: call(ours, x), numbers(4, 3))
    assert_alike(t.result, call(twin, numbers(4, 3)))
    for seed in (1, 2):
        assert_alike(t(numbers(4, 3, seed=seed)), call(twin, numbers(4, 3, seed=seed)))
        assert_alike(*(jax.tree.leaves(nnx.state(module)) for module in (ours, twin)))
