"""`jv.scope`: a scope that the program opens by name."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from jitviz.capture.patches import discard
from jitviz.capture.recorder import recording
from jitviz.errors import UsageError


def scope(name: str) -> Any:
    """Group the ops of a `with` block, or of a decorated function. Outside a trace, do nothing.

    >>> t = jv.trace(jv.scope("flip")(lambda x: -x), np.ones(2))
    >>> t.graph.node(1).scope.path
    'flip'
    """
    if not isinstance(name, str) or not name:
        raise UsageError(f"jv.scope takes a name, as in @jv.scope('attention'), not {name!r}")
    return _scope(name)


@contextmanager
def _scope(name: str) -> Iterator[None]:
    states = [recorder.state for recorder in recording()]
    with ExitStack() as opened:
        for state in states:
            # Not `pop_scope`: generators and tasks may leave their scopes in any order.
            opened.callback(discard, state.named_scopes, state.push_scope(name))
        for recorder in recording()[-1:]:
            for capture in recorder.captures.values():
                opened.enter_context(capture.named_scope(name))
        try:
            yield
        except Exception as error:
            for state in states:
                if state.locator and state.named_scopes:
                    state.locator.note_unwinding(error)
            raise
