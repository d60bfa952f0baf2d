"""What the user's source says of a line: its statement, the variable assigned, the loops around.

All of it is read from the text, and only names things on screen.
"""

import ast
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from jitviz.ir import Frame, Origin, SourceFile

LONGEST_TEXT = 80

_COLLECTIONS = (ast.Tuple, ast.List, ast.Dict, ast.Set, ast.ListComp, ast.DictComp, ast.SetComp)
# Parsing would warn of an escape such as "\d" a second time, into whichever cell is running.
_ESCAPE = re.compile(r"\\(\\|[^'\"\n])")

Function = ast.FunctionDef | ast.AsyncFunctionDef
Loop = ast.For | ast.While


class Statement(NamedTuple):
    line: int  # its first
    variable: str  # "" if it assigns none
    text: str  # what it assigns, or else all of it
    collects: bool  # the variable gets a collection, and so more than the last op gave
    updates: bool  # as `total += x`, whose text holds its variable


class _Located(NamedTuple):
    """A statement, with the loops and the function around it."""

    statement: ast.stmt
    loops: tuple[Loop, ...]
    function: Function | None


def statement_at(frame: Frame) -> Statement | None:
    located = _locate(frame)
    if located is None or hasattr(located.statement, "body"):
        return None
    lines, statement = frame.source.lines, located.statement
    variable, value = _assignment(statement, lines)
    collects, updates = isinstance(value, _COLLECTIONS), isinstance(statement, ast.AugAssign)
    return Statement(statement.lineno, variable, _text(value, lines), collects, updates)


def loops_at(frame: Frame) -> list[tuple[int, str]]:
    """The line and header of each loop around a line within its function, outermost first."""
    located = _locate(frame)
    return [(at.lineno, _header(at, frame.source.lines)) for at in located.loops] if located else []


def returned_names(frame: Frame) -> str | list[str]:
    """What the frame's function returns: a variable, or a tuple's. "" stands for no variable."""
    located = _locate(frame)
    if located is None or located.function is None:
        return ""
    returns = [at.statement for at in _statements(located.function) if at.function is None]
    found = [_names(each.value) for each in returns if isinstance(each, ast.Return)]
    return found[0] if found and all(names == found[0] for names in found) else ""


def _names(value: ast.expr | None) -> str | list[str]:
    if isinstance(value, ast.Tuple | ast.List):
        return [item.id if isinstance(item, ast.Name) else "" for item in value.elts]
    return value.id if isinstance(value, ast.Name) else ""


def _locate(frame: Frame) -> _Located | None:
    # A lambda or comprehension is only a part of the statement that holds it.
    is_part = frame.function.endswith(("<lambda>", "comp>", "<genexpr>"))
    is_users = frame.source.origin is Origin.USER
    return _statements_by_line(frame.source).get(frame.line) if is_users and not is_part else None


@lru_cache(maxsize=16)
def _statements_by_line(source: SourceFile) -> dict[int, _Located]:
    text = "\n".join(line.rstrip("\r\n") for line in source.lines)
    try:
        tree = ast.parse(_ESCAPE.sub(lambda found: "_" + found[1].replace("\\", "_"), text))
    except (SyntaxError, ValueError, RecursionError):
        return {}
    by_line: dict[int, _Located] = {}
    shared: set[int] = set()
    for located in _statements(tree):
        statement = located.statement
        for line in range(statement.lineno, (statement.end_lineno or statement.lineno) + 1):
            if line in by_line and not hasattr(by_line[line].statement, "body"):
                shared.add(line)  # `a = …; b = …`
            by_line[line] = located
    return {line: located for line, located in by_line.items() if line not in shared}


def _statements(root: ast.AST) -> Iterator[_Located]:
    """Every statement under `root`, outer ones first."""
    pending: list[tuple[ast.AST, tuple[Loop, ...], Function | None]] = [(root, (), None)]
    for outer, loops, function in pending:
        for inner in ast.iter_child_nodes(outer):
            if isinstance(inner, ast.expr):
                continue
            around = (*loops, inner) if isinstance(inner, Loop) else loops
            if isinstance(inner, ast.stmt):
                yield _Located(inner, around, function)
            if isinstance(inner, Function):
                pending.append((inner, (), inner))
            else:
                pending.append((inner, around, function))


def _assignment(statement: ast.stmt, lines: Sequence[str]) -> tuple[str, ast.stmt | ast.expr]:
    match statement:
        case ast.Assign(targets=targets, value=value):
            return " = ".join(_variable(target, lines) for target in targets), value
        case ast.AnnAssign(target=target, value=ast.expr() as value):
            return _variable(target, lines), value
        case ast.AugAssign(target=target):
            return _variable(target, lines), statement
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [value])):
            return f"{name}[-1]", value
    return "", statement


def _variable(target: ast.expr, lines: Sequence[str]) -> str:
    if isinstance(target, ast.Tuple | ast.List):
        return ", ".join(_variable(item, lines) for item in target.elts)
    if isinstance(target, ast.Subscript) and len(_text(target.slice, lines)) > 3:
        return f"{_variable(target.value, lines)}[…]"
    return _text(target, lines)


def _header(loop: Loop, lines: Sequence[str]) -> str:
    if isinstance(loop, ast.For):
        return f"for {_text(loop.target, lines)} in {_text(loop.iter, lines)}"
    return f"while {_text(loop.test, lines)}"


def _text(node: ast.stmt | ast.expr, lines: Sequence[str]) -> str:
    # The parser counts columns in bytes.
    rows = [line.encode(errors="replace") for line in lines[node.lineno - 1 : node.end_lineno]]
    rows[-1] = rows[-1][: node.end_col_offset]
    rows[0] = rows[0][node.col_offset :]
    text = " ".join(b" ".join(rows).decode(errors="replace").split())
    return text if len(text) <= LONGEST_TEXT else text[: LONGEST_TEXT - 1] + "…"
