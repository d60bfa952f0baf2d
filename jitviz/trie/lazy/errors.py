"""Errors of lazy ops, which name the line that recorded the op."""

from functools import cache

from jitviz.errors import JitvizError
from jitviz.ir import Stack


class LazyError(JitvizError):
    """An op failed. The error is also of the class that NumPy raised."""

    __init__ = Exception.__init__
    __str__ = Exception.__str__

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return LazyError, self.args


@cache
def _also(kind: type) -> type[LazyError]:
    return type(kind.__name__, (LazyError, kind), {"__module__": "jitviz.lazy"})


def failure_of(op: str, error: Exception, stack: Stack | None) -> Exception:
    if isinstance(error, JitvizError):
        return error
    kind: type = type(error)
    failure = _also(kind)(f"{error}\n{op} was recorded at\n{stack or '  an unknown line'}")
    failure.__cause__ = error
    return failure
