"""Only the builder, the recorder's log and the file reader make a `Node`."""

import ast
from collections.abc import Iterator

from tools.lint.source import Finding, Module, Modules

_MAKERS = ("jitviz.ir.builder", "jitviz.ir.log", "jitviz.storage.unpacker")
_NODE = ("jitviz.Node", "jitviz.ir.Node", "jitviz.ir.node.Node")
_COPIERS = ("dataclasses.replace", "copy.copy", "copy.deepcopy", "copy.replace")
_CALLERS = ("map", "starmap", "partial", "__new__")  # these call their first argument


def check(modules: Modules) -> Iterator[Finding]:
    for module in modules.values():
        if module.name in _MAKERS:
            continue
        for node in module.nodes:
            if isinstance(node, ast.Call) and _makes_node(node, module):
                yield module.finding(node, "node", "makes a Node: use ir.GraphBuilder")


def _makes_node(call: ast.Call, module: Module) -> bool:
    match call:
        case ast.Call(func=function) if module.meaning(function) in _NODE:
            return True
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=[first, *_]):
            if name in _CALLERS:
                return module.meaning(first) in _NODE
            return module.meaning(call.func) in _COPIERS and _is_node(first, module)
    return False


def _is_node(expression: ast.expr, module: Module) -> bool:
    """Goes by the annotation, and without one by the name: `node`, or `graph.nodes[index]`."""
    if kind := module.annotated_class(expression):
        return kind in _NODE
    match expression:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name == "node" or name.endswith("_node")
        case ast.Subscript(value=ast.Name(id="nodes") | ast.Attribute(attr="nodes")):
            return True
    return False
