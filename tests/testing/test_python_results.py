"""A changed answer fails in whatever Python structure it is returned."""

import array
import enum
import threading
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import jitviz as jv

X = np.array([1.0, 9.0, 4.0, -3.0])
Side = enum.Enum("Side", "LEFT RIGHT")


@dataclass
class Detection:
    label: object
    box: object = None


class Holder:
    def __init__(self, item):
        self.item = item


def cycle(item):
    holder = Holder(item)
    holder.itself = holder
    return holder


SAVED = {
    "long list": lambda i: [0] * 999 + [i],
    "long list of floats": lambda i: [0.5] * 999 + [i + 0.5],
    "long rows": lambda i: [(i,) * 300, (0,) * 300],
    "long dict": lambda i: dict.fromkeys(range(300), i),
    "dataclass": lambda i: [Detection(i)],
    "text in a dataclass": lambda i: Detection("abcd"[i]),
    "dataclass with an array": lambda i: [Detection(i, np.ones(2))],
    "namespace": lambda i: SimpleNamespace(label=i),
    "deep objects": lambda i: Holder(Holder(Holder(Holder(Holder(Holder(i + 0.5)))))),
    "tuple keys": lambda i: {(0, 1): i, (1, 0): 0},
    "NumPy keys": lambda i: {np.int64(0): i, np.int64(1): 0},
    "array under a tuple key": lambda i: {(0, 1): np.full(2, i), (1, 0): np.zeros(2)},
    "array under an enum key": lambda i: {Side.LEFT: np.full(2, i), Side.RIGHT: np.zeros(2)},
    "range": range,
    "slice": slice,
    "beside a dtype": lambda i: (i, np.dtype("f4"), torch.float32, torch.device("cpu")),
}
OTHERS = {
    "cycle": cycle,
    "decimal": Decimal,
    "fraction": Fraction,
    "bytearray": bytearray,
    "array": lambda i: array.array("i", [i]),
    "object keys": lambda i: {Holder(0): i, Holder(1): 0},
}


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.delenv("JITVIZ_UPDATE", raising=False)
    return tmp_path / "model.jvt"


def traced(wrap, choose=np.argmax):
    return jv.trace(lambda x: (x * 2, wrap(int(choose(x)))), X)


@pytest.mark.parametrize(
    ("name", "is_saved"),
    [*((name, False) for name in SAVED | OTHERS), *((name, True) for name in SAVED)],
)
def test_a_changed_label_fails(path, name, is_saved):
    wrap = (SAVED | OTHERS)[name]
    if is_saved:
        traced(wrap).save(path)
    else:
        jv.testing.assert_matches(traced(wrap), path, update=True)
    jv.testing.assert_matches(traced(wrap), path)
    with pytest.raises(AssertionError, match=r"The result\[1\]"):
        jv.testing.assert_matches(traced(wrap, np.argmin), path)


@pytest.mark.parametrize("wrap", [lambda i: iter([i]), lambda i: Holder(threading.Lock())])
def test_what_cannot_be_looked_into_is_refused(path, wrap):
    with pytest.raises(AssertionError, match=r"result\[1\].* cannot be looked into"):
        jv.testing.assert_matches(traced(wrap), path, update=True)
    assert not path.exists()


def test_a_list_alone_is_a_result(path):
    x = np.linspace(1, 2, 300)
    jv.testing.assert_matches(jv.trace(lambda x: (x / 3).tolist(), x), path, update=True)
    jv.testing.assert_matches(jv.trace(lambda x: (x * (1 / 3)).tolist(), x), path)
    with pytest.raises(AssertionError, match=r"result\[0\] is"):
        jv.testing.assert_matches(jv.trace(lambda x: (x / 3)[::-1].tolist(), x), path)


def test_the_settings_of_a_package_object_may_change(path):
    def program(warns):
        def run(x):
            return x * 2, SimpleNamespace(options=torch.utils.data.BatchSampler([], 1, warns))

        return jv.trace(run, X)

    jv.testing.assert_matches(program(True), path, update=True)
    jv.testing.assert_matches(program(False), path)


def test_a_small_change_to_large_integers_is_not_called_zero(path):
    x = np.arange(2000) * 10**15
    jv.testing.assert_matches(jv.trace(lambda x: x + 0, x), path, update=True)
    with pytest.raises(AssertionError, match="differs, and integers must be equal"):
        jv.testing.assert_matches(jv.trace(lambda x: x + (x == x[-1]), x), path)


@pytest.mark.parametrize("keys", [((0, 1), (1, 0)), tuple(Side), (0.5, 1.5), (object(), object())])
def test_a_divergence_is_found_under_any_key(keys):
    def run(scale):
        return jv.trace(lambda x: {keys[0]: x * scale, keys[1]: np.exp(x)}, X)

    assert run(2).first_divergence(run(2)) is None
    assert run(2).first_divergence(run(2.1)).op == "numpy.multiply"


@pytest.mark.parametrize("keys", [((0, 1), (1, 0)), tuple(Side)])
@pytest.mark.parametrize("which", [0, 1])
def test_weights_under_such_keys_keep_their_own_gradients_and_writes(path, keys, which):
    def differentiated(factor):
        weights = {key: torch.ones(3, requires_grad=True) for key in keys}

        def run(x):
            own = weights[keys[which]]
            return x * (factor * own - (factor - 1) * own.detach()) + weights[keys[1 - which]]

        return jv.trace(run, torch.arange(3.0), backward=True)

    def written(factor):
        state = {key: torch.ones(4) for key in keys}

        def run(x):
            state[keys[which]] *= factor
            state[keys[1 - which]] *= 2
            return -x

        return jv.trace(run, torch.ones(2))

    assert len(differentiated(1).gradients) == 3
    for make in (differentiated, written):
        jv.testing.assert_matches(make(2), path, update=True)
        jv.testing.assert_matches(make(2), path)
        with pytest.raises(AssertionError, match=r"differs by 0\.5"):
            jv.testing.assert_matches(make(3), path)
