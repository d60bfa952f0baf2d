"""Expansions of products and contractions into `matmul`, and of FFTs into those along one axis."""

import string
from functools import partial, reduce
from itertools import chain, combinations
from math import isqrt, prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jitviz.ir import Array
from jitviz.transforms.expansions.symbolic import along, array_of, axes_of, conjugate, expands

Labels = list[str | int]
# An array, and a label for each of its axes.
Term = tuple[Array, Labels]

_MOST_TAPS_AT_ONCE = 32


def _arranged(term: Term, *groups: Labels) -> Array:
    """The array with one axis for each group of labels."""
    array, labels = term
    order = [labels.index(label) for group in groups for label in group]
    shape = tuple(prod(array.shape[labels.index(label)] for label in group) for group in groups)
    return (array if order == sorted(order) else np.transpose(array, order)).reshape(shape)


def _reduced(term: Term, needed: Labels) -> Term:
    """Take the diagonal of a repeated label, and sum over one that nothing needs."""
    array, labels = term
    for label in dict.fromkeys(labels):
        while labels.count(label) > 1:
            first = labels.index(label)
            second = labels.index(label, first + 1)
            array = np.diagonal(array, 0, first, second)
            labels = [*(x for at, x in enumerate(labels) if at not in (first, second)), label]
    if axes := tuple(at for at, label in enumerate(labels) if label not in needed):
        array = np.sum(array, axes, dtype=array.dtype)
    return array, [label for label in labels if label in needed]


def _contract(left: Term, right: Term, needed: Labels) -> Term:
    left = _reduced(left, [*needed, *right[1]])
    right = _reduced(right, [*needed, *left[1]])
    lengths = dict(zip([*left[1], *right[1]], [*left[0].shape, *right[0].shape], strict=True))
    batch = [label for label in left[1] if label in right[1] and label in needed]
    summed = [label for label in left[1] if label in right[1] and label not in needed]
    rows = [label for label in left[1] if label not in right[1]]
    columns = [label for label in right[1] if label not in left[1]]
    outer = [[label] for label in batch]
    factors = _arranged(left, *outer, rows, summed), _arranged(right, *outer, summed, columns)
    product = np.matmul(*factors) if summed else np.multiply(*factors)
    labels = [*batch, *rows, *columns]
    return product.reshape(tuple(lengths[label] for label in labels)), labels


def _labels(text: str, ndim: int) -> Labels:
    """Letters, and for the axes that an ellipsis stands for, numbers counted from its end."""
    before, _, after = text.partition("...")
    return [*before, *range(len(before) + len(after) - ndim, 0), *after]


