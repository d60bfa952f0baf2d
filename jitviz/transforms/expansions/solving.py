"""Expansions of small linear systems into one step of elimination for each column."""

import numpy as np

from jitviz.ir import Array
from jitviz.transforms.expansions.symbolic import array_of, as_float, expands

LARGEST_SYSTEM = 128


def _as_system(a: Array) -> Array:
    a = as_float(a)
    if a.shape[-1] > LARGEST_SYSTEM:
        raise NotImplementedError
    return a


def _pivoted(system: Array, at: int) -> tuple[Array, Array, Array]:
    """Row `at` takes the place of the best pivot's row. Also gives that row, and its position."""
    rows = np.arange(system.shape[-2])[:, None]
    best = np.argmax(np.where(rows >= at, np.abs(system[..., :1]), -1), -2, keepdims=True)
    pivot_row = np.take_along_axis(system, best, -2)
    return np.where(rows == best, system[..., at : at + 1, :], system), pivot_row, best


def determinant(a: Array) -> Array:
    system = _as_system(a)
    product = np.ones((*system.shape[:-2], 1, 1))
    while system.shape[-1]:
        system, pivot_row, best = _pivoted(system, 0)
        pivot = pivot_row[..., :1]
        product = product * np.where(best == 0, pivot, -pivot)
        factors = system[..., 1:, :1] / np.where(pivot == 0, 1, pivot)
        system = system[..., 1:, 1:] - factors * pivot_row[..., 1:]
    return product


@expands("linalg.solve")
def _solve(a: Array, b: Array) -> Array:
    """Gauss-Jordan, with partial pivoting."""
    a, b = _as_system(a), array_of(b)
    b = b[:, None] if b.ndim == 1 else b
    batch, rows = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), np.arange(a.shape[-1])[:, None]
    system = np.concatenate([np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b)], -1)
    for at in range(len(rows)):
        system, pivot_row, _ = _pivoted(system, at)
        scaled = pivot_row[..., 1:] / pivot_row[..., :1]
        system = np.where(rows == at, scaled, system[..., 1:] - system[..., :1] * scaled)
    return system


expands("linalg.inv")(lambda a: _solve(a, np.eye(a.shape[-1], dtype=_as_system(a).dtype)))


@expands("linalg.cholesky")
def _cholesky(a: Array, *, upper: bool = False) -> Array:
    a = _as_system(np.matrix_transpose(a) if upper else a)
    rows, columns = np.arange(a.shape[-1])[:, None], []
    for at in range(len(rows)):
        column = np.where(rows >= at, a[..., :1] / np.sqrt(np.real(a[..., at : at + 1, :1])), 0)
        a = a[..., 1:] - column * np.conjugate(np.matrix_transpose(column[..., at + 1 :, :]))
        columns.append(column)
    lower = np.concatenate(columns, -1)
    return np.matrix_transpose(lower) if upper else lower
