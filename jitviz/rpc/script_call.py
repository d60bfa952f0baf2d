"""One call, of an array op or a deployed method, as it goes to a worker."""

from __future__ import annotations

import reprlib
from collections.abc import Sequence
from typing import Any

from jitviz.container import Bytes
from jitviz.dialects import dialect_of
from jitviz.errors import FormatError, UsageError
from jitviz.rpc.errors import TargetError
from jitviz.rpc.message import pack_call, unpack_call
from jitviz.rpc.operators import (
    ATEN_PREFIX,
    NUMPY_PREFIX,
    Operator,
    aten_operator,
    numpy_operator,
    operator_named,
)

_MOST_DESCRIBED_ITEMS = 8


class ScriptCall:
    """A stack of arguments and exactly one target. Make one with `builtin` or `function`."""

    def __init__(
        self, target: Operator | str, stack: Sequence[Any], is_async_execution: bool = False
    ) -> None:
        if not isinstance(stack, list | tuple):
            raise UsageError(f"a stack is a list of arguments, not a {type(stack).__name__}")
        self._target = target
        self._stack = list(stack)
        self._is_async_execution = is_async_execution

    @classmethod
    def builtin(cls, op: str, stack: Sequence[Any]) -> ScriptCall:
        """A call of one array op, named as in the `op` column: `aten.add.Tensor`, `numpy.sum`."""
        if not isinstance(op, str):
            raise TargetError(f"Unexpected operator name {op!r}: name it as in 'aten.add.Tensor'")
        return cls(operator_named(op), stack)

    @classmethod
    def function(
        cls, qualified_name: str, stack: Sequence[Any], is_async_execution: bool = False
    ) -> ScriptCall:
        """A call of a deployed method, such as `Net.forward`. An unknown one fails when run."""
        if not isinstance(qualified_name, str) or not qualified_name:
            raise TargetError(f"a method's name is text such as 'Net.forward': {qualified_name!r}")
        if qualified_name.startswith(ATEN_PREFIX):
            raise TargetError(f"{qualified_name} names an op: use ScriptCall.builtin")
        if not isinstance(is_async_execution, bool):
            found = reprlib.repr(is_async_execution)
            raise TargetError(f"the flag is_async_execution is a boolean, not {found}")
        return cls(qualified_name, stack, is_async_execution)

    @property
    def stack(self) -> list[Any]:
        return self._stack

    def stack_ref(self) -> list[Any]:
        """The stack itself, to change in place."""
        return self._stack

    def has_op(self) -> bool:
        return isinstance(self._target, Operator)

    @property
    def op(self) -> str | None:
        return self._target.name if isinstance(self._target, Operator) else None

    def has_qualified_name(self) -> bool:
        return isinstance(self._target, str)

    @property
    def qualified_name(self) -> str | None:
        return self._target if isinstance(self._target, str) else None

    @property
    def is_async_execution(self) -> bool:
        """Whether the method's future gives the reply. Always false for an op."""
        return self._is_async_execution

    def to_values(self) -> tuple[Any, ...]:
        """The stack, then an op's schema and name, or the async flag and a method's name."""
        if isinstance(self._target, Operator):
            return (*self._stack, self._target.schema, self._target.last_item)
        return (*self._stack, self._is_async_execution, self._target)

    @classmethod
    def from_values(cls, values: Sequence[Any]) -> ScriptCall:
        if not isinstance(values, list | tuple) or len(values) < 2:
            raise FormatError("a call has at least two items: a schema or flag, and then a name")
        *stack, detail, name = values
        if not isinstance(name, str):
            raise FormatError(f"a call ends with a name, not with a {type(name).__name__}")
        if name.startswith(ATEN_PREFIX):
            if not isinstance(detail, str):
                raise FormatError(f"an op's schema is text, not a {type(detail).__name__}")
            return cls(aten_operator(detail), stack)
        if name.startswith(NUMPY_PREFIX) and isinstance(detail, str):
            return cls(numpy_operator(detail, name), stack)
        return cls.function(name, stack, detail)

    def to_message(self) -> bytes:
        """The call as bytes, with no pickle in them. The call stays usable."""
        return pack_call(self.to_values())

    @classmethod
    def from_message(cls, data: Bytes) -> ScriptCall:
        """Raises `FormatError` for anything but a whole message with a target that it may name."""
        return cls.from_values(unpack_call(data))

    def __repr__(self) -> str:
        arguments = ", ".join(map(describe, self._stack))
        return f"<ScriptCall {self.op or self.qualified_name}({arguments})>"


def describe(item: Any, depth: int = 0) -> str:
    """An argument in a few characters, with each array as its type."""
    if dialect := dialect_of(item):
        return f"{dialect.name} {dialect.type_of(item)}"
    if depth > 2 or not isinstance(item, list | tuple | dict):
        return reprlib.repr(item)
    keys = list(item if isinstance(item, dict) else range(len(item)))[:_MOST_DESCRIBED_ITEMS]
    parts = [describe(item[key], depth + 1) for key in keys]
    if isinstance(item, dict):
        parts = [f"{reprlib.repr(key)}: {part}" for key, part in zip(keys, parts, strict=True)]
    brackets = "{}" if isinstance(item, dict) else "[]" if isinstance(item, list) else "()"
    return brackets[0] + ", ".join(parts + ["..."] * (len(item) > len(parts))) + brackets[1]
