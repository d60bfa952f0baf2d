"""Stand-ins that outlive a trace are replaced, or go on working, with no walk of the heap."""

import collections
import gc
import textwrap

import numpy as np
import pytest
import torch

import jitviz as jv
from jitviz.capture.cell import CellTracing
from tests.compare import assert_same

PROGRAM = """
import collections, functools, types, weakref

class Box:
    def put(self, item):
        self.slot = [item]

def closure():
    held = None
    def put(item):
        nonlocal held
        held = item
    return put, lambda: held

box, log, long, table, (put, get) = Box(), [], [0.5] * 200_000, {{}}, closure()
ring, queue, module = [None] * 10_000, collections.deque(maxlen=2), types.ModuleType("state")
weak, linked, shared = weakref.ref(box), (), ()
for index in range(3000):
    linked = (index, linked)
for _ in range(100):
    shared = (shared, shared)

def store(y):
    global last
    {store}

def call(x):
    store(x * 2)
"""
PLACES = [
    ("last = y", "last"),
    ("globals()['la' + 'st'] = y", "last"),
    ("box.item = y", "box.item"),
    ("globals()['log'].append(y)", "log[0]"),
    ("weak().item = y", "box.item"),
    ("log.append([linked[1], y])", "log[0][1]"),
    ("box.put(y)", "box.slot[0]"),
    ("Box.item = y", "Box.item"),
    ("module.item = {'deep': [y]}", "module.item['deep'][0]"),
    ("store.item = y", "store.item"),
    ("log.append((1, (2, y)))", "log[0][1][1]"),
    ("long.append({'y': y})", "long[-1]['y']"),
    ("long.append(y)", "long[-1]"),
    ("ring[5000] = y", "ring[5000]"),
    ("queue.append(y)", "queue[0]"),
    ("table['a'] = types.SimpleNamespace(y=y)", "table['a'].y"),
    ("put(y)", "get()"),
    ("log.append(lambda: y)", "log[0]()"),
]


@pytest.fixture(autouse=True)
def no_heap_walk(monkeypatch):
    walks = []
    for name in ("get_objects", "get_referrers", "collect"):
        monkeypatch.setattr(gc, name, lambda *args, name=name: walks.append(name) or [])
    yield
    assert walks == []


def run(how, library, store):
    namespace = {"__name__": "program", "x": library.ones(2), "jv": jv}
    exec(PROGRAM.format(store=store), namespace)
    if how == "function":
        jv.trace(namespace["call"], namespace["x"])
    elif how == "block":
        exec("with jv.tracing() as t:\n    call(t.input(x))", namespace)
    else:
        with CellTracing("call(x)", namespace):
            exec("call(x)", namespace)
    return namespace


@pytest.mark.parametrize("how", ["function", "block", "cell"])
@pytest.mark.parametrize(("store", "load"), PLACES)
def test_a_stored_array_is_real_afterwards(how, store, load):
    stored = eval(load, run(how, np, store))
    assert type(stored) is np.ndarray
    assert_same(stored, np.full(2, 2.0))


@pytest.mark.parametrize("how", ["function", "block", "cell"])
@pytest.mark.parametrize("library", [np, torch])
def test_an_array_out_of_reach_goes_on_working(how, library):
    namespace = run(how, library, "log.append(iter([y]))")
    assert_same(next(namespace["log"][0]) + 1, library.ones(2) * 3)


def test_the_arrays_of_a_failed_call_go_on_working():
    def failing(x):
        hidden = x * 2
        error = ValueError("no")
        error.arrays = [hidden + 1]
        raise error

    with pytest.raises(ValueError, match="no") as raised:
        jv.trace(failing, np.ones(2))
    assert type(raised.value.arrays[0]) is np.ndarray
    assert_same(raised.traceback[-1].locals["hidden"] + 1, np.full(2, 3.0))


@pytest.mark.parametrize("how", ["function", "block"])
def test_data_that_the_code_does_not_touch_is_not_looked_through(how):
    class Spy(collections.UserList):
        looks = 0

        def __getattribute__(self, name):
            Spy.looks += 1
            return super().__getattribute__(name)

    heap = [Spy(), *([] for _ in range(200_000))]
    namespace = {"jv": jv, "x": np.ones(2), "log": [], "data": heap}
    source = {
        "function": "jv.trace(lambda x: log.append(iter([x * 2])), x)",
        "block": """
            heap = data
            with jv.tracing() as t:
                log.append(iter([t.input(x) * 2]))
        """,
    }
    Spy.looks = 0
    exec(textwrap.dedent(source[how]), namespace)
    assert Spy.looks == 0 and len(namespace["log"]) == 1
