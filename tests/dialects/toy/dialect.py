import numpy as np

from jitviz import ReplayError
from jitviz.dialects import Dialect
from jitviz.ir import ArrayType
from tests.dialects import grids


class GridDialect(Dialect):
    name = "grids"
    array_name = "grids.Grid"
    capture = f"{__package__}.capture:GridCapture"

    def function(self, node):
        if function := grids.OPS.get(node.op.removeprefix("grids.")):
            return function
        raise ReplayError(f"{node.op} is not an op on grids")

    def type_of(self, array):
        return ArrayType("grids", "float64", array.shape, 8)

    def to_numpy(self, array):
        return np.array(array.rows)

    def from_numpy(self, data, kind):
        return grids.Grid(data)


DIALECT = GridDialect()
