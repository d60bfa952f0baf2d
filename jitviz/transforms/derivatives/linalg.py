"""Rules for linear algebra and Fourier transforms."""

from functools import partial
from typing import Any, Literal

import numpy as np

from jitviz.ir import Array
from jitviz.transforms.derivatives.table import Shares, rule, unary_rule, unlisted
from jitviz.transforms.expansions.symbolic import along, conjugate, is_complex

# The `norm` of the inverse transform that is a transform's adjoint.
_OPPOSITE: dict[Any, Any] = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def adjoint(matrix: Array) -> Array:
    return conjugate(np.swapaxes(matrix, -1, -2))


@rule("matmul")
def _matmul(g: Array, y: Array, a: Array, b: Array, dtype: object = None) -> Shares:
    left, right = unlisted(a), unlisted(b)
    is_row, is_column = left.ndim == 1, right.ndim == 1
    if is_column:
        right, g = right[:, None], np.expand_dims(g, -1)
    if is_row:
        left, g = left[None], np.expand_dims(g, -2)

    def by_right() -> Array:
        rows, cotangent = left, g
        if right.ndim == 2 and left.ndim > 2:  # one product, and no sum over the batch
            rows, cotangent = left.reshape(-1, left.shape[-1]), g.reshape(-1, g.shape[-1])
        share = adjoint(rows) @ cotangent
        return share[..., 0] if is_column else share

    yield a, lambda: g @ adjoint(right)
    yield b, by_right


@rule("linalg.solve")
def _solve(g: Array, y: Array, a: Array, b: Array) -> Shares:
    is_vector = np.ndim(b) == 1
    if is_vector:
        g, y = g[..., None], y[..., None]
    by_b = np.linalg.solve(adjoint(unlisted(a)), g)
    yield a, lambda: -by_b @ adjoint(y)
    yield b, lambda: by_b[..., 0] if is_vector else by_b


def _by_pseudoinverse(g: Array, inverse: Array, a: Array) -> Array:
    transposed, g_adjoint = adjoint(inverse), adjoint(g)
    beside_range = (g_adjoint - a @ (inverse @ g_adjoint)) @ inverse @ transposed
    beside_rows = transposed @ inverse @ (g_adjoint - g_adjoint @ inverse @ a)
    return beside_range + beside_rows - transposed @ g @ transposed


@rule("linalg.lstsq")
def _lstsq(g: list[Array], y: list[Array], a: Array, b: Array, rcond: Array = None) -> Shares:
    if any(item is not None for item in g[1:]):
        raise NotImplementedError("only its solution can be differentiated")
    inverse = np.linalg.pinv(a)
    columns = np.reshape(g[0], (a.shape[1], -1)), np.reshape(b, (a.shape[0], -1))
    yield a, lambda: _by_pseudoinverse(columns[0] @ adjoint(columns[1]), inverse, a)
    yield b, lambda: adjoint(inverse) @ g[0]


def _scaled_inverse(factor: Array, a: Array) -> Array:
    return np.expand_dims(factor, (-2, -1)) * adjoint(np.linalg.inv(a))


@unary_rule("linalg.slogdet")
def _slogdet(g: list[Array], y: list[Array], a: Array) -> Array:
    _require_real(a)
    return np.zeros_like(a) if g[1] is None else _scaled_inverse(g[1], a)


def _require_real(a: Array) -> None:
    if is_complex(a):
        raise NotImplementedError("its rule is for real matrices")


def _onto_triangle(share: Array, upper: bool) -> Array:
    """These ops read one triangle, and take the other to mirror it."""
    triangle = np.triu if upper else np.tril
    return triangle(share + adjoint(share)) - share * np.eye(share.shape[-1], dtype=bool)


@unary_rule("linalg.cholesky")
def _cholesky(g: Array, y: Array, a: Array, *, upper: bool = False) -> Array:
    _require_real(a)
    if upper:
        g, y = adjoint(g), adjoint(y)
    size = a.shape[-1]
    inner = (adjoint(y) @ g) * (np.tri(size) - np.eye(size) / 2)
    inverse = np.linalg.inv(y)
    return _onto_triangle(adjoint(inverse) @ inner @ inverse, upper)


def _inverse_gaps(values: Array) -> Array:
    diagonal = np.eye(values.shape[-1], dtype=bool)
    return 1 / np.where(diagonal, np.inf, values[..., None, :] - values[..., :, None])


