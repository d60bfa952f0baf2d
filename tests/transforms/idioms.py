"""NumPy as people write it, for the passes that must understand it.

Each idiom is a line of statements. It reads `a` and `b` (3×4), `m` (4×4), `v` (4), `t` (2×3×4),
the positive `p` (3×4) and the integers `i` (5), and its last statement is the result.
"""

import linecache

import numpy as np
import scipy.special
from hypothesis import strategies as st

NAMES = "a, b, m, v, t, p, i"


def inputs(seed=0, dtype=np.float64):
    random = np.random.default_rng(seed)
    floats = [random.normal(size=shape) for shape in [(3, 4), (3, 4), (4, 4), 4, (2, 3, 4)]]
    floats.append(random.uniform(0.1, 0.9, (3, 4)))
    return (*(array.astype(dtype) for array in floats), random.integers(-3, 3, 5))


def function_of(idiom, names=NAMES):
    *steps, result = idiom.split("; ")
    lines = [f"def idiom({names}):\n", *(f"    {step}\n" for step in [*steps, f"return {result}"])]
    path = f"<idiom {hash(idiom)}>"
    linecache.cache[path] = (0, None, lines, path)
    namespace = {"np": np, "la": np.linalg, "special": scipy.special, "__name__": "idioms"}
    exec(compile("".join(lines), path, "exec"), namespace)
    return namespace["idiom"]


def _lines(text):
    return [line for line in text.splitlines() if line]


_UNARY = """negative positive abs fabs sqrt cbrt square reciprocal exp exp2 expm1 log log2 log10
log1p sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arctanh sinc deg2rad degrees sign
floor ceil trunc rint real imag conj nan_to_num"""
_BINARY = """add subtract multiply divide maximum minimum fmax fmin hypot arctan2 logaddexp
logaddexp2 remainder fmod floor_divide copysign heaviside"""
_REDUCING = """sum mean max amin prod var std ptp median cumsum cumprod nansum nanmean nanmax
average sort add.reduce maximum.reduce logaddexp.reduce roll flip"""

