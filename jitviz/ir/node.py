"""Nodes, and the values that flow between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from math import isnan, prod
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from msgspec import Struct

from jitviz.ir.scope import Scope
from jitviz.ir.source import Frame, Stack

if TYPE_CHECKING:
    from jitviz.ir.graph import Graph

# An array, scalar or random generator of any library. They share no base class.
Array: TypeAlias = Any
Dimension = int | str | None  # known, symbolic or unknown

# The ops of nodes that read nothing.
INPUT = "input"
PARAMETER = "parameter"  # a weight or other outside array, held by reference
CONSTANT = "constant"  # a copy, baked in as it was when traced

NO_KWARGS: Mapping[str, Any] = MappingProxyType({})


class Kind(StrEnum):
    INPUT = "input"
    CONSTANT = "constant"
    OP = "op"
    GUARD = "guard"
    ESCAPE = "escape"


class Form(StrEnum):
    ARRAY = "array"
    SCALAR = "scalar"  # a NumPy scalar, which is not a 0-d array
    GENERATOR = "generator"  # a source of random numbers
    IRREGULAR = "irregular"  # sparse, nested or quantised: no plain strided memory


class ArrayType(NamedTuple):
    """A value's observed type. With `dynamic`, other data may give it other lengths."""

    library: str  # "numpy", "torch" or "onnx"
    dtype: str  # "float32", in every library
    shape: tuple[Dimension, ...] | None
    itemsize: int = 0
    device: str = "cpu"
    form: Form = Form.ARRAY
    dynamic: bool = False
    weak: bool = False  # its dtype gives way to that of another operand, as a Python number's does

    @property
    def size(self) -> int:
        """The number of elements, or 0 where it is not known."""
        if self.shape is None:
            return 0
        return prod(length if isinstance(length, int) else 0 for length in self.shape)

    def __str__(self) -> str:
        if self.form is Form.GENERATOR:
            return self.dtype
        lengths = ("...",) if self.shape is None else self.shape
        shape = ", ".join("?" if length is None else str(length) for length in lengths)
        return f"{self.dtype}[{shape}]" + ("" if self.device == "cpu" else f"@{self.device}")


class Stats(NamedTuple):
    """What `stats=True` records: the finite range, and how many elements are not finite.

    The range is NaN where nothing is finite.
    """

    min: float
    max: float
    nan: int
    inf: int

    @property
    def finite(self) -> bool:
        return not (self.nan or self.inf)

    def merged(self, other: Stats | None) -> Stats:
        """The statistics of both arrays' elements together."""
        if other is None:
            return self
        ranged = [item for item in (self, other) if not isnan(item.min)] or [self]
        low, high = min(item.min for item in ranged), max(item.max for item in ranged)
        return Stats(low, high, self.nan + other.nan, self.inf + other.inf)


# A struct is made four times quicker than a dataclass, and the collector never visits these.
class Value(Struct, eq=False, gc=False):
    """Output `index` of the node with id `node`.

    A view, and the new version of an array that an op wrote, has as `base` the value that first
    held its memory. The node is an id so that a graph has no cycles and is freed at once.
    """

    node: int
    index: int
    type: ArrayType
    base: Value | None = None

    @property
    def buffer(self) -> Value:
        """What all values that share this memory have in common."""
        return self.base or self

    def __repr__(self) -> str:
        return f"%{self.node}.{self.index}" if self.index else f"%{self.node}"


@dataclass(frozen=True, slots=True)
class Symbol:
    """A library's literal by name, such as `torch.float32`, in a graph read from a file."""

    library: str
    name: str

    def __repr__(self) -> str:
        return f"{self.library}.{self.name}"


@dataclass(slots=True, eq=False)
class Node:
    """One recorded step. Compared by identity, and not changed once it is in a graph.

    `args` and `kwargs` are the call's own, with a `Value` in place of each array, at any depth
    of tuples, lists, dicts and slices. `outputs` are the arrays that the call returned, in
    order, then those in `writes` that it did not return, each as a new version.

    >>> jv.trace(np.negative, np.ones(2)).graph.node(1).args
    (%0,)
    """

    id: int
    kind: Kind
    op: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    outputs: tuple[Value, ...]
    scope: Scope = field(repr=False)
    stack: Stack | None = field(repr=False)
    stage: int = 0
    time_ns: int = 0
    writes: tuple[Value, ...] = ()  # the arguments that it changes in place
    after: tuple[int, ...] = ()  # write edges: nodes that changed its arguments through an alias
    label: str | None = None
    expected: Any = None  # what a guard gave, or the digest of an escape's data
    forward: int | None = None  # the forward op of a backward op
    error: str | None = None  # what the op raised; it then has no outputs
    subgraphs: tuple[Graph, ...] = field(default=(), repr=False)
    # What another tool's file says of it besides, such as an ONNX node's opset. Literals only.
    imported: Any = field(default=None, repr=False)

    @property
    def operands(self) -> list[Value]:
        """The values among the arguments, in order, with repeats."""
        return [*values_in(self.args), *values_in(tuple(self.kwargs.values()))]

    @property
    def inputs(self) -> tuple[int, ...]:
        """The ids of the nodes that this one reads, write edges included."""
        return tuple(dict.fromkeys([*(value.node for value in self.operands), *self.after]))

    @property
    def is_view(self) -> bool:
        """Whether it writes nothing, and has no output with memory of its own."""
        return not self.writes and all(value.base for value in self.outputs)

    @property
    def site(self) -> Frame | None:
        return self.stack.site if self.stack else None

    @property
    def user_site(self) -> Frame | None:
        return self.stack.user_site if self.stack else None


def values_in(argument: Any) -> Iterator[Value]:
    kind = type(argument)
    if kind is Value:
        yield argument
    elif kind is tuple or kind is list:
        for item in argument:
            if type(item) is Value:
                yield item
            elif type(item) is not int:
                yield from values_in(item)
    elif kind is dict:
        yield from values_in(tuple(argument.values()))
    elif kind is slice:
        yield from values_in((argument.start, argument.stop, argument.step))


def map_leaves(argument: Any, convert: Callable[[Any], Any]) -> Any:
    """Rebuild an argument with `convert` applied to every value and literal in it."""
    kind = type(argument)
    if kind is tuple or kind is list:
        return kind([map_leaves(item, convert) for item in argument])
    if kind is dict:
        return {key: map_leaves(item, convert) for key, item in argument.items()}
    if kind is slice:
        return slice(*map_leaves((argument.start, argument.stop, argument.step), convert))
    return convert(argument)


def leaves_in(argument: object) -> list[Any]:
    """Every value and literal in an argument, in order."""
    leaves: list[Any] = []
    map_leaves(argument, leaves.append)
    return leaves


def map_values(argument: Any, convert: Callable[[Value], Any]) -> Any:
    return map_leaves(argument, lambda leaf: convert(leaf) if type(leaf) is Value else leaf)
