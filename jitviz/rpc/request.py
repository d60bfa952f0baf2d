"""A call that is ready to go out."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from jitviz.errors import UsageError
from jitviz.ir import Stack
from jitviz.rpc.log import Entry
from jitviz.rpc.message import Failure


@dataclass(slots=True, eq=False)
class Request:
    """A message, and what makes a result or an error of its reply."""

    message: bytes
    entry: Entry
    finish: Callable[[Any], Any]
    explain: Callable[[Failure], tuple[Exception, Stack | None]]


def check_timeout(timeout: object) -> None:
    if not isinstance(timeout, Real) or not float(timeout) >= 0:
        raise UsageError(f"a timeout is a number of seconds, not {timeout!r}")
