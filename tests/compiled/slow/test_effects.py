"""Inspecting leaves what one eager call leaves, and measuring leaves nothing."""

import itertools
import random
from collections import Counter, deque

import numpy as np
import pytest
import torch
from torch import nn

import jitviz as jv
from tests.compiled.programs import randn


def new_data():
    average = torch.zeros(3)

    def run(x):
        average.data = average.data + 1
        return x * average

    return run, randn(3), average.tolist


def gradient_of_an_input():
    def run(x):
        (x.requires_grad_() * 2).sum().backward()

    x = randn(3)
    return run, x, lambda: x.grad.tolist()


def new_shape():
    x = randn(3)
    return lambda x: x.unsqueeze_(0) + 1, x, lambda: x.shape


def running_total():
    weight, total = torch.ones(3, requires_grad=True), torch.zeros(3)

    def state():
        return torch.autograd.grad(total.sum(), weight, retain_graph=True)[0].tolist()

    return lambda x: total.add_(weight + x).sum(), randn(3), state


def long_containers():
    counts, recent, array = Counter(range(300)), deque(range(300)), np.zeros(2)

    def run(x):
        counts[0] += 1
        recent.append(1)
        array[0] += 1
        return x + 1

    return run, randn(3), lambda: (dict(counts), list(recent), array.tolist())


def write_to_an_activation():
    weight = torch.ones(3, requires_grad=True)
    hidden = weight + 1

    def state():
        (gradient,) = torch.autograd.grad(hidden.sum(), weight, retain_graph=True)
        return hidden.tolist(), gradient.tolist()

    return lambda hidden: hidden.mul_(2) + 1, hidden, state


def backward_through_an_activation():
    weight = torch.ones(3, requires_grad=True)
    return lambda hidden: (hidden * 2).sum().backward(), weight.tanh(), lambda: weight.grad.tolist()


def _gradient(result, weight):
    (gradient,) = torch.autograd.grad(result.sum(), weight, retain_graph=True)
    return result.tolist(), gradient.tolist()


def write_to_a_view_that_needed_no_gradient():
    weight, row = torch.ones(3, requires_grad=True), torch.zeros(2, 3)[0]
    return lambda row: row.add_(weight * 2).sum(), row, lambda: _gradient(row, weight)


def write_through_one_of_several_views():
    weight, table = torch.ones(3, requires_grad=True), torch.zeros(2, 3)
    row, column = table[0], table[:, 1]

    @torch.compiler.disable
    def run(x):
        row.add_(weight * x)
        return column * 2

    return lambda x: run(x) + 1, randn(3), lambda: [_gradient(t, weight) for t in (table, column)]


def write_to_a_view_of_an_activation():
    weight = torch.ones(3, requires_grad=True)
    hidden = weight + 1
    views = [hidden[1:]]
    return lambda views: views[0].mul_(2) + 1, views, lambda: _gradient(hidden, weight)


def lazy_modules():
    model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())

    def state():
        return repr(model), [tensor.tolist() for tensor in model.state_dict().values()]

    torch.manual_seed(0)
    return model, randn(4, 3), state


def new_names():
    class Tally:
        pass

    @torch.compiler.disable
    def count():
        global COUNT
        COUNT = globals().get("COUNT", 0) + 1
        Tally.count = getattr(Tally, "count", 0) + 1

    return lambda x: count() or x + 1, randn(3), lambda: (COUNT, Tally.count)


def state_that_only_a_method_reaches():
    outputs = []

    class Base(nn.Module):
        calls = 0

        @torch.compiler.disable
        def note(self, x):
            Base.calls += 1
            outputs.append(x.tolist())

    class Net(Base):
        def forward(self, x):
            self.note(x)
            return x + 1

    return Net(), randn(3), lambda: (Base.calls, list(outputs))


def hooks_and_attributes_of_a_tensor():
    weight, seen = torch.ones(3, requires_grad=True), []
    weight.uses = 0
    weight.register_post_accumulate_grad_hook(lambda _: seen.append(1))

    @torch.compiler.disable
    def run(x):
        weight.uses += 1
        weight.register_hook(lambda gradient: gradient * 2)
        (weight * x).sum().backward()

    def state():
        return weight.uses, len(seen), weight.grad.tolist(), _gradient(weight * 1, weight)

    return lambda x: run(x) or x + 1, randn(3), state


