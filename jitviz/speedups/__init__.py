"""Compiled forms of capture's busiest loops, built from `native/`. Python can do all they do."""

import os

_SOURCES = os.path.join(os.path.dirname(__file__), "..", "..", "native")


def _is_stale(binary: str) -> bool:
    """Whether this is a checkout whose C++ has changed since it was built."""
    if not os.path.exists(os.path.join(_SOURCES, "module.cpp")):
        return False
    sources = (file for file in os.scandir(_SOURCES) if file.name.endswith((".h", ".cpp")))
    return max(file.stat().st_mtime for file in sources) > os.path.getmtime(binary)


ENABLED = False

if not os.environ.get("JITVIZ_NO_SPEEDUPS"):
    try:
        from jitviz.speedups import _native as native
    except ImportError:  # it was installed without a compiler
        pass
    else:
        ENABLED = not _is_stale(native.__file__) and native.claim()

__all__ = ["ENABLED", "native"]
