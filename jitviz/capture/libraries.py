"""Which libraries must be given real arrays, and which can be traced through."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from itertools import takewhile
from os import walk
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from jitviz.capture.bytecode import is_users_frame
from jitviz.capture.call_hook import HOOK
from jitviz.capture.frames import locals_of, outwards, replace_variables
from jitviz.capture.recorder import THREAD
from jitviz.ir import Origin
from jitviz.ir.files import origin_of
from jitviz.runtime.state.objects import COMPILED_PACKAGES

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
# Told that a duck array is an ndarray, these would pass it to compiled code without converting it.
_TOLD_THE_TRUTH = COMPILED_PACKAGES | {"copyreg", "pickle", "xarray", "dask", "numpy.ma"}


def package_of(namespace: Mapping[str, object]) -> str:
    return str(namespace.get("__name__")).partition(".")[0]


def can_be_followed(code: CodeType, namespace: Mapping[str, object]) -> bool:
    """Whether this is an installed package's code, and may be traced as the user's own is."""
    return (
        origin_of(code.co_filename) is Origin.PACKAGE
        and package_of(namespace) not in sys.stdlib_module_names
        and not is_opaque(package_of(namespace))
    )


def is_programs(code: CodeType, namespace: Mapping[str, object]) -> bool:
    """Whether this is the user's code, or a package's other than Python's, NumPy's or PyTorch's."""
    origin = origin_of(code.co_filename)
    is_standard = origin is not Origin.USER and package_of(namespace) in sys.stdlib_module_names
    return origin is not Origin.FRAMEWORK and not is_standard


def is_followed(frame: FrameType) -> bool:
    """Whether the arrays that this frame makes are recorded, and may be stand-ins."""
    if HOOK.in_library:
        return False
    if is_users_frame(frame):
        return True
    package = package_of(frame.f_globals)
    return any(package in recorder.stand_ins.followed for recorder in THREAD.started)


def is_opaque(module: object) -> bool:
    """Whether the code of the module with this name needs real arrays."""
    if type(module) is not str:
        return False
    if _is_among(module, _OPAQUE):
        return True
    if module.startswith(_TRACED_THROUGH):
        return False
    package = module.partition(".")[0]
    folders = getattr(sys.modules.get(package), "__path__", ())
    return package not in sys.stdlib_module_names and any(map(_has_compiled_code, folders))


@cache
def _has_compiled_code(folder: str) -> bool:
    if origin_of(folder + "/__init__.py") is Origin.USER:
        return False
    suffixes = tuple(EXTENSION_SUFFIXES)
    return any(name.endswith(suffixes) for _, _, names in walk(folder) for name in names)


def needs_truth(asker: FrameType) -> bool:
    """Whether the code that asks for a duck array's class must not take it for an ndarray.

    This serves where nothing gave it the real array, as in a thread that is older than the trace.
    """
    return _is_among(str(_behind_isinstance(asker).f_globals.get("__name__")), _TOLD_THE_TRUTH)


def _is_among(module: str, packages: frozenset[str]) -> bool:
    parts = module.split(".")
    return parts[0] in packages or ".".join(parts[:2]) in packages


def _behind_isinstance(frame: FrameType) -> FrameType:
    return frame.f_back if frame.f_code.co_name == "__instancecheck__" and frame.f_back else frame


def hand_over(duck: object, asker: FrameType, real_of: Callable[[], object]) -> bool:
    """If an opaque library is looking at `duck`, put the real array in its running calls.

    This is for lazy arrays, which have no block that a hook on calls could last for. Returns
    whether `asker` had `duck` in a variable.
    """
    asker = _behind_isinstance(asker)
    frames = list(takewhile(lambda at: is_opaque(at.f_globals.get("__name__")), outwards(asker)))
    if not frames:
        return False
    is_held, real = any(item is duck for item in locals_of(asker).values()), real_of()

    def replace(item: object) -> object:
        if type(item) is tuple and any(part is duck for part in item):
            return tuple(map(replace, item))
        return real if item is duck else item

    for frame in frames:
        replace_variables(frame, replace)
    return is_held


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
