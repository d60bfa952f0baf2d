"""What becomes of a value that an instruction has loaded, followed through the bytecode.

Each function recognises a use that is known to be harmless. Any other use is a read.
"""

import threading
from collections import deque
from collections.abc import Iterator
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from jitviz.capture.bytecode import Operand, Step, flow_of
from jitviz.capture.operands import UNKNOWN, Variables, resolve
from jitviz.ir.tree import Attribute
from jitviz.runtime.standard_holders import only_stores

_STORES = {
    "LOAD_ATTR": "STORE_ATTR",
    "LOAD_GLOBAL": "STORE_GLOBAL",
    "LOAD_NAME": "STORE_NAME",
    "LOAD_DEREF": "STORE_DEREF",
    "BINARY_SUBSCR": "STORE_SUBSCR",
}
# They put something into a container, and tell nothing of what it held.
_ADDING = ("append", "appendleft", "extend", "insert", "add", "update", "clear", "fill")
_BARE = (SimpleNamespace, FunctionType, threading.local)
_CONTAINERS = (list, deque, set, dict, bytearray, np.ndarray)


class Load(NamedTuple):
    code: CodeType
    step: Step
    # False where it is known to have got what the call itself had stored.
    may_see_old: bool = True


def is_jump(step: Step) -> bool:
    return "JUMP" in step.op or step.op in ("FOR_ITER", "SEND")


def uses_of(load: Load) -> Iterator[tuple[Step, Step]]:
    """Each user of the value, also by way of local variables, with the step that hands it over."""
    pending, followed = [load.step], set()
    for step in pending:
        for user in step.users:
            if user.op != "STORE_FAST":
                yield step, user
            elif user.argument not in followed:
                followed.add(user.argument)
                pending += flow_of(load.code).named("LOAD_FAST", user.argument)


def item_loads(load: Load, container: Any, key: Any) -> list[Load] | None:
    """The loads of one item of the container that `load` gets. None if it goes out of sight."""
    if not load.step.users:
        return None
    # These have no methods that could read an attribute.
    is_bare = type(key) is Attribute and type(container) in _BARE
    loads = []
    for step, user in uses_of(load):
        places = [index for index, operand in enumerate(user.operands) if step in operand]
        is_store = user.op in ("STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR") and places == [1]
        if (is_store and _is_standard(container, "__setitem__", user)) or _adds(user, container):
            continue
        if is_bare and user.op == "LOAD_ATTR" and not user.argument.startswith("__"):
            is_match = user.argument == key.name
        elif is_bare and user.is_call and places == [0]:
            continue  # calling a function does not read its attributes
        elif user.op == "BINARY_SUBSCR" and places == [0] and isinstance(container, _CONTAINERS):
            index = resolve(user.operands[1], lambda step: UNKNOWN)
            is_match = type(container) is not dict or index is UNKNOWN or index == key
        elif user.op == "CONTAINS_OP" and places == [1] and type(container) is dict:
            is_match = True
        elif type(container) is list and places == [0] and is_counting(load._replace(step=step)):
            continue  # `log += [x]`
        else:
            return None
        if is_match:
            loads.append(Load(load.code, user))
    return loads


def _is_standard(container: Any, method: str, user: Step) -> bool:
    """Whether a store runs no code of the container's own."""
    method = "__setattr__" if user.op == "STORE_ATTR" else method
    is_compiled = not hasattr(getattr(type(container), method, None), "__code__")
    return is_compiled or only_stores(type(container), method)


def _adds(user: Step, container: Any) -> bool:
    if user.op != "LOAD_ATTR" or not user.is_only_called:
        return False
    if only_stores(type(container), user.argument):  # a context variable's token has its old value
        return all(after.op == "POP_TOP" for call in user.users for after in call.users)
    return (
        user.argument in _ADDING
        and isinstance(container, _CONTAINERS)
        and _is_standard(container, user.argument, user)
    )


