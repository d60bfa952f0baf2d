"""State that the call changes: a replay is right or refuses, however the code spells the read."""

import random
import sys
import textwrap
import threading
import types

import numpy as np
import pytest
import torch

import jitviz as jv
from tests.compare import assert_same

PROGRAM = """
import collections, copy, functools, operator, types
import numpy as np, torch

calls, last, table, log, memo = 0, None, {{"n": 0, "by": 2}}, [], {{}}
box = types.SimpleNamespace(n=0, by=2)

def peek(obj):
    return obj.n

def peek_global():
    return calls

def unused():
    return calls, last, log, table, box

def make():
    closed = 0

    class Model({base}):
        shared = 0

        def __init__(self):
            super().__init__()
            self.n, self.mode, self.last, self.first, self.mask = 0, "a", None, True, None
            self.log, self.queue, self.stats, self.seen = [], [1, 2, 3, 4, 5], {{"n": 0}}, set()
            self.same_log = self.log

        @property
        def count(self):
            return self.n

        @functools.cached_property
        def ramp(self):
            return xp.arange(2)

        def history(self):
            return self.log, self.n, self.last, Model.shared

        def build(self):
            self.mask = xp.ones(2)

        def masked(self):
            if self.mask is not None:
                return self.mask
            self.mask = xp.ones(2)
            return self.mask

        def forward(self, x, default=[], *, named={{"n": 0}}):
            global calls, last
            nonlocal closed
{body}

        if "{base}" == "object":
            __call__ = forward

    return Model()

def tally(x):
    tally.n += 1
    return x

def tally_read(x):
    tally_read.n += 1
    return x * tally_read.n

tally.n = tally_read.n = 0
"""

both = pytest.mark.parametrize("xp", [np, torch])


def model_of(xp, lines):
    body = textwrap.indent(lines.replace("; ", "\n"), " " * 12)
    base = "torch.nn.Module" if xp is torch else "object"
    namespace = {"xp": xp, "__name__": "program"}
    exec(PROGRAM.format(base=base, body=body), namespace)
    return namespace["make"]()


def inputs(xp):
    return [xp.asarray([1.0 + i, 3.0 * i]) for i in range(3)]


READ = [
    "self.n += 1; return x * getattr(self, 'n')",
    "self.n += 1; return x * vars(self)['n']",
    "self.n += 1; return x * self.__dict__['n']",
    "self.n += 1; return x * operator.attrgetter('n')(self)",
    "self.n += 1; return x * int('{0.n}'.format(self))",
    "self.n += 1; return x * peek(self)",
    "self.n += 1; return x * self.count",
    "self.n += 1; return x * copy.copy(self).n",
    "self.n += 1; return x * eval('self.n')",
    "self.n = n = self.n + 1; return x * n",
    "n = self.n; self.n = n + 1; return x * n",
    "self.__dict__['n'] += 1; return x * self.n",
    "self.fresh = getattr(self, 'fresh', 0) + 1; return x * self.fresh",
    "self.mode += 'a'; return x * len(self.mode)",
    "self.mode = 'b' if self.mode == 'a' else 'a'; return x if self.mode == 'a' else -x",
    "y = x if self.last is None else -x; self.last = 'done'; return y",
    "if self.n: self.last = x; y = x if self.last is None else self.last; self.last = x; return y",
    "if self.first:;     self.first = False;     x = x * 2; return x",
    "if self.first:;     self.first = False;     return x * 2; return x",
    "if self.first:;     self.first = False;     self.last = x * 1; return x + self.last",
    "self.n = 1; if self.first:;     self.first = False;     self.n = 2; return x * self.n",
    "if not self.first:;     self.n = 2; self.first = False; return x * self.n",
    "if self.mask is None:;     self.mask = 1; else:;     x = -x; return x",
    "self.log.append(1); return x * len(self.log)",
    "self.log.append(1); return x * len(self.same_log)",
    "self.log.append(1); return x * len(self.history()[0])",
    "return x * self.queue.pop()",
    "self.seen.add(len(self.seen)); return x * len(self.seen)",
    "self.stats['n'] += 1; return x * sum(self.stats.values())",
    "self.shared += 1; return x * self.shared",
    "Model.shared += 1; return x * self.shared",
    "Model.shared += 1; return x * getattr(Model, 'sha' + 'red')",
    "type(self).shared += 1; return x * self.history()[3]",
    "calls += 1; return x * peek_global()",
    "calls += 1; return x * globals()['calls']",
    "calls += 1; return x * eval('calls')",
    "closed += 1; return x * closed",
    "closed += 1; return x * locals()['closed']",
    "y = x if last is None else x + last; last = x; return y",
    "table['n'] += 1; return x * table['n']",
    "table['n'] += 1; return x * table.get('n')",
    "log.append(1); return x * len(log)",
    "box.n += 1; return x * peek(box)",
    "default.append(1); return x * len(default)",
    "named['n'] += 1; return x * named['n']",
    "return tally_read(x)",
    "q, i = self.queue, 0; q[i] = 7; i = 1; y = x * q[i]; q[i] = 9; return y",
]

