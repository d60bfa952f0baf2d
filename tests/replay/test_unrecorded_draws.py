"""Draws that no node records: a replay goes on as the code would, or refuses."""

import random
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import scipy.stats
import torch
from sklearn.utils import shuffle

import jitviz as jv
from tests.compare import assert_same

X = np.arange(5.0)


def seed():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def next_draws():
    return random.random(), np.random.randn(), torch.rand(1)


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


GLOBAL_DRAWS = [
    lambda x: shuffle(x),
    lambda x: x + random.random(),
    lambda x: x + random.gauss(),
    lambda x: x + np.random.rand(5) + scipy.stats.norm.rvs(size=5),
    lambda x: x + scipy.stats.norm.rvs(size=5) + np.random.randn(5),
    lambda x: x + in_a_thread(lambda: torch.rand(1).item()) + torch.rand(1).numpy(),
    lambda x: x + torch.rand(5, generator=torch.default_generator).numpy(),
]


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("fn", GLOBAL_DRAWS)
def test_a_replay_from_the_same_seed_moves_the_stream_on(fn, saved, tmp_path):
    seed()
    expected = fn(X), next_draws()
    seed()
    trace = jv.trace(fn, X)
    assert_same((trace.result, next_draws()), expected)
    if saved:
        trace.save(tmp_path / "t.jvt")
        trace = jv.load(tmp_path / "t.jvt")
    seed()
    assert_same((trace(X), next_draws()), expected)
    seed()
    trace(X)
    with pytest.raises(jv.ReplayError, match="other numbers now"):
        trace(X)


def test_a_block_notices_them_too():
    with jv.tracing() as trace:
        trace.input(X, "x") * random.random()
    with pytest.raises(jv.ReplayError, match="random module"):
        trace()


@pytest.mark.parametrize("make", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_block_notices_draws_from_its_variables(make):
    generator, idle = make(0), make(1)
    with jv.tracing() as quiet:
        quiet.input(X, "x") * 2
    with jv.tracing() as trace:
        trace.input(X, "x") * generator.random()
    assert quiet() == {} and idle
    with pytest.raises(jv.ReplayError, match="draws from generator"):
        trace()


def held_draws():
    frozen = scipy.stats.norm()
    frozen.random_state = np.random.default_rng(0)
    bound, own = np.random.default_rng(0).normal, random.Random(0).random
    bits, generator = np.random.PCG64(0), torch.Generator().manual_seed(0)
    return [
        lambda x: x + frozen.rvs(size=5),
        lambda x: x + bound(size=5),
        lambda x: x + own(),
        lambda x: x + np.random.Generator(bits).random(),
        lambda x: x + in_a_thread(lambda: torch.rand(1, generator=generator).item()),
        lambda x, rng=np.random.default_rng(0): x + rng.random(5),  # noqa: B008
    ]


@pytest.mark.parametrize("index", range(len(held_draws())))
def test_a_generator_that_something_holds_is_followed_or_refuses(index):
    fn, twin = held_draws()[index], held_draws()[index]
    trace = jv.trace(fn, X)
    assert_same(trace.result, twin(X))
    for _ in range(2):
        with suppress(jv.ReplayError):
            assert_same(trace(X), twin(X))


def reseeded(x):
    generator = torch.Generator()
    generator.seed()
    return x + torch.rand(1, generator=generator).numpy()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x + random.Random().random(),
        lambda x: x + random.SystemRandom().random(),
        lambda x: x + secrets.randbelow(99),
        lambda x: x + np.random.Generator(np.random.PCG64()).random(),
        lambda x: x + scipy.stats.qmc.LatinHypercube(5).random(),
        lambda x: (random.seed(), x + random.random()),
        reseeded,
    ],
)
def test_an_unseeded_generator_refuses(fn):
    with pytest.raises(jv.ReplayError, match="seed"):
        jv.trace(fn, X)(X)


def with_its_own_seed(x):
    random.seed(3)
    return x + random.random()


def with_a_seed_that_it_takes_back(x):
    state = random.getstate()
    result = with_its_own_seed(x)
    random.setstate(state)
    return result


@pytest.mark.parametrize(
    "fn",
    [
        with_its_own_seed,
        with_a_seed_that_it_takes_back,
        lambda x: x + random.Random(1).random(),
        lambda x: x + shuffle(np.arange(5), random_state=1),
        lambda x: x + scipy.stats.qmc.LatinHypercube(5, rng=1).random(),
        lambda x: x + torch.rand(5, generator=torch.Generator().manual_seed(1)).numpy(),
        lambda x: x + np.random.rand(5),
    ],
)
def test_seeded_and_recorded_draws_replay_from_any_state(fn):
    random.seed(5)
    trace = jv.trace(fn, X)
    seed()
    expected = [fn(X), fn(X), next_draws()]
    seed()
    assert_same([trace(X), trace(X), next_draws()], expected)