@pytest.fixture(autouse=True)
def own_state():
    with torch.random.fork_rng():
        yield
    globals().pop("COUNT", None)


@pytest.mark.parametrize(
    "make",
    [
        new_data,
        gradient_of_an_input,
        new_shape,
        running_total,
        long_containers,
        write_to_an_activation,
        backward_through_an_activation,
        write_to_a_view_that_needed_no_gradient,
        write_through_one_of_several_views,
        write_to_a_view_of_an_activation,
        lazy_modules,
        new_names,
        state_that_only_a_method_reaches,
        hooks_and_attributes_of_a_tensor,
    ],
)
@pytest.mark.filterwarnings("ignore:torch.compile (has )?built")
def test_a_call_takes_effect_once(make):
    run, x, state = make()
    run(x)
    expected = state()
    globals().pop("COUNT", None)
    run, x, state = make()

    c = jv.inspect_compiled(run, x, backend="eager")
    assert state() == expected
    assert c.compare(randn(3) if make is new_shape else x).attrs["output_error"] == 0
    assert state() == expected


@pytest.mark.parametrize("deed", ["backward", "writes"])
def test_a_history_that_is_no_argument_is_refused_and_left_whole(deed):
    weight = torch.zeros(3, requires_grad=True)
    hidden = weight.tanh()[:]
    out_of_sight = itertools.repeat(hidden)

    def differentiate(x):
        (hidden * x).sum().backward()

    run = differentiate if deed == "backward" else lambda x: next(out_of_sight).mul_(x)

    with pytest.raises(ValueError, match=f"{deed}.*computed before the call"):
        jv.inspect_compiled(run, randn(3), backend="eager")
    hidden.sum().backward()
    assert weight.grad.tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("ignore:torch.compile has built")
def test_measuring_leaves_a_view_without_a_history():
    weight, table = torch.ones(3, requires_grad=True), torch.zeros(2, 3)
    row = table[0]
    c = jv.inspect_compiled(lambda row: row.add_(weight), torch.zeros(2, 3)[0], backend="eager")
    c.compare(row)

    assert not row.requires_grad and not table.requires_grad and not table.any()
    row.add_(weight * 3)
    assert _gradient(table, weight)[1] == [3, 3, 3]


def test_a_write_to_a_tensor_that_nothing_leads_to_counts_once():
    weight, total = torch.ones(3, requires_grad=True), torch.zeros(2, 3)[1]
    totals = itertools.repeat(total)
    add = torch.compiler.disable(lambda: next(totals).add_(weight))
    jv.inspect_compiled(lambda: add() + 1, backend="eager")
    assert _gradient(total, weight) == ([1, 1, 1], [1, 1, 1])


def test_a_backward_pass_that_is_yet_to_run_outlasts_measuring():
    weight = torch.full((3,), 4.0, requires_grad=True)

    @torch.no_grad()
    def decay():
        weight.mul_(0.5)

    c = jv.inspect_compiled(decay, backend="eager")
    loss = weight.square().sum()
    c.compare()
    loss.backward()
    assert weight.grad.tolist() == [4, 4, 4]


@pytest.mark.parametrize("seed", range(8))
def test_any_writes_through_views_leave_the_gradients_of_one_call(seed):
    def after(call):
        rng, weight = random.Random(seed), torch.tensor(2.0, requires_grad=True)
        table = randn(3, 3) * (weight if seed % 2 else 1)
        views = [table, table[0], table[:, 1], table.T[1:], table.view(-1), table.diagonal()]
        writes = [(rng.choice(views), rng.choice(["add_", "mul_", "copy_"])) for _ in range(3)]

        @torch.compiler.disable
        def write():
            for view, op in writes:
                # PyTorch takes a view for a leaf until it has been asked for its history.
                assert (view.grad_fn is not None) == table.requires_grad
                getattr(view, op)(weight * 3 if op != "mul_" else 3)
            table[2].add_(weight)

        call(lambda: write() or weight + 1)
        return [_gradient(view, weight) for view in views]

    assert after(lambda run: jv.inspect_compiled(run, backend="eager")) == after(lambda run: run())
