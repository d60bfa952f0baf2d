"""Graphs, breaks, effects and isolation. These back ends need no C++ compiler."""

import copy
import itertools
import random

import pytest
import torch
from torch import nn
from torch._dynamo import config as dynamo_config
from torch._dynamo import eval_frame
from torch._dynamo.testing import CompileCounter
from torch._inductor import config as inductor_config

import jitviz as jv
from tests.compiled.programs import Trainer, broken, line_of, ops_of, randn, working_ops


def test_graphs_their_break_and_the_ops_between():
    x, weight = randn(3, 4), randn(4, 4, seed=1)
    c = jv.inspect_compiled(broken, (x,), {"weight": weight}, backend="aot_eager")

    kernels = c.kernels()
    assert kernels.graph.tolist() == [0, 1]
    assert [ops_of(c, handles) for handles in kernels.handles] == [
        ["mm", "relu", "sum", "gt"],
        ["cos", "mul"],
    ]
    assert "cos" in kernels.code[1]
    (found,) = c.graph_breaks().itertuples()
    assert (found.function, found.line) == ("broken", line_of(broken, "if hidden"))
    assert "branch" in found.reason
    frame = c.debug_info.to_frame()
    assert frame.line[frame.fate == "eager"].tolist() == [found.line]
    assert torch.equal(c(x, weight=weight), broken(x, weight))
    assert c.compare(x, weight=weight).error.tolist() == [0] * 6
    with pytest.raises(jv.JitvizError, match="one at a time"):
        c.debug(x, weight)


def test_a_loop_calls_one_graph_several_times():
    def inner(x):
        return x.sin() * 2

    def loop(x):
        for _ in range(3):
            x = inner(x)
            torch._dynamo.graph_break()
            x = x + 1
        return x

    c = jv.inspect_compiled(loop, randn(3), backend="eager")
    kernels, ops = c.kernels(), working_ops(c)
    assert kernels.graph.tolist() == [0, 0, 0]
    assert kernels.handles.tolist() == [(1, 2), (4, 5), (7, 8)]
    assert ops.handle[ops.fate == "eager"].tolist() == [3, 6, 9]


@pytest.mark.parametrize("optimiser", [torch.optim.SGD, torch.optim.Adam])
def test_a_step_takes_effect_once_and_measuring_not_at_all(optimiser):
    x, y = randn(4, 8), randn(4, 4, seed=1)
    trainer, twin = Trainer(optimiser), Trainer(optimiser)
    c = jv.inspect_compiled(trainer.step, (x, y), backend="aot_eager")
    torch.compile(twin.step, backend="aot_eager")(x, y)

    assert len(c.compare(x, y))
    assert (c.profile(x, y).time_us > 0).all()

    assert trainer.losses == twin.losses
    assert all(map(torch.equal, trainer.state(), twin.state()))
    assert set(c.kernels().stage) == {0, 1}


CALLS = 0


def test_python_state_inputs_and_random_streams_move_once():
    seen, generator = [], torch.Generator().manual_seed(0)

    def stateful(x, cache):
        global CALLS
        CALLS += 1
        seen.append(random.random())
        cache["count"] = cache.get("count", 0) + 1
        return x.add_(1) + torch.rand(2) + torch.rand(2, generator=generator)

    def after(run):
        global CALLS
        CALLS, x, cache = 0, torch.zeros(2), {}
        seen.clear(), random.seed(0), torch.manual_seed(0), generator.manual_seed(0)
        run(x, cache)
        streams = torch.rand(1).item(), torch.rand(1, generator=generator).item()
        return CALLS, list(seen), x.tolist(), cache, streams

    inspected = after(lambda *args: jv.inspect_compiled(stateful, args, backend="eager"))
    assert inspected == after(stateful)


