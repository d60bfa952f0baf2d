"""The stand-ins of one trace, for libraries whose own arrays cannot be watched."""

import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from typing import TypeGuard, TypeVar

from jitviz.capture.call_hook import heard
from jitviz.dialects import Wrapper
from jitviz.ir import Array, Value, map_leaves
from jitviz.runtime.state.objects import new_tuple, replace_leaves

_Object = TypeVar("_Object")


class StandIn(Wrapper):
    """What the program holds in place of an array. Once its trace has ended it only forwards."""

    __slots__ = ("__weakref__", "_recorder", "_value")
    _recorder: Callable[[], object]  # a weak reference
    _value: Value
    _data: Array


class StandIns:
    """Knows which stand-ins are this trace's, and puts the real arrays back."""

    def __init__(self, recorder: Callable[[], object], externals: Container[Value]) -> None:
        self._recorder = recorder
        self._externals = externals
        # These three go by an object's id.
        self.alive: dict[int, weakref.ref[StandIn]] = {}
        self.entered: dict[int, StandIn] = {}  # for each array from outside
        self._rebuilt: dict[int, tuple[object, object]] = {}
        self.followed: set[str] = set()  # packages that get stand-ins, as the user's code does
        self.before_first: list[Callable[[], None]] = []  # hooks that cost too much until then

    def expect(self) -> None:
        """Call before a stand-in is made."""
        while self.before_first:
            self.before_first.pop()()

    def owns(self, obj: object) -> TypeGuard[StandIn]:
        return isinstance(obj, StandIn) and obj._recorder is self._recorder

    def known(self, obj: object) -> Value | None:
        """The value of `obj`, which the stand-ins of inner traces may wrap."""
        while isinstance(obj, StandIn):
            if obj._recorder is self._recorder:
                return obj._value
            obj = obj._data
        return None

    def note_rebuilt(self, original: object, rebuilt: object) -> None:
        """Have `unwrap` give back the very tuple that was rebuilt around stand-ins."""
        self._rebuilt[id(rebuilt)] = (rebuilt, original)

    def original_of(self, obj: object) -> object:
        """What `obj` was before stand-ins were put in for it, or in it."""
        if id(obj) in self._rebuilt:
            return self._rebuilt[id(obj)][1]
        return obj._data if self.owns(obj) and obj._value.buffer in self._externals else obj

    def real(self, obj: object) -> Array:
        return obj._data if self.owns(obj) else obj

    def unwrap(self, obj: _Object) -> _Object:
        """Put the real arrays back, throughout `obj`."""
        return replace_leaves(obj, self.real, dict(self._rebuilt)) if self.alive else obj

    def release(self) -> None:
        """Stop holding any, so that those still alive are the ones that the program stored."""
        self.entered.clear()
        self._rebuilt.clear()


def outlived(obj: object) -> object:
    """`obj` without the stand-ins of traces that have ended."""
    while isinstance(obj, StandIn) and not getattr(obj._recorder(), "recording", False):
        obj = obj._data
    return obj


def call_on_real(
    function: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    kind: type[_Object],
    real_of: Callable[[_Object], Array],
) -> tuple[Array, _Object | None]:
    """Call `function` with `real_of(item)` for each item of this kind among its arguments.

    Returns the result, and the item that stands for it if it is an argument, as after a write.
    """
    lent: dict[int, tuple[_Object, Array]] = {}

    def replace(leaf: object) -> object:
        if isinstance(leaf, tuple):  # a named one
            return new_tuple(type(leaf), dict(enumerate(map(replace, leaf))))
        if not isinstance(leaf, kind):
            return leaf
        if id(leaf) not in lent:
            lent[id(leaf)] = leaf, real_of(leaf)
        return lent[id(leaf)][1]

    try:
        result = heard(function, *map_leaves((args, dict(kwargs)), replace))
        return result, next((item for item, real in lent.values() if real is result), None)
    finally:
        lent.clear()  # `replace` refers to itself, so it lasts until the next collection
