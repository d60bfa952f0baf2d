"""The cell magics that `%load_ext jitviz` adds."""

import ast
from pkgutil import resolve_name
from typing import Any

from IPython.core.interactiveshell import InteractiveShell

# Each is a function of the magic's line and the cell's body. Its docstring is the magic's help.
MAGICS = {
    "trace": "jitviz.views.trace.magic:trace",
    "watch": "jitviz.views.trie.magic:watch",
}
# These return a coroutine if their cell has a top-level `await`.
AWAITING = ("trace",)


def register(shell: InteractiveShell) -> None:
    for name, home in MAGICS.items():
        shell.register_magic_function(resolve_name(home), "cell", name)
    if _await_magic not in shell.input_transformers_post:
        shell.input_transformers_post.append(_await_magic)


def _await_magic(lines: list[str]) -> list[str]:
    """IPython awaits no magic, so put `await` before the call that it made of the cell."""
    calls = tuple(f"get_ipython().run_cell_magic({name!r}, " for name in AWAITING)
    if len(lines) != 1 or not lines[0].startswith(calls):
        return lines
    shell = InteractiveShell.instance()
    try:
        call: Any = ast.parse(lines[0], mode="eval").body
        body = ast.literal_eval(call.args[2])
        awaits = shell.should_run_async(body, transformed_cell=shell.transform_cell(body))
    except (SyntaxError, ValueError, AttributeError, IndexError):
        return lines  # the magic reports a bad cell, and a call written by hand is the user's
    return [f"await {lines[0]}"] if awaits else lines
