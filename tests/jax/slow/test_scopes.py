"""Lines, scopes and weights' names."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jitviz as jv
from tests.jax.support import assert_alike, numbers, scopes

X = numbers(2, 3)
both = pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])


def inner(x):
    y = jnp.sin(x)
    return y * x


@jax.named_scope("decorated")
def outer(x):
    with jax.named_scope("block"):
        x = inner(x)
        with jv.scope("ours"):
            x = -x
    return jnp.einsum("ij,ij->ij", x, x)


def program(x):
    for _ in range(2):
        x = inner(x)
    return outer(x)


@both
def test_functions_and_names_nest_as_they_were_opened(transform):
    function = transform(program)
    jv.trace(function, X)
    t = jv.trace(function, X)  # from JAX's cache
    block = "decorated.outer.block"
    assert scopes(t) == ["inner", f"{block}.inner", f"{block}.ours", "decorated.outer"]
    assert_alike(t.value("inner#0"), inner(X))
    assert_alike(t.value("inner#1"), inner(inner(X)))
    assert t.graph.nodes[1].user_site.text == "y = jnp.sin(x)"


@both
def test_a_backward_op_has_the_call_of_its_forward_op(transform):
    t = jv.trace(transform(jax.grad(lambda x: program(x).sum())), X)
    nodes = t.graph.nodes
    calls = [node.scope for node in nodes if node.stage and node.scope.path == "inner"]
    forward = [node.scope for node in nodes if not node.stage and node.scope.path == "inner"]
    assert list(dict.fromkeys(calls)) == list(dict.fromkeys(forward))[::-1]


SCALE = 2.0


class Linen(nn.Module):
    def setup(self):
        self.layers = [nn.Dense(3), nn.Dense(3)]
        self.scale = SCALE

    def __call__(self, x):
        for layer in self.layers:
            x = self.helper(layer(x))
        return x

    def helper(self, x):
        return x * self.scale


@both
def test_linen_modules(transform, monkeypatch):
    layer = {"kernel": numbers(3, 3), "bias": numbers(3)}
    variables = {"params": {"layers_0": layer, "layers_1": jax.tree.map(jnp.negative, layer)}}
    t = jv.trace(transform(Linen().apply), (variables, X))
    assert scopes(t) == ["layers_0", "", "layers_1"]
    assert [scope.type_name for scope in t.graph.scopes] == ["Linen", "Dense", "Dense"]
    assert t.graph.inputs[0].label == "variables['params']['layers_0']['kernel']"
    assert_alike(t.value("layers_0"), X @ layer["kernel"] + layer["bias"])
    assert_alike(t(variables, -X), Linen().apply(variables, -X))
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    with pytest.raises(jv.ReplayError, match="SCALE"):
        t(variables, X)


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.norm = nnx.LayerNorm(3, rngs=rngs)
        self.linear = nnx.Linear(3, 3, rngs=rngs)

    def __call__(self, x):
        return x + self.linear(self.norm(x))


class Nnx(nnx.Module):
    def __init__(self, rngs):
        self.blocks = nnx.List([NnxBlock(rngs), NnxBlock(rngs)])

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def nnx_step(model, optimiser, x):
    loss, gradients = nnx.value_and_grad(lambda model: (model(x) ** 2).mean())(model)
    optimiser.update(model, gradients)
    return loss


def test_an_nnx_module_is_followed_through_training():
    model = Nnx(nnx.Rngs(0))
    t = jv.trace(model, X)
    assert scopes(t)[:3] == ["blocks.0.norm", "blocks.0.linear", "blocks.0"]
    assert "blocks.1.linear.kernel" in [node.label for node in t.graph.parameters]
    nnx_step(model, nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), X)
    assert_alike(t(X), model(X))


@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_an_nnx_step_changes_its_arguments_as_it_does_untraced(transform):
    step, models = transform(nnx_step), [Nnx(nnx.Rngs(0)) for _ in range(2)]
    ours, theirs = ((m, nnx.Optimizer(m, optax.sgd(0.1), wrt=nnx.Param), X) for m in models)
    t = jv.trace(step, ours)
    assert not t.notices
    assert "model.blocks.1.linear" in scopes(t)
    assert_alike(t.result, step(*theirs), tolerance=0)
    assert_alike(t(*ours), step(*theirs))
    assert_alike(*map(nnx.state, models))


@pytest.mark.parametrize("transform", [lambda f: f, eqx.filter_jit], ids=["eager", "jit"])
def test_equinox_modules(transform):
    model = eqx.nn.MLP(3, 2, 4, 2, key=jax.random.key(0))
    function = transform(lambda model, x: jax.vmap(model)(x))
    function(model, X)
    t = jv.trace(function, (model, X))
    assert [path for path in scopes(t) if "layers" in path] == [
        f"model.layers[{n}]" for n in range(3)
    ]
    assert t.graph.inputs[0].label == "model.layers[0].weight"
    assert_alike(t(model, -X), function(model, -X))
    assert "layers[1]" in scopes(jv.trace(transform(model), X[0]))
