import jax
import jax.numpy as jnp
import numpy as np


def numbers(*shape, seed=0):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape))


def _data(leaf):
    is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf).astype(np.complex128)


def assert_alike(got, want, tolerance=1e-5):
    """The same pytree of the same types, weak or not. With no tolerance, the same numbers."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert isinstance(ours, jax.Array) and jax.typeof(ours) == jax.typeof(theirs)
        np.testing.assert_allclose(_data(ours), _data(theirs), rtol=tolerance, atol=tolerance)


def ops(trace):
    return [op.removeprefix("jax.") for op in trace.to_frame().op if op.startswith("jax.")]


def scopes(trace):
    return list(dict.fromkeys(trace.to_frame().query("kind == 'op' and stage == 0").scope))
