import contextlib
import functools
import linecache
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import jitviz as jv


def op_rows(trace):
    frame = trace.to_frame()
    return frame[frame.kind == "op"]


def scopes_of(fn, *args):
    return op_rows(jv.trace(fn, args)).scope.tolist()


def attention(x):
    return x * 2


def block(x):
    return [attention(x) for _ in range(2)].pop() + 1


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.act = nn.ReLU()
        self.layers = nn.ModuleList([nn.Tanh(), nn.Sigmoid()])

    def forward(self, x):
        x = attention(self.act(x))
        with jv.scope("extra"):
            x = self.layers[0](x)
        return self.act(self.layers[1].forward(x))

    def encode(self, x):
        return self.act(x).neg()


@pytest.mark.parametrize("array", [np.ones(2), torch.ones(2)])
def test_functions_are_scopes(array):
    assert scopes_of(lambda x: -block(x), array) == [*["block.attention"] * 2, "block", ""]


def test_each_call_is_a_group_of_its_own():
    nodes = jv.trace(block, np.ones(2)).graph.nodes
    assert nodes[1].scope.path == nodes[2].scope.path == "attention"
    assert nodes[1].scope is not nodes[2].scope


def test_modules_go_by_their_qualified_names():
    trace = jv.trace(Block(), torch.ones(2))
    assert op_rows(trace).scope.tolist() == ["act", "", "extra.layers.0", "layers.1", "act"]
    assert trace.graph.nodes[1].scope is not trace.graph.nodes[-1].scope


def test_an_outermost_module_goes_by_its_variable_or_its_class():
    net, listed = Block(), [nn.Sequential(nn.Tanh())]
    assert scopes_of(lambda x: nn.Tanh()(listed[0](net.encode(x))), torch.ones(2)) == [
        "net.act",
        "net",
        "listed[0].0",
        "Tanh",
    ]


def test_a_traced_method_is_the_root():
    assert scopes_of(Block().encode, torch.ones(2)) == ["act", ""]


def test_decorated_partial_and_recursive_functions_keep_the_root():
    def logged(fn):
        @functools.wraps(fn)
        def wrapper(*args, **kwargs):
            return fn(*args, **kwargs)

        return wrapper

    @logged
    def scale(x, by):
        return x * by

    def halve(x, times):
        return halve(x / 2, times - 1) if times else x

    assert scopes_of(functools.partial(scale, by=2), np.ones(2)) == [""]
    assert scopes_of(halve, np.ones(2), 3) == ["", "halve", "halve.halve"]


def test_scope_is_a_decorator_and_does_nothing_outside_a_trace():
    @jv.scope("named")
    def double(x):
        return x * 2

    @contextlib.contextmanager
    def section():
        with jv.scope("section"):
            yield

    def fn(x):
        with section():
            x = double(x) + 1
        return double(x)

    assert fn(1) == 6
    assert scopes_of(fn, np.ones(2)) == ["section.named.double", "section", "named.double"]
    with pytest.raises(jv.JitvizError, match="takes a name"):
        jv.scope(fn)


def test_a_generator_is_one_scope_across_its_resumptions():
    def steps(x):
        yield x + 1
        yield x + 2

    nodes = jv.trace(lambda x: [-step for step in steps(x)], np.ones(2)).graph.nodes[1:]
    assert [node.scope.path for node in nodes] == ["steps", "", "steps", ""]
    assert nodes[0].scope is nodes[2].scope


def test_scopes_unwind_after_a_caught_exception():
    def failing(x):
        with jv.scope("inner"):
            raise ValueError(-x)

    def fn(x):
        with contextlib.suppress(ValueError):
            failing(x)
        return x + 1

    assert scopes_of(fn, np.ones(2)) == ["failing.inner", ""]


def test_scopes_are_the_same_under_a_debugger():
    def tracer(frame, event, argument):
        return tracer

    before = sys.gettrace()
    sys.settrace(tracer)
    try:
        nodes = jv.trace(block, np.ones(2)).graph.nodes
    finally:
        sys.settrace(before)
    assert [node.scope.path for node in nodes[1:]] == ["attention", "attention", ""]
    assert nodes[1].scope is not nodes[2].scope


def test_a_finished_call_frees_its_locals_at_once():
    def inner(x):
        temporary = x * 2
        return weakref.ref(temporary)

    assert jv.trace(lambda x: inner(x)() is None, torch.ones(2)).result


def test_lines_lead_to_the_innermost_frame_and_to_the_users():
    import einops

    def fn(x):
        return einops.reduce(x, "a b -> a", "sum")

    row = op_rows(jv.trace(fn, np.ones((2, 2)))).iloc[0]
    assert "einops" in row.file
    assert row.user_file == __file__
    assert "einops.reduce(x" in linecache.getline(row.user_file, row.user_line)


def test_ops_of_stock_modules_lead_to_the_line_that_traced_them():
    rows = op_rows(jv.trace(nn.Linear(2, 2), torch.ones(2)))
    (line,) = set(rows.line)
    assert "jv.trace(nn.Linear" in linecache.getline(__file__, line)
