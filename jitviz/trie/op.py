"""The IR node that a trie holds, and the parts of its key."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from jitviz.ir import NO_KWARGS, Frame, Graph, Kind, Node, Scope, Stack, Value
from jitviz.trie.counters import Tally, tally

# The `node` of a value that no op of the step made. Its `index` counts the step's inputs.
STEP_INPUT = -1

Key = tuple[object, ...]


@dataclass(frozen=True, slots=True)
class ScalarInput:
    """Stands for a number that may differ from one step to the next."""

    kind: type

    def __repr__(self) -> str:
        return f"<{self.kind.__name__}>"


@dataclass(slots=True, eq=False)
class TrieOp(Node):
    """An op of a step. Its `id` is its position there, and `key` is all that a hit must match."""

    kind: Kind = field(default=Kind.OP, kw_only=True)
    outputs: tuple[Value, ...] = field(default=(), kw_only=True)
    scope: Scope = field(default=Graph().root, kw_only=True, repr=False)
    stack: Stack | None = field(default=None, kw_only=True, repr=False)
    key: Key = field(default=(), repr=False)
    parameters: tuple[str, ...] = field(default=(), repr=False)  # the names of `args`
    floats: Sequence[float] = field(default=(), repr=False)  # its scalar inputs when it last ran
    answers: tuple[bool, ...] = field(default=(), repr=False)  # that it has given to Python
    reuses: Tally = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.reuses = tally(f"IrNodeReused_{self.op}")

    def can_be_reused(self, *args: object) -> bool:
        return self.key[1:] == args


def named_op(op: str, position: int, identity: object) -> TrieOp:
    """An op of which only the name is known."""
    return TrieOp(position, op, (), NO_KWARGS, key=(op, identity))


def literal_key(literal: object) -> object:
    """`1`, `1.0` and `True` are equal in Python, as are the two zeros, and NaN equals nothing."""
    kind = type(literal)
    if kind is int or literal is None:
        return literal
    return kind, literal if kind is bool or kind is str else repr(literal)


def file_and_line(frame: Frame | None) -> tuple[str | None, int | None]:
    return (frame.file, frame.line) if frame else (None, None)
