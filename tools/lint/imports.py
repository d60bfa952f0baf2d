"""No imports run in a circle, and a dialect's capture is imported by that dialect alone.

Unlike import-linter, this counts calls of `import_module`. Two calls upwards are part of the
design: `display` loads the views, and a dialect loads its capture when a trace starts.
"""

import ast
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from tools.lint.source import Finding, Module, Modules, dialect_of_capture, home_of, is_within

_SEAM_TO_VIEWS = "jitviz.display"
# It takes traced NumPy arrays into PyTorch, so it builds on both captures.
_BRIDGE = "jitviz.dialects.torch.capture.bridge"


def check(modules: Modules) -> Iterator[Finding]:
    graph: dict[str, dict[str, ast.AST]] = {name: {} for name in modules}
    for module in modules.values():
        for node, name in _imports(module):
            target = home_of(name, modules)
            if target is None or target is module:
                continue
            dialect = dialect_of_capture(target.name)
            if dialect and not is_within(module.name, dialect) and module.name != _BRIDGE:
                yield module.finding(node, "capture", f"imports {target.name}: ask the dialect")
                continue
            enters_capture = dialect and not dialect_of_capture(module.name)
            is_deferred = any(isinstance(up, ast.FunctionDef) for up in module.ancestors(node))
            if not (is_deferred and (enters_capture or module.name == _SEAM_TO_VIEWS)):
                graph[module.name].setdefault(target.name, node)
    while circle := _circle(graph):
        # A deferred import is the likeliest culprit, and those are indented furthest.
        source, goal = max(
            pairwise(circle), key=lambda step: getattr(graph[step[0]][step[1]], "col_offset", 0)
        )
        yield modules[source].finding(graph[source].pop(goal), "circle", " -> ".join(circle))


def _circle(graph: dict[str, dict[str, ast.AST]]) -> list[str]:
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


def _imports(module: Module) -> Iterator[tuple[ast.AST, str]]:
    for node in module.nodes:
        match node:
            case ast.Import() | ast.ImportFrom() if not _is_for_types(node, module):
                yield from ((node, name) for name in module.imported_by(node))
            case ast.Call(func=function, args=[argument, *_]) if (
                module.meaning(function) == "importlib.import_module"
            ):
                yield from ((node, name) for name in _module_names(argument, module))


def _is_for_types(node: ast.AST, module: Module) -> bool:
    return any(
        isinstance(up, ast.If) and module.meaning(up.test) == "typing.TYPE_CHECKING"
        for up in module.ancestors(node)
    )


def _module_names(node: ast.expr, module: Module) -> Iterator[str]:
    match node:
        case ast.Constant(value=str(name)):
            yield name
        case ast.Name(id=name) | ast.Subscript(value=ast.Name(id=name)) if name in module.constants:
            yield from _module_names(module.constants[name], module)
        case ast.Dict(values=values):
            for value in values:
                yield from _module_names(value, module)
