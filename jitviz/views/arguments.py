"""A node's arguments, as the details pane lists them."""

import inspect
import sys
from typing import Any

from jitviz.dialects import dialect_named, library_of_op
from jitviz.errors import JitvizError
from jitviz.ir import Kind, Node, Value, map_values, values_in
from jitviz.ir.printing import format_argument
from jitviz.views.source_table import clean

# Its name or "", its text or "" if it is nothing but arrays, and how many arrays it holds.
Row = tuple[str, str, int]

_names: dict[str, list[str]] = {}


class _Array:
    """Stands for a value in an argument's text."""

    def __repr__(self) -> str:
        return "array"


def argument_rows(node: Node) -> list[Row]:
    names = [*_positional_names(node), *[""] * len(node.args)]
    named = [*zip(names, node.args, strict=False), *node.kwargs.items()]
    return [_row(clean(name), argument) for name, argument in named]


def _row(name: str, argument: Any) -> Row:
    if type(argument) is Value:
        return name, "", 1
    if type(argument) in (int, float):
        return name, format_argument(argument), 0
    count = sum(1 for _ in values_in(argument))
    if count and type(argument) in (tuple, list) and all(type(i) is Value for i in argument):
        return name, "", count
    return name, clean(format_argument(map_values(argument, lambda _: _Array()))), count


def _positional_names(node: Node) -> list[str]:
    """As the op's library calls them. A saved trace is not worth importing PyTorch for."""
    if node.op not in _names:
        if node.kind is not Kind.OP or library_of_op(node.op) not in sys.modules:
            return []
        try:
            _names[node.op] = _look_up_names(node)
        except (JitvizError, LookupError, AttributeError, TypeError, ValueError):
            _names[node.op] = []  # an op of another tool's, or one with no signature
    return _names[node.op]


def _look_up_names(node: Node) -> list[str]:
    library = library_of_op(node.op)
    if library not in ("numpy", "torch"):
        return []
    function = dialect_named(library).function(node)
    if library == "torch":
        from jitviz.dialects.torch.private import schema_of

        return [argument.name for argument in schema_of(function).arguments]
    parameters = inspect.signature(function).parameters.values()
    return [item.name for item in parameters if item.kind <= item.POSITIONAL_OR_KEYWORD]
