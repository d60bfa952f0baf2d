"""Parsed modules, and what their names stand for."""

import ast
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple


class Finding(NamedTuple):
    path: Path
    line: int
    rule: str
    message: str


class Module:
    def __init__(self, path: Path, name: str) -> None:
        self.path = path
        self.name = name
        self.folder = name if path.stem == "__init__" else name.rpartition(".")[0]
        self.tree = ast.parse(path.read_text(encoding="utf-8"), str(path))
        self.nodes = list(ast.walk(self.tree))
        self._parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        self.constants: dict[str, ast.expr] = {}
        self._meanings: dict[str, str] = {}
        for statement in self.tree.body:
            match statement:
                case (
                    ast.Assign(targets=[ast.Name(id=target)], value=ast.expr() as value)
                    | ast.AnnAssign(target=ast.Name(id=target), value=ast.expr() as value)
                ):
                    self.constants[target] = value
                case ast.ClassDef(name=target):
                    self._meanings[target] = f"{name}.{target}"
        for node in self.nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias, full in zip(node.names, self.imported_by(node), strict=True):
                    local = alias.asname or alias.name.partition(".")[0]
                    is_whole = alias.asname or isinstance(node, ast.ImportFrom)
                    self._meanings[local] = full if is_whole else local

    def imported_by(self, node: ast.Import | ast.ImportFrom) -> list[str]:
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        source = resolve_name("." * node.level + (node.module or ""), self.folder)
        return [f"{source}.{alias.name}" for alias in node.names]

    def meaning(self, node: ast.AST | None) -> str:
        """The full name of something imported, or of a class defined here; else nothing."""
        match node:
            case ast.Name(id=name):
                return self._meanings.get(name, "")
            case ast.Attribute(value=owner, attr=name) if prefix := self.meaning(owner):
                return f"{prefix}.{name}"
        return ""

    def annotated_class(self, node: ast.expr) -> str:
        """The full name of the class that a variable's annotation gives it; else nothing."""
        if not isinstance(node, ast.Name):
            return ""
        for function in self.ancestors(node):
            if not isinstance(function, ast.FunctionDef | ast.AsyncFunctionDef):
                continue
            for part in ast.walk(function):
                match part:
                    case (
                        ast.arg(arg=name, annotation=annotation)
                        | ast.AnnAssign(target=ast.Name(id=name), annotation=annotation)
                    ) if name == node.id:
                        return self._class_in(annotation)
        return ""

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self._parents:
            node = self._parents[node]
            yield node

    def finding(self, node: ast.AST, rule: str, message: str) -> Finding:
        return Finding(self.path, getattr(node, "lineno", 1), rule, message)

    def _class_in(self, annotation: ast.expr | None) -> str:
        match annotation:
            case ast.Constant(value=str(text)):
                return self._class_in(ast.parse(text, mode="eval").body)
            case ast.BinOp(left=kind, right=ast.Constant(value=None)):
                return self._class_in(kind)
        return self.meaning(annotation)


Modules = dict[str, Module]


def read_package(package: Path) -> Modules:
    modules = {}
    for path in sorted(package.rglob("*.py")):
        parts = path.relative_to(package.parent).with_suffix("").parts
        name = ".".join(parts).removesuffix(".__init__")
        modules[name] = Module(path, name)
    return modules


def is_within(name: str, package: str) -> bool:
    return f"{name}.".startswith(f"{package}.")


def home_of(name: str, modules: Modules) -> Module | None:
    """The module that a full name lies in."""
    while name and name not in modules:
        name = name.rpartition(".")[0]
    return modules.get(name)


def dialect_of_capture(name: str) -> str | None:
    """`jitviz.dialects.torch`, for anything in `jitviz.dialects.torch.capture`."""
    match name.split("."):
        case [root, "dialects", library, "capture", *_]:
            return f"{root}.dialects.{library}"
    return None
