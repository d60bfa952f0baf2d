"""Which libraries must be given real arrays, and which can be traced through."""

import inspect
import sys
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from os import walk
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from jitviz.capture.bytecode import is_users_frame
from jitviz.capture.call_hook import HOOK
from jitviz.capture.recorder import THREAD
from jitviz.ir import Origin
from jitviz.ir.files import origin_of

# These go by an object's exact type, or hand it to a library that does.
_OPAQUE = frozenset(
    {"xarray", "dask", "seaborn", "plotly", "altair", "bokeh", "polars", "numpy.ma"}
    | {"json", "csv", "sqlite3", "statistics", "fractions", "decimal", "datetime", "calendar"}
    | {"time", "plistlib", "xmlrpc"}
)
# Parts of such libraries that are thin layers over NumPy. A call of one is traced to its end.
THIN_LAYERS = (
    *("scipy.special", "scipy.fft._helper"),
    *("sklearn.utils._indexing", "sklearn.utils.extmath"),
)
# These take a stand-in for what it stands for, or only pass it on.
_TRACED_THROUGH = (
    *("numpy", "torch", "jitviz", "wrapt", "sklearn.utils._bunch", "sklearn.utils._set_output"),
    *THIN_LAYERS,
)


def package_of(namespace: dict[str, Any]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def can_be_followed(code: CodeType, namespace: dict[str, Any]) -> bool:
    """Whether this is an installed package's code, and may be traced as the user's own is."""
    return (
        origin_of(code.co_filename) is Origin.PACKAGE
        and package_of(namespace) not in sys.stdlib_module_names
        and not is_opaque(package_of(namespace))
    )


def is_followed(frame: FrameType) -> bool:
    """Whether the arrays that this frame makes are recorded, and may be stand-ins."""
    if HOOK.in_library:
        return False
    if is_users_frame(frame):
        return True
    package = package_of(frame.f_globals)
    return any(package in recorder.followed for recorder in THREAD.started)


def is_opaque(module: object) -> bool:
    """Whether the code of the module with this name needs real arrays."""
    if type(module) is not str:
        return False
    parts = module.split(".")
    if not _OPAQUE.isdisjoint((parts[0], ".".join(parts[:2]))):
        return True
    if module.startswith(_TRACED_THROUGH):
        return False
    folders = getattr(sys.modules.get(parts[0]), "__path__", ())
    return parts[0] not in sys.stdlib_module_names and any(map(_has_compiled_code, folders))


@cache
def _has_compiled_code(folder: str) -> bool:
    if origin_of(folder + "/__init__.py") is Origin.USER:
        return False
    suffixes = tuple(EXTENSION_SUFFIXES)
    return any(name.endswith(suffixes) for _, _, names in walk(folder) for name in names)


def opaque_compiled_name(function: Any) -> str | None:
    """The name of an opaque library's function or class, if calling it runs no Python code."""
    kind = type(function)
    if kind in (FunctionType, MethodType, np.ufunc) or not callable(function):
        return None
    if issubclass(kind, type):
        steps = (kind.__call__, function.__new__, function.__init__)
        if any(type(step) is FunctionType for step in steps):
            return None
    elif not inspect.isroutine(function):
        return None
    owner = getattr(function, "__self__", None)
    if owner is not None and not issubclass(type(owner), ModuleType):
        module = (owner if issubclass(type(owner), type) else type(owner)).__module__
    else:
        module = getattr(function, "__module__", None) or getattr(owner, "__name__", None)
    module = str(module).lstrip("_")
    return f"{module.partition('.')[0]}.{function.__qualname__}" if is_opaque(module) else None
