"""Compiles the speedups. `python native/build.py` puts them into the checkout's package."""

import sys
import tempfile
from pathlib import Path

from setuptools import Distribution, Extension
from setuptools.errors import BaseError, CCompilerError

FOLDER = Path(__file__).resolve().parent
# One binary serves this release of Python and all later ones.
OLDEST_PYTHON, ABI_TAG = "0x030B0000", "cp311-abi3"
FAILURE = "jitviz's speedups were not built, so tracing will be slower. They need a C++17 compiler"

_GCC_FLAGS = ["-std=c++17", "-O2", "-g0", "-Wall", "-fvisibility=hidden", "-fno-plt"]


def build(root: Path) -> Path | None:
    """Returns the binary, in `root`/jitviz/speedups. If that fails, it says why and leaves none."""
    extension = Extension(
        "jitviz.speedups._native",
        [str(FOLDER / "module.cpp")],
        define_macros=[("Py_LIMITED_API", OLDEST_PYTHON)],
        extra_compile_args=["/std:c++17"] if sys.platform == "win32" else _GCC_FLAGS,
        py_limited_api=True,
    )
    command = Distribution({"ext_modules": [extension]}).get_command_obj("build_ext")
    with tempfile.TemporaryDirectory() as scratch:
        command.build_lib, command.build_temp = str(root), scratch
        command.ensure_finalized()
        binary = Path(command.get_ext_fullpath(extension.name))
        binary.unlink(missing_ok=True)
        try:
            command.run()
        except (BaseError, CCompilerError, OSError) as error:
            print(f"{FAILURE} and Python's headers: {error}", file=sys.stderr)
            return None
    return binary


if __name__ == "__main__":
    sys.exit(build(FOLDER.parent) is None)
