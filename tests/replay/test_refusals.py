"""What a replay checks, and what it follows."""

import dataclasses
import random
import tracemalloc
from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import jitviz as jv
from tests.compare import assert_same, check_against_eager

both = pytest.mark.parametrize("xp", [np, torch])


@both
def test_other_arrays_and_arguments_are_refused_with_the_line(xp):
    def scale(x, by=2, *, shift=0.0):
        return x * by + shift

    x = xp.ones((2, 3))
    trace = jv.trace(scale, (x, 2))
    assert_same(trace(x=x, shift=0.0), scale(x))
    for call, reason in [
        (jv.Args(xp.ones((3, 3))), r"(?s)shape of argument x was \(2, 3\).*x \* by"),
        (jv.Args(xp.ones((2, 3), dtype=xp.int32)), "dtype of argument x"),
        (jv.Args(x, 3), "by was 2 when traced, and is 3"),
        (jv.Args(x, 2.0), "by was 2 when traced, and is 2.0"),
        (jv.Args(x, shift=1.0), "shift was not given"),
        (jv.Args([1, 2]), "argument x was"),
        (jv.Args(), "missing argument x"),
    ]:
        with pytest.raises(jv.ReplayError, match=reason):
            trace(*call.args, **call.kwargs)


def test_strides_are_checked_where_they_matter():
    def bump(x):
        x.reshape(-1)[0] += 1

    with pytest.raises(jv.ReplayError, match="stride"):
        jv.trace(bump, torch.ones(2, 3))(torch.ones(3, 2).T)
    transposed = np.ones((3, 2)).T
    jv.trace(bump, np.ones((2, 3)))(transposed)
    assert (transposed == 1).all()

    def copy_then_clear(x):
        packed = np.ascontiguousarray(x)
        x[:] = 0
        return packed

    assert jv.trace(copy_then_clear, np.ones((2, 3)))(transposed).all() and not transposed.any()


@both
def test_aliasing_between_arguments_is_checked(xp):
    def fn(a, b):
        a += 1
        return a + b

    def overlapping():
        memory = xp.ones(3)
        return memory[:2], memory[1:]

    x = xp.ones(2)
    for traced, replayed in [
        ((xp.ones(2), xp.ones(2)), (x, x)),
        ((x, x), (xp.ones(2), xp.ones(2))),
        ((xp.ones(2), xp.ones(2)), overlapping()),
        (overlapping(), overlapping()[::-1]),
    ]:
        with pytest.raises(jv.ReplayError, match="alias"):
            jv.trace(fn, traced)(*replayed)
    check_against_eager(fn, overlapping)
    check_against_eager(fn, lambda: (xp.ones(2),) * 2)


@both
def test_a_refusal_leaves_the_arguments_as_they_were(xp):
    def shrink(x):
        x *= 2
        if x.sum() > 1:
            return x / 2
        return x

    trace, small = jv.trace(shrink, xp.ones(2)), xp.ones(2) / 8
    with pytest.raises(jv.ReplayError, match=r"(?s)another branch.*if x.sum\(\) > 1"):
        trace(small)
    assert_same(small, xp.ones(2) / 8)


def test_an_exception_that_the_program_caught_is_a_branch():
    def factor(a):
        try:
            return np.linalg.cholesky(a)
        except np.linalg.LinAlgError:
            return -a

    trace = jv.trace(factor, -np.eye(2))
    assert_same(trace(-2 * np.eye(2)), 2 * np.eye(2))
    with pytest.raises(jv.ReplayError, match="raised when traced"):
        trace(np.eye(2))
    with pytest.raises(jv.ReplayError, match="raised LinAlgError"):
        jv.trace(factor, np.eye(2))(-np.eye(2))


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    x: object
    history: list
    seen: int = 0


Pair = namedtuple("Pair", "first second")


@both
def test_objects_are_rebuilt_and_updated(xp):
    def fn(batch, options):
        batch.history.append(batch.x * options.pop("scale"))
        options["last"] = Pair(batch.history[-1], batch)
        return Batch(batch.x + 1, batch.history, batch.seen + 1), options

    def inputs():
        return Batch(xp.asarray(np.random.rand(2)), []), {"scale": 2}

    trace = check_against_eager(fn, inputs)
    batch, options = inputs()
    result = trace(batch, options)
    assert result[0].history is batch.history and result[1] is options


def test_an_argument_that_cannot_be_looked_into_is_compared_by_content():
    def fn(x, table):
        return x * table.a.sum()

    table = pd.DataFrame({"a": [1, 2]})
    trace = jv.trace(fn, (np.ones(2), table))
    assert_same(trace(np.zeros(2), table.copy()), np.zeros(2))
    table.loc[0, "a"] = 5
    with pytest.raises(jv.ReplayError, match="argument table"):
        trace(np.ones(2), table)


def test_weights_are_followed_through_training_and_rebinding():
    net, x = nn.Sequential(nn.Linear(2, 2), nn.Dropout()).eval(), torch.ones(2)
    traces = [jv.trace(net, x), jv.trace(lambda x: net(x), x)]
    net[0].weight.data.mul_(2)
    net[0].bias = nn.Parameter(torch.zeros(2))
    for trace in traces:
        assert_same(trace(x), net(x))
    net.train()
    for trace in traces:
        with pytest.raises(jv.ReplayError, match="training was False"):
            trace(x)


