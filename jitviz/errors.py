"""The exceptions that jitviz raises."""

from importlib import import_module
from types import ModuleType


class JitvizError(Exception):
    """The base of every error that jitviz raises."""


class UsageError(JitvizError, ValueError):
    """An argument, or the moment of a call, is wrong."""


class GraphError(JitvizError):
    """A graph breaks a rule of the IR."""


class ReplayError(JitvizError):
    """A trace does not hold for these inputs, or a traced value can no longer be had."""


class FormatError(JitvizError):
    """A file or message cannot be read or written."""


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
