"""Changes to libraries that last only while some thread is tracing."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from types import FrameType, ModuleType
from typing import Any

_ABSENT = object()


class SharedPatch:
    """Applied while it has at least one user, in any thread.

    `apply` registers each undo step on the stack before it makes the change, so that an
    interrupt between the two leaves nothing behind.
    """

    def __init__(self, apply: Callable[[ExitStack], None]) -> None:
        self._apply = apply
        self._users: set[int] = set()
        self._undo = ExitStack()
        self._reset_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset_lock)

    def _reset_lock(self) -> None:
        self._lock = threading.RLock()

    def use(self, cleanup: ExitStack) -> None:
        cleanup.callback(self._release, id(cleanup))
        with self._lock:
            first = not self._users
            self._users.add(id(cleanup))
            if first:
                self._apply(self._undo)

    def _release(self, user: int) -> None:
        with self._lock:
            self._users.discard(user)
            if not self._users:
                self._undo.close()


def set_attribute(undo: ExitStack, cls: type, name: str, replacement: Any) -> None:
    undo.callback(_restore, cls, name, vars(cls).get(name, _ABSENT))
    setattr(cls, name, replacement)


def _restore(cls: type, name: str, original: Any) -> None:
    if original is not _ABSENT:
        setattr(cls, name, original)
    elif name in vars(cls):
        delattr(cls, name)


def intercepting_class(
    module: ModuleType, stand_ins: Mapping[str, Any], applies: Callable[[FrameType], bool]
) -> type:
    """A class for `module` that hands out `stand_ins` to the frames for which `applies` holds.

    The module's own dict stays as it is, so other threads and other callers get the real
    functions, and one assignment to `__class__` takes the whole patch off.
    """
    own = vars(module)

    def lookup(name: str) -> property:
        original = getattr(module, name)

        def get(_: ModuleType) -> Any:
            current = own.get(name, original)
            return stand_ins[name] if current is original and applies(sys._getframe(1)) else current

        return property(get, lambda _, item: own.update({name: item}), lambda _: own.pop(name))

    members = {name: lookup(name) for name in stand_ins}
    return type(type(module).__name__, (type(module),), {"__slots__": (), **members})


def set_class(undo: ExitStack, module: ModuleType, cls: type) -> None:
    undo.callback(setattr, module, "__class__", type(module))
    module.__class__ = cls


class _ImportWatcher:
    """An import hook that calls back as soon as one module has run."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name = name
        self._callback = callback
        self._thread = threading.get_ident()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name or threading.get_ident() != self._thread:
            return None
        self._name = ""  # leave the search below to the other finders
        try:
            spec = find_spec(name)
        finally:
            self._name = name
        if spec and spec.loader:
            loader: Any = spec.loader
            run = loader.exec_module

            def run_then_call(module: ModuleType) -> None:
                vars(loader).pop("exec_module", None)
                run(module)
                if self in sys.meta_path:
                    self._callback()

            loader.exec_module = run_then_call
        return spec


@contextmanager
def when_imported(name: str, callback: Callable[[], None]) -> Iterator[None]:
    """Call back now if the module is loaded, or else if this thread imports it in the block."""
    if name in sys.modules:
        callback()
        yield
        return
    watcher = _ImportWatcher(name, callback)
    try:
        sys.meta_path.insert(0, watcher)
        yield
    finally:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not watcher]
