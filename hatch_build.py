"""Builds the front end into the package. An sdist holds it built, and so needs no Node."""

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class FrontEndHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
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