EVERYWHERE = [
    *(f"np.{name}(p)" for name in _UNARY.split()),
    *(f"np.{name}(a, v)" for name in _BINARY.split()),
    *(f"np.{name}(t, 1)" for name in _REDUCING.split()),
    *(f"np.{name}(t)" for name in _REDUCING.split()[:-2]),
    *(f"special.{name}(p)" for name in ("expit", "erf", "erfc", "ndtr", "logit", "log_expit")),
    *_lines("""
np.arccosh(1 + p), p**a, a**2, a**3, 2**a, p**0.5, p**-1, np.float_power(p, b)
special.xlogy(a, p), np.divmod(a, p), np.modf(a)
special.softmax(a, axis=-1) * b, special.log_softmax(a), special.logsumexp(t, 1), np.c_[a, b[:, 0]]
a * i[:4] + [1, 2, 3, 4], a[0, 0] * a[1, 1] / v[0], 1 / v[1] ** 2
a.clip(-0.5, 0.5), np.clip(a, None, b), a.clip(min=0), a.round(1)
np.where(a > 0, a, 0.1 * b), np.where(i > 0, 1.0, v[0]), (a > b) * a
np.select([a > 0, b > 0], [a, b], 3.0), np.choose(i[:4] % 2, [v, a[0]])
t.sum((0, -1), keepdims=True), t.max(axis=(0, 2)), t.mean(-1, keepdims=True), v[0].sum()
a.sum(where=b > 0, initial=2), a.max(1, initial=0.0), a.mean(0, where=p > 0)
t.var(1, ddof=1, keepdims=True), np.average(a, 1, weights=p[0]), np.quantile(t, [0.2, 0.7], 2)
np.maximum.accumulate(a, 1), np.add.accumulate(a), np.subtract.outer(v, a), np.percentile(a, 30)
la.norm(a), la.norm(a, axis=1, keepdims=True), la.norm(v, 1), la.norm(v, np.inf), la.norm(v, 3)
la.norm(m, 1), la.norm(m, "fro"), la.vector_norm(t), la.matrix_norm(t, ord=np.inf)
a @ m, t @ m, a @ v, v @ m, v @ v, t @ v, a.T @ t, a[:, 0] @ t, t @ t.transpose(0, 2, 1)
a.dot(m), np.dot(a, t.swapaxes(1, 2)), np.dot(2, a), np.inner(a, b), np.vdot(a, b), np.outer(a, v)
np.tensordot(t, a), np.tensordot(t, a, (1, 0))
np.tensordot(v, v, 0), np.kron(a, v), np.vecdot(a, b)
np.einsum("ij,kj", a, b), np.einsum("bij,jk,k->bi", t, m, v), np.einsum("ii", m)
np.einsum("...j,...j->...", t, a), np.einsum("ii->i", m), np.einsum("ijk->kj", t)
np.einsum("bij,bkj->bik", t, t[:1]), np.einsum(a, [0, 1], v, [1], [0]), np.einsum("i,j", v, v)
la.multi_dot([a, m, v]), la.matrix_power(m, 3), np.trace(m, 1), np.cross(a[:, :3], b[0, 1:])
np.convolve(np.tile(a.ravel(), 5), np.tile(v, 11)[1:], "valid")
np.convolve(a.ravel(), v), np.convolve(v, a.ravel(), "same"), np.correlate(a.ravel(), v)
np.correlate(v, a.ravel(), "same")
np.correlate(a.ravel(), v, "same"), np.correlate(v, a[:, 0], "full")
np.cov(a), np.cov(a, rowvar=False), np.corrcoef(v, a[0]), np.polyval(v, a), np.polyval([1, 2], a)
np.diff(t, 2), np.diff(a, axis=0, prepend=0)
np.gradient(a, 0.5), np.trapezoid(a, v), np.trapezoid(t, axis=1)
np.interp(a, np.sort(v), b[0]), np.interp(a, [-1, 0, 1], [0, 3, 1]), np.linspace(v[0], v[1], 5)
np.nanstd(t, 1, ddof=1), np.nanvar(a), np.cumulative_sum(a, axis=1), np.vander(v, 3)
la.solve(m, v), la.solve(m, a.T), la.inv(m), la.solve(t[..., 1:], a), la.inv(m[::-1].round() + m)
la.cholesky(m @ m.T + 1), la.cholesky(m + 9 * np.eye(4), upper=True)
np.abs(np.fft.fft(a)), np.fft.ifft(a + 1j * b, 6, 0, "ortho").imag, np.fft.fft(a, 3).real
np.fft.irfft(np.fft.rfft(a) * v[:3]), np.fft.irfft(np.fft.rfft(a, axis=0) ** 2, 3, 0)
np.fft.ifft2(np.fft.fft2(a) * np.fft.fft2(b)).real, np.fft.irfftn(np.fft.rfftn(t) ** 2)
np.fft.fftshift(np.fft.fft(v, 7, norm="forward")).imag, np.fft.irfft(a, 9, norm="ortho")
z = np.exp(1j * a) * b / (v + 2j); np.angle(z), (z.conj() @ m).imag, la.norm(z), z.mean(0).real
z = np.zeros((3, 4), complex); z[1:] = v; z[b > 0] += 1j; z[0] *= z[1]; np.abs(np.vstack([z, v]))
t.reshape(4, -1), t.reshape((4, 6), order="F"), a.ravel("F"), a.T.flatten(), a[None].squeeze()
t.T, t.mT, np.moveaxis(t, 0, -1), t.transpose(1, -1, 0), np.expand_dims(a, (0, 2)), np.atleast_3d(v)
np.concatenate([a, m]), np.concatenate((a, b), -1), np.concatenate([a, v], None), np.append(v, 1)
np.stack([a, b], -1), np.hstack([v, v[0], 2]), np.hstack([a, b]), np.hstack(t), np.sort(a, None)
np.inner(2, a), np.inner(v[0], v), np.outer(v[0], a), np.fft.fft2(t, (2, 5), axes=(0, 2)).real
np.vstack([a, v]), np.column_stack([m, v]), np.dstack([a, b])
np.array([[v[0], 1], [0, v[1] * v[0]]]), np.array([v, v]), np.asarray(a), np.block([[a, b], [b, a]])
np.split(a, 2, 1), np.array_split(v, 3), np.hsplit(a, [1]), np.unstack(t)
np.tile(a, (2, 1, 2)), np.tile(t, 2), a.repeat(2), np.repeat(a, [1, 0, 2], 0), np.resize(v, 9)
np.pad(a, 1), np.pad(a, ((0, 1), (2, 0)), constant_values=5)
np.pad(a, 2, "reflect"), np.pad(v, 1, "edge")
np.tril(m), np.triu(t, 1), np.diag(m), np.diag(v, 1), t.diagonal(0, 1, 2), np.rot90(a), np.fliplr(a)
np.roll(a, (1, -1), (0, 1)), np.delete(a, 1, 0), np.insert(v, 1, a[0, 0]), np.fft.fftshift(a)
np.broadcast_to(v, (2, 4)), np.meshgrid(v, a[:, 0]), np.broadcast_arrays(v, a), np.full((2, 4), v)
np.full_like(a, v[0]), np.zeros_like(a) + v, np.lib.stride_tricks.sliding_window_view(a, (2, 2))
t[1], t[-1, ::-1, 1:3], t[..., None, 0], t[0, 1, 2], t[:, 5:], t[:, 2:0:-1, ::3], a.flat[3], a[()]
a[i], a[:, i], a[i, i], t[:, i, 0], t[0, :, i], t[[0, 1, 1], :, i[:3]], a[i[0]], t[:, i[:, None], i]
a[[0, 0, 2]], a[np.array([True, False, True])], a[v.argmax() % 3, 1:], t[None, ..., i, None]
a.take(i), np.take(a, i * 3, 1, mode="wrap"), np.take_along_axis(a, b.argsort(1), 1)
a[b > 0].sum(), (a[b > 0] ** 2).mean(), a[v[:3] > -9].max(0)
a[1:] += a[:-1]; a *= a; a
a[0] = v; a[:, 1] = 2; a[2, 3] = v[0] ** 2; a[::-1, ::2] -= b[:, 1:3]; a
a[b > 0] = 0; b[a > 0] = v[0]; a, b
a[b > 0] *= 2; p[a < 0] = b[a < 0]; a, p
a[[0, 0, 2]] = b; t[:, i[:1], 0] = 7; m[i[0], 1:] = v[:3]; a, t, m
np.add.at(a, (i, i), v[0]); np.subtract.at(v, i, t.ravel()[:5]); np.add.at(m, i, v); a, v, m
w = a.T[1:]; w *= w; r = t.reshape(6, 4)[2]; r += v; a, t, w
w = t.transpose(1, 2, 0); w[0] = 1; x, y = np.split(a, 2, 1); x *= y; t, a
d = np.einsum("ii->i", m); d *= v; np.fill_diagonal(a, v[:3]); m, a
np.exp(a, out=b); np.dot(b, m, a); np.sum(t, 0, out=p); np.multiply(v, 2, out=m); a, b, p, m
np.divide(a, b.round(), out=p, where=b.round() != 0); p
a **= 2; b @= m; v.sort(); t[0].fill(v[0]); np.clip(m, 0, 1, out=m); a, b, v, t, m
np.copyto(a, v, where=b > 0); np.putmask(p, b < 0, b); np.put(m, [1, 5], v[:2]); a, p, m
t.flat[::5] = 2; t
np.put_along_axis(a, b.argmax(1)[:, None], v[0], 1); np.nan_to_num(b, copy=False); a, b
x = np.empty((2, 4)); x[0] = v; x[1] = x[0] * v; x
x = np.zeros(4); y = x[1:]; x += v; y *= y; x.shape = (2, 2); x, y
"""),
]