UNREAD = [
    "self.n += 1; return x * 2",
    "self.n = (self.n + 1) % 5; return x * 2",
    "self.n += 1; return x * box.n",
    "self.last = x * 2; return self.last + 1",
    "self.last = {'x': x}; return x * 2",
    "setattr(self, 'fresh', x + 1); return getattr(self, 'fresh') * 2",
    "self.mode = 'b'; return x * len(self.mode)",
    "self.log.append(x); return x * 2",
    "self.log += [1]; return x * 2",
    "self.seen.add(3); return x * 2",
    "self.stats['n'] += 1; self.stats['x'] = x; return x * 2",
    "Model.shared += 1; return x * 2",
    "type(self).shared += 1; return x * 2",
    "calls += 1; closed += 1; return x * 2",
    "last = x * 2; return last + 1",
    "table['n'] += 1; return x * table['by']",
    "log.append(x); default.append(x); return x * 2",
    "box.n += 1; box.last = x; return x * box.by",
    "return tally(x) * 2",
    "self.shared += 1; y = x * self.shared; self.shared -= 1; return y",
    "if self.mask is None:;     self.mask = xp.ones(2); return x * self.mask",
    "if self.mask is None or len(self.mask) < 2:;     self.build(); return x * self.mask",
    "if not hasattr(self, 'pe'):;     t = xp.arange(2);     self.pe = t * t; return x + self.pe",
    "if self.first:;     self.first = False;     self.n = 3; return x * self.n",
    "if 2 not in memo:;     memo[2] = xp.ones(2); return x * memo[2]",
    "return x * self.masked() + self.ramp",
]


@both
@pytest.mark.parametrize("lines", READ)
def test_changed_state_that_is_read_refuses(xp, lines):
    first, second, _ = inputs(xp)
    trace = jv.trace(model_of(xp, lines), first)
    with pytest.raises(jv.ReplayError, match=r"state has changed|reads and changes"):
        trace(second)


@both
@pytest.mark.parametrize("lines", UNREAD)
def test_changed_state_that_cannot_matter_replays(xp, lines):
    model, twin = model_of(xp, lines), model_of(xp, lines)
    first, *others = inputs(xp)
    trace = jv.trace(model, first)
    assert_same(trace.result, twin(first))
    for x in others:
        assert_same(trace(x), twin(x))
        assert_same(model(x), twin(x))
    assert "__getattribute__" not in vars(type(model))


