"""The objects that an instruction's operands stand for, found without running the user's code."""

import inspect
from collections.abc import Callable
from types import FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from numpy import ndarray

from jitviz.capture.bytecode import Operand, Step, running_step
from jitviz.runtime.objects import is_module

UNKNOWN: Any = object()

# Gives the object of a step that is neither a constant, an attribute nor an item.
Variables = Callable[[Step], Any]


def variables_in(frame: FrameType) -> Variables:
    def find(step: Step) -> Any:
        spaces = []
        if step.op in ("LOAD_FAST", "LOAD_DEREF", "LOAD_NAME"):
            spaces.append(frame.f_locals)
        if step.op in ("LOAD_GLOBAL", "LOAD_NAME"):
            spaces += [frame.f_globals, frame.f_builtins]
        return next((space[step.argument] for space in spaces if step.argument in space), UNKNOWN)

    return find


def resolve(operand: Operand, variables: Variables) -> Any:
    """The object that `a`, `a.b`, `a[0]` or a literal is now. Anything else is `UNKNOWN`."""
    if len(operand) != 1:
        return UNKNOWN
    step = operand[0]
    if step.op == "LOAD_CONST":
        return step.argument
    if step.op == "LOAD_ATTR":
        return attribute_of(resolve(step.operands[0], variables), step.argument)
    if step.op == "BUILD_TUPLE":
        return tuple(resolve(part, variables) for part in step.operands)
    if step.op == "BINARY_SUBSCR" and len(step.operands) == 2:
        return _item_of(*(resolve(part, variables) for part in step.operands))
    return variables(step)


def keywords_of(call: Step, variables: Variables) -> dict[str, Any] | None:
    """A call's keyword arguments, or None if not even their names are known."""
    if call.op == "CALL":
        given = call.operands[len(call.operands) - len(call.keywords) :]
        return {
            key: resolve(part, variables) for key, part in zip(call.keywords, given, strict=True)
        }
    if len(call.operands) < 3:
        return {}
    maker, *others = call.operands[2] or (None,)
    if maker is None or others or maker.op not in ("BUILD_MAP", "BUILD_CONST_KEY_MAP"):
        return None
    parts = [resolve(part, variables) for part in maker.operands]
    is_pairs = maker.op == "BUILD_MAP"
    found = dict(
        zip(*((parts[::2], parts[1::2]) if is_pairs else (parts[-1], parts)), strict=False)
    )
    for step in maker.additions:
        merged = resolve(step.operands[0], variables) if step.op == "DICT_MERGE" else UNKNOWN
        if type(merged) is not dict:
            return None
        found |= merged
    return found


def being_called(frame: FrameType) -> Any:
    """The function that the frame is calling, or `UNKNOWN`."""
    step = running_step(frame)
    return resolve(step.operands[0], variables_in(frame)) if step and step.is_call else UNKNOWN


def attribute_of(owner: Any, name: str) -> Any:
    if owner is UNKNOWN:
        return UNKNOWN
    if issubclass(type(owner), ModuleType):
        return vars(owner).get(name, UNKNOWN)
    found = inspect.getattr_static(owner, name, UNKNOWN)
    if found is UNKNOWN and is_module(owner):
        stores = (vars(owner).get(store, {}) for store in ("_parameters", "_buffers", "_modules"))
        return next((store[name] for store in stores if name in store), UNKNOWN)
    kind, is_class = type(found), issubclass(type(owner), type)
    if kind is staticmethod:
        return found.__func__
    if kind is classmethod:
        return MethodType(found.__func__, owner if is_class else type(owner))
    if is_class or found is not inspect.getattr_static(type(owner), name, UNKNOWN):
        return found
    if kind in (FunctionType, MemberDescriptorType, type(str.join)):
        try:
            return found.__get__(owner, type(owner))
        except AttributeError:  # an empty slot
            return UNKNOWN
    return UNKNOWN if hasattr(kind, "__get__") else found


def _item_of(holder: Any, index: Any) -> Any:
    parts = index if type(index) is tuple else (index,)
    if type(holder) in (list, tuple, dict, ndarray) and all(type(i) in (int, str) for i in parts):
        try:
            return holder[index]
        except (LookupError, TypeError):
            pass
    return UNKNOWN
