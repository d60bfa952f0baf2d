"""State in the standard library's holders, in caches and in libraries, against eager calls."""

import os
import sys
import types

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import jitviz as jv
from tests.compare import assert_same

PRELUDE = """
import array, collections, contextvars, copy, functools, itertools, logging, os, pickle, queue
import threading, types, weakref
import numpy as np, scipy.stats, torch, installed
from torch import nn

class Box:
    n = 1

class Twice(nn.Module):
    def forward(self, x):
        return x * 2

box, layer, table, net = Box(), nn.Linear(2, 2), {"n": 1}, nn.Sequential(nn.Tanh())
local, event, jobs = threading.local(), threading.Event(), queue.Queue()
variable, logger = contextvars.ContextVar("n", default=1), logging.getLogger("quiet")
local.n = 1
"""
INSTALLED = """
import random
calls, options, stream = 0, {"by": 1}, random.Random(0)

def counted(x):
    global calls
    calls += 1
    return x * calls

def scaled(x):
    return x * options["by"]

def noisy(x):
    return x * stream.random()
"""
FIRST, SECOND = torch.tensor([1.0, 2.0]), torch.tensor([3.0, -1.0])

# The set-up, the function's body, and what happens between the first call and the second.
DIFFERENT = [
    ("", "local.n += 1; return x * local.n", ""),
    ("", "return x * local.n", "local.n = 2"),
    ("", "return x * variable.get()", "variable.set(2)"),
    ("", "return x * event.is_set()", "event.set()"),
    ("jobs.put(1); jobs.put(2)", "return x * jobs.get()", ""),
    ("", "jobs.put(1); return x * jobs.qsize()", ""),
    ("a = array.array('i', [0])", "a[0] += 1; return x * a[0]", ""),
    ("step = itertools.count().__next__", "return x * step()", ""),
    ("a = weakref.WeakKeyDictionary({box: 0})", "a[box] += 1; return x * a[box]", ""),
    ("a = weakref.ref(box)", "return x * a().n", "box.n = 2"),
    ("a = collections.ChainMap({}, table)", "return x * a['n']", "table['n'] = 2"),
    ("a = types.MappingProxyType(table)", "return x * a['n']", "table['n'] = 2"),
    ("", "return x * int(os.getenv('SCALE_BY', 1))", "os.environ['SCALE_BY'] = '2'"),
    ("", "return x * ('SCALE_BY' in os.environ)", "os.environ['SCALE_BY'] = '2'"),
    ("", "return x * int.from_bytes(os.urandom(6), 'big')", ""),
    ("", "box.n += 1; return x * object.__getattribute__(box, 'n')", ""),
    ("", "box.n += 1; print(box.n, x.add_(box.n)); return x", ""),
    ("a = functools.cache(lambda: torch.zeros(2))", "return x * a().add_(1)", ""),
    ("a = functools.cache(lambda: {'n': 1}); a()", "return x * a()['n']", "a()['n'] = 2"),
    ("a = functools.lru_cache(lambda: layer.bias * 2)", "return x * a()", "layer.bias.data += 1"),
    (
        "box.w = None",
        "if box.w is None:\n        box.w = layer.bias * 2\n    return x * box.w",
        "layer.bias.data += 1",
    ),
    (
        "a = functools.singledispatch(lambda x: x * 2)",
        "return a(x)",
        "a.register(torch.Tensor, abs)",
    ),
    ("", "return net(x)", "net[0].__class__ = Twice"),
    ("", "return torch.nn.functional.silu(x)", "patch(nn.functional, 'silu', torch.neg)"),
    ("", "return net(x)", "patch(torch, 'tanh', torch.neg)"),
    ("", "return x * torch.is_grad_enabled()", "torch.set_grad_enabled(False)"),
    ("layer.bias.scale = 1", "return x * layer.bias.scale", "layer.bias.scale = 2"),
    ("a = np.random.SeedSequence(0)", "return x * int(a.spawn(1)[0].generate_state(1)[0])", ""),
    ("a = scipy.stats.qmc.Halton(1, scramble=False)", "return x * a.random(1).item()", ""),
    ("a = functools.cache(lambda: torch.Generator())", "return torch.rand(2, generator=a())", ""),
    ("a = functools.cache(lambda: installed.random.Random(0)); a()", "return x * a().random()", ""),
    ("", "return installed.counted(x)", ""),
    ("", "return installed.noisy(x)", ""),
    ("", "return installed.scaled(x)", "installed.options['by'] = 2"),
]
REPLAYING = [
    ("", "return x * local.n * variable.get() + event.is_set()", ""),
    ("", "local.last = x; local.n += 1; return x * 2", ""),
    ("", "jobs.put(x); event.set(); return x * 2", "jobs.get(); event.clear()"),
    ("a = weakref.WeakKeyDictionary()", "a[box] = x * 3; return x * 2", ""),
    ("", "os.environ.setdefault('SCALE_BY', '1'); return x * int(os.getenv('SCALE_BY'))", ""),
    ("net.jobs = jobs", "return net(x)", "jobs.put(1)"),
    ("", "token = variable.set(3); x = x * variable.get(); variable.reset(token); return x", ""),
    ("", "return x * int(os.getenv('OTHER', 1))", "os.environ['SCALE_BY'] = '2'"),
    ("", "box.n += 1; print(f'call {box.n}', box.n); return x * 2", ""),
    ("", "table['n'] += 1; logger.info('call %d' % table['n']); return x * 2", ""),
    ("a = functools.lru_cache(lambda n: torch.ones(n).mul_(2))", "return x * a(2)", ""),
    ("a = functools.cache(lambda: layer.weight.t())", "return x @ a()", "layer.weight.data += 1"),
    ("", "return installed.scaled(x)", "installed.calls = 5"),
    ("", "return copy.deepcopy(layer)(x)", "layer.bias.data += 1"),
    ("", "return pickle.loads(pickle.dumps(layer))(x)", ""),
    ("", "made = nn.Linear(2, 2); made.bias = nn.Parameter(x * 2); return made(x * 0)", ""),
]


