import copy
import io
import linecache
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import jitviz as jv
from jitviz.dialects.torch import private
from jitviz.errors import JitvizWarning
from tests.cases import loops
from tests.compare import assert_same, seed


def watched(loop, **options):
    with jv.watch(scalars=loop.scalars, **options) as w:
        for i in range(loop.steps):
            loop.step(i)
            jv.mark_step()
    return w


def watch_each(step, items, **options):
    with jv.watch(**options) as w:
        for item in w.each(items):
            step(item)
    return w


def new_steps(w):
    return tuple(w.steps().query("new").step)


@pytest.mark.parametrize("name", loops.LOOPS)
def test_known_loops(name):
    loop = loops.LOOPS[name]()
    w = watched(loop)
    steps, divergences = w.steps(), w.divergences()
    assert new_steps(w) == loop.new_steps
    assert tuple(divergences.step) == loop.new_steps[1:]
    assert (steps.ops == steps.hits + steps.misses).all()
    assert steps.misses.sum() == len(w.cache)
    assert steps.hits.sum() == w.cache.to_frame().hit_counter.sum()
    if loop.cause:
        last = divergences.iloc[-1]
        assert last.cause == loop.cause
        assert linecache.getline(last.file, last.line).rstrip().endswith("# diverges")


def test_a_divergence_reads_as_a_sentence():
    w = watched(loops.last_short_batch())
    (row,) = w.divergences().itertuples()
    sentence = f"step 3, shape: input 0 of aten.tanh was (8, 4), is (4, 4), at loops.py:{row.line}"
    assert (row.message, row.op, row.scope) == (sentence, "aten.tanh.default", "step")
    assert "drop_last" in row.mend
    with pytest.raises(AssertionError) as raised:
        w.assert_stable()
    assert sentence in str(raised.value)
    w.assert_stable(after=4)


def test_control_flow_names_the_item_before_it():
    (row,) = watched(loops.branch_on_item()).divergences().itertuples()
    assert (row.was, row.now) == ("aten.neg", "aten.div")
    assert row.after == f"the .item() at loops.py:{row.line - 1}, `if norm.item() > 1:`"


def test_a_branch_on_python_values_is_named_and_a_cycle_is_told():
    x = torch.ones(2)

    def step(i):
        if i % 2:
            x.sin()
        else:
            x.cos()

    w = watch_each(step, range(8))
    assert "`if i % 2:`" in w.divergences().after[0]
    assert "cycle of 2 steps" in repr(w)


def test_repeats_are_grouped_and_a_growing_cache_is_named():
    w = watched(loops.growing_kv_cache())
    assert set(w.divergences().group) == {0}
    assert "never settles" in repr(w)
    assert repr(w).count("aten.cat") == 1
    assert "static cache" in repr(w)


def test_warm_up_is_told_and_adams_floats_are_pointed_out():
    w = watched(loops.stock_adam())
    w.assert_stable()
    assert "Warm-up took steps 0, 1" in repr(w)
    changing = w.changing_floats()
    assert "argument value of aten.addcdiv_" in set(changing.argument)
    assert set(changing.steps) == {4}
    assert watched(loops.steady_sgd()).changing_floats().empty


def test_a_scalar_miss_also_gives_the_first_change_of_shape():
    (row,) = watch_each(lambda n: torch.arange(n).neg(), [3, 4]).divergences().itertuples()
    assert (row.cause, row.was, row.now) == ("scalar", "3", "4")
    assert row.shape_change.startswith("input 0 of aten.neg was (3,), is (4,), at test_watch.py")


X = torch.ones(2)


@pytest.mark.parametrize(
    ("step", "items", "cause", "was", "now"),
    [
        (torch.neg, [X, X.double()], "dtype", "float32", "float64"),
        (torch.neg, [X, X.to("meta")], "device", "cpu", "meta"),
        (X.add, [1, 2], "scalar", "1", "2"),
        (X.add, [1, True], "scalar", "1", "True"),
        (X.add, [1, 1.0], "scalar", "1", "1.0"),
        (torch.zeros, [2, 3], "shape", "[2]", "[3]"),
        (lambda x: x.nonzero().neg(), [X, X.cumsum(0) - 1], "shape", "(2, 1)", "(1, 1)"),
        (lambda n: [X.neg() for _ in range(n)], [2, 1], "control flow", "aten.neg", "the end"),
        (lambda n: [X.neg() for _ in range(n)], [1, 2], "control flow", "the end", "aten.neg"),
        (lambda by: torch.sub(*[X.sin(), X.cos()][::by]), [1, -1], "control flow", "op 0", "op 1"),
    ],
)
def test_causes(step, items, cause, was, now):
    (row,) = watch_each(step, items).divergences().itertuples()
    assert (row.cause, row.was[: len(was)], row.now[: len(now)]) == (cause, was, now)


