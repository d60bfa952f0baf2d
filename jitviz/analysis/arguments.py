"""A node's arguments by name, and those in which two nodes differ."""

import inspect
import sys
from typing import Any, NamedTuple

from jitviz.dialects import dialect_named, library_of_op
from jitviz.errors import JitvizError
from jitviz.ir import Kind, Node, map_leaves, map_values
from jitviz.ir.printing import format_argument

# Arguments that only repeat the lengths of the arrays at hand.
_SIZES = frozenset({
    "size", "shape", "newshape", "normalized_shape", "input_sizes", "N", "C", "HxW",
})  # fmt: skip

# By op. Python's own names for these are `a`, `b` and `c`.
_names = {"numpy.getitem": ["array", "index"], "numpy.setitem": ["array", "index", "value"]}


class Word(str):
    """Prints without quotes, in place of an argument."""

    __repr__ = str.__str__


_ARRAY, _DEFAULT = Word("array"), Word("default")


class ChangedArgument(NamedTuple):
    name: str
    was: Any
    now: Any

    @property
    def is_size(self) -> bool:
        return self.name in _SIZES

    def __str__(self) -> str:
        was, now = self.was, self.now
        if not self.is_size and _is_uniform(was) and _is_uniform(now) and len(was) == len(now):
            was, now = was[0], now[0]  # as `stride=2` was written
        texts = format_argument(was), format_argument(now)
        if texts[0] == texts[1]:  # both were cut short
            for at, (item, other) in enumerate(zip(leaves(was), leaves(now), strict=False)):
                if repr(item) != repr(other):
                    return f"{self.name}, item {at}: {item!r} → {other!r}"
        return f"{self.name}: {' → '.join(texts)}"


def named_arguments(node: Node) -> list[tuple[str, Any]]:
    """As the op's library calls them, or with "" where that is not known."""
    names = [*_positional_names(node), *[""] * len(node.args)]
    return [*zip(names, node.args, strict=False), *node.kwargs.items()]


def changed_arguments(node: Node, other: Node) -> list[ChangedArgument]:
    """Arrays count as equal. As text, `1` differs from `1.0` and NaN equals NaN."""
    was, now = (
        {
            name or f"argument {at + 1}": map_values(argument, lambda _: _ARRAY)
            for at, (name, argument) in enumerate(named_arguments(side))
        }
        for side in (node, other)
    )
    found = (
        ChangedArgument(name, was.get(name, _DEFAULT), now.get(name, _DEFAULT))
        for name in was | now
    )
    return [argument for argument in found if repr(argument.was) != repr(argument.now)]


def leaves(argument: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(argument, found.append)
    return found


def _is_uniform(argument: Any) -> bool:
    return type(argument) in (list, tuple) and len(set(map(repr, argument))) == 1


def _positional_names(node: Node) -> list[str]:
    """A saved trace is not worth importing PyTorch for."""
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