def test_the_users_compiled_function_is_left_as_it_was():
    def function(x):
        return x.sin() + 1

    counter = CompileCounter()
    compiled = torch.compile(function, backend=counter)
    compiled(randn(3))
    settings = dynamo_config.get_config_copy(), inductor_config.get_config_copy()

    for _ in range(2):
        c = jv.inspect_compiled(compiled, randn(3))
    c(randn(5))

    assert len(c.kernels()) == 1 and counter.frame_count == 4
    assert len(eval_frame._debug_get_cache_entry_list(function.__code__)) == 1
    assert settings == (dynamo_config.get_config_copy(), inductor_config.get_config_copy())
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(randn(3))
    with pytest.raises(ValueError, match="compiled already"):
        jv.inspect_compiled(compiled, randn(3), dynamic=True)


def test_inspecting_a_module_uses_up_no_recompiles_and_makes_no_size_dynamic():
    class Net(nn.Module):
        def forward(self, x):
            return x.cos()

    inputs = []

    def backend(graph, examples):
        inputs.append(len(examples))  # a symbolic size is one more
        return graph.forward

    net = Net()
    with dynamo_config.patch(recompile_limit=2):
        for size in (2, 3, 4):
            assert len(jv.inspect_compiled(net, randn(size), backend=backend).kernels()) == 1
        torch.compile(net, backend=backend)(randn(5))
    assert inputs == [1] * 4


@pytest.mark.parametrize("how", ["wrapped", "in place", "called by a function"])
def test_a_compiled_module_is_seen_into_under_its_own_paths(how):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(2, 2)

        def forward(self, x):
            y = self.layer(x)
            print(end="")
            return y.tanh()

    net, options = Net(), {}
    subject = wrapped = torch.compile(net, backend="eager")
    wrapped(randn(2))
    if how == "in place":
        net.compile(backend="eager")
        subject = net
    elif how == "called by a function":
        subject, options = (lambda x: wrapped(x)), {"backend": "eager"}

    c = jv.inspect_compiled(subject, randn(2), **options)

    assert set(working_ops(c).fate) == {"kernel"} and len(c.graph_breaks()) >= 1
    assert c.kernels().scope[0].endswith("layer") and not c.trace.notices
    assert how != "wrapped" or c.kernels().scope[0] == "layer"


def test_other_shapes_are_measured_only_by_the_same_graphs():
    static = jv.inspect_compiled(lambda x: x.exp(), randn(3), backend="eager")
    with pytest.raises(jv.ReplayError, match="other graphs"):
        static.compare(randn(4))
    assert len(static.compare(randn(3))) == 1
    dynamic = jv.inspect_compiled(lambda x: x.exp(), randn(3), backend="eager", dynamic=True)
    assert dynamic.compare(randn(4)).error.tolist() == [0]


def test_measuring_keeps_the_inspected_gradient_mode():
    net = nn.Linear(2, 2)
    with torch.no_grad(), torch.autocast("cpu"):
        c = jv.inspect_compiled(net, randn(3, 2), backend="eager")
    assert c.kernels().precision.tolist() == ["bf16"]
    assert c.compare(randn(3, 2)).error.max() == 0


def test_backward_touches_no_grad_and_takes_plain_inputs():
    net = nn.Linear(2, 2)
    c = jv.inspect_compiled(copy.deepcopy(net), randn(3, 2), backward=True, backend="aot_eager")
    assert c.kernels().stage.tolist() == [0, 1] and net.weight.grad is None
    plain = jv.inspect_compiled(torch.sin, randn(2), backward=True, backend="eager")
    assert set(working_ops(plain).query("stage == 1").fate) == {"eager"}


def test_a_function_that_does_not_repeat_is_not_blamed_on_the_compiler():
    counter = itertools.count(1)
    take = torch.compiler.disable(lambda: torch.full((2,), next(counter)))
    c = jv.inspect_compiled(lambda x: x * take(), randn(2), backend="eager")
    with pytest.warns(jv.JitvizWarning, match="Two eager calls"):
        c.compare(randn(2))


