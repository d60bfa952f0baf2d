"""Which asyncio tasks a trace covers: the one that started it, and those started inside it."""

from __future__ import annotations

import sys
import threading
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

_ENTERED: ContextVar[tuple[TaskOwner, ...]] = ContextVar("jitviz_traces", default=())


class TaskOwner:
    """A trace covers the asyncio task that started it, and those started inside it."""

    def __init__(self, task: Any) -> None:
        self._task = task
        self._thread = threading.get_ident()

    def enter(self) -> None:
        _ENTERED.set((*_ENTERED.get(), self))

    def leave(self) -> None:
        self._task = None
        _ENTERED.set(tuple(owner for owner in _ENTERED.get() if owner is not self))

    def is_elsewhere(self) -> bool:
        """Whether the running code is another task's, which got its turn at an `await`."""
        if self in _ENTERED.get() or threading.get_ident() != self._thread:
            return False
        # A block that was entered by hand, as in one notebook cell, may outlast its task.
        return self._task is not None and not self._task.done()


def task_owner() -> TaskOwner | None:
    """The owner for a trace that starts now, if an asyncio task is running."""
    with suppress(KeyError, RuntimeError):
        task = sys.modules["asyncio"].current_task()
        return task and TaskOwner(task)
    return None
