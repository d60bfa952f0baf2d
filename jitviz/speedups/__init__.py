"""Compiled forms of capture's busiest loops, built from `native/`. Python can do all they do."""

import os

ENABLED = not os.environ.get("JITVIZ_NO_SPEEDUPS")

if ENABLED:
    try:
        from jitviz.speedups import _native as native
    except ImportError:  # it was installed without a compiler
        ENABLED = False

__all__ = ["ENABLED", "native"]
