"""Which of a notebook's variables a cell reads."""

import ast
from types import CodeType, FunctionType
from typing import Any

from jitviz.runtime.contents import global_names


def variables_read(tree: ast.Module, code: CodeType, namespace: dict[str, Any]) -> list[str]:
    """Those that it reads before it assigns them, or through the notebook's functions."""
    found = _read_first(tree.body, set())
    names = [name for name in global_names(code) if name in found]
    seen_classes: set[type] = set()
    for name in names:
        item = namespace.get(name)
        members = [item]
        cls = item if isinstance(item, type) else type(item)
        if cls not in seen_classes and cls.__module__ == namespace.get("__name__"):
            seen_classes.add(cls)
            members += [member for base in cls.__mro__ for member in vars(base).values()]
        for member in members:
            if type(member) is FunctionType and member.__globals__ is namespace:
                names += [other for other in global_names(member.__code__) if other not in names]
    return [name for name in names if name in namespace]


def _read_first(statements: list[ast.stmt], assigned: set[str]) -> set[str]:
    """The names that may be read before they are assigned. A loop is taken to run."""
    read: set[str] = set()
    for statement in statements:
        blocks: list[tuple[list[ast.stmt], set[str]]] = []
        parts: list[ast.AST] = [statement]
        if isinstance(statement, ast.For):
            parts, blocks = [statement.iter, statement.target], [(statement.body, assigned)]
        elif isinstance(statement, ast.With):
            parts, blocks = [*statement.items], [(statement.body, assigned)]
        elif isinstance(statement, ast.While | ast.If):
            parts, blocks = [statement.test], [(statement.body, set(assigned))]
        if blocks:
            blocks.append((getattr(statement, "orelse", []), set(assigned)))
        names = [node for part in parts for node in ast.walk(part) if isinstance(node, ast.Name)]
        targets = _targets(statement)
        read |= {name.id for name in names if name not in targets} - assigned
        assigned |= {name.id for name in targets}
        for block in blocks:
            read |= _read_first(*block)
    return read


def _targets(statement: ast.stmt) -> list[ast.Name]:
    """The variables that the statement is sure to assign."""
    targets: list[ast.expr] = []
    if isinstance(statement, ast.Assign):
        targets = statement.targets
    elif isinstance(statement, ast.For):
        targets = [statement.target]
    nodes = (node for target in targets for node in ast.walk(target))
    return [node for node in nodes if isinstance(node, ast.Name) and type(node.ctx) is ast.Store]
