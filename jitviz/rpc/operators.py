"""The ops that a message may name, by name and by schema."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib import import_module
from typing import Any, NamedTuple

from jitviz.dialects import dialect_named, library_of_op
from jitviz.dialects.numpy.ops import function_named
from jitviz.dialects.torch_names import is_torch_array_op
from jitviz.rpc.errors import TargetError

ATEN_PREFIX = "torch.ops.aten."
NUMPY_PREFIX = "numpy."


class Operator(NamedTuple):
    name: str  # as in the `op` column
    schema: str
    last_item: str  # of a message's tuple
    function: Callable[..., Any]
    # A stack gives every argument by position, and those after the `*` have to go by name.
    positional: int | None = None
    keywords: tuple[str, ...] = ()

    def apply(self, stack: Sequence[Any]) -> Any:
        with dialect_named(library_of_op(self.name)).running():
            if self.positional is None or len(stack) > self.positional + len(self.keywords):
                return self.function(*stack)
            named = dict(zip(self.keywords, stack[self.positional :], strict=False))
            return self.function(*stack[: self.positional], **named)


@lru_cache(maxsize=4096)
def operator_named(name: str) -> Operator:
    if name.startswith(NUMPY_PREFIX):
        if (function := function_named(name)) and not name.endswith(".seed"):
            return Operator(name, name, name, function)
        raise TargetError(f"unknown op {name!r}: it is not an array op of NumPy")
    if not name.startswith("aten.") or "::" in name:
        raise _unexpected(name)
    base = name.split(".")[1]
    overloads = _overloads(base)
    if name not in overloads:
        hint = f"The overloads of aten.{base} are {', '.join(overloads)}."
        cause = hint if overloads else "It is not an array op of PyTorch."
        raise TargetError(f"unknown op {name!r}. {cause}")
    return overloads[name]


def aten_operator(schema: str) -> Operator:
    """The overload whose printed schema is exactly this one."""
    qualified = schema.partition("(")[0].partition(".")[0]
    namespace, _, base = qualified.partition("::")
    if namespace != "aten" or not base or "::" in base:
        raise _unexpected(qualified)
    overloads = _overloads(base).values()
    for operator in overloads:
        if operator.schema == schema:
            return operator
    known = "".join(f"\n  {operator.schema}" for operator in overloads)
    cause = f"This PyTorch has:{known}" if known else "This PyTorch has no array op of that name."
    raise TargetError(f"Cannot find matching operator for schema {schema[:500]!r}. {cause}")


def numpy_operator(schema: str, name: str) -> Operator:
    operator = operator_named(name)
    if schema != operator.schema:
        raise TargetError(
            f"Cannot find matching operator for schema {schema[:500]!r}: "
            f"the schema of {name} is its name"
        )
    return operator


@lru_cache(maxsize=4096)
def _overloads(base: str) -> dict[str, Operator]:
    if not is_torch_array_op(f"aten.{base}.default"):
        return {}
    dialect_named("torch")  # names the extra, if PyTorch is missing
    ops = import_module("jitviz.dialects.torch.ops")
    packet: Any = getattr(import_module("torch").ops.aten, base, None)
    found = {}
    for overload in packet.overloads() if hasattr(packet, "overloads") else ():
        name = f"aten.{base}.{overload}"
        op = ops.overload_named(name)
        schema = op and ops.private.schema_of(op)
        # TorchScript keeps its string, list and process-wide functions in this namespace too.
        if schema and "Tensor" in str(schema):
            keywords = tuple(item.name for item in schema.arguments if item.kwarg_only)
            positional = len(schema.arguments) - len(keywords)
            found[name] = Operator(name, str(schema), ATEN_PREFIX + base, op, positional, keywords)
    return found


def _unexpected(name: str) -> TargetError:
    return TargetError(
        f"Unexpected operator name {reprlib.repr(name)}: a call can name only an array op, "
        "such as numpy.matmul or aten.add.Tensor"
    )
