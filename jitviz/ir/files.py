"""The source files of the running program, and whose they are."""

import linecache
import os
import sys
import sysconfig
from functools import lru_cache
from pathlib import PurePath

from jitviz.ir.source import Origin, SourceFile

OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep

_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_FRAMEWORKS = ("numpy", "torch", "jitviz")


@lru_cache(maxsize=4096)
def _place_of(path: str) -> tuple[Origin, str]:
    parts = PurePath(path).parts
    for depth in reversed(range(len(parts) - 1)):
        if parts[depth] in _PACKAGE_FOLDERS:
            origin = Origin.FRAMEWORK if parts[depth + 1] in _FRAMEWORKS else Origin.PACKAGE
            return origin, "/".join(parts[depth + 1 :])
    title = os.path.basename(path)
    for framework in _FRAMEWORKS:
        # An editable install lies outside the package folders.
        folders = getattr(sys.modules.get(framework), "__path__", ())
        if any(path.startswith(folder + os.sep) for folder in folders):
            return Origin.FRAMEWORK, title
    return Origin.PACKAGE if path.startswith(_STANDARD_LIBRARY) else Origin.USER, title


@lru_cache(maxsize=4096)
def origin_of(path: str) -> Origin:
    return _place_of(path)[0]


def is_users_class(cls: type) -> bool:
    package = cls.__module__.partition(".")[0]
    if package in sys.stdlib_module_names:
        return False
    path = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return path is None or origin_of(path) is Origin.USER


def source_file(path: str) -> SourceFile:
    """The file at `path`. The user's own is read now, since they may go on to edit it."""
    origin, title = _place_of(path)
    if origin is not Origin.USER:
        return SourceFile(path, title, origin)
    linecache.checkcache(path)
    return SourceFile(path, _cell_title(path) or title, origin, linecache.getlines(path))


def _cell_title(path: str) -> str | None:
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    name = shell.compile.format_code_name(path) if shell else None
    return " ".join(name) if name else None