def is_counting(load: Load) -> bool:
    """True for `self.n += 1`: the value goes into arithmetic, and from there only back home."""
    step = load.step
    while len(step.users) == 1 and step.users[0].op == "BINARY_OP":
        user = step.users[0]
        if user.argument.endswith("=") and step not in user.operands[0]:
            return False  # `x *= self.n` writes to x
        step = user
    return len(step.users) == 1 and _stores_back(step.users[0], load.step)


def _stores_back(store: Step, load: Step) -> bool:
    return (
        store.op == _STORES.get(load.op)
        and store.argument == load.argument
        and len(store.operands) == len(load.operands) + 1
        and all(map(_is_same_expression, store.operands[1:], load.operands))
    )


def _is_same_expression(one: Operand, other: Operand) -> bool:
    if len(one) != 1 or len(other) != 1:
        return False
    first, second = one[0], other[0]
    return first is second or (
        first.op.startswith("LOAD_")
        and (first.op, first.argument) == (second.op, second.argument)
        and all(map(_is_same_expression, first.operands, second.operands))
    )


def follows_a_store(load: Load) -> bool:
    """Whether its own code has always assigned the place by then: `last = x; return last * 2`."""
    steps = flow_of(load.code).steps
    stores = [step for step in steps if _stores_back(step, load.step)]
    stores = [step for step in stores if always_precedes(load.code, step, load.step)]
    # In `h[i] = x; i -= 1; h[i]`, the same expression is another place.
    names = set(_names_under(load.step))
    return bool(stores) and not any(
        step.op.startswith("STORE_") and step.argument in names and step.offset > stores[-1].offset
        for step in steps
    )


def _names_under(step: Step) -> Iterator[str]:
    for operand in step.operands:
        for maker in operand:
            if maker.op != "LOAD_CONST":
                yield maker.argument
                yield from _names_under(maker)


def always_precedes(code: CodeType, first: Step, second: Step) -> bool:
    """Whether no jump leads around `first` to `second`."""
    return first.offset < second.offset and not any(
        is_jump(step) and step.offset < first.offset < step.argument <= second.offset
        for step in flow_of(code).steps
    )


def is_filled_first(loads: list[Load], variables: Variables) -> bool:
    """Whether the first of an array's loads overwrites all of it, before any other use."""
    first = loads[0]
    uses = sorted(uses_of(first), key=lambda use: use[0].offset)
    if not uses or not _fills(*uses[0], variables):
        return False
    fill = uses[0][1]
    fill = fill.users[0] if fill.op == "LOAD_ATTR" else fill
    later = [step for step, _ in uses[1:]] + [load.step for load in loads[1:]]
    own = flow_of(first.code).at
    return all(
        own.get(step.offset) is not step or always_precedes(first.code, fill, step)
        for step in later
    )


def _fills(array: Step, user: Step, variables: Variables) -> bool:
    if user.op == "LOAD_ATTR":
        return user.argument == "fill" and user.is_only_called
    if user.op in ("STORE_SUBSCR", "STORE_SLICE"):
        return array in user.operands[1] and all(map(_is_everything, user.operands[2:]))
    if not user.is_call or "where" in user.keywords:
        return False
    function = resolve(user.operands[0], variables)
    if function is np.copyto:
        return len(user.operands) == 3 and array in user.operands[1]
    is_numpys = isinstance(function, np.ufunc) or type(function) is type(np.sum)
    named = dict(zip(reversed(user.keywords), reversed(user.operands), strict=False))
    return is_numpys and array in named.get("out", ())


def _is_everything(index: Operand) -> bool:
    """`:`, `...`, or a tuple of those."""
    if len(index) != 1:
        return False
    if index[0].op in ("BUILD_SLICE", "BUILD_TUPLE"):
        return all(map(_is_everything, index[0].operands))
    return index[0].op == "LOAD_CONST" and index[0].argument in (None, ..., slice(None))
