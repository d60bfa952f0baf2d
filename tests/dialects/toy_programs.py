"""A small net of grids."""

import jitviz as jv
from tests.dialects import grids
from tests.dialects.grids import Grid

X, OTHER = Grid([[1, 2], [3, 4]]), Grid([[2, -1], [0, 5]])


class Layer:
    def __init__(self, scale):
        self.weight = Grid([[scale, 0.1], [-0.2, scale]])

    def __call__(self, x):
        return grids.squash(x @ self.weight)


class Net:
    def __init__(self):
        self.first, self.second = Layer(0.5), Layer(2)

    def __call__(self, x):
        hidden = self.second(self.first(x))
        with jv.scope("head"):
            return hidden * 3 + x
