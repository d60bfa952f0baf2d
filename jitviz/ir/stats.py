"""What `stats=True` records of a value."""

from typing import NamedTuple


class Stats(NamedTuple):
    """The finite range (NaN where nothing is finite), and how many elements are not finite."""

    min: float
    max: float
    nan: int
    inf: int

    @property
    def finite(self) -> bool:
        return not (self.nan or self.inf)
