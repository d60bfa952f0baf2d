"""The dialect of `tests.dialects.grids`. `register(LIBRARY)` is all that jitviz needs."""

from jitviz.dialects import Library
from jitviz.dialects.facts import OpInfo

GRIDS = "tests.dialects.grids"


class GridInfo(OpInfo):
    """Most facts follow from an op's name. `squash` is one that no other library has."""

    @property
    def category(self):
        return "activation" if self.stem == "squash" else super().category

    def flops(self, node):
        return super().flops(node) * (6 if self.stem == "squash" else 1)


LIBRARY = Library(
    "grids", __name__, ("grids",), lambda cls: cls.__module__ == GRIDS, GRIDS, op_info=GridInfo
)