def test_a_step_is_compared_with_the_branch_that_is_most_like_it():
    w = watch_each(torch.neg, [X, X.double(), X.to("meta"), torch.ones(3), torch.ones(4)])
    assert w.divergences()[["cause", "was"]].values.tolist() == [
        *(["dtype", "float32"], ["device", "cpu"], ["shape", "(2,)"], ["shape", "(3,)"])
    ]


def test_a_shape_that_data_decides_is_told():
    (row,) = watch_each(lambda x: x[x > 0].sum(), [X, -X]).divergences().itertuples()
    assert "data decides the shape of aten.index" in row.message
    assert "mask" in row.mend


def test_gradient_accumulation_is_a_cycle_with_its_own_mends():
    net, optimizer, _ = new_training()
    batch = torch.randn(4, 4)

    def step(i):
        net(batch).sum().backward()
        if i % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()

    w = watch_each(step, range(15))
    adding, stepping, warming = w.divergences().itertuples()
    assert "set_to_none=False" in adding.mend
    assert "`if i % 3 == 2:`" in stepping.after
    assert "warm-up" in warming.mend
    assert "cycle of 3 steps" in repr(w)


@pytest.mark.parametrize(
    ("sizes", "verdict"),
    [
        ("11112111", "settled on one path"),
        ("11121112", "cycle of 4 steps"),
        ("11122233", "may come again"),
        ("12345678", "never settles"),
    ],
)
def test_verdicts(sizes, verdict):
    assert verdict in repr(watch_each(torch.zeros, map(int, sizes)))


def test_scopes_are_module_paths():
    net = nn.Sequential(nn.Identity(), nn.Sequential(nn.Tanh()))
    batches = [torch.ones(2), torch.ones(3)]
    with jv.watch() as w:
        for batch in w.each(batches):
            net(batch)
    assert w.divergences().scope[0] == "net.1.0"


def train(net, optimizer, loader):
    for batch in loader:
        optimizer.zero_grad()
        net(batch).square().mean().backward()
        optimizer.step()


def new_training():
    seed(0)
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    return net, torch.optim.AdamW(net.parameters()), DataLoader(torch.randn(20, 4), 4, shuffle=True)


def test_it_changes_nothing_and_leaves_the_loader_out():
    expected, optimizer, loader = new_training()
    for _ in range(2):
        train(expected, optimizer, loader)
    state = torch.get_rng_state()
    with jv.watch() as w:
        net, optimizer, loader = new_training()
        for _ in range(2):
            train(net, optimizer, w.each(loader))
        net[0].weight.sum()
    assert_same((net.state_dict(), torch.get_rng_state()), (expected.state_dict(), state))
    assert (len(w.steps()), new_steps(w)) == (10, (0, 1))
    assert not w.cache.to_frame().op.str.contains("stack|randperm|uniform").any()


def test_tensors_that_it_has_seen_can_be_swapped():
    swap = torch.utils.swap_tensors
    with jv.watch() as w:
        for _ in w.each(range(2)):
            first, second = X.neg(), X + 1
            torch.utils.swap_tensors(first, second)
    assert (first.tolist(), second.tolist()) == ([2, 2], [-1, -1])
    assert torch.utils.swap_tensors is swap


def test_each_agrees_with_marks_and_survives_a_break():
    with jv.watch() as w:
        for _ in w.each(range(2)):
            X.neg()
            jv.mark_step()
        for _ in range(2):
            for _ in w.each(range(9)):
                X.neg()
                break
    assert w.steps().ops.tolist() == [1] * 4


