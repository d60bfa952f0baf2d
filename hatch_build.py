"""Builds the front end and the speedups. An sdist holds the first built, and so needs no Node."""

import os
import re
import runpy
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._build_front_end(version)
        if self.target_name == "wheel" and not os.environ.get("JITVIZ_NO_SPEEDUPS"):
            self._build_speedups(version, build_data)

    def _build_speedups(self, version: str, build_data: dict[str, Any]) -> None:
        """Where they cannot be built, the wheel is pure Python, and serves every platform."""
        native = runpy.run_path(str(Path(self.root, "native", "build.py")))
        if version == "editable":
            native["build"](Path(self.root))
            return
        self._scratch = tempfile.TemporaryDirectory()  # it lasts until the wheel is written
        if binary := native["build"](Path(self._scratch.name)):
            platform = re.sub(r"[-.]", "_", sysconfig.get_platform())
            build_data["force_include"][str(binary)] = f"jitviz/speedups/{binary.name}"
            build_data.update(pure_python=False, tag=f"{native['ABI_TAG']}-{platform}")

    def _build_front_end(self, version: str) -> None:
        root = Path(self.root)
        # The Makefile builds it itself, and only for the targets that need it.
        is_skipped = version == "editable" and os.environ.get("JITVIZ_SKIP_FRONT_END")
        if is_skipped or (root / "PKG-INFO").exists():
            return
        npm = shutil.which("npm")
        if npm is None:
            self.app.abort(
                "Building jitviz from a checkout or a git URL needs Node.js 20.19 or later, and "
                "npm is not on PATH. Install Node.js, or install jitviz from a wheel or an sdist."
            )
        folder = root / "extension"
        if not (folder / "node_modules" / "@jupyter" / "builder").exists():
            # The peers are JupyterLab's own packages, which only the type check reads.
            subprocess.run([npm, "ci", "--omit=peer", "--include=dev"], cwd=folder, check=True)
        subprocess.run([npm, "run", "build:all"], cwd=folder, check=True)
