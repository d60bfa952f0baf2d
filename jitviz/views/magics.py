"""The cell magics that `%load_ext jitviz` adds."""

from pkgutil import resolve_name
from typing import Any

# Each is a function of the magic's line and the cell's body. Its docstring is the magic's help.
MAGICS = {
    "trace": "jitviz.views.trace_magic:trace",
    "watch": "jitviz.views.watch_magic:watch",
}


def register(shell: Any) -> None:
    for name, home in MAGICS.items():
        shell.register_magic_function(resolve_name(home), "cell", name)
