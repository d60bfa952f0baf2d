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
Loop = tuple[int, str]  # its line and its header


class Statement(NamedTuple):
    line: int  # its first
    variable: str  # "" if it assigns none
    text: str  # what it assigns, or else all of it
    collects: bool  # the variable gets a collection, and so more than the last op gave
    updates: bool  # as `total += x`, whose text holds its variable


class _Place(NamedTuple):
    statement: ast.stmt
    loops: tuple[ast.stmt, ...]
    function: Function | None


def statement_at(frame: Frame) -> Statement | None:
    place = _place_of(frame)
    if place is None or hasattr(place.statement, "body"):
        return None
    lines, statement = frame.source.lines, place.statement
    variable, value = _assignment(statement, lines)
    collects = isinstance(value, _COLLECTIONS)
    updates = isinstance(statement, ast.AugAssign)
    return Statement(statement.lineno, variable, _text(value, lines), collects, updates)


def loops_at(frame: Frame) -> list[Loop]:
    """The loops around a line within its function, outermost first."""
    place = _place_of(frame)
    return [(at.lineno, _header(at, frame.source.lines)) for at in place.loops] if place else []


def returned_names(frame: Frame) -> str | list[str]:
    """What the frame's function returns: a variable, or a tuple's. "" stands for no variable."""
    place = _place_of(frame)
    if place is None or place.function is None:
        return ""
    returns = [at.statement for at in _places(place.function) if at.function is None]
    found = [_names(each.value) for each in returns if isinstance(each, ast.Return)]
    return found[0] if found and all(names == found[0] for names in found) else ""


def _names(value: ast.expr | None) -> str | list[str]:
    if isinstance(value, ast.Tuple | ast.List):
        return [item.id if isinstance(item, ast.Name) else "" for item in value.elts]
    return value.id if isinstance(value, ast.Name) else ""


def _place_of(frame: Frame) -> _Place | None:
    if frame.source.origin is not Origin.USER:
        return None
    place = _places_by_line(frame.source).get(frame.line)
    # A lambda or comprehension is only a part of the statement that holds it.
    is_part = frame.function.endswith(("<lambda>", "comp>", "<genexpr>"))
    return None if is_part else place


@lru_cache(maxsize=16)
def _places_by_line(source: SourceFile) -> dict[int, _Place]:
    text = "\n".join(line.rstrip("\r\n") for line in source.lines)
    try:
        tree = ast.parse(_ESCAPE.sub(lambda found: "_" + found[1].replace("\\", "_"), text))
    except (SyntaxError, ValueError, RecursionError):
        return {}
    places: dict[int, _Place] = {}
    shared: set[int] = set()
    for place in _places(tree):
        statement = place.statement
        for line in range(statement.lineno, (statement.end_lineno or statement.lineno) + 1):
            if line in places and not hasattr(places[line].statement, "body"):
                shared.add(line)  # `a = …; b = …`
            places[line] = place
    return {line: place for line, place in places.items() if line not in shared}


def _places(root: ast.AST) -> Iterator[_Place]:
    """Every statement under `root`, outer ones first."""
    pending: list[tuple[ast.AST, tuple[ast.stmt, ...], Function | None]] = [(root, (), None)]
    for outer, loops, function in pending:
        for inner in ast.iter_child_nodes(outer):
            if isinstance(inner, ast.expr):
                continue
            around = (*loops, inner) if isinstance(inner, ast.For | ast.While) else loops
            if isinstance(inner, ast.stmt):
                yield _Place(inner, around, function)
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


def _header(loop: ast.stmt, lines: Sequence[str]) -> str:
    if isinstance(loop, ast.For):
        return f"for {_text(loop.target, lines)} in {_text(loop.iter, lines)}"
    assert isinstance(loop, ast.While)
    return f"while {_text(loop.test, lines)}"


def _text(node: ast.stmt | ast.expr, lines: Sequence[str]) -> str:
    # The parser counts columns in bytes.
    rows = [line.encode(errors="replace") for line in lines[node.lineno - 1 : node.end_lineno]]
    rows[-1] = rows[-1][: node.end_col_offset]
    rows[0] = rows[0][node.col_offset :]
    text = " ".join(b" ".join(rows).decode(errors="replace").split())
    return text if len(text) <= LONGEST_TEXT else text[: LONGEST_TEXT - 1] + "…"
