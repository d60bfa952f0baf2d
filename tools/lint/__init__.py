"""The rules of jitviz's structure that neither ruff nor import-linter can express."""

from pathlib import Path

from tools.lint import imports, library_names, nodes, privacy
from tools.lint.source import Finding, read_package

_RULES = (library_names.check, nodes.check, privacy.check, imports.check)


def check(package: Path) -> list[Finding]:
    modules = read_package(package)
    return sorted({finding for rule in _RULES for finding in rule(modules)})
