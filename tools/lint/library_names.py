"""Only a library's own packages compare its name, or those of its ops. The rest ask its dialect."""

import ast
import re
from collections.abc import Iterator

from tools.lint.source import Finding, Module, Modules, home_of

_LIBRARY_BY_PREFIX = {
    "numpy": "numpy",
    "scipy": "numpy",
    "torch": "torch",
    "aten": "torch",
    "prims": "torch",
    "onnx": "onnx",
    "jax": "jax",
}
# A library's package has the library in its name, as `importers/torch` does. These serve one
# library under another name, and may compare the names of that one alone.
_LIBRARY_BY_PACKAGE = {"ort": "onnx", "transforms": "numpy", "lazy": "numpy"}
_NAME = re.compile(r"(\w+)((\.|::)[\w.]*)?")
_COMPARING_METHODS = ("startswith", "endswith", "removeprefix", "isdisjoint", "issubset")


def check(modules: Modules) -> Iterator[Finding]:
    for module in modules.values():
        words = re.split(r"[._]", module.name)
        is_dialect = words[1:2] == ["dialects"] and module.folder.count(".") > 1
        if is_dialect or _LIBRARY_BY_PREFIX.keys() & words:
            continue
        own = {_LIBRARY_BY_PACKAGE.get(part) for part in module.name.split(".")}
        for node in module.nodes:
            for operand in _compared_by(node, module):
                names = list(_names_in(operand, module, modules))
                libraries = {_library_of(name) for name in names if not name.startswith("python.")}
                # Among the names of other Python packages, "numpy" is no dialect's name.
                if None not in libraries and libraries - own:
                    name = next(name for name in names if _library_of(name) in libraries - own)
                    yield module.finding(node, "library", f"compares {name!r}: ask the dialect")


def _compared_by(node: ast.AST, module: Module) -> list[ast.expr]:
    match node:
        case ast.Compare(comparators=[table]) if module.meaning(table) == "sys.modules":
            return []
        case ast.Compare(left=left, comparators=others):
            return [left, *others]
        case ast.MatchValue(value=value):
            return [value]
        case ast.Call(func=ast.Attribute(attr=method)) if method in _COMPARING_METHODS:
            return node.args
    return []


def _names_in(node: ast.expr | None, module: Module, modules: Modules) -> Iterator[str]:
    """The strings that an operand is or holds, followed through the modules' constants."""
    parts: list[ast.expr | None] = []
    match node:
        case ast.Constant(value=str(text)):
            yield text
        case ast.JoinedStr(values=[first, *_]) | ast.Starred(value=first):
            parts = [first]
        case ast.Tuple(elts=items) | ast.List(elts=items) | ast.Set(elts=items):
            parts = [*items]
        case ast.Dict(keys=keys, values=values):
            parts = [key or value for key, value in zip(keys, values, strict=True)]
        case ast.BinOp(left=left, right=right):
            parts = [left, right]
        case ast.SetComp(elt=first) | ast.GeneratorExp(elt=first) | ast.DictComp(key=first):
            parts = [first]
        case ast.Call(
            func=ast.Name(id="dialect_named" | "frozenset" | "set" | "tuple")
            | ast.Attribute(attr="dialect_named" | "fromkeys"),
            args=[first, *_],
        ):
            parts = [first]
        case ast.Name(id=name) if name in module.constants:
            parts = [module.constants[name]]
        case ast.Name() | ast.Attribute() if home := home_of(module.meaning(node), modules):
            name = module.meaning(node).removeprefix(f"{home.name}.")
            match home.name.split("."):
                case [_, "dialects", library] if name == "DIALECT":
                    yield library
                case _:
                    yield from _names_in(home.constants.get(name), home, modules)
    for part in parts:
        yield from _names_in(part, module, modules)


def _library_of(name: str) -> str | None:
    match = _NAME.fullmatch(name)
    return _LIBRARY_BY_PREFIX.get(match[1]) if match else None
