"""The Python structure around a graph's arrays: its arguments, its result and its updates."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import Enum, StrEnum
from inspect import Parameter
from keyword import iskeyword
from numbers import Integral, Real
from typing import Any, NamedTuple

from jitviz.ir.node import Value


class BranchKind(StrEnum):
    TUPLE = "tuple"  # named tuples too
    LIST = "list"  # deques too
    DICT = "dict"
    MAPPING = "mapping"  # a dict among the arguments, whose order the call cannot see
    OBJECT = "object"  # nothing but attributes


class Attribute(NamedTuple):
    """The key of an attribute, as opposed to that of an item."""

    name: str


@dataclass(frozen=True, slots=True)
class Leaf:
    """Anything that holds no traced array: a number, a string, a function, a module.

    An argument that can change without our seeing it, such as a pandas frame, has a `digest`.
    """

    value: Any
    digest: str | None = None


@dataclass(frozen=True, slots=True)
class Branch:
    """A container or object. `index` numbers it among all the branches of one graph.

    `cls` is the class, or its `module:qualname` in a graph read from a file.
    """

    index: int
    kind: BranchKind
    cls: type | str
    children: dict[Any, Tree]


@dataclass(frozen=True, slots=True)
class Same:
    """The very object of the branch with this index, met again."""

    index: int


Tree = Value | Leaf | Branch | Same


def class_name(cls: type | str) -> str:
    return cls if isinstance(cls, str) else f"{cls.__module__}:{cls.__qualname__}"


def child_path(path: str, key: Any) -> str:
    if type(key) is Attribute:
        return f"{path}.{key.name}" if path else key.name
    return f"{path}[{_spelled(key) or '...'}]"


def distinct_path(path: str, key: Any, place: int) -> str:
    """A path that no other child has. A key that has no lasting text goes by its `place`."""
    is_named = type(key) is Attribute or _spelled(key)
    return child_path(path, key) if is_named else f"{path}[key {place}]"


def _spelled(key: Any) -> str | None:
    if isinstance(key, int | str | bytes | None):
        return repr(key)
    if isinstance(key, tuple):
        parts = [text for part in key if (text := _spelled(part))]
        return f"({', '.join(parts)})" if len(parts) == len(key) else None
    if isinstance(key, Enum):
        return f"{type(key).__name__}.{key.name}"
    if isinstance(key, Real):  # NumPy's numbers too
        return repr(int(key) if isinstance(key, Integral) else float(key))
    return None


def tree_values(tree: Tree | None, path: str = "") -> Iterator[tuple[str, Value]]:
    """Each value in `tree`, depth first, with the Python expression that reaches it."""
    if isinstance(tree, Value):
        yield path, tree
    elif isinstance(tree, Branch):
        for place, (key, child) in enumerate(tree.children.items()):
            yield from tree_values(child, distinct_path(path, key, place))


def map_tree(tree: Any, convert: Callable[[Value], Value]) -> Any:
    """The same structure around other values."""
    if isinstance(tree, Branch):
        return replace(tree, children={k: map_tree(v, convert) for k, v in tree.children.items()})
    return convert(tree) if isinstance(tree, Value) else tree


class _OddlyNamed(Parameter):
    __slots__ = ("_odd_name",)

    def __init__(self, name: str, kind: Any, *, default: Any, annotation: Any = Parameter.empty):
        super().__init__("_", kind, default=default, annotation=annotation)
        self._odd_name = name

    @property
    def name(self) -> str:
        return self._odd_name


def parameter_named(
    name: str, kind: Any = Parameter.POSITIONAL_OR_KEYWORD, default: Any = Parameter.empty
) -> Parameter:
    """Also for a name that Python would not allow, such as the `input.1` of an ONNX model."""
    ordinary = name.isidentifier() and not iskeyword(name)
    return (Parameter if ordinary else _OddlyNamed)(name, kind, default=default)


def stands_alone(tree: Tree, seen: set[int] | None = None) -> bool:
    """Whether a result holds no object among the arguments, which only a call supplies."""
    seen = set() if seen is None else seen
    if isinstance(tree, Branch):
        seen.add(tree.index)
        return all(stands_alone(child, seen) for child in tree.children.values())
    return not isinstance(tree, Same) or tree.index in seen
