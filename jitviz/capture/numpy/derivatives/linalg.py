"""Rules for linear algebra and Fourier transforms."""

from functools import partial
from typing import Any

import numpy as np

from jitviz.capture.numpy.derivatives.table import Shares, adjoint, conjugate, is_complex, rule
from jitviz.runtime.pure.symbolic import along

_OPPOSITE_NORM: dict[Any, Any] = {
    None: "forward",
    "backward": "forward",
    "ortho": "ortho",
    "forward": "backward",
}


def _array(item: Any) -> Any:
    return np.array(item) if isinstance(item, list | tuple) else item


@rule("matmul")
def _matmul(g: Any, y: Any, a: Any, b: Any, dtype: Any = None) -> Shares:
    left, right = _array(a), _array(b)
    is_row, is_column = left.ndim == 1, right.ndim == 1
    if is_column:
        right, g = right[:, None], np.expand_dims(g, -1)
    if is_row:
        left, g = left[None], np.expand_dims(g, -2)

    def by_right() -> Any:
        rows, cotangent = left, g
        if right.ndim == 2 and left.ndim > 2:  # one product, and no sum over the batch
            rows, cotangent = left.reshape(-1, left.shape[-1]), g.reshape(-1, g.shape[-1])
        share = adjoint(rows) @ cotangent
        return share[..., 0] if is_column else share

    yield a, lambda: g @ adjoint(right)
    yield b, by_right


@rule("linalg.solve")
def _solve(g: Any, y: Any, a: Any, b: Any) -> Shares:
    is_vector = np.ndim(b) == 1
    if is_vector:
        g, y = g[..., None], y[..., None]
    by_b = np.linalg.solve(adjoint(_array(a)), g)
    yield a, lambda: -by_b @ adjoint(y)
    yield b, lambda: by_b[..., 0] if is_vector else by_b


@rule("linalg.inv")
def _inv(g: Any, y: Any, a: Any) -> Shares:
    yield a, lambda: -adjoint(y) @ g @ adjoint(y)


def _by_pseudoinverse(g: Any, inverse: Any, a: Any) -> Any:
    transposed, g_adjoint = adjoint(inverse), adjoint(g)
    beside_range = (g_adjoint - a @ (inverse @ g_adjoint)) @ inverse @ transposed
    beside_rows = transposed @ inverse @ (g_adjoint - g_adjoint @ inverse @ a)
    return beside_range + beside_rows - transposed @ g @ transposed


@rule("linalg.pinv")
def _pinv(g: Any, y: Any, a: Any, rcond: Any = None, *, rtol: Any = None) -> Shares:
    yield a, lambda: _by_pseudoinverse(g, y, a)


@rule("linalg.lstsq")
def _lstsq(g: Any, y: Any, a: Any, b: Any, rcond: Any = None) -> Shares:
    if any(item is not None for item in g[1:]):
        raise NotImplementedError("only its solution can be differentiated")
    inverse = np.linalg.pinv(a)
    columns = np.reshape(g[0], (a.shape[1], -1)), np.reshape(b, (a.shape[0], -1))
    yield a, lambda: _by_pseudoinverse(columns[0] @ adjoint(columns[1]), inverse, a)
    yield b, lambda: adjoint(inverse) @ g[0]


def _scaled_inverse(factor: Any, a: Any) -> Any:
    return np.expand_dims(factor, (-2, -1)) * adjoint(np.linalg.inv(a))


@rule("linalg.det")
def _det(g: Any, y: Any, a: Any) -> Shares:
    yield a, lambda: _scaled_inverse(g * conjugate(y), a)


@rule("linalg.slogdet")
def _slogdet(g: Any, y: Any, a: Any) -> Shares:
    _require_real(a)
    yield a, lambda: np.zeros_like(a) if g[1] is None else _scaled_inverse(g[1], a)


def _require_real(a: Any) -> None:
    if is_complex(a):
        raise NotImplementedError("its rule is for real matrices")


def _onto_triangle(share: Any, upper: bool) -> Any:
    """These ops read one triangle, and take the other to mirror it."""
    triangle = np.triu if upper else np.tril
    return triangle(share + adjoint(share)) - share * np.eye(share.shape[-1], dtype=bool)


@rule("linalg.cholesky")
def _cholesky(g: Any, y: Any, a: Any, *, upper: bool = False) -> Shares:
    _require_real(a)
    if upper:
        g, y = adjoint(g), adjoint(y)
    size = a.shape[-1]
    inner = (adjoint(y) @ g) * (np.tri(size) - np.eye(size) / 2)
    inverse = np.linalg.inv(y)
    yield a, lambda: _onto_triangle(adjoint(inverse) @ inner @ inverse, upper)


def _inverse_gaps(values: Any) -> Any:
    diagonal = np.eye(values.shape[-1], dtype=bool)
    return 1 / np.where(diagonal, np.inf, values[..., None, :] - values[..., :, None])


