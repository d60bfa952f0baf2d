"""Formulas of sizes, against Python's own arithmetic."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jitviz.lite import formulas

SIGNS = ["+", "-", "*", "//", "%", "<", "<=", "==", "!=", ">", ">="]
FORMULAS = st.recursive(
    st.sampled_from(["batch", "length", "0", "1", "7", "0.5"]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from(SIGNS), inner)
        | st.builds("{}({}, {})".format, st.sampled_from(["min", "max"]), inner, inner)
        | st.builds("{}({})".format, st.sampled_from(["-", "floor", "ceil", "abs"]), inner)
    ),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(FORMULAS, st.integers(0, 9), st.integers(1, 600))
def test_a_formula_means_what_it_does_in_python(formula, batch, length):
    sizes = {"batch": batch, "length": length}
    try:
        expected = eval(formula, vars(math).copy(), sizes)
    except ZeroDivisionError:
        assert not formulas.holds(formula, sizes)
        return
    assert formulas.evaluate(formula, sizes) == expected
    doubled = formulas.rewritten(formula, {"length": "twice - length"})
    assert formulas.evaluate(doubled, sizes | {"twice": 2 * length}) == expected


@pytest.mark.parametrize("text", ["", "a b", "a.b", "open(a)", "[a]", "'a'", "a << 9", "min(a)"])
def test_other_python_is_no_formula(text):
    with pytest.raises(ValueError, match="no formula"):
        formulas.evaluate(text, {"a": 1})


def test_a_huge_power_is_not_worked_out():
    assert not formulas.holds("9 ** 9 ** 9 ** n > 0", {"n": 9})