DIFFERENTIABLE = _lines("""
la.det(m), la.slogdet(m)[1], la.pinv(a), la.pinv(a.T)
la.lstsq(a.T, v)[0]
w, q = la.eigh(m); w, q**2, la.eigvalsh(m, "U")
u, s, vh = la.svd(a, full_matrices=False); u**2, s, vh**2, la.svd(a.T, False)[0] ** 2
la.norm(a, 2), la.norm(a, "nuc"), la.svd(a, compute_uv=False), la.qr(a.T), la.matrix_power(m, -2)
np.sign(a + 1j * b).real
np.bincount(i + 3, t.ravel()[:5]), a.compress(v > 0, 1), np.repeat(v, i[:4] + 3)
np.place(a, b > 0, v); special.gammaln(p), special.erfinv(p), a
np.partition(a, 1), np.abs(la.eigvals(m)), round(v[0], 1) * a, la.inv(m + 1j * v).imag
a[0, 0] = 0; a.prod(1), a.cumprod(1), v[: i[0] + 4].sum()
""")

WITHOUT_GRADIENTS = _lines("""
i // 2, i % 2, i // -2, i % -2, i / 2, i**2
-i, abs(i), np.sign(i), i @ i, 7 // i, 7 % i, np.fmod(i, 2)
i & 1, i | 2, i ^ 5, ~i, (i + 3) << 2, i >> 1
i.sum(), i.prod(), i.max(), i.mean(), i.cumsum(), np.sqrt(i + 3)
k = a > 0; k & (b < 0), k | (b < 0), k ^ True, ~k, k + k
k = a > 0; k * k, k.sum(0), k.any(1), k.all(), k.max(), k == k[0]
k = a > 0; np.where(k, k, False), k.mean(), k.argmax(1), k[i], k @ k.T, np.logical_and(a, i[:4])
a.argmax(), a.argmin(1), t.argmax(1, keepdims=True), np.count_nonzero(i, 0)
a.argsort(0), np.sort(i)
a.astype(int), a.astype(bool)
(p * 200).astype(np.uint8) + 100, i.astype(np.int8) * 100, i.astype(np.int16).max()
a.astype(np.float16) * 3, i.astype(np.int32) + 1.5, i.astype(np.uint8) > -1, a + np.float64(1)
x = np.log(a); np.isnan(x), np.isfinite(x), x.max(1), x.min()
x = np.log(a); np.maximum(x, 0), np.nanmax(x), x.argmax(1), np.sort(x)
np.isclose(a, b), np.signbit(a), np.searchsorted(np.sort(v), a)
np.eye(6)[i], np.isin(i, [1, 2]), la.det(m)
np.bincount(i + 3, minlength=6), np.digitize(a, [-1, 0, 1])
np.histogram(t, 4), np.histogram(a, 3, (-1, 1)), np.histogram(i, [-3, 0, 2]), np.histogram(i, 2)
np.unravel_index(t.argmax(), t.shape), np.unwrap(t * 4), np.unwrap(a, axis=0, period=1)
a[b > 0].std(), t[:, v[:3] > -0.5].var((0, 1)), a[b > 0].var(keepdims=True)
k = np.where(b > 0); a[k] = 0; p[k] *= b[k]; a, p, k
k = np.flatnonzero(v > 0); m[:, k] = 1; m, t[..., k].sum(2), a[(b[:, 0] > 0).nonzero()].sum(0)
""")


