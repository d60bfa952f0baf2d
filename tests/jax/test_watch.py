"""Retraces. The oracle is a side effect in the jitted function, which runs only while tracing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jitviz as jv

ONES = np.ones(2, np.float32)


def test_each_retrace_has_its_step_cause_and_line():
    traced = []

    def scaled(x, rate, power=1):
        traced.append(step)
        return x["a"] ** power * rate

    jitted = jax.jit(scaled, static_argnames="power")
    calls = [
        ({"a": ONES}, 0.1, 1),
        ({"a": ONES}, 0.2, 1),
        ({"a": ONES[:1]}, 0.2, 1),
        ({"a": ONES.astype(np.int32)}, 0.2, 1),
        ({"a": ONES}, np.float32(0.2), 1),
        ({"a": ONES}, 0.2, 2),
        ({"a": ONES, "b": ONES}, 0.2, 2),
        ({"a": ONES}, 0.3, 2),
    ]
    with jv.watch() as w:
        for step, (x, rate, power) in w.each(enumerate(calls)):  # noqa: B007
            jnp.sin(jitted(x, rate, power=power))
    found = w.recompiles()
    assert found.step.tolist() == traced[1:] == [2, 3, 4, 5, 6]
    assert found.cause.tolist() == ["shape", "dtype", "weak type", "static argument", "structure"]
    assert found.reason[0] == "the shape of x['a'] was (2,), and is (1,) now"
    assert found.reason[3] == "static argument power was 1, and is 2 now"
    assert set(found.line) == {scaled.__code__.co_firstlineno} and set(found.file) == {__file__}
    assert w.steps().recompiles.tolist() == [0, 0, 1, 1, 1, 1, 1, 0]
    with pytest.raises(AssertionError, match=r"step 2, recompile: scaled, at test_watch\.py"):
        w.assert_stable()
    w.assert_stable(after=7)


def test_a_function_that_is_made_in_the_loop():
    def double(x):
        return x * 2

    with jv.watch() as w:
        for _ in w.each(range(3)):
            jax.jit(double)(ONES)  # a new wrapper, but JAX knows the function
            jax.jit(lambda x: x + 1)(ONES)
            jax.lax.scan(lambda total, x: (total + x, x), 0.0, ONES)
    found = w.recompiles()
    assert set(found.cause) == {"new function"}
    assert found[["step", "function"]].values.tolist() == [
        [step, name] for step in (1, 2) for name in ("<lambda>", "scan")
    ]


def test_a_function_that_was_traced_before_the_watch():
    negated = jax.jit(lambda x: -x)
    negated(ONES)
    with jv.watch() as w:
        for x in (ONES, ONES[:1]):
            negated(x)
            jv.mark_step()
    assert w.recompiles()[["step", "cause"]].values.tolist() == [[1, "shape"]]


def test_the_nearest_call_gives_the_cause():
    scaled = jax.jit(lambda x, n=1: x * n, static_argnames="n")
    with jv.watch() as w:
        for args in w.each([(np.float32(1),), (np.int32(1),), (1.0,)]):
            scaled(*args)
        scaled(1.0, n=2)
    assert w.recompiles().cause.tolist() == ["dtype", "weak type", "static argument"]


def test_jaxs_own_functions_count_where_the_program_jits_them():
    first, second = jax.jit(lambda x: -x), jax.jit(lambda x: x + x)
    with jv.watch() as w:
        for _ in w.each(range(2)):
            first(second(jax.jit(jax.vmap(jnp.sin))(ONES)))
    assert w.recompiles()[["step", "cause"]].values.tolist() == [[1, "new function"]]


def test_a_watch_for_nan_says_that_it_does_not_check_jax():
    with pytest.warns(jv.JitvizWarning) as told, jv.watch(nonfinite="raise") as w:
        for _ in w.each(range(2)):
            weights = jnp.sin(ONES)
        assert weights.size and "JAX ran in this watch" in str(told[0].message)
    assert "not checked for NaN" in repr(w)
