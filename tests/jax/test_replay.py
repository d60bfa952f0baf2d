"""A replay is right or refuses, and looking changes nothing."""

import hashlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback
from jax.extend.core import Primitive

import jitviz as jv
from jitviz.capture.cell import CellTracing
from tests.jax.support import assert_alike, numbers, ops

X, OTHER = numbers(3), numbers(3, seed=1)


def refuses(trace, *args, match):
    with pytest.raises(jv.ReplayError, match=match):
        trace(*args)


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_other_types_are_refused():
    t = jv.trace(lambda x, scale: x * scale, (X, jnp.asarray(2.0)))
    refuses(t, numbers(4), jnp.asarray(2.0), match="shape of argument x")
    refuses(t, X.astype(int), jnp.asarray(2.0), match="dtype of argument x")
    refuses(t, X, jnp.float32(2), match="was weak when traced, and is strong")
    with jax.enable_x64(True):
        refuses(t, X, jnp.asarray(2.0, float).astype("float32"), match="jax_enable_x64")


def test_64_bits_stay_so_in_a_file(tmp_path):
    with jax.enable_x64(True):
        x = numbers(3)
        jv.trace(lambda x: x + 1e-12, x).save(tmp_path / "t.jvt")
    loaded = jv.load(tmp_path / "t.jvt")
    assert np.array_equal(loaded.value(len(loaded.graph) - 1), np.asarray(x) + 1e-12)


def test_static_arguments_must_be_the_same():
    t = jv.trace(jax.jit(lambda x, n: x**n, static_argnums=1), (X, 2))
    assert_alike(t(OTHER, 2), OTHER**2)
    refuses(t, X, 3, match="argument n was 2")


def test_a_weight_is_followed_unless_jit_has_baked_it_in():
    weight = X + 1
    state = {"w": weight, "scale": 2}

    def scaled(x):
        return x * state["w"] * state["scale"]

    def scanned(xs):
        return jax.lax.map(scaled, xs)

    eager, jitted, looped = (jv.trace(f, X) for f in (scaled, jax.jit(scaled), scanned))
    assert [node.label for node in jitted.graph.parameters] == ["state['w']"]
    state["w"] = OTHER
    assert_alike(eager(X), scaled(X))
    refuses(jitted, X, match=r"state\['w'\]")
    refuses(looped, X, match=r"state\['w'\]")
    state.update(w=weight, scale=3)
    refuses(eager, X, match=r"state\['scale'\] was 2")
    refuses(jitted, X, match=r"state\['scale'\] was 2")


def test_what_a_partial_holds_is_named_and_followed():
    params = {"w": X}
    t = jv.trace(partial(lambda params, x: params["w"] * x, params), OTHER)
    assert [node.label for node in t.graph.parameters] == ["params['w']"]
    params["w"] = OTHER
    assert_alike(t(X), OTHER * X)


def test_a_closed_over_numpy_array_that_changed_is_refused():
    table = np.ones(3, np.float32)
    t = jv.trace(lambda x: x * table, X)
    table[0] = 5
    refuses(t, X, match="table")


def test_the_order_of_keys_counts_where_python_may_see_it():
    def first(params):
        return next(iter(params.values())) * 2

    swapped = {"a": OTHER, "b": X}
    assert_alike(jv.trace(jax.jit(first), {"b": X + 1, "a": X})(swapped), OTHER * 2)
    refuses(jv.trace(first, {"b": X + 1, "a": X}), swapped, match="made of")
    for function in (
        lambda p: first(p),
        lambda p: first([p][0]),
        lambda p: (lambda: first(p))(),
        lambda p: jax.tree.map(lambda _, whole: first(whole), 1.0, p),
        lambda p: first((lambda q: q)(p)),
        lambda p: jax.grad(lambda q, x: (first(q) * x).sum(), argnums=1)(p, X),
    ):
        refuses(jv.trace(function, {"b": X + 1, "a": X}), swapped, match="made of")
    inner = jv.trace(lambda p: first(p["in"]), {"in": {"b": X + 1, "a": X}})
    refuses(inner, {"in": swapped}, match="made of")


def test_an_unjitted_step_takes_the_sorted_dict_that_it_gave():
    def loss(params, x):
        return (params["w"] * x * params["b"]).sum()

    def step(params, x):
        grads = jax.grad(loss)(params, x)
        params = jax.tree.map(lambda g, p: p - g * 0.5, grads, params)
        return params, loss(params, x)

    t = jv.trace(step, ({"w": X + 1, "b": X + 2}, X))
    assert_alike(t(t.result[0], OTHER), step(t.result[0], OTHER))


