"""Traced and lazy arrays share one base, and do in everyday code what eager arrays do."""
# ruff: noqa: E501

import copy
import hashlib
import io
import json
import math
import pickle
import sqlite3
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import jitviz as jv
from tests.compare import assert_same

MODULES = (copy, hashlib, io, math, pickle, sqlite3, zlib)

USES = """
r = a + v, v - a, 2 * a, a / 3, a // 2, a % 2, a @ v, a**2, 2**v, -a, +a, abs(a), divmod(a, 2), divmod(2, v)
r = i & 1, 1 | i, i ^ i, i << 1, 8 >> i, ~i, a < v, a <= 0, a > 0, a >= v, a == a, a != 1
a += v; a -= 1; a *= 2; a /= 3; a **= 2; a @= a; i //= 2; i %= 2; i |= 4; r = a, i
s = v.sum(); t = s; t += 1; r = s, t, s * 2, 1 - s, -s, s > 0, s**2, divmod(s, 2), s * v, s[()], s[None]
r = a.sum(0), a.mean(axis=1, keepdims=True), a.max(), a.argmin(1), a.cumsum(), a.std(), a.dot(v), a.round(1)
r = a.reshape(2, 8), a.astype("f4"), a.clip(0, 1), a.flatten(), a.copy(), a.view("i8"), a.repeat(2, 0)
r = a.T, a.mT, a.transpose(), a.transpose(1, 0), a.transpose((1, 0)), a.real, a.imag, v[0].real, v[0].T
z = v + 0j; z.imag = v; z.real[0] = 1; r = z, z.conj()
v.sort(); a.fill(2); i.put([0], 5); r = v, a, i
r = a[0], a[1, 2], a[:, ::-1], a[..., None], a[i], a[a > 0], a[i[0]], a[i, i]
a[0] = v; a[1, 1] += 1; a[a < 0] = 0; a[i, 0] = 7; w = a[2:]; w *= 2; r = a
a.flat[3] = 1; v.flat = [1, 2]; r = a, v, a.flat[5], list(v.flat), len(a.flat), np.array(a.flat)
r = np.exp(a), np.add(a, 1, dtype="f4"), np.add.reduce(a), np.multiply.outer(v, v), np.modf(v)
np.add(a, 1, out=a); np.add.at(v, i, 1); r = a, v
r = np.concatenate([a, a]), np.where(a > 0, a, 0), np.linalg.norm(a), np.einsum("ij->j", a), np.split(v, 2)
r = np.apply_along_axis(np.sum, 0, a), np.vectorize(math.erf)(v), np.frompyfunc(abs, 1, 1)(v).tolist()
r = a.shape, a.ndim, a.size, a.nbytes, a.itemsize, a.strides, a.device, str(a.dtype), a.T.flags.f_contiguous
r = np.shape(a), np.ndim(v[0]), np.size(a), str(np.result_type(a, i)), np.shares_memory(a, a.T), v[0].shape
r = len(a), list(a), [x for x in v], list(reversed(v)), v[0] in v, 99 in a, sum(v), max(v), sorted(v)
r = bool(v[0]), int(v[0]), float(v[0]), complex(v[0]), [1, 2, 3, 4][i[0]], list(range(i[0])), a.item(3)
r = round(v[0]), round(v[0], 2), math.trunc(v[0]), math.floor(v[0]), math.exp(v[0]), v[0].is_integer()
r = {i[0]: 1}[int(i[0])], hash(v[0]) == hash(float(v[0])), a.tolist(), a.tobytes(), v.byteswap()
r = str(a), str(v[0]), f"{v[0]:.3f}", f"{a}", "%g" % v[0]
r = isinstance(a, np.ndarray), isinstance(v[0], float), np.isscalar(v[0]), np.isscalar(v), np.iterable(v[0])
r = hasattr(a, "nothing"), hasattr(a, "_private"), hasattr(v[0], "mT"), hasattr(v[0], "__len__")
r = hashlib.sha256(a).hexdigest(), zlib.crc32(v), bytes(memoryview(v)), memoryview(a).shape, bytes(v)
f = io.BytesIO(); f.write(a); f.seek(0); f.readinto(v); r = f.getvalue(), v * 2
r = np.frombuffer(a), np.ma.masked_less(a, 0).sum(), np.asarray(v[0]).flags.writeable
p = np.asarray(v); p[0] = 7; q = np.array(v); q[1] = 7; v += 1; r = v, p, q, np.array([v[0], v[1]])
r = copy.copy(a.T), copy.deepcopy([a])[0], pickle.loads(pickle.dumps((a, v[0])))
f = io.BytesIO(); np.save(f, a); r = f.getvalue()
r = sqlite3.connect(":memory:").execute("select ?", (v.sum(),)).fetchone()
r = a.__array_namespace__().sum(a), np.from_dlpack(v)
r = pd.DataFrame(a).sum().to_numpy(), pd.Series(v).max()
a.shape = (2, 8); w = v.copy(); w.resize(6, refcheck=False); r = a, w
v.setflags(write=False); r = v.flags.writeable
r = len(v[0, ...])
r = list(v[0, ...])
r = list(v[0])
r = hash(a)
r = bool(a)
r = a.nothing
""".strip().splitlines()


def function_of(use):
    namespace = {"np": np, "pd": pd} | {module.__name__: module for module in MODULES}
    exec(compile(f"def f(a, v, i):\n    {use}\n    return r", "uses.py", "exec"), namespace)
    return namespace["f"]


def run_traced(function, inputs):
    return jv.trace(function, inputs).result


def run_lazily(function, inputs):
    return computed(function(*map(jv.lazy.array, inputs)))


def computed(item):
    if type(item) in (tuple, list):
        return type(item)(map(computed, item))
    if not type(item).__name__.startswith("Lazy"):
        return item
    return np.array(item) if isinstance(item, np.ndarray) else np.array(item)[()]


def outcome(run, use):
    random = np.random.default_rng(0)
    inputs = random.normal(size=(4, 4)), random.normal(size=4), np.array([2, 0, 3])
    try:
        return run(function_of(use), inputs)
    except (TypeError, ValueError, AttributeError) as error:
        return type(error).__name__


@pytest.mark.parametrize("run", [run_traced, run_lazily])
@pytest.mark.parametrize("use", USES)
def test_an_everyday_use_gives_what_eager_numpy_does(use, run):
    expected = outcome(lambda function, inputs: function(*inputs), use)
    assert (type(expected) is str) == (use in USES[-6:]), expected

    assert_same(outcome(run, use), expected)


def test_converting_a_lazy_array_raises_the_error_of_a_pending_op():
    x = jv.lazy.array([1.0, 0.0])
    with np.errstate(divide="raise"):
        failing = 1 / x
    healthy = x + 1

    with pytest.raises(Exception, match="divide by zero"):
        np.asarray(healthy)

    assert np.asarray(healthy).tolist() == [2.0, 1.0]
    with pytest.raises(Exception, match="divide by zero"):
        np.asarray(failing)


def test_libraries_take_traced_arrays_in_a_thread_that_is_older_than_the_trace():
    def report(x):
        return json.dumps({"sum": x.sum()}), pd.DataFrame({"x": x}).x.rank().tolist()

    x = np.array([3.0, 1.0, 2.0])
    with ThreadPoolExecutor(1) as pool:
        expected = pool.submit(report, x).result()

        assert jv.trace(lambda x: pool.submit(report, x).result(), x).result == expected