def _as_equation(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    def spelt(labels: Any) -> str:
        letters = string.ascii_uppercase + string.ascii_lowercase
        return "".join("..." if label is ... else letters[label] for label in labels)

    output = f"->{spelt(operands[-1])}" if len(operands) % 2 else ""
    return ",".join(map(spelt, operands[1::2])) + output, *operands[: len(operands) - 1 : 2]


@expands("einsum")
def _einsum(*operands: Any, optimize: object = False, out: None = None) -> Array:
    equation, *arrays = operands if isinstance(operands[0], str) else _as_equation(operands)
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    arrays = [array_of(array) for array in arrays]
    dtype = np.result_type(*(array.dtype for array in arrays))
    terms = [
        (array.astype(dtype), _labels(text, array.ndim))
        for array, text in zip(arrays, inputs.split(","), strict=True)
    ]
    lengths: dict[str | int, int] = {}
    for array, labels in terms:
        for label, length in zip(labels, array.shape, strict=True):
            lengths[label] = length if length != 1 else lengths.get(label, 1)
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    unnamed = sum(isinstance(label, int) for label in lengths) * ("..." in output)
    wanted = _labels(output, len(output.replace("...", "")) + unnamed)
    for at, (array, labels) in enumerate(terms):  # drop the axes that only broadcast
        kept = [label for label, n in zip(labels, array.shape, strict=True) if n == lengths[label]]
        terms[at] = array.reshape(tuple(lengths[label] for label in kept)), kept

    def kept_by(pair: tuple[int, int]) -> Labels:
        others = (labels for at, (_, labels) in enumerate(terms) if at not in pair)
        return [*wanted, *chain.from_iterable(others)]

    def size_of(pair: tuple[int, int]) -> int:
        labels = {*terms[pair[0]][1], *terms[pair[1]][1]}
        return prod(lengths[label] for label in labels.intersection(kept_by(pair)))

    while len(terms) > 1:  # the smallest product first, since NumPy makes none of them
        first, second = pair = min(combinations(range(len(terms)), 2), key=size_of)
        terms[first] = _contract(terms[first], terms[second], kept_by(pair))
        del terms[second]
    return _arranged(_reduced(terms[0], wanted), *([label] for label in wanted))


@expands("tensordot", "linalg.tensordot")
def _tensordot(a: Array, b: Array, axes: Any = 2) -> Array:
    a, b = array_of(a), array_of(b)
    if isinstance(axes, int | np.integer):
        axes = list(range(-axes, 0)), list(range(axes))
    shared = dict(zip(axes_of(axes[1], b.ndim), axes_of(axes[0], a.ndim), strict=True))
    left: Labels = list(range(a.ndim))
    right: Labels = [shared.get(at, a.ndim + at) for at in range(b.ndim)]
    needed = [label for label in (*left, *right) if label not in shared.values()]
    return _contract((a, left), (b, right), needed)[0]


@expands("dot")
def _dot(a: Array, b: Array, out: None = None) -> Array:
    a, b = array_of(a), array_of(b)
    if not a.ndim or not b.ndim:
        return a * b
    return np.matmul(a, b) if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


@expands("vecdot", "linalg.vecdot")
def _vecdot(x1: Array, x2: Array, axis: int = -1) -> Array:
    return np.sum(conjugate(np.moveaxis(x1, axis, -1)) * np.moveaxis(x2, axis, -1), -1)


expands("inner")(lambda a, b: _tensordot(a, b, (-1, -1) if np.ndim(a) and np.ndim(b) else 0))
expands("outer", "linalg.outer")(lambda a, b, out=None: _tensordot(a, b, 0))
expands("linalg.matmul")(np.matmul)
expands("linalg.multi_dot")(lambda arrays, out=None: reduce(np.matmul, arrays))
expands("vdot")(lambda a, b: np.matmul(conjugate(np.ravel(array_of(a))), np.ravel(array_of(b))))
expands("matvec")(lambda a, b: np.matmul(a, b[..., None]))
expands("vecmat")(lambda a, b: np.matmul(conjugate(a)[..., None, :], b))


@expands("kron")
def _kron(a: Array, b: Array) -> Array:
    a, b = array_of(a), array_of(b)
    left = a.reshape(tuple(n for length in a.shape for n in (length, 1)))
    return left * b.reshape(tuple(n for length in b.shape for n in (1, length)))


@expands("linalg.matrix_power")
def _matrix_power(a: Array, n: int) -> Array:
    if n == 0:
        return np.broadcast_to(np.eye(a.shape[-1]), a.shape)
    square, factors = np.linalg.inv(a) if n < 0 else a, []
    for place, bit in enumerate(reversed(f"{abs(n):b}")):
        square = np.matmul(square, square) if place else square
        factors += [square] * int(bit)
    return reduce(np.matmul, factors)


@expands("cross", "linalg.cross")
def _cross(a: Array, b: Array, *, axis: int | None = None) -> Array:
    a, b, axis = array_of(a), array_of(b), -1 if axis is None else axis
    if a.shape[axis] != 3 or b.shape[axis] != 3 or (axis != -1 and a.ndim != b.ndim):
        raise NotImplementedError
    ahead, behind = np.array([1, 2, 0]), np.array([2, 0, 1])
    forward = along(a, axis, ahead) * along(b, axis, behind)
    return forward - along(a, axis, behind) * along(b, axis, ahead)


@expands("convolve")
def _convolve(a: Array, v: Array, mode: str = "full") -> Array:
    kernel, signal = sorted((array_of(v), array_of(a)), key=len)
    reach = len(kernel) - 1
    widths = {"full": (reach, reach), "same": (reach - reach // 2, reach // 2), "valid": (0, 0)}
    padded, taps = np.pad(signal, widths[mode]), kernel[::-1]
    if mode == "valid" or taps.dtype.kind != "f" or signal.dtype.kind not in "fiu":
        return _slide(padded, taps)
    # NaN or infinity times the padding would be NaN, where NumPy has no term at all.
    is_broken = ~np.isfinite(taps)
    signs = np.where(np.isinf(taps), np.sign(taps), 0)
    total = _slide(padded, np.where(is_broken, signs, taps))
    starts = widths[mode][0] - np.arange(len(total))
    running = np.cumsum(np.pad(is_broken.astype(np.int64), (1, 0)))
    met = running[(starts + len(signal)).clip(0, len(taps))] - running[starts.clip(0)]
    balance = _slide(np.sign(padded), signs)  # as large as `met` if all give the same infinity
    broken = np.where(np.abs(balance) == met, np.sign(balance) * np.inf, np.nan)
    return total + np.where(met > 0, broken, 0)


def _slide(signal: Array, taps: Array) -> Array:
    """Each window times `taps`. Many taps go in blocks, so that the windows stay narrow."""
    if len(taps) <= _MOST_TAPS_AT_ONCE:
        return np.matmul(sliding_window_view(signal, len(taps)), taps)
    width, count = isqrt(len(taps)), len(signal) - len(taps) + 1
    blocks = np.arange(len(taps) // width)
    done = len(blocks) * width
    parts = sliding_window_view(signal, width) @ np.transpose(taps[:done].reshape((-1, width)))
    total = np.sum(parts[np.arange(count)[:, None] + blocks * width, blocks], 1)
    return total if done == len(taps) else total + _slide(signal[done:], taps[done:])


@expands("correlate")
def _correlate(a: Array, v: Array, mode: str = "valid") -> Array:
    a, v = array_of(a), conjugate(array_of(v))
    return _convolve(a, v[::-1], mode) if len(a) >= len(v) else _convolve(v, a[::-1], mode)[::-1]


@expands("cov")
def _cov(
    m: Array, y: Array = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None
) -> Array:
    parts = [np.atleast_2d(part) for part in (m, y) if part is not None]
    rows = [part if rowvar or part.shape[0] == 1 else np.transpose(part) for part in parts]
    data = np.concatenate(rows).astype(np.result_type(*(row.dtype for row in rows), np.float64))
    data = data - np.mean(data, 1, keepdims=True)
    count = data.shape[1] - (int(not bias) if ddof is None else ddof)
    return np.matmul(data, conjugate(np.transpose(data))) / count


@expands("corrcoef")
def _corrcoef(x: Array, y: Array = None, rowvar: bool = True) -> Array:
    covariance = _cov(x, y, rowvar)
    spread = np.sqrt(np.diagonal(covariance))
    result = covariance / spread[:, None] / spread
    return result if result.dtype.kind == "c" else np.clip(result, -1, 1)


def _fftn(name: str, a: Array, s: Any = None, axes: Any = None, norm: str | None = None) -> Array:
    inverse, real = name.startswith("i"), "r" in name
    if axes is None and s is not None:
        axes = range(-len(s), 0)
    axes = axes_of(axes, a.ndim)
    lengths = [None if n == -1 else n for n in s] if s is not None else [None] * len(axes)
    *others, last = zip(lengths, axes, strict=True)
    steps = [("ifft" if inverse else "fft", pair) for pair in others]
    steps.insert(len(steps) if real and inverse else 0, (name, last))
    for transform, (length, axis) in steps:
        a = getattr(np.fft, transform)(a, length, axis, norm)
    return a


def _fft2(name: str, a: Array, s: Any = None, axes: Any = (-2, -1), norm: Any = None) -> Array:
    return _fftn(name, a, s, axes, norm)


for _name in ("fft", "ifft", "rfft", "irfft"):
    expands(f"fft.{_name}2")(partial(_fft2, _name))
    expands(f"fft.{_name}n")(partial(_fftn, _name))
