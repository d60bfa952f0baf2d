"""One call, of an array op or a deployed method, as it goes to a worker."""

import reprlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

from jitviz.container import Bytes
from jitviz.dialects import LIBRARIES, dialect_named, dialect_of
from jitviz.dialects.base import Operator, unexpected
from jitviz.errors import FormatError, UsageError
from jitviz.rpc.errors import TargetError
from jitviz.rpc.message import pack_call, unpack_call

_MOST_DESCRIBED_ITEMS = 8


class RemoteCall(NamedTuple):
    """A call as the client makes it, before its arguments are bound to a stack."""

    target: Operator | str
    args: Sequence[object]
    kwargs: Mapping[str, object]
    is_async: bool = False
    sample: int | None = None  # its index in a `map`


class ScriptCall:
    """A stack of arguments and exactly one target. Make one with `builtin` or `function`.

    >>> jv.ScriptCall.function("Net.forward", [1]).to_values()
    (1, False, 'Net.forward')
    """

    def __init__(
        self, target: Operator | str, stack: Sequence[object], is_async_execution: bool = False
    ) -> None:
        if not isinstance(stack, list | tuple):
            raise UsageError(f"a stack is a list of arguments, not a {type(stack).__name__}")
        self._target = target
        self._stack: list[Any] = list(stack)
        self._is_async_execution = is_async_execution

    @classmethod
    def builtin(cls, op: str, stack: Sequence[object]) -> Self:
        """A call of one array op, named as in the `op` column: `aten.add.Tensor`, `numpy.sum`.

        >>> jv.ScriptCall.builtin("numpy.sum", [np.ones(2)]).op
        'numpy.sum'
        """
        if not isinstance(op, str):
            raise TargetError(f"Unexpected operator name {op!r}: name it as in 'aten.add.Tensor'")
        return cls(operator_named(op), stack)

    @classmethod
    def function(
        cls, qualified_name: str, stack: Sequence[object], is_async_execution: bool = False
    ) -> Self:
        """A call of a deployed method, such as `Net.forward`. An unknown one fails when run.

        >>> jv.ScriptCall.function("Net.forward", [np.ones(2)])
        <ScriptCall Net.forward(numpy float64[2])>
        """
        if not isinstance(qualified_name, str) or not qualified_name:
            raise TargetError(f"a method's name is text such as 'Net.forward': {qualified_name!r}")
        if _is_reserved(qualified_name):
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
    def from_values(cls, values: Sequence[Any]) -> Self:
        if not isinstance(values, list | tuple) or len(values) < 2:
            raise FormatError("a call has at least two items: a schema or flag, and then a name")
        *stack, detail, name = values
        if not isinstance(name, str):
            raise FormatError(f"a call ends with a name, not with a {type(name).__name__}")
        if isinstance(detail, str) and _library_of(name, in_message=True):
            return cls(operator_named(name, detail), stack)
        if _is_reserved(name):
            raise FormatError(f"an op's schema is text, not a {type(detail).__name__}")
        return cls.function(name, stack, detail)

    def to_message(self) -> bytes:
        """The call as bytes, with no pickle in them. The call stays usable.

        >>> type(jv.ScriptCall.function("Net.forward", [1]).to_message())
        <class 'bytes'>
        """
        return pack_call(self.to_values())

    @classmethod
    def from_message(cls, data: Bytes) -> Self:
        """Raises `FormatError` for anything but a whole message with a target that it may name.

        >>> jv.ScriptCall.from_message(jv.ScriptCall.function("Net.forward", [1]).to_message())
        <ScriptCall Net.forward(1)>
        """
        return cls.from_values(unpack_call(data))

    def __repr__(self) -> str:
        arguments = ", ".join(map(describe, self._stack))
        return f"<ScriptCall {self.op or self.qualified_name}({arguments})>"


def _library_of(name: str, *, in_message: bool) -> str | None:
    for library in LIBRARIES.values():
        if library.remote_prefixes and name.startswith(library.remote_prefixes[in_message]):
            return library.name
    return None


def _is_reserved(name: str) -> bool:
    """Whether it is how only a message names an op, so that no method may have this name."""
    return bool(_library_of(name, in_message=True)) and not _library_of(name, in_message=False)


@lru_cache(maxsize=4096)
def operator_named(name: str, schema: str | None = None) -> Operator:
    """With `schema`, the two are the last items of a message."""
    library = _library_of(name, in_message=schema is not None)
    try:
        if library is None:
            raise unexpected(name)
        return dialect_named(library).operator(name, schema)
    except LookupError as error:
        raise TargetError(str(error)) from None


def describe(item: object, depth: int = 0) -> str:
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
