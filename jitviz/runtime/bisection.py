"""A binary search with no branches, so that it can be recorded as a graph of any array library."""

from collections.abc import Callable

from jitviz.ir import Array


def count_leading(length: int, holds: Callable[[Array], Array], zeros: Array) -> Array:
    """For many keys at once, count the leading positions of `range(length)` at which `holds`.

    `zeros` is an int64 array that broadcasts to the keys. `holds` takes such an array of positions
    and gives booleans. It is called about `log2(length)` times, so memory grows only with the keys.

    `searchsorted` is `count_leading(len(table), lambda at: table[at] < keys, zeros)`.
    """
    count = zeros
    while length > 1:
        half = length // 2
        count = count + holds(count + (half - 1)) * half
        length -= half
    return count + holds(count) * 1 if length else count
