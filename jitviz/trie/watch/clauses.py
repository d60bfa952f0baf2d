"""The branches and loops of a source file that decide whether a line runs."""

import ast
import warnings
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

BRANCH, LOOP = "branch", "loop"
EXIT = "exit"  # `if done: return`, which decides whether the rest of its block runs
INLINE = "inline"  # a choice or a loop within one line, whose own ops share that line

_JUMPS = (ast.Return, ast.Continue, ast.Break)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Clause(NamedTuple):
    kind: str
    header: range  # the lines of its condition
    body: range  # the lines that it decides
    names: frozenset[str]  # the variables that its condition reads
    statement: int  # the first line of the statement, which the arms of an if-elif-else share
    is_one_test: bool = False  # whether its condition has no `and`, `or` or `if` of its own


@lru_cache(maxsize=16)
def _parse(text: str) -> ast.AST:
    try:
        with warnings.catch_warnings(action="ignore"):  # Python gave them when it compiled this
            return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


@lru_cache(maxsize=1024)
def clauses_around(text: str, line: int) -> list[Clause]:
    """The clauses of its function that hold a line of a file's text, outermost first."""
    found: list[Clause] = []
    waiting = [_parse(text)]
    while waiting:
        node = waiting.pop()
        if isinstance(node, _FUNCTIONS) and line > node.lineno:
            found.clear()
        for clause in _clauses_of(node):
            # An `elif` is met again as an `if` of its own.
            if line in clause.body and clause[:3] not in [known[:3] for known in found]:
                found.append(clause)
        waiting += [child for child in ast.iter_child_nodes(node) if line in _span(child)][::-1]
    return found


def _span(*nodes: ast.AST) -> range:
    """From the first line of the first node to the last line of the last."""
    if isinstance(nodes[0], ast.match_case):
        return _span(nodes[0].pattern, nodes[0].body[-1])
    return range(getattr(nodes[0], "lineno", 0), getattr(nodes[-1], "end_lineno", -1) + 1)


def _clause(kind: str, test: ast.AST, body: range, statement: int) -> Clause:
    names = frozenset(name.id for name in ast.walk(test) if isinstance(name, ast.Name))
    header = _span(test)
    is_inline = kind == BRANCH and body.start < header.stop
    is_one_test = not any(isinstance(part, ast.BoolOp | ast.IfExp) for part in ast.walk(test))
    return Clause(INLINE if is_inline else kind, header, body, names, statement, is_one_test)


def _arms(statement: ast.If) -> Iterator[Clause]:
    """The `else` has the last condition before it."""
    arm = statement
    while True:
        yield _clause(BRANCH, arm.test, _span(*arm.body), statement.lineno)
        following = arm.orelse[0] if arm.orelse else None
        if not isinstance(following, ast.If) or following.col_offset != statement.col_offset:
            break
        arm = following
    if arm.orelse:
        yield _clause(BRANCH, arm.test, _span(*arm.orelse), statement.lineno)


def _clauses_of(node: ast.AST) -> Iterator[Clause]:
    start = _span(node).start
    if isinstance(node, ast.If):
        yield from _arms(node)
    elif isinstance(node, ast.Match):
        for case in node.cases:
            yield _clause(BRANCH, node.subject, _span(*case.body), start)
    elif isinstance(node, ast.ExceptHandler):
        yield Clause(BRANCH, range(start, start + 1), _span(*node.body), frozenset(), start)
    elif isinstance(node, ast.For | ast.AsyncFor):
        yield _clause(LOOP, node.iter, _span(*node.body), start)
    elif isinstance(node, ast.While):
        yield _clause(LOOP, node.test, _span(node), start)
    elif isinstance(node, _COMPREHENSIONS):
        yield _clause(LOOP, node.generators[0].iter, _span(node), start)
    elif isinstance(node, ast.IfExp):
        yield _clause(INLINE, node.test, _span(node), start)
    for block in (getattr(node, "body", None), getattr(node, "orelse", None)):
        for statement in block[:-1] if isinstance(block, list) else ():
            if isinstance(statement, ast.If) and isinstance(statement.body[-1], _JUMPS):
                rest = range(_span(statement).stop, _span(*block).stop)  # type: ignore[misc]
                yield _clause(EXIT, statement.test, rest, statement.lineno)
