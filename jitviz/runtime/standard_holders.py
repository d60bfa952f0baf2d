"""What the standard library's own holders of state have in them."""

import gc
import queue
import threading
import weakref
from collections import ChainMap
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any

from jitviz.dialects import per_class
from jitviz.runtime.objects import branch_kind

Reader = Callable[[Any], dict[str, Any]]


def _attributes(*names: str) -> Reader:
    return lambda obj: {name: vars(obj)[name] for name in names if name in vars(obj)}


def _variable(variable: ContextVar[Any]) -> dict[str, Any]:
    with suppress(LookupError):
        return {"get()": variable.get()}
    return {}


# Their other attributes are locks and bookkeeping.
_READERS: dict[type, Reader] = {
    ChainMap: _attributes("maps"),
    queue.Queue: _attributes("queue"),
    threading.Event: _attributes("_flag"),
    weakref.WeakKeyDictionary: _attributes("data"),
    weakref.WeakValueDictionary: _attributes("data"),
    threading.local: lambda local: dict(vars(local)),
    ContextVar: _variable,
    MappingProxyType: lambda proxy: {"<mapping>": gc.get_referents(proxy)[0]},
    weakref.ref: lambda reference: {"<target>": reference()},
}


@per_class
def reader_of(cls: type) -> Reader | None:
    """What gives an instance's state by name, if this is such a class."""
    if branch_kind(cls):  # a subclass whose attributes are all in sight
        return None
    return next((_READERS[base] for base in cls.__mro__ if base in _READERS), None)


def only_stores(cls: type, method: str) -> bool:
    """Whether this method puts something in, and tells nothing of what was there."""
    is_storing = method in ("put", "put_nowait", "set", "clear", "__setitem__")
    return is_storing and cls in _READERS


def store(holder: Any, name: str, item: Any) -> None:
    if isinstance(holder, ContextVar):
        holder.set(item)
    else:
        setattr(holder, name, item)
