"""The kernel's objects that have a view, and the names that the user knows them by."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from IPython import get_ipython
from IPython.core.interactiveshell import ExecutionInfo, ExecutionResult, InteractiveShell

from jitviz.display import living
from jitviz.views.base.source_table import clean
from jitviz.views.hosts.displays import cell_of
from jitviz.views.registry import kind_of

_MOST_ITEMS = 100  # of a list, tuple or dict, looked through for names
# Objects of these classes are parts of others, unless the user has a name for them.
_PARTS = ("Module", "Method", "BackendDebugInfo", "Memory")
_HELD = {"Watch": attrgetter("cache"), "Method": attrgetter("function.trace")}
# Keeps a tab from taking an object of a restarted kernel for its own.
_PROCESS = secrets.token_hex(4)
_promised: dict[str | None, object] = {}
_makers: dict[int, object] = {}  # the cell of each object, by the object's number
_OUTDATED = object()


class Listed(NamedTuple):
    obj: object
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


def outdate(run: ExecutionInfo) -> None:
    """Before a cell: `Out`, or uncollected garbage, may keep what its last run made for long."""
    cell = cell_of(run)
    _makers.update({number: _OUTDATED for number, maker in _makers.items() if maker == cell})


def note_makers(result: ExecutionResult | None) -> None:
    global _makers
    cell = cell_of(result.info if result else None)
    _makers = {number: _makers.get(number, cell) for number in living()}


def find_all() -> list[Listed]:
    """The newest first."""
    objects = living()
    names = _names({id(obj) for obj in objects.values()})
    held = {id(_part_of(obj)) for obj in objects.values()}
    found = []
    for number, obj in reversed(objects.items()):
        kind = kind_of(obj)
        if kind and (id(obj) in names or not (kind in _PARTS or id(obj) in held)):
            key, is_outdated = f"{_PROCESS}-{number}", _makers.get(number) is _OUTDATED
            found.append(Listed(obj, kind, key, names.get(id(obj), []), is_outdated))
    return found


def find(name: str | None, key: str | None) -> Listed | None:
    """What `name` holds now; with no name, the object with that key."""
    matches = (item for item in find_all() if (name in item.names if name else item.key == key))
    return next(matches, None)


def variable_of(obj: object) -> str:
    """What the user calls `obj` in the notebook, or "" where that is not known."""
    return _names({id(obj)}).get(id(obj), [""])[0] if get_ipython() else ""


def _part_of(obj: object) -> object:
    """The inner object, such as a watch's cache, that gets no row beside that of `obj`."""
    # Its constructor may still be running, and a method may be plain Python.
    with suppress(AttributeError, KeyError):
        return _HELD[kind_of(obj)](obj)
    return None


def _names(ids: set[int]) -> dict[int, list[str]]:
    """Variables first, then items of variables. No code of the user's objects runs."""
    namespace = InteractiveShell.instance().user_ns.copy() | _promised
    public = [name for name in namespace if type(name) is str and not name.startswith("_")]
    variables = [(name, namespace[name]) for name in public if name not in ("In", "Out")]
    names: dict[int, list[str]] = {}
    for name, value in variables:
        if id(value) in ids:
            names.setdefault(id(value), []).append(clean(name))
    for name, value in variables:
        for key, item in _items(value):
            if id(item) in ids and type(key) in (int, str):
                names.setdefault(id(item), []).append(clean(f"{name}[{key!r}]"))
    return names


def _items(value: object) -> list[tuple[object, object]]:
    if type(value) is list or type(value) is tuple:
        return list(enumerate(value[:_MOST_ITEMS]))
    return list(islice(value.items(), _MOST_ITEMS)) if type(value) is dict else []