def test_failures_name_their_cause_and_line():
    x, weight = randn(3, 4), randn(4, 4)
    with pytest.raises(jv.LoweringError, match=r"(?s)branch.*if hidden.sum\(\) > 0"):
        jv.inspect_compiled(broken, (x, weight), backend="eager", fullgraph=True)
    with pytest.raises(ValueError, match="does not take these options"):
        jv.inspect_compiled(broken, (x, weight), mood="fast")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        jv.inspect_compiled(broken, (weight, x))

    def failing(graph, examples):
        raise NotImplementedError("no kernels today")

    with pytest.raises(jv.LoweringError, match=r"(?s)no kernels today.*x @ weight"):
        jv.inspect_compiled(broken, (x, weight), backend=failing)
    with dynamo_config.patch(suppress_errors=True), pytest.warns(jv.JitvizWarning, match="today"):
        c = jv.inspect_compiled(broken, (x, weight), backend=failing)
    assert set(working_ops(c).fate) == {"eager"} and c.kernels().empty


def test_a_watch_and_a_trace_lead_here():
    compiled, args = torch.compile(broken, backend="eager"), (randn(3, 4), randn(4, 4))
    with jv.watch() as watch:
        compiled(*args)
        jv.mark_step()
    assert "jv.inspect_compiled" in str(watch)
    assert "jv.inspect_compiled" in jv.trace(compiled, args).notices[0]
    ours = jv.inspect_compiled(compiled, args).graph_breaks()
    assert ours[watch.graph_breaks().columns].equals(watch.graph_breaks())


def test_a_function_under_another_decorator_keeps_its_options():
    function = torch.no_grad()(torch.compile(lambda x: x.sin(), backend="eager"))
    assert jv.inspect_compiled(function, randn(3)).kernels().kernel.tolist() == ["eager_0"]


@pytest.mark.parametrize("leaves", ["a number", "a list", "a gradient"])
@pytest.mark.filterwarnings("ignore:The results differ")
def test_the_output_error_covers_all_that_a_call_leaves(leaves):
    weight = torch.ones(3, requires_grad=True)

    def faulty(graph, examples):
        return lambda *args: [result * 1.5 for result in graph(*args)]

    def function(x):
        weight.grad = None
        loss = (x * weight).sum()
        torch._dynamo.graph_break()
        return finish(loss)

    ends = {"a number": lambda loss: loss.item(), "a list": lambda loss: [loss.tolist()] * 300}
    finish = torch.compiler.disable(ends.get(leaves, torch.Tensor.backward))
    c = jv.inspect_compiled(function, randn(3), backend=faulty)
    assert c.compare(randn(3)).attrs["output_error"] == pytest.approx(0.5)


def test_figures_of_other_graphs_and_paths_are_not_passed_off():
    def branching(x):
        if x.sum() > 0:
            return x * 2
        return x * 3

    c = jv.inspect_compiled(branching, torch.ones(3), backend="eager")
    with pytest.warns(jv.JitvizWarning, match="other graphs"):
        assert line_of(branching, "* 2") not in c.compare(-torch.ones(3)).line.tolist()
    c(torch.ones(3).half())
    with pytest.warns(jv.JitvizWarning, match="other graphs"):
        c.profile(torch.ones(3).half())

    def double(x):
        return x * 2

    def growing(x):
        while x.sum() < 10:
            x = double(x)
        return x

    c = jv.inspect_compiled(growing, torch.ones(3), backend="eager")
    with pytest.warns(jv.JitvizWarning, match="another path"):
        c.compare(torch.ones(3) / 8)


def test_ops_without_a_line_of_their_own_are_measured_from_any_line():
    c = jv.inspect_compiled(torch.sin, randn(3), backward=True, backend="aot_eager")
    assert c.compare(randn(3)).op.tolist() == [
        "aten.sin.default",
        "aten.cos.default",
        "aten.mul.Tensor",
    ]
