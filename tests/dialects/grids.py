"""A tiny library of float matrices. It knows nothing of NumPy or jitviz."""

import math
import operator
from functools import partial, wraps

# Each is called as `hook(name, function, *args)` in place of an op, the last one first.
hooks = []
OPS = {}


def op(function):
    @wraps(function)
    def run(*args):
        call = function
        for hook in hooks:
            call = partial(hook, function.__name__, call)
        return call(*args)

    OPS[function.__name__] = run
    return run


class Grid:
    def __init__(self, rows):
        self.rows = tuple(tuple(map(float, row)) for row in rows)
        self.shape = (len(self.rows), len(self.rows[0]))

    def __add__(self, other):
        return add(self, other)

    def __mul__(self, other):
        return mul(self, other)

    def __matmul__(self, other):
        return matmul(self, other)

    def __float__(self):
        return item(self)


def _each(function, grid, other=None):
    if not isinstance(other, Grid):
        return Grid([function(x, other) for x in row] for row in grid.rows)
    if grid.shape != other.shape:
        raise ValueError(f"the shapes {grid.shape} and {other.shape} differ")
    return Grid(map(function, *rows) for rows in zip(grid.rows, other.rows, strict=True))


@op
def add(grid, other):
    return _each(operator.add, grid, other)


@op
def mul(grid, other):
    return _each(operator.mul, grid, other)


@op
def root(grid):
    return _each(lambda x, _: math.sqrt(x) if x >= 0 else math.nan, grid)


@op
def squash(grid):
    return _each(lambda x, _: math.tanh(x), grid)


@op
def matmul(left, right):
    columns = list(zip(*right.rows, strict=True))
    return Grid([sum(map(operator.mul, row, column)) for column in columns] for row in left.rows)


@op
def total(grid):
    return Grid([[sum(map(sum, grid.rows))]])


@op
def item(grid):
    ((number,),) = grid.rows
    return number
