"""A loop with no fault trains as it would unwatched, in bounded memory."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import jitviz as jv
from jitviz.dialects.torch import private
from jitviz.trie.watch import norms
from jitviz.trie.watch.torch import guard
from jitviz.trie.watch.watch import stepper_of
from tests.training.test_stopping import LOOPS, Net, assert_same, batches, state, train

pytestmark = pytest.mark.filterwarnings("error::jitviz.JitvizWarning")


@pytest.mark.parametrize("kind", LOOPS)
def test_training_is_the_same_bit_for_bit(kind):
    model, settings, loop = LOOPS[kind]

    def run():
        net = Net(**model)
        optimiser = torch.optim.AdamW(net.parameters(), **settings)
        train(net, optimiser, batches()[0], **loop)
        return state(net, optimiser), torch.get_rng_state()

    expected, members = run(), dict(vars(torch.Tensor))
    with jv.watch(nonfinite="raise") as w:
        got = run()
    assert_same(got, expected)
    assert len(w.steps()) == 12 // loop.get("every", 1) and w.divergences().step.max() == 1
    w.assert_stable()
    assert dict(vars(torch.Tensor)) == members and private.global_optimiser_hooks() == ()


def test_norms_are_those_before_clipping_and_show_what_grew():
    net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    optimiser, expected = torch.optim.SGD(net.parameters(), 0.0), []
    with jv.watch(nonfinite="raise") as w:
        for step in range(8):
            optimiser.zero_grad()
            (net(torch.ones(2)).sum() + net[0].weight.sum() * 10 ** max(step - 4, 0)).backward()
            expected += [(step, n, p.grad.norm().item()) for n, p in net.named_parameters()]
            nn.utils.clip_grad_norm_(net.parameters(), 1e-3)
            optimiser.step()
    assert list(w.gradient_norms().itertuples(index=False, name=None)) == expected
    assert [item.layer for item in stepper_of(w).training.norms.growth()] == ["0"]


def test_thinning_keeps_the_newest_steps_and_the_spikes():
    history, rng = norms.NormHistory(), np.random.default_rng(0)
    spike = int(rng.integers(5000))
    for step in range(10_000):
        history.add(step, {"w": 100.0 if step == spike else rng.random()})
    steps = [row.step for row in history.rows()]
    assert len(steps) <= 2 * norms.KEPT_STEPS and steps == sorted(steps) and spike in steps
    assert steps[-norms.KEPT_STEPS :] == list(range(10_000 - norms.KEPT_STEPS, 10_000))


def test_steps_leave_nothing_behind(monkeypatch):
    monkeypatch.setattr(norms, "KEPT_STEPS", 8)
    net, sizes = nn.Linear(2, 1), []
    optimiser = torch.optim.SGD(net.parameters(), 0.01)
    with jv.watch(nonfinite="raise"):
        tracemalloc.start()
        for step in range(301):
            optimiser.zero_grad()
            nn.MSELoss()(net(torch.ones(2)), torch.ones(1)).backward()
            optimiser.step()
            if step in (100, 300):
                gc.collect()
                sizes.append((tracemalloc.get_traced_memory()[0], len(gc.get_objects())))
        tracemalloc.stop()
    # A step's log takes 20 kB. Python's cache of attribute names is still filling up.
    assert sizes[1][0] - sizes[0][0] < 200 * 500 and sizes[1][1] - sizes[0][1] < 100


def test_an_evaluation_does_not_keep_its_batches(monkeypatch):
    monkeypatch.setattr(guard, "MOST_IDLE_BYTES", 2**16)
    net, alive = nn.Linear(256, 1), []
    optimiser = torch.optim.SGD(net.parameters(), 0.01)
    with jv.watch(nonfinite="raise"):
        (loss := net(torch.ones(256))).backward()
        optimiser.step()
        loss * 2  # as a running total does
        with torch.no_grad():
            for _ in range(300):
                with private.modes_disabled():  # as from a loader
                    x = torch.ones(8, 256)
                alive.append(weakref.ref(x))
                net(x)
        assert sum(item() is not None for item in alive) < 100


def test_an_optimiser_that_raises_does_not_blind_the_watch():
    class Failing(torch.optim.SGD):
        def step(self):
            if self.defaults.pop("fails", False):
                raise MemoryError
            super().step()

    weight = torch.ones(1, requires_grad=True)
    optimiser = Failing([weight], 1.0)
    optimiser.defaults["fails"] = True
    with pytest.raises(jv.NonFiniteError) as raised, jv.watch(nonfinite="raise") as w:
        for _ in w.each(range(4)):
            optimiser.zero_grad()
            weight.log().backward()
            try:
                optimiser.step()
            except MemoryError:
                continue
    assert (raised.value.step, raised.value.found.op) == (2, "aten.log.default")


def test_wrong_options():
    with pytest.raises(ValueError, match='"ignore" or "raise"'):
        jv.watch(nonfinite="warn")
    with pytest.raises(ValueError, match='nonfinite="raise"'):
        jv.watch().gradient_norms()