def _as_diagonal(values: Any) -> Any:
    return values[..., None] * np.eye(values.shape[-1], dtype=bool)


@rule("linalg.eigh")
def _eigh(g: Any, y: Any, a: Any, UPLO: str = "L") -> Shares:
    values, vectors = y
    inner = 0 if g[0] is None else _as_diagonal(g[0])
    if g[1] is not None:
        _require_real(a)
        inner = inner + _inverse_gaps(values) * (adjoint(vectors) @ g[1])
    yield a, lambda: _onto_triangle(vectors @ inner @ adjoint(vectors), UPLO.upper() == "U")


@rule("linalg.eigvalsh")
def _eigvalsh(g: Any, y: Any, a: Any, UPLO: str = "L") -> Shares:
    return _eigh([g, None], np.linalg.eigh(a, UPLO), a, UPLO)  # type: ignore[call-overload]


@rule("linalg.eigvals")
def _eigvals(g: Any, y: Any, a: Any) -> Shares:
    values, vectors = np.linalg.eig(a)
    # `eig` need not list them in the same order.
    order = np.argmin(np.abs(values[..., :, None] - y[..., None, :]), -1)
    scaled = np.take_along_axis(g, order, -1)[..., None] * adjoint(vectors)
    yield a, lambda: np.linalg.solve(adjoint(vectors), scaled)


@rule("linalg.svdvals")
def _svdvals(g: Any, y: Any, a: Any) -> Shares:
    u, _, vh = np.linalg.svd(a, full_matrices=False)
    yield a, lambda: (u * g[..., None, :]) @ vh


@rule("linalg.svd")
def _svd(g: Any, y: Any, a: Any, full_matrices: bool = True, compute_uv: bool = True) -> Shares:
    if not compute_uv or (g[0] is None and g[2] is None):
        return _svdvals(g[1] if compute_uv else g, None, a)
    _require_real(a)
    if full_matrices and a.shape[-1] != a.shape[-2]:
        raise NotImplementedError("its vectors are determined only with full_matrices=False")
    u, s, vh = y
    by_u, by_s, by_vh = (np.zeros_like(b) if a is None else a for a, b in zip(g, y, strict=True))
    left, right = adjoint(u) @ by_u, vh @ adjoint(by_vh)
    rows, columns = s[..., :, None], s[..., None, :]
    turning = (left - adjoint(left)) * columns + rows * (right - adjoint(right))
    share = u @ (_inverse_gaps(s * s) * turning + _as_diagonal(by_s)) @ vh
    if a.shape[-2] > a.shape[-1]:
        share = share + ((by_u - u @ left) / columns) @ vh
    elif a.shape[-2] < a.shape[-1]:
        share = share + u @ ((by_vh - adjoint(right) @ vh) / rows)
    return [(a, lambda: share)]


@rule("linalg.qr")
def _qr(g: Any, y: Any, a: Any, mode: str = "reduced") -> Shares:
    _require_real(a)
    if mode != "reduced" or a.shape[-2] < a.shape[-1]:
        raise NotImplementedError("its rule is for the reduced form of a matrix that is not wide")
    q, r = y
    by_q, by_r = (np.zeros_like(b) if a is None else a for a, b in zip(g, y, strict=True))
    inner = r @ adjoint(by_r) - adjoint(by_q) @ q
    mirrored = np.tril(inner) + adjoint(np.tril(inner, -1))
    yield a, lambda: adjoint(np.linalg.solve(r, adjoint(by_q + q @ mirrored)))


def _resized(array: Any, axis: int, length: int) -> Any:
    """A transform cuts its input to a length, or pads it with zeros."""
    missing = length - array.shape[axis]
    if missing <= 0:
        return along(array, axis, slice(length)) if missing else array
    return np.pad(array, [(0, missing * (at == axis % array.ndim)) for at in range(array.ndim)])


def _fourier(
    inverse: Any, g: Any, y: Any, a: Any, n: Any = None, axis: int = -1, norm: Any = None
) -> Shares:
    transformed = partial(inverse, g, n or a.shape[axis], axis, _OPPOSITE_NORM[norm])
    yield a, lambda: _resized(transformed(), axis, a.shape[axis])


rule("fft.fft", "fft.rfft", linear=True)(partial(_fourier, np.fft.ifft))
rule("fft.ifft", linear=True)(partial(_fourier, np.fft.fft))


@rule("fft.irfft", linear=True)
def _irfft(g: Any, y: Any, a: Any, n: Any = None, axis: int = -1, norm: Any = None) -> Shares:
    # Each frequency stands for its mirror image too, unless it is its own.
    length = g.shape[axis]
    counts = np.where(2 * np.arange(length // 2 + 1) % length == 0, 1, 2).astype(g.dtype)
    counts = counts.reshape((-1,) + (1,) * (g.ndim - 1 - axis % g.ndim))
    spectrum = np.fft.rfft(g, length, axis, _OPPOSITE_NORM[norm])
    yield a, lambda: _resized(spectrum * counts, axis, a.shape[axis])
