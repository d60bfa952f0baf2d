"""An unjitted step through Optax takes back the sorted dicts that it gave, unless order shows."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jitviz as jv
from tests.jax.support import assert_alike, numbers

X = numbers(3)


def weights():
    return {"w": numbers(3, seed=1), "inner": {"z": numbers(3, seed=2), "a": numbers(3, seed=3)}}


def loss(params, x):
    return (params["w"] * x * params["inner"]["z"] + params["inner"]["a"]).sum()


def step_of(optimiser):
    def step(params, state, x):
        grad_fn = jax.value_and_grad(loss)
        value, grads = grad_fn(params, x)
        updates, state = optimiser.update(grads, state, params=params)
        params = optax.apply_updates(params, updates)
        return params, state, value

    return step


def first(tree):
    return next(iter(tree.values()))


def is_vector(params):
    return jax.tree.map(lambda leaf: leaf.ndim == 1, params)


def only_first(params):
    return {key: not place for place, key in enumerate(params)}


@pytest.mark.parametrize(
    "optimiser",
    [
        optax.sgd(0.1),
        pytest.param(
            optax.adamw(optax.linear_schedule(0.1, 0.01, 5), mask=is_vector, mu_dtype=jnp.float32),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_step_takes_its_own_output(optimiser):
    step = step_of(optimiser)
    t = jv.trace(step, (weights(), optimiser.init(weights()), X))
    params, state, _ = t.result
    assert list(params) == ["inner", "w"]
    assert_alike(t(params, state, X), step(params, state, X))


def refuses_sorted(function, *others):
    t = jv.trace(function, (weights(), *others))
    with pytest.raises(jv.ReplayError, match="made of"):
        t(jax.tree.map(lambda leaf: leaf, weights()), *others)


@pytest.mark.parametrize(
    "part",
    [
        optax.add_decayed_weights(0.1, mask=only_first),
        optax.stateless(lambda updates, params: updates | {"w": first(params["inner"])}),
        optax.stateless(lambda *both: both[0] | {"w": first(both[1]["inner"])}),
    ],
)
def test_order_counts_where_the_optimiser_runs_code_that_sees_it(part):
    optimiser = optax.chain(part, optax.sgd(0.1))
    refuses_sorted(step_of(optimiser), optimiser.init(weights()), X)


def test_order_counts_where_the_optimiser_hands_the_dict_back():
    same = optax.identity()

    def unpacked(params):
        updates, _ = same.update(params, ())
        key, _ = updates
        return updates[key]

    refuses_sorted(unpacked)
    refuses_sorted(lambda params: first(same.update(params, ())[0]["inner"]) * 2)