@st.composite
def programs_with_writes(draw):
    """Views of views of `a` and `b`, both 4×4, read and written in any order."""
    arrays = {"a": np.zeros((4, 4)), "b": np.zeros((4, 4))}
    views = [
        *("{}[1:]", "{}[::-1]", "{}[::2]", "{}[0]", "{}[..., 1:3]", "{}[None]", "{}.T"),
        *("{}.reshape(-1)", "{}.ravel('F')", "np.flip({})", "np.asarray({})", "{}.copy()"),
        *("np.moveaxis({}, 0, -1)", "np.array_split({}, 2)[0]", "np.sin({})", "{}[[0, 0]]"),
    ]
    writes = [
        *("{0} += {1}", "{0} *= {1}", "{0}[...] = {1}", "{0}[0] = np.mean({1})", "{0}[-1:] -= 1"),
        *("np.cos({1}, out={0})", "np.add({0}, {1}, out={0}, where={1} > 0.1)", "{0}.fill(0.5)"),
        *("{0}[{1} > 0.1] = 0.25", "{0}[[0, -1]] += np.sum({1})", "np.copyto({0}, {1})"),
        *("np.add.at({0}, [0, 0], np.mean({1}))", "{0}.flat[0] = np.sum({1})"),
    ]
    steps = []
    for _ in range(draw(st.integers(2, 10))):
        name = draw(st.sampled_from(list(arrays)))
        if draw(st.booleans()):
            text = draw(st.sampled_from(views)).format(name)
            made = eval(text, {"np": np}, arrays)
            if made.ndim and made.size:
                steps.append(f"x{len(arrays)} = {text}")
                arrays[f"x{len(arrays)}"] = made
        else:
            fitting = [key for key, item in arrays.items() if item.shape == arrays[name].shape]
            other = draw(st.sampled_from(fitting))
            steps.append(draw(st.sampled_from(writes)).format(name, f"({other} * 0.5)"))
    return "; ".join([*steps, ", ".join(arrays)])