@pytest.mark.parametrize("by", ["optimizer", "module"])
def test_step_marks_a_loop_that_we_cannot_edit(by):
    net, optimizer, _ = new_training()
    batches = [torch.randn(size, 4) for size in (4, 4, 4, 4, 2)]
    with jv.watch(step=net if by == "module" else optimizer) as w:
        train(net, optimizer, batches)
        twin = copy.deepcopy(net)
        torch.save(net, io.BytesIO())
    assert (len(w.steps()), new_steps(w)) == (5, (0, 1, 4))
    assert w.divergences().cause.iloc[-1] == "shape"
    assert twin(batches[0]).shape == (4, 1)
    assert not net._forward_pre_hooks and not optimizer._optimizer_step_post_hooks


def test_a_layer_keeps_its_fast_path():
    layer, x = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval(), torch.ones(1, 3, 8)
    with torch.no_grad(), jv.watch(step=layer) as w:
        layer(x), layer(x)
    assert new_steps(w) == (0,)
    assert list(w.cache.to_frame().op) == ["aten._transformer_encoder_layer_fwd.default"]


@pytest.mark.parametrize(("scalars", "new"), [("data", (0, 3)), ("constant", (0, 2, 3))])
def test_lazy_loops(scalars, new, cache):
    with jv.watch(scalars) as w:
        for size, rate in [(8, 0.1), (8, 0.1), (8, 0.2), (4, 0.2)]:
            y, line = np.tanh(jv.lazy.array(np.ones(size))) * rate, sys._getframe().f_lineno
            jv.mark_step()
            assert_same(np.asarray(y), np.tanh(np.ones(size)) * rate)
    last = w.divergences().iloc[-1]
    assert (new_steps(w), last.cause, last.op, last.line) == (new, "shape", "numpy.tanh", line)
    assert len(w.changing_floats()) == (scalars == "data")
    assert len(cache) == 0


def test_a_lazy_branch_names_the_read():
    def step(size):
        x = jv.lazy.array([size])
        is_large = bool(x.sum() > 1)
        return x / 2 if is_large else -x

    assert "`is_large = bool(" in watch_each(step, [0.5, 2.0]).divergences().after[0]


def test_a_loop_that_never_marks_gets_a_hint_and_stays_bounded():
    with pytest.warns(JitvizWarning, match="mark_step"), jv.watch(limit=50) as w:
        for _ in range(500):
            X.neg()
    assert len(w.cache) <= 50
    assert w.steps().ops.tolist() == [500]
    assert "mark_step" in repr(w)
    with pytest.raises(AssertionError, match="no step was marked"):
        w.assert_stable()


def test_eviction_is_counted_and_told():
    w = watch_each(lambda n: torch.ones(n).neg().neg(), [1, 2, 3, 4, 1], limit=7)
    assert len(w.cache) <= 7
    assert f"{w.cache.evicted} nodes evicted" in repr(w)


def test_it_nests_with_traces_and_itself():
    net, x = nn.Linear(2, 2), torch.ones(1, 2)
    with jv.watch() as outer, jv.tracing() as around, jv.watch() as inner:
        for _ in range(3):
            inside = jv.trace(net, x)
            jv.mark_step()
    assert new_steps(outer) == new_steps(inner) == (0,)
    assert outer.steps().ops.tolist() == inner.steps().ops.tolist() == [2, 2, 2]
    assert list(around.to_frame().op).count("aten.addmm.default") == 3
    assert_same(inside(x), net(x))
    assert private.active_modes() == []


@pytest.mark.filterwarnings("error::jitviz.JitvizWarning")
def test_a_second_watch_finds_the_compiler_as_the_first_did():
    import torch._dynamo  # noqa: F401

    with jv.watch(), jv.watch():
        jv.mark_step()


def test_threads_watch_apart():
    def loop(size):
        return watch_each(lambda _: [torch.ones(1) for _ in range(size)], range(50))

    with jv.watch() as idle, ThreadPoolExecutor(3) as pool:
        watches = list(pool.map(loop, (1, 2, 3)))
    assert [set(w.steps().ops) for w in watches] == [{1}, {2}, {3}]
    assert idle.steps().empty and idle.divergences().empty


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: jv.watch(scalars="input"), '"data" or "constant"'),
        (lambda: jv.watch(step=print), "optimiser or module"),
        (lambda: jv.watch().each([]), "inside its own"),
        (lambda: jv.watch().assert_stable(-1), "step's number"),
        (lambda: watch_each(print, []).__enter__(), "entered once"),
    ],
)
def test_misuse(misuse, message):
    with pytest.raises(jv.JitvizError, match=message):
        misuse()
