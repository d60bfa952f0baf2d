"""`watch` around `torch.compile`. These also test the private names that it listens at."""

import linecache
import re
import sys

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import jitviz as jv
from jitviz.dialects.torch import private
from tests.releases import RELEASE
from tests.trie.test_watch import watch_each

LIMIT = "recompile_limit" if RELEASE >= (2, 7) else "cache_size_limit"
SEES_EAGER_OPS = RELEASE >= (2, 10)  # those of a compiled function, outside its graphs


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


class Counting:
    """A back end that counts its graphs, and their runs."""

    def __init__(self):
        self.graphs = self.runs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1

        def run(*args):
            self.runs += 1
            return graph(*args)

        return run


def scaled(x):
    return x.sin() * 2


def branching(x):
    y = x.cos()
    if y.sum() > 0:
        return y + 1
    return y - 1


def test_functions_stay_compiled_and_real_recompiles_are_listed():
    backend, batches = Counting(), [torch.ones(size) for size in (8, 8, 4, 5, 6)]
    compiled = torch.compile(scaled, backend=backend)
    reporters = [private.recompile_reporter(), private.graph_break_reporter()]
    before = [getattr(*reporter) for reporter in reporters]
    with jv.watch() as w:
        for batch in w.each(batches):
            compiled(batch)
    compiled(batches[0])
    # The second graph has a symbolic length, so later misses are no recompiles.
    assert (backend.graphs, backend.runs) == (2, 6)
    assert w.steps().new.tolist() == [True, False, True, True, True]
    assert w.steps().recompiles.tolist() == [0, 0, 1, 0, 0]
    (row,) = w.recompiles().itertuples()
    assert (row.step, row.function, row.file) == (2, "scaled", __file__)
    assert row.line == scaled.__code__.co_firstlineno
    assert "size mismatch at index 0. expected 8, actual 4" in row.reason
    assert [getattr(*reporter) for reporter in reporters] == before


def test_a_miss_in_generated_code_has_the_users_line():
    compiled = torch.compile(scaled, backend="eager")
    with jv.watch() as w:
        for batch in w.each([torch.ones(2), torch.ones(3)]):
            compiled(batch)
    assert w.divergences().file.tolist() == [__file__]


def test_a_recompile_without_a_miss_is_unstable():
    compiled, x = torch.compile(scaled, backend="eager"), torch.ones(2)
    with jv.watch() as w:
        for step in w.each(range(4)):
            with torch.set_grad_enabled(step < 3):
                compiled(x)
    assert w.divergences().empty
    with pytest.raises(AssertionError, match=r"step 3, recompile: scaled.*grad_mode"):
        w.assert_stable()


def test_graph_breaks_are_listed_and_our_own_code_is_not_compiled():
    backend, x = Counting(), torch.ones(2)
    compiled = torch.compile(branching, backend=backend)
    with jv.watch() as w:
        for _ in w.each(range(3)):
            compiled(x)
    (row,) = w.graph_breaks().itertuples()
    assert (row.step, row.function) == (0, "branching")
    assert linecache.getline(row.file, row.line).strip() == "if y.sum() > 0:"
    assert "Data-dependent" in row.reason
    assert backend.graphs == 2
    assert w.recompiles().empty


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_compiled_module_can_mark_the_steps_of_its_training():
    net, x = torch.compile(torch.nn.Linear(2, 2), backend="aot_eager"), torch.ones(3, 2)
    with jv.watch(step=net) as w:
        for _ in range(4):
            net(x).sum().backward()
    assert len(w.steps()) == 4
    assert w.graph_breaks().empty
    w.assert_stable()


def test_a_users_mode_keeps_its_place_and_no_mode_is_left():
    compiled = torch.compile(branching, backend="eager")
    with jv.watch() as w:
        for x in w.each(ones(2, 2)):
            compiled(x)
            with FlopCounterMode(display=False):
                before = private.active_modes()
                torch.compiler.disable(scaled)(x)
                assert private.active_modes() == before and len(before) == 2
    assert private.active_modes() == [] and w.recompiles().empty


def test_a_loop_with_a_higher_order_op_is_watched():
    w = watch_each(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), ones(2, 2, 2))
    assert "torch.cond" in w.cache.to_frame().op.tolist()


def ones(*sizes):
    return [torch.ones(size) for size in sizes]


@pytest.mark.parametrize("limit", [LIMIT, f"accumulated_{LIMIT}"])
def test_a_fall_back_to_eager_is_the_headline(limit):
    backend = Counting()
    compiled = torch.compile(scaled, backend=backend, dynamic=False)
    with torch._dynamo.config.patch({limit: 2}):
        w = watch_each(lambda _: [compiled(x) for x in ones(2, 3, 4)], range(5))
    assert (backend.graphs, backend.runs) == (2, 10)
    headline, finding = repr(w).splitlines()[:2]
    assert "fell back to eager for scaled" in headline and "settled" not in headline
    assert f"reached {limit} (2)" in finding
    assert finding.startswith("  steps 0 to 4" if SEES_EAGER_OPS else "  step 0")
    assert len(w.recompiles()) == backend.graphs - 1
    with pytest.raises(AssertionError, match="recompile limit: scaled"):
        w.assert_stable(after=9)


