"""A node's arguments by name, and those in which two nodes differ."""

from typing import Any, NamedTuple

from jitviz.dialects import dialect_named, find_library
from jitviz.errors import JitvizError
from jitviz.ir import Kind, Node, leaves_in, map_values
from jitviz.ir.printing import format_argument

# Arguments that only repeat the lengths of the arrays at hand.
_SIZES = frozenset({
    "size", "shape", "newshape", "normalized_shape", "input_sizes", "N", "C", "HxW",
})  # fmt: skip

_names: dict[str, list[str]] = {}  # by op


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
            for at, (item, other) in enumerate(zip(leaves_in(was), leaves_in(now), strict=False)):
                if repr(item) != repr(other):
                    return f"{self.name}, item {at}: {item!r} → {other!r}"
        return f"{self.name}: {' → '.join(texts)}"


def named_arguments(node: Node) -> list[tuple[str, object]]:
    """As the op's library calls them, or with "" where that is not known."""
    names = [*_positional_names(node), *[""] * len(node.args)]
    return [*zip(names, node.args, strict=False), *node.kwargs.items()]


def changed_arguments(node: Node, other: Node) -> list[ChangedArgument]:
    """Arrays count as equal. As text, `1` differs from `1.0` and NaN equals NaN."""
    was, now = _literals(node), _literals(other)
    found = (ChangedArgument(k, was.get(k, _DEFAULT), now.get(k, _DEFAULT)) for k in was | now)
    return [argument for argument in found if repr(argument.was) != repr(argument.now)]


def _literals(node: Node) -> dict[str, object]:
    named = map_values(named_arguments(node), lambda _: _ARRAY)
    return {name or f"argument {at + 1}": item for at, (name, item) in enumerate(named)}


def _is_uniform(argument: object) -> bool:
    return isinstance(argument, list | tuple) and len(set(map(repr, argument))) == 1


def _positional_names(node: Node) -> list[str]:
    """A saved trace is not worth importing its library for."""
    if node.op not in _names:
        library = find_library(node.op)
        if node.kind is not Kind.OP or library is None or not library.is_imported:
            return []
        try:
            _names[node.op] = dialect_named(library.name).parameter_names(node)
        except (JitvizError, LookupError, AttributeError, TypeError, ValueError):
            _names[node.op] = []  # an op of another tool's, or one with no signature
    return _names[node.op]
