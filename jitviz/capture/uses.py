"""Whether the traced code uses a piece of state, as far as the names in its bytecode tell."""

import dis
import inspect
from collections.abc import Callable, Iterable
from itertools import pairwise
from types import CodeType
from typing import Any

from jitviz.capture.bytecode import NAME_LOADS, SHARED_LOADS, start_of
from jitviz.runtime.surroundings import Slot, name_of

_GROWING = frozenset({"append", "extend", "add"})


class Uses:
    """`known_codes` gives the code that the call ran, or may have."""

    def __init__(self, known_codes: Callable[[], list[CodeType]]) -> None:
        self._known_codes = known_codes
        self._codes: dict[tuple[type, ...], list[CodeType]] = {}
        self._reads: dict[tuple[Any, ...], bool] = {}

    def reads(self, slot: Slot, *, before_storing: bool = False) -> bool:
        """Whether any code uses it, other than to count it up or append to it.

        With `before_storing`, a use after the same code has assigned to it does not count.
        """
        name = name_of(slot)
        key = (name, before_storing, *_classes_around(slot))
        if key not in self._reads:
            self._reads[key] = name is None or any(
                _reads(code, name, before_storing) for code in self._naming(slot, name)
            )
        return self._reads[key]

    def fills_first(self, slot: Slot) -> bool:
        """Whether some code's first use of an array is to fill it, as `x[:] = y` or `out=x` do."""
        name = name_of(slot)
        return name is not None and any(_fills_first(c, name) for c in self._naming(slot, name))

    def _naming(self, slot: Slot, name: str) -> list[CodeType]:
        classes = _classes_around(slot)
        if classes not in self._codes:
            self._codes[classes] = _with_callees(self._known_codes(), classes)
        return [code for code in self._codes[classes] if name in code.co_names + code.co_freevars]


def _classes_around(slot: Slot | None) -> tuple[type, ...]:
    classes = []
    while slot is not None:
        obj = slot.holder.obj
        classes.append(obj if isinstance(obj, type) else type(obj))
        slot = slot.holder.parent
    return tuple(classes)


def _with_callees(codes: list[CodeType], classes: Iterable[type]) -> list[CodeType]:
    """`codes`, the code inside them, and the methods of `classes` that they name, and so on."""
    members: dict[str, list[Any]] = {}
    for base in {base for cls in classes for base in cls.__mro__}:
        for name, member in vars(base).items():
            members.setdefault(name, []).append(getattr(member, "fget", member))
    found = {id(code): code for code in codes}
    pending = list(found.values())
    while pending:
        code = pending.pop()
        names = (*code.co_names, "forward")  # which a call reaches without naming it
        methods = [method for name in names for method in members.pop(name, ())]
        inner = [getattr(inspect.unwrap(method), "__code__", None) for method in methods]
        for callee in (*code.co_consts, *inner):
            if isinstance(callee, CodeType) and id(callee) not in found:
                found[id(callee)] = callee
                pending.append(callee)
    return list(found.values())


def _reads(code: CodeType, name: str, before_storing: bool) -> bool:
    steps = list(dis.get_instructions(code))
    stores = [step for step in steps if step.argval == name and step.opname.startswith("STORE_")]
    for step, following in pairwise(steps):
        if step.argval != name or step.opname not in SHARED_LOADS:
            continue
        # In `self.calls += 1`, the load and the store have one position.
        counted = any(start_of(store) == start_of(step) for store in stores)
        grown = isinstance(following.argval, str) and following.argval in _GROWING
        own = before_storing and any(store.offset < step.offset for store in stores)
        if not (counted or grown or own):
            return True
    return False


def _fills_first(code: CodeType, name: str) -> bool:
    steps = list(dis.get_instructions(code))
    for before, step, following in zip(steps, steps[1:], steps[2:], strict=False):
        # From Python 3.13 two loads may be one instruction, with the column of the first.
        merged = "_LOAD_FAST" in step.opname and step.argval[1] == name
        if not merged and (step.argval != name or step.opname not in NAME_LOADS):
            continue
        if following.opname == "STORE_FAST":  # it goes by another name from here
            name = following.argval
            continue
        known = slice(1 if merged else 2)
        alike = {other.opname for other in steps if start_of(other)[known] == start_of(step)[known]}
        # Only an augmented assignment swaps.
        assigned = alike & {"STORE_SUBSCR", "STORE_SLICE"} and "SWAP" not in alike
        keywords = code.co_consts[following.arg or 0] if following.opcode in dis.hasconst else ()
        called = following.argval == "fill" or before.argval == "copyto" or keywords == ("out",)
        return bool(assigned or called)
    return False
