"""How the keys of two ops differ."""

from typing import Any, NamedTuple

from jitviz.dialects import op_info
from jitviz.ir import Value, map_leaves, values_in
from jitviz.trie.op import STEP_INPUT, ScalarInput, TrieOp, literal_key

SHAPE, DTYPE, DEVICE, SCALAR, CONTROL_FLOW = "shape", "dtype", "device", "scalar", "control flow"
EVICTED, RECOMPILE = "evicted", "recompile"
INPUT_COUNT = "the number of inputs"

_DEFAULT = object()
_SIZES = ("size", "shape", "output_size")
_CAUSE_BY_PARAMETER = {"dtype": DTYPE, "device": DEVICE} | dict.fromkeys(_SIZES, SHAPE)


class Difference(NamedTuple):
    cause: str
    what: str  # "input 0", "argument alpha"; empty for another op
    was: str
    now: str

    def describe(self, op: str) -> str:
        subject = f"{self.what} of {short_name(op)}" if self.what else "the next op"
        return f"{subject} was {self.was}, is {self.now}"


def short_name(op: str) -> str:
    """`aten.tanh` for `aten.tanh.default`."""
    return op_info(op).family


def argument_named(name: str) -> str:
    return name if name.startswith("argument ") else f"argument {name}"


def named_arguments(op: TrieOp) -> list[tuple[str, object]]:
    names = [*op.parameters, *(f"argument {at}" for at in range(len(op.parameters), len(op.args)))]
    return [*zip(names, op.args, strict=False), *op.kwargs.items()]


def settings_of(op: TrieOp) -> dict[str, str]:
    """The arguments that are not just arrays, as text."""
    settings = {}
    for name, argument in named_arguments(op):
        items = argument if isinstance(argument, list | tuple) else [argument]
        if set(map(type, items)) != {Value}:
            settings[name] = _text(argument)
    return settings


def _text(argument: Any) -> str:
    kind = type(argument)
    if kind is slice:
        bounds = (argument.start, argument.stop, argument.step)
        return ":".join("" if item is None else _text(item) for item in bounds).removesuffix(":")
    if kind is list or kind is tuple:
        items = ", ".join(map(_text, argument))
        return f"[{items}]" if kind is list else f"({items}{',' * (len(argument) == 1)})"
    return "<array>" if kind is Value else repr(argument)


def producer_of(value: Value) -> str:
    if value.node == STEP_INPUT:
        return "an input of the step"
    maker = f"op {value.node}"
    return f"output {value.index} of {maker}" if value.index else f"{maker}'s result"


def type_difference(old: TrieOp, new: TrieOp, *causes: str) -> Difference | None:
    """The first operand whose `shape`, `dtype` or `device`, as asked for, is another."""
    for number, (was, now) in enumerate(zip(old.operands, new.operands, strict=False)):
        for cause in causes:
            before, after = getattr(was.type, cause), getattr(now.type, cause)
            if before != after:
                return Difference(cause, f"input {number}", str(before), str(after))
    return None


def distance(old: TrieOp, new: TrieOp) -> tuple[bool, bool, int]:
    """Orders a fork's branches, so that a step is compared with the one that is most like it."""
    if old.op != new.op:
        return True, True, 0
    origins = [[producer_of(value) for value in op.operands] for op in (old, new)]
    changes = [type_difference(old, new, cause) for cause in (SHAPE, DTYPE, DEVICE)]
    changes.append(_setting_difference(old, new))
    return False, origins[0] != origins[1], len({found.cause for found in changes if found})


def difference(old: TrieOp, new: TrieOp) -> Difference:
    """The first reason why `new` could not reuse `old`."""
    if old.op != new.op:
        names = short_name(old.op), short_name(new.op)
        return Difference(CONTROL_FLOW, "", *(names if len(set(names)) > 1 else (old.op, new.op)))
    before, after = old.operands, new.operands
    if len(before) != len(after):
        return Difference(CONTROL_FLOW, INPUT_COUNT, str(len(before)), str(len(after)))
    for number, (was, now) in enumerate(zip(before, after, strict=True)):
        if producer_of(was) != producer_of(now):
            return Difference(CONTROL_FLOW, f"input {number}", producer_of(was), producer_of(now))
    return (
        type_difference(old, new, SHAPE, DTYPE, DEVICE)
        or _setting_difference(old, new)
        or Difference(CONTROL_FLOW, "an input", "one of the step's inputs", "another")
    )


def _setting_difference(old: TrieOp, new: TrieOp) -> Difference | None:
    before, after = dict(named_arguments(old)), dict(named_arguments(new))
    for name in before | after:
        pair = [given.get(name, _DEFAULT) for given in (before, after)]
        if map_leaves(pair[0], _comparable) != map_leaves(pair[1], _comparable):
            is_wiring = len({sum(1 for _ in values_in(item)) for item in pair}) > 1
            cause = CONTROL_FLOW if is_wiring else _CAUSE_BY_PARAMETER.get(name, SCALAR)
            if cause == SCALAR and op_info(new.op).reshapes:
                cause = SHAPE
            elif cause == SCALAR and op_info(new.op).stem == "astype":
                cause = DTYPE
            texts = ["its default" if item is _DEFAULT else _text(item) for item in pair]
            if type(pair[1]) is ScalarInput and len(new.floats) == 1:
                texts[1] = repr(new.floats[0])
            return Difference(cause, argument_named(name), *texts)
    return None


def _comparable(leaf: object) -> object:
    if type(leaf) is Value:
        return Value
    return leaf if type(leaf) is ScalarInput else literal_key(leaf)
