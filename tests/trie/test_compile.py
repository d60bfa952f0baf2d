"""`watch` around `torch.compile`. These also test the private names that it listens at."""

import linecache

import pytest
import torch

import jitviz as jv
from jitviz.dialects.torch import private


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
    assert "Data-dependent branching" in row.reason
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