def _as_diagonal(values: Array) -> Array:
    return values[..., None] * np.eye(values.shape[-1], dtype=bool)


@unary_rule("linalg.eigh")
def _eigh(g: Array, y: Array, a: Array, UPLO: str = "L") -> Array:
    values, vectors = y
    inner = 0 if g[0] is None else _as_diagonal(g[0])
    if g[1] is not None:
        _require_real(a)
        inner = inner + _inverse_gaps(values) * (adjoint(vectors) @ g[1])
    return _onto_triangle(vectors @ inner @ adjoint(vectors), UPLO.upper() == "U")


unary_rule("linalg.inv")(lambda g, y, a: -adjoint(y) @ g @ adjoint(y))
unary_rule("linalg.pinv")(lambda g, y, a, rcond=None, *, rtol=None: _by_pseudoinverse(g, y, a))
unary_rule("linalg.det")(lambda g, y, a: _scaled_inverse(g * conjugate(y), a))


@unary_rule("linalg.eigvalsh")
def _eigvalsh(g: Array, y: Array, a: Array, UPLO: Literal["L", "U"] = "L") -> Array:
    return _eigh([g, None], np.linalg.eigh(a, UPLO), a, UPLO)


@unary_rule("linalg.eigvals")
def _eigvals(g: Array, y: Array, a: Array) -> Array:
    values, vectors = np.linalg.eig(a)
    # `eig` need not list them in the same order.
    order = np.argmin(np.abs(values[..., :, None] - y[..., None, :]), -1)
    scaled = np.take_along_axis(g, order, -1)[..., None] * adjoint(vectors)
    return np.linalg.solve(adjoint(vectors), scaled)


@unary_rule("linalg.svdvals")
def _svdvals(g: Array, y: Array, a: Array) -> Array:
    u, _, vh = np.linalg.svd(a, full_matrices=False)
    return (u * g[..., None, :]) @ vh


@unary_rule("linalg.svd")
def _svd(
    g: Array, y: Array, a: Array, full_matrices: bool = True, compute_uv: bool = True
) -> Array:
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
    return share


@unary_rule("linalg.qr")
def _qr(g: list[Array], y: list[Array], a: Array, mode: str = "reduced") -> Array:
    _require_real(a)
    if mode != "reduced" or a.shape[-2] < a.shape[-1]:
        raise NotImplementedError("its rule is for the reduced form of a matrix that is not wide")
    q, r = y
    by_q, by_r = (np.zeros_like(b) if a is None else a for a, b in zip(g, y, strict=True))
    inner = r @ adjoint(by_r) - adjoint(by_q) @ q
    mirrored = np.tril(inner) + adjoint(np.tril(inner, -1))
    return adjoint(np.linalg.solve(r, adjoint(by_q + q @ mirrored)))


def _resized(array: Array, axis: int, length: int) -> Array:
    """A transform cuts its input to a length, or pads it with zeros."""
    missing = length - array.shape[axis]
    if missing <= 0:
        return along(array, axis, slice(length)) if missing else array
    return np.pad(array, [(0, missing * (at == axis % array.ndim)) for at in range(array.ndim)])


def _fourier(
    undo: Any, g: Array, y: Array, a: Array, n: int | None = None, axis: int = -1, norm: Any = None
) -> Array:
    transformed = undo(g, n or a.shape[axis], axis, _OPPOSITE[norm or "backward"])
    return _resized(transformed, axis, a.shape[axis])


unary_rule("fft.fft", "fft.rfft", linear=True)(partial(_fourier, np.fft.ifft))
unary_rule("fft.ifft", linear=True)(partial(_fourier, np.fft.fft))


@unary_rule("fft.irfft", linear=True)
def _irfft(
    g: Array, y: Array, a: Array, n: int | None = None, axis: int = -1, norm: str | None = None
) -> Array:
    # Each frequency stands for its mirror image too, unless it is its own.
    length = g.shape[axis]
    counts = np.where(2 * np.arange(length // 2 + 1) % length == 0, 1, 2).astype(g.dtype)
    counts = counts.reshape((-1,) + (1,) * (g.ndim - 1 - axis % g.ndim))
    spectrum = np.fft.rfft(g, length, axis, _OPPOSITE[norm or "backward"])
    return _resized(spectrum * counts, axis, a.shape[axis])
