"""The IR node that a trie holds, and the parts of its key."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jitviz.ir import NO_KWARGS, Graph, Kind, Node
from jitviz.trie.counters import Tally, tally

# The `node` of a value that no op of the step made. Its `index` counts the step's inputs.
STEP_INPUT = -1
ROOT_SCOPE = Graph().root

Key = tuple[Any, ...]


@dataclass(frozen=True, slots=True)
class ScalarInput:
    """Stands for a number that may differ from one step to the next."""

    kind: type

    def __repr__(self) -> str:
        return f"<{self.kind.__name__}>"


class Opaque(NamedTuple):
    """Stands for an argument that a trie must not keep, and matches by its class."""

    name: str

    def __repr__(self) -> str:
        return f"<{self.name}>"


@dataclass(slots=True, eq=False)
class TrieOp(Node):
    """An op of a step. Its `id` is its position there, and `key` is all that a hit must match."""

    key: Key = field(default=(), repr=False)
    parameters: tuple[str, ...] = field(default=(), repr=False)  # the names of `args`
    floats: Any = field(default=None, repr=False)  # its scalar inputs when it last ran
    answers: tuple[bool, ...] = field(default=(), repr=False)  # that it has given to Python
    reuses: Tally = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.reuses = tally(f"IrNodeReused_{self.op}")

    def can_be_reused(self, *args: Any) -> bool:
        return self.key[1:] == args


def named_op(op: str, position: int, identity: object) -> TrieOp:
    """An op of which only the name is known."""
    return TrieOp(position, Kind.OP, op, (), NO_KWARGS, (), ROOT_SCOPE, None, key=(op, identity))


def literal_key(literal: Any) -> Any:
    """`1`, `1.0` and `True` are equal in Python, as are the two zeros, and NaN equals nothing."""
    kind = type(literal)
    if kind is int or literal is None:
        return literal
    return kind, literal if kind is bool or kind is str else repr(literal)
