"""Code that asks what class a size has goes the way that it goes on real tensors."""

import sys
from importlib.util import module_from_spec, spec_from_file_location

import einops
import pytest
import torch

import jitviz as jv
from tests.lowering.dynamic.test_conditions import lowered, taken

pytestmark = pytest.mark.slow

# Each tells 30 from 4 and 9, and only on plain numbers. Lowering tries no size near 30.
TESTS = [
    "type(n) is int and n > 20",
    "isinstance(n, int) and n > 20",
    "not isinstance(n, torch.SymInt) and n > 20",
    "set(map(type, x.shape)) == {int} and n > 20",
    "type(n / 2) in (float, complex) and n > 20",
    "n.__class__ is int and n > 20",
    "isinstance(n, numbers.Integral) and n > 20",
    "numpy.isscalar(n) and n > 20",
    "by_match(n)",
    "by_dispatch(n)",
    "(n > 20) is True",
    "((n > 20) & (n < 90)) is True",
    "type(x) is torch.Tensor and n > 20",
]
SOURCE = """
import functools, numbers, numpy, torch

def by_match(n):
    match n:
        case int():
            return n > 20

by_dispatch = functools.singledispatch(lambda n: False)
by_dispatch.register(int, lambda n: n > 20)

def is_long(x):
    n = x.shape[1]
    return {test}
"""
SHAPES = [(2, 4), (3, 9), (2, 30)]


def module_at(path, source):
    path.parent.mkdir()
    path.write_text(source)
    spec = spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := module_from_spec(spec))
    return module


@pytest.mark.parametrize("folder", ["own", "site-packages"])
@pytest.mark.parametrize("test", TESTS)
def test_a_branch_behind_a_test_of_class_is_a_condition(test, folder, tmp_path):
    helper = module_at(tmp_path / folder / "helper.py", SOURCE.format(test=test))
    before = set(vars(helper)), dict(vars(torch.SymInt)), sys.getprofile()

    def function(x):
        return x * 2 if helper.is_long(x) else x + 1

    low = lowered(function, 2, 4)
    assert taken(low, function, SHAPES) == SHAPES[:2]
    with pytest.raises(jv.ReplayError, match=r"(?s)length is 30.*helper.py, line"):
        low(torch.ones(2, 30))
    assert (set(vars(helper)), dict(vars(torch.SymInt)), sys.getprofile()) == before


def other_uses_of_type(x):
    class Meta(type):
        def __call__(cls):
            return 2

    made = type("Made", (), {})
    facts = [
        *(
            made.__module__ == __name__,
            type(made) is type,
            type(made()) is made,
            Meta not in [type],
        ),
        *(isinstance(made, type), not isinstance(x, type), issubclass(Meta, type)),
        *(not isinstance(made, Meta), Meta("Two", (), {})() == 2, type[int].__args__ == (int,)),
        *(made.__class__ in {type}, type.__call__(int, "3") == 3, type(made).__name__ == "type"),
    ]
    assert all(facts), facts
    return x + 1


def with_a_check_on_data(x):
    found = x.nonzero()
    torch._check(found.shape[0] >= 0)
    return x + found.sum()


def with_einops(x):
    return einops.reduce(einops.repeat(x, "b n -> b (n k)", k=2), "b (n k) -> n b", "sum", k=2)


@pytest.mark.parametrize(
    "function",
    [other_uses_of_type, with_a_check_on_data, with_einops, lambda x: x * (x.shape[1] > 20)],
)
def test_code_that_does_not_branch_takes_any_size(function):
    assert taken(lowered(function, 2, 4), function, SHAPES) == SHAPES


def test_a_profiler_keeps_its_place_and_with_a_debugger_too_lowering_is_refused():
    def function(x):
        return x * 2 if type(x.shape[1]) is int and x.shape[1] > 20 else x + 1

    def idle(*_):
        return None

    profile, trace = sys.getprofile(), sys.gettrace()
    try:
        sys.setprofile(idle)
        sys.settrace(None)
        low = lowered(function, 2, 4)
        assert (sys.getprofile(), sys.gettrace()) == (idle, None)
        sys.settrace(idle)
        with pytest.raises(jv.LoweringError, match="Switch one off"):
            lowered(function, 2, 4)
    finally:
        sys.setprofile(profile)
        sys.settrace(trace)
    assert taken(low, function, SHAPES) == SHAPES[:2]
