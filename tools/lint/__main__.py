"""`python -m tools.lint [PATH...]` checks `jitviz/`, and reports on the given paths, or on all."""

import sys
from pathlib import Path

from tools.lint import check

root = Path(__file__).resolve().parents[2]
wanted = [Path(path).resolve() for path in sys.argv[1:]] or [root]
findings = [
    found for found in check(root / "jitviz") if any(map(found.path.is_relative_to, wanted))
]
for path, line, rule, message in findings:
    print(f"{path.relative_to(root)}:{line}: [{rule}] {message}")
print(f"Found {len(findings)} breaks of the structure's rules.")
sys.exit(bool(findings))
