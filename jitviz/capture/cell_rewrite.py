"""Rewriting a cell so that the trace sees each plain array that reaches the cell's own code.

Only what runs now is rewritten. Functions, classes and generators outlive the trace.
"""

import ast
from collections.abc import Sequence

from jitviz.capture.bytecode import PASS_THROUGH

_CALLED = "()"  # in place of a name: the expression is a call's function
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LEFT_ALONE = (*_DEFINITIONS, ast.Lambda, ast.GeneratorExp, ast.pattern)


def offering_arrays(tree: ast.Module) -> ast.Module:
    """`tree`, with `PASS_THROUGH(value, name, is_stored)` around whatever may be such an array."""
    _Rewriter().visit(tree)
    return ast.fix_missing_locations(tree)


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._names: dict[ast.expr, str] = {}  # the variable that an expression is assigned to

    def visit(self, node: ast.AST) -> ast.AST:
        if isinstance(node, _LEFT_ALONE):
            return node
        if not (isinstance(node, ast.expr) and _may_give_plain_array(node)):
            return super().visit(node)
        if isinstance(node, ast.Call):
            self._names[node.func] = _CALLED
        self.generic_visit(node)
        name = self._names.get(node, node.attr if isinstance(node, ast.Attribute) else "")
        return node if name == _CALLED else _passed_through(node, name, is_stored=False)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        if node.value:
            self._name(node.value, node.target)
            node.value = self.visit(node.value)  # type: ignore[assignment]
        return node

    def visit_Assign(self, node: ast.Assign) -> list[ast.AST]:
        self._name(node.value, node.targets[0])
        unpacked = [target for target in node.targets if isinstance(target, ast.Tuple | ast.List)]
        return [self.generic_visit(node), *_reassignments(unpacked)]

    def visit_For(self, node: ast.For) -> ast.stmt:
        self.generic_visit(node)
        node.body[:0] = _reassignments([node.target])
        return node

    def _name(self, value: ast.expr, target: ast.expr) -> None:
        if isinstance(target, ast.Name):
            self._names[value] = target.id


def _may_give_plain_array(node: ast.expr) -> bool:
    if isinstance(node, ast.Attribute | ast.Subscript):
        return type(node.ctx) is ast.Load
    if isinstance(node, ast.BinOp):  # a sparse matrix's product is a plain array
        return type(node.op) is ast.MatMult
    return isinstance(node, ast.Call | ast.Await)


def _passed_through(node: ast.expr, name: str, *, is_stored: bool) -> ast.expr:
    arguments = [node, ast.Constant(name), ast.Constant(is_stored)]
    return ast.copy_location(ast.Call(ast.Name(PASS_THROUGH, ast.Load()), arguments, []), node)


def _reassignments(targets: Sequence[ast.expr]) -> list[ast.stmt]:
    """Offer each variable that a loop or an unpacking has just set."""
    statements: list[ast.stmt] = []
    for name in stored_names(targets):
        value = ast.copy_location(ast.Name(name.id, ast.Load()), name)
        offered = _passed_through(value, name.id, is_stored=True)
        statements.append(ast.copy_location(ast.Assign([name], offered), name))
    return statements


def stored_names(targets: Sequence[ast.expr]) -> list[ast.Name]:
    nodes = (node for target in targets for node in ast.walk(target))
    return [node for node in nodes if isinstance(node, ast.Name) and type(node.ctx) is ast.Store]