def test_a_limit_that_was_reached_before_counts_only_where_a_call_runs_eagerly():
    compiled = torch.compile(scaled, backend="eager", dynamic=False)
    small, large = ones(2, 3)
    with torch._dynamo.config.patch({LIMIT: 1}):
        compiled(small), compiled(large)
    if not SEES_EAGER_OPS:
        with pytest.warns(jv.JitvizWarning, match=r"scaled has reached.*needs PyTorch 2\.10 or"):
            watch_each(compiled, [large] * 3)
        return
    watch_each(lambda _: (compiled(small), scaled(large)), range(3)).assert_stable()
    w = watch_each(compiled, [large] * 3)
    assert "fell back to eager" in repr(w) and "before this watch" in repr(w)
    with pytest.raises(AssertionError, match="recompile limit"):
        w.assert_stable()


def test_a_limit_that_raises_is_no_fall_back():
    compiled = torch.compile(scaled, backend="eager", dynamic=False, fullgraph=True)
    limited = torch._dynamo.config.patch({LIMIT: 1})
    with limited, pytest.raises(Exception, match=r"(?i)limit|fullgraph"), jv.watch() as w:
        for x in w.each(ones(2, 3)):
            compiled(x)
    assert w.recompiles().empty and "fell back" not in repr(w)


def two_ways(x, y, mode):
    return x * y if mode == "a" else x + y


def with_and_without_gradients(compiled, x):
    with torch.no_grad():
        compiled(x, x + 1, "a")
    compiled(x, x + 1, "a")


def in_both_modes(compiled, x):
    compiled(x, x + 1, "a"), compiled(x, x + 1, "b")


@pytest.mark.parametrize("step", [with_and_without_gradients, in_both_modes])
@pytest.mark.parametrize(
    ("last", "reason"), [(torch.ones(5), "size mismatch"), (torch.ones(4).double(), "dtype mis")]
)
def test_the_reason_is_that_of_the_graph_that_the_call_used_before(step, last, reason):
    backend = Counting()
    compiled = torch.compile(two_ways, backend=backend)
    w = watch_each(lambda x: step(compiled, x), [*ones(4, 4), last])
    assert len(w.recompiles()) == backend.graphs - 1 == 3
    assert w.recompiles().query("step == 2").reason.str.contains(reason).tolist() == [True] * 2


def test_a_recompile_of_pytorchs_own_module_has_the_users_line_and_is_told_once():
    net = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
    compiled, x = torch.compile(net, backend="aot_eager"), torch.ones(3, 2)
    with jv.watch() as w:
        for step in w.each(range(4)):
            net.train(step < 3)
            compiled(x)
    (row,) = w.recompiles().itertuples()
    assert (row.step, row.function) == (3, "Sequential")
    assert linecache.getline(row.file, row.line).strip() == "compiled(x)"
    assert w.divergences().cause.tolist() == ["recompile"]
    assert len(repr(w).splitlines()) == 2 and re.search(r"training.*` no longer holds", repr(w))


def test_a_branch_in_compiled_code_is_named_and_its_late_compile_is_unstable():
    compiled = torch.compile(branching, backend="eager")
    w = watch_each(compiled, [torch.zeros(2)] * 3 + [torch.full((2,), 3.0)])
    (row,) = w.divergences().itertuples()
    assert linecache.getline(row.file, row.line).strip() == "if y.sum() > 0:"
    # Elsewhere, Dynamo's code may read the condition on the line of the `def`.
    if RELEASE == (2, 13) and sys.version_info < (3, 13):
        assert row.after.endswith("`if y.sum() > 0:`")
    with pytest.raises(AssertionError, match="step 3, compile: branching"):
        w.assert_stable()


def lazy_backward(graph, inputs):
    """As Inductor does, this runs ops of its own when it compiles the backward graph."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    def compile_graph(graph, inputs):
        torch.ones(7).cumsum(0)
        return make_boxed_func(graph.forward)

    return aot_autograd(fw_compiler=compile_graph, bw_compiler=compile_graph)(graph, inputs)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", lazy_backward])
def test_compiling_is_not_control_flow(backend):
    layer = nn.Linear(4, 4)
    compiled, x = torch.compile(lambda x: layer(x).relu(), backend=backend), torch.ones(8, 4)
    with jv.watch() as outer, jv.watch() as inner:
        for _ in range(3):
            layer.zero_grad()
            compiled(x).sum().backward()
            jv.mark_step()
    assert outer.steps().new.tolist() == inner.steps().new.tolist() == [True, False, False]


def test_a_newer_graph_that_takes_over_an_old_size_is_no_control_flow():
    layer = nn.Linear(4, 4)
    compiled = torch.compile(layer, backend="aot_eager")
    with jv.watch() as w:
        for size in w.each([8, 8, 5, 8]):
            layer.zero_grad()
            compiled(torch.ones(size, 4)).sum().backward()

    assert list(w.divergences().cause) == ["shape", "recompile"]
    with pytest.raises(AssertionError, match="another of the graphs"):
        w.assert_stable(after=3)


def test_a_suppressed_error_of_the_back_end_is_a_fallback():
    def broken(graph, inputs):
        raise OSError("no compiler\nat all")

    compiled = torch.compile(scaled, backend=broken)
    with torch._dynamo.config.patch(suppress_errors=True), jv.watch() as w:
        for x in w.each([torch.ones(2)] * 4):
            compiled(x)

    assert "torch.compile failed, and fell back to eager for scaled" in str(w)
    steps = "steps 0 to 3" if SEES_EAGER_OPS else "step 0"
    with pytest.raises(AssertionError, match=f"{steps}, compile error.*OSError: no compiler;"):
        w.assert_stable()
