"""`jv.scope`: a level of scope by name."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from jitviz.capture.patches import discard
from jitviz.capture.recorder import THREAD
from jitviz.errors import UsageError


def scope(name: str) -> Any:
    """Group the ops of a `with` block, or of a decorated function. Outside a trace, do nothing."""
    if not isinstance(name, str) or not name:
        raise UsageError(f"jv.scope takes a name, as in @jv.scope('attention'), not {name!r}")
    manager: AbstractContextManager[None] = _scope(name)
    return manager


@contextmanager
def _scope(name: str) -> Iterator[None]:
    states = [recorder.state for recorder in THREAD.recorders if recorder.recording]
    with ExitStack() as opened:
        for state in states:
            state.push_scope(name)
            # Not `pop_scope`: generators and tasks may leave their scopes in any order.
            opened.callback(discard, state._named, state._named[-1])
        try:
            yield
        except Exception as error:
            for state in states:
                if state._locator and state._named:
                    state._locator.note_unwinding(error)
            raise
