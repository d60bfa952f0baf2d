"""A name that starts with an underscore is for its own package, and those inside it.

A class may use what it inherits, through `self`, `cls` and `super()`. Other libraries' private
names are not this rule's business. A dialect's `private` is there to use those, so in it an
object of unknown class counts as the library's.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator

from tools.lint.source import Finding, Module, Modules, dialect_of_capture, home_of, is_within

_BY_STRING = ("getattr", "hasattr", "setattr", "delattr")
_OF_NAMED_TUPLES = ("_asdict", "_field_defaults", "_fields", "_make", "_replace")


def check(modules: Modules) -> Iterator[Finding]:
    definers = defaultdict(set)
    for module in modules.values():
        for name in _definitions(module):
            definers[name].add(_package_of(module))
    for module in modules.values():
        for node, owner, name in _uses(module):
            if not _is_private(name):
                continue
            packages = definers[name]
            if owner and owner != "typing.Any":
                home = home_of(owner, modules)
                if home is None:
                    continue
                if _package_of(home) in packages:
                    packages = {_package_of(home)}
            elif "private" in module.name.split(".") and is_within(module.name, "jitviz.dialects"):
                continue
            if packages and not any(is_within(module.name, package) for package in packages):
                owners = " or ".join(sorted(packages))
                yield module.finding(node, "private", f"uses {name}, which is private to {owners}")


def _package_of(module: Module) -> str:
    # A module at the top is a layer by itself. The root's own names are for the root alone.
    if "." not in module.folder:
        return module.name if "." in module.name else f"{module.name}.__init__"
    return dialect_of_capture(module.name) or module.folder


def _is_private(name: str) -> bool:
    is_protocol = name.endswith("_") or name in _OF_NAMED_TUPLES  # such as `_repr_html_`
    return name.startswith("_") and not is_protocol


def _is_self(node: ast.expr) -> bool:
    match node:
        case ast.Name(id="self" | "cls") | ast.Call(func=ast.Name(id="super")):
            return True
    return False


def _definitions(module: Module) -> Iterator[str]:
    yield module.path.stem
    yield from module.constants
    for node in module.nodes:
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                yield name
            case ast.Attribute(value=owner, attr=name, ctx=ast.Store()) if _is_self(owner):
                yield name
            case ast.ClassDef(name=name, body=body):
                yield name
                for statement in body:
                    yield from _fields(statement)


def _fields(statement: ast.stmt) -> Iterator[str]:
    match statement:
        case ast.Assign(targets=[ast.Name(id="__slots__")], value=ast.Tuple(elts=slots)):
            yield from (str(slot.value) for slot in slots if isinstance(slot, ast.Constant))
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            yield name


def _uses(module: Module) -> Iterator[tuple[ast.AST, str, str]]:
    """Each use of a member: where, the full name of its owner if that is known, and its name."""
    for node in module.nodes:
        match node:
            case ast.Import() | ast.ImportFrom():
                for full in module.imported_by(node):
                    parts = full.split(".")
                    yield from ((node, ".".join(parts[:i]), parts[i]) for i in range(1, len(parts)))
            case ast.Call(func=function, args=[ast.Constant(value=str(path)), *_]) if (
                module.meaning(function) in ("operator.attrgetter", "operator.methodcaller")
            ):
                yield from ((node, "", name) for name in path.split("."))
            case _ if member := _member(node):
                owner, name = member
                if _is_private(name) and not _is_self(owner):
                    yield node, module.meaning(owner) or module.annotated_class(owner), name


def _member(node: ast.AST) -> tuple[ast.expr, str] | None:
    match node:
        case ast.Call(func=ast.Name(id=function), args=[owner, ast.Constant(value=str(name)), *_]):
            return (owner, name) if function in _BY_STRING else None
        case (
            ast.Attribute(value=owner, attr=name)
            | ast.Subscript(
                value=ast.Call(func=ast.Name(id="vars"), args=[owner])
                | ast.Attribute(value=owner, attr="__dict__"),
                slice=ast.Constant(value=str(name)),
            )
        ):
            return owner, name
    return None