SEEDS = 120
PLACES = ["self.n", "calls", "closed", "table['n']", "box.n", "Model.shared", "self.stats['n']"]
STATEMENTS = [
    *("{a} += 1", "{a} = 2", "{a} = {b} + 1", "{a} = 1 - {a}", "{a} = 0", "x = x * ({a} + 2)"),
    *("if {a}:;     x = x + 1", "if not {a}:;     {a} = 1"),
    "if not {a}:;     {a} = 1;     {b} = 3",
    *("for _ in range({a} % 3):;     {b} = 5", "self.log.append({a})", "x = x + len(self.log)"),
    *("if self.last is None:;     self.last = x * {a}", "self.last = x + {a}"),
    *("x = x if self.last is None else x + self.last", "self.masked()", "self.mask = None"),
    "if self.mask is None:;     self.build();     {a} += 1",
]


def random_program(seed):
    choose = random.Random(seed)
    places = choose.sample(PLACES, 2)
    statements = choose.choices(STATEMENTS, k=choose.randint(2, 5))
    lines = [line.format(a=choose.choice(places), b=choose.choice(places)) for line in statements]
    return "; ".join([*lines, "return x * 1"])


@pytest.mark.slow
def test_random_programs_replay_rightly_or_refuse():
    replayed = 0
    for seed in range(SEEDS):
        lines = random_program(seed)
        model, twin = model_of(np, lines), model_of(np, lines)
        first, *others = inputs(np)
        for _ in range(seed % 2):
            model(first), twin(first)
        trace = jv.trace(model, first)
        twin(first)
        try:
            for x in others:
                assert (trace(x) == twin(x)).all(), lines
        except jv.ReplayError:
            continue
        replayed += 1
    assert replayed > SEEDS / 3


def test_a_log_may_grow_between_replays():
    model = model_of(np, "self.log.append(1.0); return x * 2")
    trace = jv.trace(model, np.ones(2))
    model.log += [2.0] * 1000
    assert_same(trace(np.ones(2)), np.full(2, 2.0))


def test_a_buffer_that_is_stored_first_replays():
    class Model(torch.nn.Module):
        def forward(self, x):
            self.scores = x * 2
            return self.scores + 1

    model = Model()
    model.register_buffer("scores", None)
    assert_same(jv.trace(model, torch.ones(2))(torch.zeros(2)), torch.ones(2))


def test_a_compiled_module_replays():
    net, x = torch.nn.Linear(2, 2), torch.ones(2)
    compiled = torch.compile(net, backend="eager")
    trace = jv.trace(compiled, x)
    assert_same(compiled(-x), trace(-x))


def test_a_read_in_another_thread_counts():
    class Model:
        n = 0

        def __call__(self, x):
            self.n += 1
            found = []
            thread = threading.Thread(target=lambda: found.append(self.n))
            thread.start()
            thread.join()
            return x * found[0]

    with pytest.raises(jv.ReplayError, match="n was absent"):
        jv.trace(Model(), np.ones(2))(np.ones(2))


def test_a_class_with_a_lookup_of_its_own_keeps_it():
    class Doubling:
        def __getattribute__(self, name):
            return object.__getattribute__(self, name) * 2 if name == "n" else NotImplemented

    class Base:
        n = 1

    class Mixed(Base, Doubling):
        pass

    base = Base()
    assert_same(jv.trace(lambda x: x * base.n * Mixed().n, np.ones(1)).result, np.array([2.0]))


@pytest.mark.parametrize("origin", ["", "site-packages/"])
def test_a_functions_state_is_checked_wherever_it_is_installed(origin, monkeypatch):
    source = "SCALE, n = 2, 0\ndef f(x): return x * SCALE\ndef g(x):\n global n; n += 1; return x*n"
    module = types.ModuleType("installed")
    module.__file__ = f"/{origin}installed.py"
    monkeypatch.setitem(sys.modules, "installed", module)
    exec(compile(source, module.__file__, "exec"), vars(module))
    x = np.ones(2)
    scaled, counted = jv.trace(module.f, x), jv.trace(module.g, x)
    assert_same(scaled(x), x * 2)
    module.SCALE = 3
    for trace in (scaled, counted):
        with pytest.raises(jv.ReplayError, match="state has changed"):
            trace(x)
