"""The kernel's objects that have a view, and the names that the user knows them by."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

from IPython import get_ipython

from jitviz.display import living
from jitviz.views.lab.reruns import is_outdated
from jitviz.views.registry import FEEDS
from jitviz.views.source_table import clean

_MOST_ITEMS = 100  # of a list, tuple or dict, looked through for names
# Objects of these classes are parts of others, unless the user has a name for them.
_PARTS = ("Module", "Method", "BackendDebugInfo")
_HELD = {"Watch": attrgetter("cache"), "Method": attrgetter("_function._trace")}
# Keeps a tab from taking an object of a restarted kernel for its own.
_PROCESS = secrets.token_hex(4)
_promised: dict[str | None, object] = {}


class Found(NamedTuple):
    obj: Any
    kind: str  # its class's entry in FEEDS
    key: str
    names: list[str]
    is_outdated: bool  # its cell has run again


@contextmanager
def promised(name: str | None, obj: object) -> Iterator[None]:
    """List `obj` under the variable that gets it only when the block has ended."""
    _promised[name] = obj
    try:
        yield
    finally:
        _promised.pop(name, None)


def find_all() -> list[Found]:
    """The newest first."""
    objects = living()
    names = _names({id(obj) for obj in objects.values()})
    held = {id(_part_of(obj)) for obj in objects.values()}
    found = []
    for number, obj in reversed(objects.items()):
        kind = _kind_of(obj)
        if kind and (id(obj) in names or not (kind in _PARTS or id(obj) in held)):
            key = f"{_PROCESS}-{number}"
            found.append(Found(obj, kind, key, names.get(id(obj), []), is_outdated(number)))
    return found


def find(name: str | None, key: str | None) -> Found | None:
    """What `name` holds now; with no name, the object with that key."""
    matches = (item for item in find_all() if (name in item.names if name else item.key == key))
    return next(matches, None)


def variable_of(obj: object) -> str:
    """What the user calls `obj` in the notebook, or "" where that is not known."""
    return _names({id(obj)}).get(id(obj), [""])[0] if get_ipython() else ""


def _kind_of(obj: object) -> str:
    return next((cls.__name__ for cls in type(obj).__mro__ if cls.__name__ in FEEDS), "")


def _part_of(obj: Any) -> object:
    """The object that `obj` stands for in a list."""
    # Its constructor may still be running, and a method may be plain Python.
    with suppress(AttributeError, KeyError):
        return _HELD[_kind_of(obj)](obj)
    return None


def _names(ids: set[int]) -> dict[int, list[str]]:
    """Variables first, then items of variables. No code of the user's objects runs."""
    shell: Any = get_ipython()
    variables = [
        (name, value)
        for name, value in (shell.user_ns.copy() | _promised).items()
        if type(name) is str and not name.startswith("_") and name not in ("In", "Out")
    ]
    names: dict[int, list[str]] = {}
    for name, value in variables:
        if id(value) in ids:
            names.setdefault(id(value), []).append(clean(name))
    for name, value in variables:
        for key, item in _items(value):
            if id(item) in ids and type(key) in (int, str):
                names.setdefault(id(item), []).append(clean(f"{name}[{key!r}]"))
    return names


def _items(value: Any) -> list[tuple[Any, Any]]:
    if type(value) is dict:
        return list(islice(value.items(), _MOST_ITEMS))
    return list(enumerate(value[:_MOST_ITEMS])) if type(value) in (list, tuple) else []
