"""What one trace keeps track of for NumPy."""

import gc
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from operator import is_not
from types import CellType, FrameType
from typing import Any

import numpy as np

from jitviz.capture.frames import store_variables
from jitviz.capture.numpy import border, creation, stand_ins
from jitviz.capture.numpy.traced import Traced, wrap
from jitviz.capture.patches import Cleanup
from jitviz.capture.recorder import Recorder
from jitviz.dialects import plain
from jitviz.dialects.numpy import DIALECT
from jitviz.ir import Form, Kind, Value
from jitviz.runtime.objects import branch_kind, children_of, replace_leaves, set_child

__all__ = ["NumpyCapture", "stand_ins"]

# Searching the heap costs in proportion to the number of objects sought.
_MOST_SOUGHT = 200


class NumpyCapture:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.alive: dict[int, weakref.ref[Traced]] = {}
        self.guarded: set[tuple[Value, str]] = set()
        self._constants: dict[tuple[Any, ...], tuple[Value, str]] = {}
        self._entered: dict[int, Traced] = {}
        self._owners: dict[int, Value] = {}
        self._rebuilt: dict[int, tuple[Any, Any]] = {}
        self._border = Cleanup()
        self._root: FrameType | None = None

    def start(self, cleanup: Cleanup, root: FrameType | None) -> None:
        self._root = root
        creation.PATCH.use(cleanup)
        border.start_apart(cleanup)
        cleanup.callback(self.open_border)

    def guard_border(self) -> None:
        """Call before a stand-in is made. Until then, a trace need not pay for the hook."""
        root, self._root = self._root, None
        if root is not None:
            border.guard(self._border, root)

    def open_border(self) -> None:
        self._root = None
        self._border.close()

    def enter(self, array: Any, kind: Kind, label: str | None) -> tuple[Any, Value]:
        """Add an array from outside. Returns its stand-in, which is one for each object."""
        if self.owns(array):  # a block made it, and now declares it an input
            array = array._data
        owner = plain(array)
        while isinstance(getattr(owner, "base", None), np.ndarray):
            owner = owner.base
        observed = DIALECT.type_of(array)
        scalar = observed.form is Form.SCALAR
        base = None if scalar else self._owners.get(id(owner))
        value = self._recorder.external(
            (plain(array), observed, base), DIALECT.layout(plain(array)), kind, label
        )
        if scalar:
            return wrap(self._recorder, array, value), value
        self._owners.setdefault(id(owner), value)
        if id(array) not in self._entered:
            self._entered[id(array)] = wrap(self._recorder, array, value)
        return self._entered[id(array)], value

    def entered(self, array: Any) -> Traced | None:
        return self._entered.get(id(array))

    def owns(self, obj: Any) -> bool:
        return isinstance(obj, Traced) and obj._recorder is self._recorder.weak

    def constant(self, array: np.ndarray) -> Value:
        """The value of a plain operand: one node, for as long as its data stays the same."""
        key, digest = _memory_key(array), DIALECT.digest(array)
        known = self._constants.get(key)
        if known is None or known[1] != digest:
            known = self._constants[key] = (self._recorder.constant(array), digest)
        return known[0]

    def forget(self, array: np.ndarray) -> None:
        """Give `array` a new constant next time: its present one may be written through a view."""
        self._constants.pop(_memory_key(array), None)

    def note_rebuilt(self, original: tuple[Any, ...], rebuilt: tuple[Any, ...]) -> None:
        """Have `unwrap` give back the very tuple that was rebuilt around stand-ins."""
        self._rebuilt[id(rebuilt)] = (rebuilt, original)

    def original_of(self, obj: Any) -> Any:
        """What `obj` was before stand-ins were put in for it, or in it."""
        if id(obj) in self._rebuilt:
            return self._rebuilt[id(obj)][1]
        from_outside = self.owns(obj) and obj._value.buffer in self._recorder.recall.originals
        return obj._data if from_outside else obj

    def unwrap(self, obj: Any) -> Any:
        """Put the real arrays back, throughout `obj`."""
        return replace_leaves(obj, self._real, dict(self._rebuilt)) if self.alive else obj

    def _real(self, obj: Any) -> Any:
        return obj._data if self.owns(obj) else obj

    def unwrap_variables(self, variables: Any, names: Iterable[str]) -> bool:
        changed = False
        for name in names:
            if name in variables and (real := self.unwrap(variables[name])) is not variables[name]:
                variables[name] = real
                changed = True
        return changed

    def unwrap_frame(self, frame: FrameType) -> None:
        own = dict(frame.f_locals) if frame.f_locals is not frame.f_globals else {}
        if self.unwrap_variables(own, list(own)):
            store_variables(frame, own)
        self.unwrap_variables(frame.f_globals, frame.f_code.co_names)

    def survivors(self) -> list[Traced]:
        return [traced for ref in self.alive.values() if (traced := ref()) is not None]

    def close(self) -> None:
        """Replace the stand-ins that the program stored where nobody has looked."""
        self._entered.clear()
        self._rebuilt.clear()
        survivors = self.survivors()
        if not survivors:
            return
        if len(survivors) <= _MOST_SOUGHT:
            holders = gc.get_referrers(*survivors)
        else:
            sought = set(map(id, survivors))
            holders = [
                holder
                for holder in gc.get_objects()
                if not sought.isdisjoint(map(id, gc.get_referents(holder)))
            ]
        tuples = [holder for holder in holders if isinstance(holder, tuple)][:_MOST_SOUGHT]
        for holder in holders + (gc.get_referrers(*tuples) if tuples else []):
            if holder is not survivors and holder is not holders and holder is not tuples:
                self._unwrap_holder(holder)

    def _unwrap_holder(self, holder: Any) -> None:
        if hasattr(type(holder), "cache_clear"):
            holder.cache_clear()  # a `functools.lru_cache`, whose entries cannot be replaced
        elif type(holder) is CellType:
            holder.cell_contents = self._unwrap_item(holder.cell_contents)
        elif issubclass(type(holder), set):
            items = list(map(self._unwrap_item, holder))
            if any(map(is_not, items, holder)):
                set.clear(holder)
                set.update(holder, items)
        elif branch_kind(type(holder)) and not isinstance(holder, tuple):
            for key, child in (children_of(holder) or {}).items():
                if (real := self._unwrap_item(child)) is not child:
                    set_child(holder, key, real)
            if issubclass(type(holder), dict):
                self._unwrap_keys(holder)

    def _unwrap_keys(self, holder: dict[Any, Any]) -> None:
        base: Any = OrderedDict if isinstance(holder, OrderedDict) else dict
        keys, items = list(base.keys(holder)), list(base.values(holder))
        reals = list(map(self._unwrap_item, keys))
        if any(map(is_not, reals, keys)):
            base.clear(holder)
            for key, item in zip(reals, items, strict=True):
                set_child(holder, key, item)

    def _unwrap_item(self, item: Any) -> Any:
        holds_one = issubclass(type(item), tuple) and any(map(self.owns, item))
        return self.unwrap(item) if holds_one else self._real(item)


def _memory_key(array: np.ndarray) -> tuple[Any, ...]:
    return array.__array_interface__["data"][0], array.shape, array.strides
