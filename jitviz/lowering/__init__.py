"""Back ends, debug handles, precision and the debugger. The names here are for new back ends."""

from jitviz.lowering.core.backend import Backend, Executable, Kernel, Run, Untranslatable
from jitviz.lowering.core.program import Program

__all__ = ["Backend", "Executable", "Kernel", "Program", "Run", "Untranslatable"]
