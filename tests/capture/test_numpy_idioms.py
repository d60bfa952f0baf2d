"""One-line NumPy programs. Each is traced, replayed and compared with a plain run."""
# ruff: noqa: E501, F401

import copy
import hashlib
import io
import json
import math
import pickle
import statistics
import threading

import einops
import matplotlib.figure
import numpy as np
import pandas as pd
import pytest
import scipy.fft
import scipy.linalg
import scipy.ndimage
import scipy.optimize
import scipy.signal
import scipy.sparse
import scipy.spatial
import scipy.special
import scipy.stats
import sklearn.cluster
import sklearn.linear_model
import sklearn.preprocessing
import torch
from numpy import zeros

import jitviz as jv
from tests.compare import check_against_eager

TABLE = np.arange(40.0).reshape(10, 4)

# `a` is 4 x 4, `v` has 4 elements, and `i` holds 3 indices. `r`, if set, is the result.
REPLAYED = """
r = np.r_[v, 0, v[0], i, 1:3, [4]], np.r_[i, 2], np.r_[a, a], np.r_[v.astype("f4"), 0.1], np.c_[v, a, np.ones(4)], np.c_[v]
r = (a + v) * 2 - 1 / (v**2 + 1) + 2**v + a % 2 + a // 0.3 + (-a) + abs(a) + a**2
r = abs(a) ** 0.5, a**-1, a.sum() ** 3, divmod(a, 2), (i << 1) | (i & 1) ^ ~i
r = a @ v, v @ a, a.T @ a, a.dot(v), np.einsum("ij,j->i", a, v), np.tensordot(a, a, 1), a.mT
r = a.sum(0), a.mean(), a.std(axis=1, keepdims=True), a.argmax(), a.cumsum(1), a.max(initial=0)
r = np.add.reduce(a), np.add.outer(v, v), np.maximum.accumulate(v), np.add.reduceat(v, [0, 2])
np.add.at(v, i, 1)
np.multiply(a, 2, out=a, where=a > 0); np.exp(v, v); np.dot(a, a[0].copy(), v); a.sum(0, None, v)
a[1:3, ::2] = v[:2]; a[i] += 1; a[a > 0] = 0; v[-1] = a[0, 0]; a[..., None][0] = 5
a += v; a *= 2; a **= 2; a @= a.T.copy(); v -= v.mean(); i %= 2
a.sort(); v.fill(3); a.flat[::5] = v; np.fill_diagonal(a[1:], 7); np.copyto(v, a[0])
np.put(v, i, 9); np.putmask(a, a > 0, 1); np.nan_to_num(v, copy=False); np.clip(a, 0, 1, out=a)
r = a.reshape(2, 8), a.reshape((8, 2)).T, a.transpose(1, 0), a.ravel(), a.flatten(), a.swapaxes(0, 1)
r = a.astype(np.float32), a.astype("int16"), a.view(np.int64), a.copy(), copy.deepcopy(a), a.real
r = np.concatenate([a, a]), np.stack((v, v), 1), np.split(a, 2), np.block([[a, a]]), np.pad(a, 1)
r = np.linalg.solve(a, v), np.linalg.svd(a), np.linalg.eigh(a @ a.T), np.linalg.norm(v), np.linalg.qr(a)
r = np.fft.ifft(np.fft.fft(a) * 1j).real, np.fft.rfft(v), np.fft.fft(v)[1] * np.fft.fft(v)[3]
r = np.where(a > 0, a, v), a[i], a[:, i], a[i, i], np.take_along_axis(a, a.argsort(1), 1), v[i[0]]
r = a[a > 0].sum(), v[np.nonzero(v > 0)].sum(), np.unique(i).sum(), np.bincount(i).max()
r = np.zeros(4); r[i] = v[:3]; r += v
r = zeros(4); r[0] = v[1]
r = np.empty((2, 4)); r[0] = v; r[1] = a[0]
r = np.eye(4); r[0] = v; s = np.arange(4.0); s *= v; r = r + s + np.ones_like(TABLE[0])
r = np.array([v[0], v[1] * 2]), np.array([v, v]), np.asarray(a), np.asarray(v, np.float32), np.full(2, v[0])
r = np.asarray(v); r[0] = 1
r = np.linspace(v.min(), v.max(), 5), np.meshgrid(v, v), np.interp(v, [0, 1], [1, 2]), np.histogram(v)
r = a + TABLE[:4], a @ TABLE.T, np.take(TABLE, i, 0), a * [1, 2, 3, 4], np.float32(2) * a
r = [row.sum() for row in a], sum(v), len(a), a.shape, a.ndim, a.size, a.dtype == float, np.shape(a)
r = isinstance(a, np.ndarray), isinstance(v[0], float), np.isscalar(v[0]), np.isscalar(v), np.ndim(a)
r = a + np.random.randn(4) * np.random.rand() + np.random.randint(5), np.random.permutation(v)
np.random.shuffle(v); r = v[np.random.randint(4)], np.random.normal(v, 2), np.random.choice(v, 2)
np.random.seed(3); r = v + np.random.rand(4)
g = np.random.default_rng(0); g.shuffle(v); r = g.normal(v) + g.random() + g.integers(3, size=4)
r = scipy.special.erf(a), scipy.special.expit(v)
from scipy.special import softmax; r = softmax(a, 1), scipy.special.logsumexp(a, b=v * v, return_sign=True)
r = einops.rearrange(a, "x y -> y x"), einops.reduce(a, "x y -> x", "max")
print(a, f"{v.sum():.2f}", file=io.StringIO()); r = a * 2
r = torch.from_numpy(a).tanh() + torch.tensor(v) + torch.as_tensor(v)[i].sum()
torch.from_numpy(v).mul_(2); r = v + 1
z = v + 0j; z.imag = v; z.real[0] = 1; r = z.conj(), round(v[0], 2), v[0].astype(int)
b = a.copy(); b.shape = (2, 8); r = np.lib.stride_tricks.sliding_window_view(b, 2, axis=1).sum()
r = np.ndarray((4,), np.float32); r[:] = v; r = r * np.float32(v[0]) + np.int8(a)
r = torch.Tensor(a) + torch.LongTensor(i).sum(), np.random.RandomState(1).normal(v)
p = abs(v[0]) >= 0; q = p & (v[1] < 1e9) & (v[2] > 0); s = p & (v[2] < 0); r = p, q, s, np.logical_and(p, p)
r = {"out": [a * 2, None], "tag": "x"}
"""

