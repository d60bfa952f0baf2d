"""The exceptions that jitviz raises, and its warning."""

from collections.abc import Iterable
from importlib import import_module
from types import ModuleType


class JitvizError(Exception):
    """The base of every error that jitviz raises."""


class JitvizWarning(UserWarning):
    """The class of every warning that jitviz gives."""


class UsageError(JitvizError, ValueError):
    """An argument, or the moment of a call, is wrong."""


class GraphError(JitvizError):
    """A graph breaks a rule of the IR."""


class ReplayError(JitvizError):
    """A trace does not hold for these inputs, or a traced value can no longer be had."""

    _node: int | None = None  # the id of the node that refused


class FormatError(JitvizError):
    """A file or message cannot be read or written."""


class LoweringError(JitvizError):
    """A graph cannot be lowered, or no choice of precision meets a tolerance."""


class BackendError(JitvizError):
    """A back end failed. The text holds the debug handles, so a log is enough to symbolicate."""

    def __init__(self, cause: str, handles: Iterable[int] = (), module_id: str = "") -> None:
        super().__init__(cause)
        self.handles = tuple(handles)
        self._module_id = module_id
        self._explanation = ""  # the hierarchy and traceback, where debug info was at hand

    @property
    def debug_handles(self) -> tuple[int, ...]:
        """The handles, innermost first."""
        return self.handles

    def push_debug_handle(self, handle: int) -> None:
        """Add a caller's handle."""
        self.handles += (handle,)

    def __str__(self) -> str:
        tag = handle_tag(self._module_id, self.handles) if self.handles else ""
        return "\n".join(filter(None, [self.args[0], tag, self._explanation]))


def handle_tag(module_id: str, handles: Iterable[int]) -> str:
    """The line of an error that `jv.symbolicate` reads."""
    return f"[jitviz module {module_id or 'unknown'}, debug handles {' '.join(map(str, handles))}]"


class MissingExtraError(JitvizError, ImportError):
    """An optional dependency is not installed."""


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"this needs {module}, which is not installed: install jitviz with its '{extra}' extra"
        ) from error
