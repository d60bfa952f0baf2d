"""Seeing each read of an object's attributes, however the code spells it."""

import sys
import threading
from types import CodeType, WrapperDescriptorType
from typing import Any

from jitviz.runtime.contents import ABSENT, class_member

# Every call of a module reads these, which are not state of the program's own.
_MACHINERY = frozenset(
    {
        *("__class__", "_parameters", "_buffers", "_modules", "_call_impl", "_compiled_call_impl"),
        *("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"),
    }
)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_PLAIN_LOOKUPS = tuple(
    vars(cls)["__getattribute__"] for cls in (object, dict, list) if "__getattribute__" in vars(cls)
)

# An attribute's name, the id of the reading code, the offset in it, and the id of what it got.
Read = tuple[str, int, int, int]

_lock = threading.RLock()
_logs: tuple["AttributeLog", ...] = ()
_plain_lookup, _caller = object.__getattribute__, sys._getframe


def _logging_lookup(self: Any, name: str) -> Any:
    if name in _MACHINERY:
        return _plain_lookup(self, name)
    found = ABSENT
    try:
        found = _plain_lookup(self, name)
        return found
    finally:
        frame = _caller().f_back
        if frame is not None:
            code = frame.f_code
            for log in _logs:
                log.reads.get(id(self), log.elsewhere)[name, id(code), frame.f_lasti, id(found)] = (
                    code
                )


class AttributeLog:
    """Until `close`, the classes that it watches have a `__getattribute__` that reports here."""

    def __init__(self) -> None:
        self.reads: dict[int, dict[Read, CodeType]] = {}  # by the id of a watched object, in order
        self.elsewhere: dict[Read, CodeType] = {}  # from other instances of the same classes
        self._classes: dict[type, bool] = {}

    def watch(self, obj: Any) -> None:
        if self.watch_class(type(obj)):
            self.reads.setdefault(id(obj), {})

    def watch_class(self, cls: type) -> bool:
        """False if it is compiled, or looks attributes up in a way of its own."""
        global _logs
        if cls not in self._classes:
            with _lock:
                is_open = cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
                self._classes[cls] = is_open and _looks_up_plainly(cls)
                if self not in _logs:
                    _logs = (*_logs, self)
                if self._classes[cls]:
                    type.__setattr__(cls, "__getattribute__", _logging_lookup)
        return self._classes[cls]

    def watches(self, cls: type) -> bool:
        return self._classes.get(cls, False)

    def close(self) -> None:
        global _logs
        with _lock:
            _logs = tuple(log for log in _logs if log is not self)
            for cls in self._classes:
                is_patched = vars(cls).get("__getattribute__") is _logging_lookup
                if is_patched and not any(log.watches(cls) for log in _logs):
                    type.__delattr__(cls, "__getattribute__")


def _looks_up_plainly(cls: type) -> bool:
    """Its subclasses count too, since ours would hide a lookup that they get from a mixin."""
    lookup = class_member(cls, "__getattribute__")
    is_plain = type(lookup) is WrapperDescriptorType and lookup in _PLAIN_LOOKUPS
    subclasses: list[type] = type.__subclasses__(cls)
    return (is_plain or lookup is _logging_lookup) and all(
        "__getattribute__" in vars(subclass) or _looks_up_plainly(subclass)
        for subclass in subclasses
    )
