"""The source of code under IPython's `%time`, which gives all of it one name and no text."""

import ast
import re
import sys
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

_NAMES = ("<timed exec>", "<timed eval>")
_CELL_MAGIC = re.compile(r"^%%time\b.*\n((?s:.*))", re.MULTILINE)
_LINE_MAGIC = re.compile(r"^(?:[^=#\n]*=)?[ \t]*%time[ \t]+(.*\S)", re.MULTILINE)


def path_of(code: CodeType) -> str:
    """The file of `code`. Timed text gets one, as the body of any other cell magic has."""
    if code.co_filename not in _NAMES or "IPython" not in sys.modules:
        return code.co_filename
    shell = sys.modules["IPython"].get_ipython()
    return (shell and _find(code, shell, shell.execution_count)) or code.co_filename


@lru_cache(maxsize=64)
def _find(code: CodeType, shell: Any, _cells_run: int) -> str | None:
    """Of the newest cell whose timed text compiles to this very code."""
    for number, cell in reversed(list(enumerate(shell.history_manager.input_hist_raw))):
        for text in [*_CELL_MAGIC.findall(cell), *_LINE_MAGIC.findall(cell)]:
            source = shell.transform_cell(text)
            if code in _codes_of(source, shell):
                return shell.compile.cache(source, number, raw_code=text.rstrip())
    return None


def _codes_of(source: str, shell: Any) -> Iterator[CodeType]:
    """As the magic compiles it: a last expression apart from the rest."""
    try:
        with warnings.catch_warnings(action="ignore"):  # the user has had them
            tree = shell.transform_ast(shell.compile.ast_parse(source))
            ends_in_value = tree.body and isinstance(tree.body[-1], ast.Expr)
            last = ast.Expression(tree.body.pop().value) if ends_in_value else None
            pending = [shell.compile(tree, _NAMES[0], "exec")]
            pending += [shell.compile(last, _NAMES[0], "eval")] if last else []
    except (SyntaxError, ValueError):
        return
    while pending:
        yield (code := pending.pop())
        pending += [item for item in code.co_consts if isinstance(item, CodeType)]
