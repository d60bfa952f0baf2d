"""JAX itself is the oracle for each program's result, replay, file and gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import jitviz as jv
from tests.jax.support import assert_alike, numbers

W = numbers(3, 3, seed=5)


@jax.custom_vjp
def straight_through(x):
    return x


straight_through.defvjp(lambda x: (x, None), lambda _, g: (3 * g,))


@jax.custom_jvp
def rounded(x):
    return jnp.round(x)


rounded.defjvp(lambda primals, tangents: (rounded(primals[0]), 2 * tangents[0]))


def recurrent(x, **options):
    def step(state, row):
        state = jnp.tanh(state @ W + row)
        return state, state.sum()

    return lax.scan(step, jnp.zeros(3), x, **options)


def halved(row):
    return lax.while_loop(
        lambda s: jnp.abs(s[0]).sum() > 0.5, lambda s: (s[0] / 2, s[1] + 1), (row, 0)
    )


def drawn(x):
    first, second = jax.random.split(jax.random.fold_in(jax.random.key(3), 1))
    return x * jax.random.normal(first, x.shape), second


def nested(x):
    def step(total, row):
        return lax.cond(row[0] > 0, lambda: total + row, lambda: total * 2), None

    return lax.scan(step, x[0], x)[0]


DIFFERENTIABLE = {
    "plain": lambda x: jnp.tanh(x @ W) * 2 + 1,
    "scan": recurrent,
    "cond": lambda x: lax.cond(x[0, 0] > 0, jnp.sin, lambda y: y * W[0], x),
    "custom": lambda x: straight_through(x) * x + rounded(x) + jax.nn.relu(x),
    "stopped": lambda x: lax.stop_gradient(x) * x,
    "reversed": lambda x: recurrent(x, reverse=True),
    "nested": nested,
    "vmap": jax.vmap(lambda row: jnp.outer(row, row)),
    "grad": jax.grad(lambda x: jnp.sin(x @ W).sum()),
    "remat": jax.grad(lambda x: jax.checkpoint(lambda y: jnp.sin(y) ** 2)(x).sum()),
    "grad of scan": jax.grad(lambda x: recurrent(x)[1].sum()),
    "switch": lambda x: lax.switch(jnp.argmax(x[0]), [jnp.sin, jnp.cos, jnp.exp], x),
    "fori": lambda x: lax.fori_loop(0, 3, lambda i, y: y * 0.5 + i, x),
    "indexing": lambda x: (
        x.at[jnp.array([0, 2])].add(x[1]).at[1, 1].set(0)[::-1, jnp.array([2, 0])]
    ),
    "solve": lambda x: jnp.linalg.solve(W + 4 * jnp.eye(3), x.T),
    "windows": lambda x: lax.reduce_window(
        lax.conv(x[None, None], W[None, None], (1, 1), "SAME", lax.Precision.HIGHEST),
        *(-jnp.inf, lax.max, (1, 1, 2, 2), (1, 1, 1, 1), "VALID"),
    ),
    "bfloat16": lambda x: x.astype(jnp.bfloat16) * 2,
    "pytree": lambda x: {"b": jnp.split(x, 2), "a": (x, jnp.cumsum(x, 0))},
}
OTHERS = {
    "while": lambda x: halved(x[0]),
    "random": drawn,
    "vmap of while": jax.vmap(halved),
    "no rounds": lambda x: recurrent(x[:0]),
    "weak": lambda x: (jnp.full(2, 2.0) + 1, jnp.asarray(3), x),
    "sorting": lambda x: (jnp.argsort(x), lax.top_k(x, 2), jnp.fft.fft(x), jnp.linalg.svd(x)[1]),
}
QUICK = ("scan", "cond", "custom")


def cases(programs):
    slow = pytest.mark.slow
    return [
        pytest.param(f, id=key, marks=[slow] * (key not in QUICK)) for key, f in programs.items()
    ]


@pytest.mark.parametrize("program", cases(DIFFERENTIABLE | OTHERS))
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_program_traces_replays_and_reopens(program, transform, tmp_path):
    function, x = transform(program), numbers(4, 3)
    other = -numbers(4, 3, seed=1)
    t = jv.trace(function, x, stats=True)
    t.graph.verify()
    assert not t.notices
    assert_alike(t.result, function(x), tolerance=0)
    want = function(other)
    assert_alike(t(other), want)
    t.save(tmp_path / "t.jvt")
    loaded = jv.load(tmp_path / "t.jvt")
    assert_alike(loaded.result, t.result, tolerance=0)
    assert_alike(loaded(other), want)
    assert loaded.diff(t).empty
    assert t.first_nonfinite() is None
    assert t.to_frame().query("kind == 'op' and bytes > 0")["max"].notna().any()


@pytest.mark.parametrize("program", cases(DIFFERENTIABLE))
def test_backward_gives_jaxs_gradients(program):
    def total(x):
        return sum(leaf.sum().astype(float) for leaf in jax.tree.leaves(program(x)))

    x = numbers(4, 3)
    t = jv.trace(program, x, backward=True)
    t.graph.verify()
    assert_alike(
        t.gradients["x" if "x" in t.gradients else "row"], jax.jit(jax.grad(total))(x), 1e-4
    )
    assert set(t.to_frame().stage) == {0, 1}


def test_backward_reaches_weights_and_keeps_rules_under_jit():
    def loss(params, x):
        return straight_through(jnp.tanh(x @ params["w"]) @ W).sum()

    params, x = {"w": numbers(3, 3), "unused": numbers(3)}, numbers(4, 3)
    found = jv.trace(jax.jit(loss), (params, x), backward=True, stats=True).gradients
    assert_alike({key: found[f"params['{key}']"] for key in params}, jax.grad(loss)(params, x))
    assert_alike(found["W"], 3 * jnp.tanh(x @ params["w"]).T @ jnp.ones((4, 3)))


@pytest.mark.slow
def test_backward_refuses_what_it_cannot_do():
    x = numbers(3)
    with pytest.raises(jv.JitvizError, match=r"cannot differentiate jax\.while"):
        jv.trace(halved, x, backward=True)
    with pytest.raises(jv.JitvizError, match="replay of a JAX trace"):
        jv.trace(jv.trace(lambda x: straight_through(x) * 2, x), x, backward=True)


STEPS = {
    "sin": jnp.sin,
    "product": lambda y: y @ W,
    "jit": jax.jit(lambda y: y * 0.5 - 1),
    "cond": lambda y: lax.cond(y[0, 0] > 0, jnp.sin, jnp.negative, y),
    "relu": jax.nn.relu,
    "stop": lax.stop_gradient,
}


@pytest.mark.slow
@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=5), st.integers(0, 99))
def test_any_chain_replays_on_other_data(names, seed):
    def chain(x):
        for name in names:
            x = STEPS[name](x) + x
        return x

    t, other = jv.trace(chain, numbers(4, 3), backward=True), numbers(4, 3, seed=seed)
    assert_alike(t(other), chain(other), 1e-4)
    assert_alike(t.gradients["x"], jax.grad(lambda x: chain(x).sum())(numbers(4, 3)), 1e-4)


def logs(xs):
    def step(total, x):
        total = total - x
        return total, jnp.log(total)

    return lax.scan(step, 2.5, xs)[1].sum()


@pytest.mark.parametrize("stats", [False, True])
def test_the_first_nan_is_found_in_its_round(stats):
    t = jv.trace(jax.jit(logs), jnp.ones(5), stats=stats)
    found = t.first_nonfinite()
    assert (found.op, found.round) == ("jax.log", 2)
    assert found.user_line == logs.__code__.co_firstlineno + 3
    np.testing.assert_allclose(t.value(found.node, round=0), np.log(1.5), rtol=1e-6)


def test_patches_apply_outside_and_inside_a_loop():
    x = numbers(4, 3)
    t = jv.trace(recurrent, x)
    tanh = t.to_frame().query("op == 'jax.tanh'").node.item()
    assert_alike(t.patched({tanh: jnp.zeros_like}).result, (jnp.zeros(3), jnp.zeros(4)))
    doubled = t.patched({"x": 2 * np.asarray(x)})
    assert_alike(doubled.result, recurrent(2 * x))
    assert t.first_divergence(doubled) is not None


@pytest.mark.slow
def test_keys_are_inputs_through_their_own_methods():
    def draw(keys):
        _, second = keys
        return jax.random.bits(second)

    ours, others = (jax.random.split(jax.random.key(seed)) for seed in (0, 1))
    t = jv.trace(draw, ours)
    assert not t.notices
    assert_alike(t(others), draw(others), tolerance=0)


def test_a_jaxpr_loads_with_its_lines():
    x = numbers(4, 3)
    t = jv.load(jax.make_jaxpr(recurrent)(x), sample=x)
    assert_alike(t.result, recurrent(x))
    assert_alike(t(-x), recurrent(-x))
    row = t.to_frame().query("op == 'jax.tanh'").iloc[0]
    assert (row.user_line, row.runs) == (recurrent.__code__.co_firstlineno + 2, 4)
    assert_alike(jv.load(jax.make_jaxpr(lambda y: y @ W)(x).jaxpr)(W, x), x @ W)


def test_a_replay_can_be_traced():
    x = numbers(4, 3)
    again = jv.trace(jv.trace(recurrent, x), x)
    assert not again.notices
    assert_alike(again(-x), recurrent(-x))


@pytest.mark.parametrize("options", [{}, {"dynamic": {"x": {0: "batch"}}}])
def test_lowering_refuses_in_one_line(options):
    with pytest.raises(jv.LoweringError, match=r"^recurrent .* takes jax arrays$"):
        jv.lower(jv.trace(recurrent, numbers(4, 3)), **options)