def test_a_module_argument_may_be_another_of_its_kind():
    trace, other = (
        jv.trace(lambda net, x: net(x), (nn.Linear(2, 2), torch.ones(2))),
        nn.Linear(2, 2),
    )
    assert_same(trace(other, torch.ones(2)), other(torch.ones(2)))
    with pytest.raises(jv.ReplayError, match="out_features was 2"):
        trace(nn.Linear(2, 3), torch.ones(2))


def test_an_optimisers_first_step_does_not_stand_for_later_ones():
    net = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
    with jv.tracing() as trace:
        net(torch.ones(2)).sum().backward()
        optimizer.step()
    with pytest.raises(jv.ReplayError, match=r"optimizer\.state"):
        trace()


class Recurrent:
    def __init__(self, xp):
        self.layers = [(xp.ones(2), xp.ones(2))]
        self.hidden, self.last, self.calls, self.log = xp.zeros(2), None, 0, []

    def __call__(self, x):
        self.calls += 1
        weight, bias = self.layers[0]
        self.last = x * weight
        self.hidden = self.hidden + self.last + bias
        self.log.append(self.hidden)
        return self.hidden


@both
def test_the_owners_arrays_are_parameters_and_its_state_carries_on(xp):
    cell, twin, x = Recurrent(xp), Recurrent(xp), xp.ones(2)
    layer = cell.layers[0]
    trace = jv.trace(cell, x)
    assert cell.layers[0] is layer and type(cell.hidden) is type(cell.log[0]) is type(x)
    assert {node.label for node in trace.graph.parameters} == {
        "hidden",
        "layers[0][0]",
        "layers[0][1]",
    }
    twin(x)
    for model in (cell, twin):
        model.layers = [(xp.ones(2) * 3, xp.zeros(2))]
    for _ in range(2):
        assert_same(trace(x), twin(x))
    assert_same(cell.last, twin.last)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = 0

    def advance(self):
        self.step += 1
        return self.step

    def forward(self, x):
        return x * self.advance()


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.previous = None

    def forward(self, x):
        self.previous = x + 1 if self.previous is None else x + self.previous
        return self.previous


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys = []

    def forward(self, x):
        self.keys.append(x * 2)
        return torch.cat(self.keys).sum()


@pytest.mark.parametrize("make", [Counting, Remembering, Growing])
def test_python_state_that_the_call_reads_and_changes_is_refused(make):
    trace = jv.trace(make(), torch.ones(2))
    with pytest.raises(jv.ReplayError, match="Python state has changed"):
        trace(torch.ones(2))


def test_an_argument_that_is_also_reached_by_name_must_be_that_object():
    weight = torch.ones(2)
    trace = jv.trace(lambda x: x + weight, weight)
    assert_same(trace(weight), weight * 2)
    with pytest.raises(jv.ReplayError, match="also weight"):
        trace(torch.zeros(2))


def test_plain_operands_are_constants_as_they_were():
    table = np.ones(2)

    def fn(x):
        table[:] = 1
        first = x * table
        table[0] += 1
        return first + table

    trace = jv.trace(fn, np.ones(2))
    table[:] = 100
    assert_same(trace(np.ones(2)), np.array([3.0, 2.0]))


@pytest.mark.parametrize("ones", [np.ones, torch.ones])
def test_a_plain_array_that_was_edited_since_is_refused(ones):
    table = np.ones(2)
    trace = jv.trace(lambda x: x * np.sqrt(table).sum(), ones(2))
    assert_same(trace(ones(2)), ones(2) * 2)
    table *= 4
    with pytest.raises(jv.ReplayError, match="hash of the array table"):
        trace(ones(2))


def test_the_users_generators_draw_afresh():
    def check(make, draw):
        generator, twin = make(), make()
        trace = jv.trace(lambda: draw(generator))
        assert_same([trace.result, trace(), trace()], [draw(twin) for _ in range(3)])
        assert_same(trace.value(len(trace.graph) - 1)[0], draw(make()))

    check(lambda: np.random.default_rng(0), lambda generator: generator.normal(size=2))
    check(lambda: np.random.RandomState(0), lambda generator: generator.randn(2))
    check(
        lambda: torch.Generator(torch.get_default_device()).manual_seed(0),
        lambda g: torch.rand(2, generator=g),
    )


def test_draws_from_pythons_random_are_not_baked_in():
    random.seed(0)
    trace = jv.trace(lambda x: x * random.random(), np.ones(2))
    with pytest.raises(jv.ReplayError, match="random module"):
        trace(np.ones(2))
    random.seed(0)
    assert_same(trace(np.ones(2)), trace.result)


def test_values_are_freed_after_their_last_use():
    def chain(x):
        for _ in range(20):
            x = x + 1
        return x

    x = np.ones(100_000)
    trace = jv.trace(chain, x)
    tracemalloc.start()
    trace(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * x.nbytes
