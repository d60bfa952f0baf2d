"""The exceptions that jitviz raises, and its warning."""

import sys
import warnings
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jitviz.traces.trace import Trace


class JitvizError(Exception):
    """The base of every error that jitviz raises."""


class JitvizWarning(UserWarning):
    """The class of every warning that jitviz gives."""


def warn_caller(message: str) -> None:
    """Warn at the line that called jitviz, however deep this is."""
    frame, level = sys._getframe(), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("jitviz."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, JitvizWarning, stacklevel=level)


class UsageError(JitvizError, ValueError):
    """An argument, or the moment of a call, is wrong."""


class GraphError(JitvizError):
    """A graph breaks a rule of the IR."""


class ReplayError(JitvizError):
    """A trace does not hold for these inputs, or a traced value can no longer be had."""

    _node: int | None = None  # the id of the node that refused


class PatchError(ReplayError, UsageError):
    """A patch does not fit its value, or the recorded ops do not hold with it."""


# The mend that most refusals of a replay end with.
RETRACE = "Trace again with this input."


def refused_at(node_id: int, message: str) -> ReplayError:
    error = ReplayError(message)
    error._node = node_id
    return error


def refusing_node(error: Exception) -> int | None:
    return error._node if isinstance(error, ReplayError) else None


class NonFiniteError(JitvizError):
    """A watch has stopped a training loop. `found` is `trace.first_nonfinite()`.

    >>> import torch
    >>> weight = torch.zeros(1, requires_grad=True)
    >>> try:
    ...     with jv.watch(nonfinite="raise"):
    ...         weight.log().sum().backward()
    ...         torch.optim.SGD([weight], lr=0.1).step()
    ... except jv.NonFiniteError as error:
    ...     print(error.step, error.found.op)
    0 aten.log.default
    """

    def __init__(self, message: str, step: int, trace: "Trace", found: Any) -> None:
        super().__init__(message)
        self.step = step
        self.trace = trace
        self.found = found

    def __reduce__(self) -> tuple[object, ...]:
        # Another process gets the words, since the trace holds the live weights.
        return type(self), (str(self), self.step, None, None)


class FormatError(JitvizError):
    """A file or message cannot be read or written."""


class LoweringError(JitvizError):
    """A graph cannot be lowered, or no choice of precision meets a tolerance."""


class ErrorWithHandles(JitvizError):
    """An error of a lowered module. Its text has the handles, so a log can be symbolicated."""

    def __init__(self, cause: str, handles: Iterable[int] = (), module_id: str = "") -> None:
        super().__init__(cause)
        self.handles = tuple(handles)
        self._module_id = module_id
        self._explanation = ""  # the hierarchy and traceback, where debug info was at hand

    def __str__(self) -> str:
        handles = " ".join(map(str, self.handles))
        tag = f"[jitviz module {self._module_id or 'unknown'}, debug handles {handles}]"
        return "\n".join(filter(None, [self.args[0], handles and tag, self._explanation]))


def explained(error: ErrorWithHandles, module_id: str, explanation: str = "") -> ErrorWithHandles:
    """Tell the error which module its handles belong to, and what they stand for."""
    error._module_id, error._explanation = module_id, explanation
    return error


class BackendError(ErrorWithHandles):
    """A back end failed. The text holds the debug handles, so a log is enough to symbolicate.

    >>> jv.lower(jv.trace(np.take, (np.ones(2), np.array([0]))))(np.ones(2), np.array([5]))
    Traceback (most recent call last):
    jitviz.errors.BackendError: ...numpy.take...
    """

    @property
    def debug_handles(self) -> tuple[int, ...]:
        """The handles, innermost first."""
        return self.handles

    def push_debug_handle(self, handle: int) -> None:
        """Add a caller's handle."""
        self.handles += (handle,)


class GuardError(ErrorWithHandles, ReplayError):
    """A guard of a lowered module fails where no IR is at hand to name its line."""


class MissingExtraError(JitvizError, ImportError):
    """An optional dependency is not installed."""


class VersionError(MissingExtraError):
    """The installed release of a dependency lacks what a feature needs."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"this needs {module}, which is not installed: install jitviz with its '{extra}' extra"
        ) from error
