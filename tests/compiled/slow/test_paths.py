"""Code that runs other ops when it is compiled. That is not the compiler's doing."""

import warnings

import pytest
import torch
from torch.compiler import is_compiling

import jitviz as jv
from tests.compiled.programs import checked, line_of, randn, working_ops


def compiled_only(x):
    hidden = x.sin()
    if is_compiling():
        hidden = hidden.clamp(max=0.1)
    return hidden.cos()


def other_number(x):
    return x.sin().clamp(0.1 if is_compiling() else 0.2).cos()


def test_ops_that_only_eager_runs_are_unmatched_forward_and_backward():
    c = jv.inspect_compiled(checked, randn(8), backward=True, backend="aot_eager")

    frame = c.debug_info.to_frame()
    inside = frame.line.isin([line_of(checked, text) for text in ("isnan", "tolist", "clamp")])
    assert set(frame.fate[inside & (frame.op != "aten.detach.default")]) == {"unmatched"}
    assert {"aten.clamp.default", "aten.where.self"} <= set(frame.op[inside])
    assert "unmatched" not in set(frame.fate[~inside]) and "unmatched ops" in repr(c)


def test_an_eager_op_nearby_does_not_stand_for_one_that_never_ran():
    negate = torch.compiler.disable(lambda x: -x)

    def function(x):
        if is_compiling():
            x = negate(x)
        else:
            x.abs_()
        return x.cos()

    c = jv.inspect_compiled(function, randn(3), backend="eager")
    assert working_ops(c).fate.tolist() == ["unmatched", "kernel"]


def test_what_no_log_shows_is_eager_at_a_break():
    def function(x):
        numbers = x.sin().tolist()
        return x * len(numbers)

    frame = jv.inspect_compiled(function, randn(3), backend="eager").debug_info.to_frame()
    assert frame.fate[frame.op == "torch.Tensor.tolist"].tolist() == ["eager"]


def test_only_what_the_compiler_was_given_is_removed():
    def function(x):
        x.exp()
        if not is_compiling():
            x.tanh()
        return x @ x

    x = randn(2, 2)
    c = jv.inspect_compiled(function, x)
    assert working_ops(c).fate.tolist() == ["removed", "unmatched", "kernel"]
    with warnings.catch_warnings(action="error", category=jv.JitvizWarning):
        c.compare(x)


@pytest.mark.parametrize("function", [checked, compiled_only, other_number])
def test_errors_from_another_path_are_not_laid_on_the_compiler(function):
    c = jv.inspect_compiled(function, randn(8), backend="eager")
    line = f".py:{line_of(function, 'clamp')}"
    with pytest.warns(jv.JitvizWarning, match=f"may not be the compiler's.*{line}"):
        assert c.compare(randn(8)).attrs["output_error"] > 0.01


def test_a_gradient_that_repeats_its_forward_op_is_not_removed():
    c = jv.inspect_compiled(torch.div, (randn(3), randn(3)), backward=True, backend="aot_eager")
    assert set(working_ops(c).fate) <= {"kernel", "eager"}
