"""What a callback or a returned function holds, where no jaxpr and no argument's tree shows it."""

from contextlib import suppress
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import jax

from jitviz.capture.bytecode import is_users_code
from jitviz.capture.python_state import hidden
from jitviz.dialects import Wrapper
from jitviz.ir.files import is_users_class
from jitviz.runtime.state.contents import contents_of, is_users_module, same_state
from jitviz.runtime.state.objects import PRIMITIVES


def held_by(root: object) -> list[Any]:
    """`root`, and all that it leads to outside libraries' modules."""
    found, seen = [root], set()
    for item in found:
        if type(item) not in PRIMITIVES and id(item) not in seen and not is_traceable(item):
            seen.add(id(item))
            found += _parts_of(item)
    return found


def is_traceable(item: object) -> bool:
    return issubclass(type(item), Wrapper) or isinstance(item, jax.Array)


def _parts_of(item: Any) -> list[Any]:
    if type(item) is FunctionType and not is_users_code(item.__code__):
        cells = []
        for cell in item.__closure__ or ():
            with suppress(ValueError):  # not assigned yet
                cells.append(cell.cell_contents)
        return cells
    if isinstance(item, ModuleType) and not is_users_module(item):
        return []
    if isinstance(item, partial):
        return [item.func, item.args, item.keywords]
    contents = contents_of(item) or {}
    return [*contents, *contents.values(), *filter(is_users_class, type(item).__mro__)]


class Unchanged:
    """Calling it raises unless a callback would still find what it found when it was recorded."""

    def __init__(self, callbacks: list[object]) -> None:
        self._callbacks = callbacks
        self._held = self._state()
        self.has_arrays = any(map(is_traceable, self._held))

    def _state(self) -> tuple[object, ...]:
        held = held_by(self._callbacks)
        stateful = (item for item in held if hidden.is_stateful_class(type(item)))
        return *held, *map(hidden.state_of, stateful)

    def __call__(self) -> None:
        if not same_state(self._held, self._state()):
            raise RuntimeError(
                "a variable that its callback reads has changed since it ran. "
                "Pass that to the callback as an argument"
            )

    def __eq__(self, other: object) -> bool:
        """It is a node's keyword, which must not make two graphs differ."""
        return type(other) is Unchanged

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "<what the callback reads>"