@pytest.fixture
def program(monkeypatch):
    installed = types.ModuleType("installed")
    installed.__file__ = "/site-packages/installed.py"
    exec(compile(INSTALLED, installed.__file__, "exec"), vars(installed))
    monkeypatch.setitem(sys.modules, "installed", installed)

    def load(set_up, body):
        namespace = {"__name__": "program", "patch": monkeypatch.setattr}
        exec(f"{PRELUDE}\n{set_up}\ndef f(x):\n    {body}", namespace)
        return namespace

    with torch.enable_grad():
        yield load
    os.environ.pop("SCALE_BY", None)


@pytest.mark.parametrize(("set_up", "body", "change"), DIFFERENT)
def test_a_replay_that_would_differ_refuses(program, set_up, body, change):
    names = program(set_up, body)
    trace = jv.trace(names["f"], FIRST.clone())
    exec(change, names)
    with pytest.raises(jv.ReplayError, match=r"state has changed|cannot be replayed"):
        trace(SECOND.clone())


@pytest.mark.parametrize(("set_up", "body", "change"), REPLAYING)
def test_what_cannot_matter_replays(program, set_up, body, change):
    names = program(set_up, body)
    trace = jv.trace(names["f"], FIRST)
    exec(change, names)
    for x in (SECOND, FIRST):
        assert_same(trace(x), names["f"](x).detach())


def test_a_cached_draw_replays_once_it_is_cached(program):
    f = program("a = functools.cache(lambda: torch.randn(2))", "return x * a()")["f"]
    with pytest.raises(jv.ReplayError, match="trace a later call"):
        jv.trace(f, FIRST)(SECOND)
    assert_same(jv.trace(f, FIRST)(SECOND), f(SECOND))


def test_a_hook_on_all_optimisers_is_noticed(program):
    set_up = "optimiser = torch.optim.SGD(layer.parameters(), 0.1)"
    body = "optimiser.zero_grad(); layer(x).sum().backward(); optimiser.step()"
    f = program(set_up, body)["f"]
    f(FIRST)
    trace = jv.trace(f, FIRST)
    hook = register_optimizer_step_pre_hook(lambda *_: None)
    with hook, pytest.raises(jv.ReplayError, match="hooks on all optimisers"):
        trace(SECOND)
    trace(SECOND)
