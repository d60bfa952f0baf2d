"""A node's arguments, as the details pane lists them.

`x[0]` and `x[1]` in a loop should share one row of text. So the text has a blank for each number,
and the numbers are sent in a column of their own.
Blank `n` is the character `FIRST_BLANK + n`, which no `repr` leaves bare.
"""

from typing import Any

import numpy as np

from jitviz.analysis.arguments import Word, named_arguments
from jitviz.ir import Node, Value, map_leaves, values_in
from jitviz.ir.printing import format_argument
from jitviz.views.base.source_table import clean

# Its name or "", its text or "" if it is nothing but arrays, and how many arrays it holds.
Row = tuple[str, str, int]

FIRST_BLANK = 0xE000
MOST_BLANKS = 32

_NUMBERS = frozenset({int, float, np.int32, np.int64, np.float32, np.float64})
_PLAIN_LITERALS = frozenset({int, bool, str, type(None), type(...)})


def argument_key(argument: Any, reader: int, links: list[int], numbers: list[str]) -> object:
    """Equal for arguments with the same text. Collects its numbers, and its links from `reader`."""
    kind = type(argument)
    if kind in _NUMBERS and len(numbers) < MOST_BLANKS:
        numbers.append(str(argument))
        return float
    if kind in _PLAIN_LITERALS:
        return kind, argument
    if kind is Value:
        links.append(reader - argument.node)
        return id(argument.type), argument.index
    if kind is tuple or kind is list:
        if len(numbers) + len(argument) <= MOST_BLANKS and _NUMBERS.issuperset(map(type, argument)):
            numbers += map(str, argument)
            return kind, len(argument)
        return kind, *[argument_key(item, reader, links, numbers) for item in argument]
    if kind is slice:
        bounds = argument.start, argument.stop, argument.step
        return slice, argument_key(bounds, reader, links, numbers)
    if kind is dict:
        return dict, *argument, argument_key(tuple(argument.values()), reader, links, numbers)
    return kind, repr(argument)


def argument_rows(node: Node) -> list[Row]:
    blanks = [Word(chr(FIRST_BLANK + blank)) for blank in reversed(range(MOST_BLANKS))]

    def stand_in(leaf: object) -> object:
        if type(leaf) is Value:
            return Word("array")
        return blanks.pop() if type(leaf) in _NUMBERS and blanks else leaf

    def row(name: str, argument: Any) -> Row:
        items = argument if type(argument) in (tuple, list) else [argument]
        if items and all(type(item) is Value for item in items):
            return name, "", len(items)
        count = sum(1 for _ in values_in(argument))
        return name, clean(format_argument(map_leaves(argument, stand_in))), count

    return [row(clean(name), argument) for name, argument in named_arguments(node)]