def called_back(function, x):
    return jax.pure_callback(function, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def test_a_callback_replays_only_with_what_it_read():
    def looped(x):
        for n in range(2):
            x = called_back(lambda y: np.asarray(y) + n, x).block_until_ready()  # noqa: B023
        return x

    refuses(jv.trace(looped, X), X, match="callback reads has changed")
    t = jv.trace(lambda x: called_back(lambda _: np.asarray(x), x), X)
    refuses(t, OTHER, match="closes over an array")
    table = np.ones(3, np.float32)
    t = jv.trace(jax.jit(lambda x: called_back(lambda y: table * np.asarray(y), x) * 2), X)
    assert_alike(t(OTHER), OTHER * 2)
    assert not t.notices
    table[0] = 5
    refuses(t, X, match="table")
    with pytest.raises(jv.ReplayError, match="callback reads has changed"):
        t.value(1)


def test_a_result_that_hides_arrays_is_refused():
    for make in (jax.tree_util.Partial, partial, lambda f, x: lambda y: f(x, y)):
        t = jv.trace(lambda x, make=make: {"f": make(jnp.multiply, x * 2)}, X)
        refuses(t, OTHER, match="arrays of the traced call")
    t = jv.trace(lambda x: partial(np.multiply, x * 2), np.ones(2))
    refuses(t, np.zeros(2), match="the result is a partial")
    t = jv.trace(lambda x: jax.vjp(jnp.sin, x), X)
    assert_alike(t(OTHER)[1](X)[0], jnp.cos(OTHER) * X)


def test_state_behind_a_pytree_partial_is_checked():
    state = {"scale": 2}
    scaled = jax.tree_util.Partial(lambda x: x * state["scale"])
    t = jv.trace(lambda x: scaled(x), X)
    state["scale"] = 3
    refuses(t, X, match="scale")


@pytest.mark.parametrize(
    "read",
    [
        lambda x: float(x[0]),
        lambda x: x[0].item(),
        lambda x: 1 if x[1] > 0 else 2,
        lambda x: x.tolist()[0],
        lambda x: np.exp(x),
        lambda x: float(np.asarray(x).max()),
        lambda x: np.from_dlpack(x),
        lambda x: jax.device_get(x),
        lambda x: memoryview(x).tobytes()[1],
        lambda x: bytes(x)[1],
        lambda x: hashlib.md5(x).digest()[0],
        lambda x: np.frombuffer(x, np.float32),
        lambda x: np.asarray(x.astype(jnp.bfloat16)).astype(np.float32),  # it has no buffer
        lambda x: x.addressable_data(0),
        lambda x: x.addressable_shards[0].data,
        lambda x: in_a_thread(lambda: memoryview(x).tobytes()[1]),
        lambda x: in_a_thread(lambda: float(x.sum())),
        lambda x: float(f"{x[0]:.3f}"),
        lambda x: jax.jit(lambda y: y * np.asarray(x))(x),
    ],
)
def test_data_that_python_has_read_must_be_the_same(read):
    want = X * read(X)  # first, since JAX caches some of these on the array
    t = jv.trace(lambda x: x * read(x), X)
    assert_alike(t(X), want)
    refuses(t, OTHER, match="when traced")


def test_printing_does_not_stop_a_replay(capsys):
    def noisy(x):
        print(x, f"{x[0]:.2f}")
        jax.debug.print("inside {}", x)
        return -x

    assert_alike(jv.trace(noisy, X, stats=True)(OTHER), -OTHER)
    jax.effects_barrier()
    assert capsys.readouterr().out.count("inside") == 1


def test_numpy_inputs_stay_inputs(tmp_path):
    @jax.jit
    def model(x):
        return jnp.tanh(x) * X

    def program(x):
        return model(x / 2) + jnp.asarray(x) + X * x

    t, other = jv.trace(program, np.ones(3)), np.arange(3.0)
    assert ops(t).count("asarray") <= 3
    assert_alike(t.result, program(np.ones(3)), tolerance=0)
    t.save(tmp_path / "t.jvt")
    for trace in (t, jv.load(tmp_path / "t.jvt")):
        assert_alike(trace(other), program(other))
    assert_alike(jv.trace(lambda x: x * X, np.ones(3)).result, X)


def test_code_compiled_ahead_of_time_gets_a_notice():
    compiled = jax.jit(jnp.sin).lower(X).compile()
    t = jv.trace(lambda x: compiled(x) + 1, X)
    assert "could not see" in t.notices[0]
    assert_alike(t(X), jnp.sin(X) + 1)
    refuses(t, OTHER, match="escaped")


def test_a_trace_under_jit_says_that_it_saw_nothing():
    jax.jit(lambda x: jv.trace(jnp.sin, x).result)(X)
    assert "under a JAX transformation" in jv.last_trace().notices[0]


def test_effects_are_not_repeated():
    calls = []

    @jax.jit
    def counted(x):
        return io_callback(lambda y: calls.append(1) or y, jax.typeof(x), x) + 1

    t = jv.trace(counted, X, stats=True)
    refuses(t, X, match="io_callback")
    jax.effects_barrier()
    assert calls == [1]


@pytest.mark.slow
def test_mutable_references_run_and_refuse_a_replay():
    def accumulated(x):
        total = jax.new_ref(jnp.zeros(3))
        total[...] += x
        return total[...]

    for function in (accumulated, jax.jit(accumulated)):
        t = jv.trace(function, X, stats=True)
        assert_alike(t.result, X)
        refuses(t, X, match="mutable reference")


def test_a_donated_input_keeps_its_value():
    x = numbers(3)
    t = jv.trace(jax.jit(lambda x: jnp.sin(x) + 1, donate_argnums=0), x, stats=True)
    assert x.is_deleted()
    assert_alike(t.value(1), jnp.sin(X))


def test_a_jitted_function_is_not_traced_again_and_nothing_stays_patched():
    traced = []
    function = jax.jit(lambda x: traced.append(1) or x * 2)
    function(X)
    before = dict(vars(type(X)))
    assert ops(jv.trace(function, X)) == ["mul"]
    assert traced == [1] and dict(vars(type(X))) == before
    assert memoryview(X).shape == (3,)


def test_a_mesh_can_be_set_in_a_trace():
    def sharded(x):
        with jax.set_mesh(jax.make_mesh((1,), ("devices",))):
            return x + 1

    assert np.array_equal(jv.trace(sharded, X).result, X + 1)


@pytest.mark.slow
def test_pmap_replays_as_one_node():
    assert np.allclose(jv.trace(jax.pmap(jnp.sin), X[None])(OTHER[None]), np.sin(OTHER))


def test_a_file_runs_only_listed_primitives(tmp_path):
    own = Primitive("sin_twice")
    own.def_impl(lambda x: jnp.sin(jnp.sin(x)))
    same_shape = jax.ShapeDtypeStruct(X.shape, X.dtype)
    for function in (own.bind, lambda x: jax.pure_callback(np.sin, same_shape, x)):
        t = jv.trace(function, X)
        assert_alike(t(OTHER), function(OTHER))
        t.save(tmp_path / "t.jvt")
        refuses(jv.load(tmp_path / "t.jvt"), X, match="not an array op")


def test_every_listed_primitive_exists():
    from jitviz.dialects.jax import names, private

    assert private.primitives().keys() == names.PRIMITIVES


def test_a_block_and_a_cell_show_what_ran():
    with jv.tracing() as t:
        y = jax.jit(jnp.sin)(t.input(X, "x")) * OTHER
    assert ops(t) == ["sin", "mul"] and t.result["y"] is y
    assert t.graph.nodes[-1].user_site.text.startswith("y = jax.jit")
    assert_alike(t(OTHER)["y"], jnp.sin(OTHER) * OTHER)
    namespace, source = {"jnp": jnp, "x": X}, "y = jnp.cos(x)"
    with CellTracing(source, namespace) as cell:
        exec(source, namespace)
    assert_alike(cell(OTHER)["y"], jnp.cos(OTHER))


def test_an_error_gets_through_and_leaves_the_graph_so_far():
    with pytest.raises(TypeError, match="incompatible shapes"):
        jv.trace(lambda x: jnp.sin(x) + jnp.ones(2), X)
    assert ops(jv.last_trace())[0] == "sin"


SAMPLE = Path(__file__).with_name("samples") / "scan-v1.jvt"


def test_a_released_file_replays():
    xs = jnp.asarray([1.0, 2.0, 3.0])
    total, key = jv.load(SAMPLE)(xs, jax.random.key(1))
    assert_alike(total, jnp.cumsum(xs) * 2)
    assert_alike(key, jax.random.fold_in(jax.random.key(1), 7))


@pytest.mark.slow
def test_nothing_imports_jax_unless_the_user_has():
    script = f"""
import sys, numpy as np, jitviz as jv
jv.trace(np.sin, np.ones(2))(np.ones(2))
with jv.watch():
    jv.mark_step()
assert "jax.scan" in set(jv.load({str(SAMPLE)!r}).to_frame().op)
assert "jax" not in sys.modules
with jv.tracing() as t:
    import jax.numpy as jnp
    y = jnp.sin(jnp.arange(2.0))
assert "jax.sin" in set(t.to_frame().op)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
