"""Back ends, debug handles, precision and the debugger. The names here are for new back ends."""

from jitviz.lowering.backend import Backend, Executable, Kernel, Run
from jitviz.lowering.program import Program
from jitviz.lowering.translation import Untranslatable

__all__ = ["Backend", "Executable", "Kernel", "Program", "Run", "Untranslatable"]