MAY_REFUSE = """
r = a if a.sum() > 0 else -a
r = float(v[0]) + int(v[1] * 9) + v[2].item() + math.exp(v[3]) + round(v[0])
r = max(v), sorted(v), v.tolist(), v[0] in v, np.allclose(a, a.T), np.array_equal(v, v), list(a.flat)
r = np.ones(len(a[a > 0])), a[a > 0].shape, [1, 2, 3, 4][i[0]], {i[0]: 1}[i[0]], [0] * i[0]
r = np.arange(i[0] + 1), v[: i[1]].size, np.repeat(v[:3], i).shape, list(range(i[0]))
r = TABLE[i], TABLE[i[0]], np.float32(v[0]), np.r_["0,2", v, v]
r = TABLE.copy(); r[0] = v; r[1, 0] = v[0]; r += v
r = TABLE.copy(); np.add(a, 1, out=r[:4])
r = TABLE.copy(); w = np.broadcast_arrays(r[:4], a)[0]; w += a
p = v.__array__(); p[0] = 7; r = v * 2
p = v.__array__(); v += a[0]; r = p * 2
Float = torch.FloatTensor; r = Float(a)
r = f"{v[0]:.3f}", str(a), repr(v), "%g" % v[0]
r = hashlib.sha256(a).hexdigest(), a.tobytes(), bytes(memoryview(v)), json.dumps([v.sum(), v[0]])
r = pickle.loads(pickle.dumps(a)); f = io.BytesIO(); np.save(f, a); r = r, f.getvalue()
r = np.apply_along_axis(np.sum, 0, a), np.vectorize(math.erf)(v), np.polynomial.polynomial.polyval(v, [1, 2])
r = np.ma.masked_less(a, 0).sum(), np.ma.masked_array(v, v < 0).filled(0), (np.asmatrix(a) * a).A
r = np.linalg.eig(a)[0], np.linalg.lstsq(a, v), np.count_nonzero(a > 0), np.linalg.matrix_rank(a)
r = np.lib.stride_tricks.as_strided(v, (2, 2), v.strides * 2).sum()
r = v.astype(object).sum(), v.astype(str), statistics.mean(v), math.floor(v[0])
np.testing.assert_allclose(a, a); np.testing.assert_array_equal(v, v); r = a.flags.c_contiguous
r = scipy.linalg.lu(a), scipy.linalg.expm(a), scipy.fft.dct(v), scipy.signal.convolve(v, v)
r = scipy.linalg.solve(a, v, overwrite_a=True, overwrite_b=True)
r = scipy.ndimage.gaussian_filter(a, 1), scipy.spatial.distance.cdist(a, a), scipy.stats.zscore(v)
r = scipy.sparse.csr_array(a) @ v, scipy.spatial.cKDTree(a).query(v)[0]
r = scipy.optimize.minimize(lambda x: ((x - v) ** 2).sum(), np.zeros(4)).x
r = pd.DataFrame(a).describe().to_numpy(), pd.Series(v).sum(), pd.DataFrame({"v": v, "w": a[0]}).v.max()
f = pd.DataFrame({"k": i}); f["v"] = v[:3]; r = f.groupby("k").v.mean().to_numpy(), (f.v * v[0]).sum()
r = sklearn.linear_model.Ridge().fit(a, v).predict(a), sklearn.preprocessing.scale(a)
r = sklearn.cluster.KMeans(2, n_init=1, random_state=0).fit(a).labels_
f = matplotlib.figure.Figure(); x = f.subplots(); x.plot(v); x.imshow(a); x.hist(v); x.scatter(v, v); f.savefig(io.BytesIO()); r = a + 1
r = torch.ones(4) * v[0], torch.FloatTensor(v), torch.zeros(i[0]), torch.ones(4) * np.random.rand()
r = torch.from_numpy(a).numpy() * v
r = []; t = threading.Thread(target=lambda: r.append(a * 2)); t.start(); t.join()
"""


def program(line):
    namespace = dict(globals())
    exec(f"def fn(a, v, i):\n    r = None\n    {line}\n    return r", namespace)
    return namespace["fn"]


def inputs():
    return np.random.randn(4, 4), np.random.randn(4), np.random.randint(0, 4, 3)


@pytest.mark.parametrize("line", REPLAYED.strip().splitlines())
def test_replays(line):
    check_against_eager(program(line), inputs)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("line", MAY_REFUSE.strip().splitlines())
def test_is_right_or_refuses(line):
    check_against_eager(program(line), inputs, may_refuse=True)


@pytest.mark.parametrize("line", REPLAYED.strip().splitlines())
def test_code_that_python_has_specialised_records_the_same_ops(line):
    def ops(fn):
        np.random.seed(0)
        return [node.op for node in jv.trace(fn, inputs()).graph]

    cold, hot = program(line), program(line)
    for _ in range(20):
        hot(*inputs())
    assert ops(hot) == ops(cold)
