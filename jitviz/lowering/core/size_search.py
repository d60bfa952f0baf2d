"""Finding sizes that meet conditions, or that break one."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations

from jitviz.lite.formulas import holds, names_in
from jitviz.lite.sizes import Sizes

_FAR = [2**power + 1 for power in range(3, 22)]


def changed(
    sizes: Sizes, change: Mapping[str, int], conditions: Sequence[str], fixed: Collection[str] = ()
) -> Sizes:
    """`sizes` after `change`. Up to two others move along with it, if more conditions then hold.

    So where `total == past + length`, a shorter `length` gives a shorter `total`.
    """
    shift = sum(size - sizes[name] for name, size in change.items())
    others = [n for n in sizes if n not in change and n not in fixed and sizes[n] + shift > 0]
    groups = (group for count in range(3) for group in combinations(others, count))
    options = ({**sizes, **change, **{n: sizes[n] + shift for n in group}} for group in groups)
    return min(options, key=lambda option: sum(not holds(c, option) for c in conditions))


def meet(sizes: Sizes, conditions: Sequence[str]) -> bool:
    return all(holds(condition, sizes) for condition in conditions)


def breaking(condition: str, sizes: Sizes, others: Sequence[str]) -> Sizes | None:
    """Sizes that meet the `others` and not `condition`, if a search near `sizes` finds any."""
    numbers = map(int, re.findall(r"\b\d+\b", " ".join([condition, *others])))
    edges = sorted({edge for n in numbers for edge in (n - 1, n, n + 1) if edge > 0})
    for name in names_in(condition):
        for size in [*_near(sizes[name]), *edges, *_FAR]:
            option = changed(sizes, {name: size}, others)
            if not holds(condition, option) and meet(option, others):
                return option
    return None


def moved(sizes: Sizes, conditions: Sequence[str]) -> Sizes:
    """Each size changed, as far as the conditions allow, and no two alike if that can be."""
    start = sizes
    for name in start:
        if sizes[name] == start[name]:
            unused = sorted(_near(sizes[name]), key=lambda n: n in sizes.values() or n == 1)
            options = (changed(sizes, {name: size}, conditions) for size in unused)
            sizes = next((option for option in options if meet(option, conditions)), sizes)
    return sizes


def _near(size: int) -> Iterator[int]:
    """Larger ones first. Some model needs each kind: odd, a multiple of 16, or smaller."""
    steps = (1, 3, 2, 5, 4, 8, 16, 32, 64)
    larger, smaller = [size + step for step in steps], [size - step for step in steps]
    found = dict.fromkeys([*larger, 2 * size, *smaller, size // 2, 2, 1])
    return (other for other in found if other > 0 and other != size)
