"""Nodes as text. The same program always prints the same: no times, no addresses."""

from textwrap import shorten
from typing import Any

from jitviz.ir.node import Kind, Node

LONGEST_LITERAL = 80


def format_argument(argument: Any) -> str:
    """An argument as it would be written in Python, with `%3` for a value."""
    kind = type(argument)
    if kind is tuple or kind is list:
        items = [format_argument(item) for item in argument[:LONGEST_LITERAL]]
        text = shorten(", ".join(items), LONGEST_LITERAL, placeholder=" ...")
        return f"[{text}]" if kind is list else f"({text}{',' * (len(items) == 1)})"
    if kind is slice:
        bounds = [argument.start, argument.stop] + [argument.step] * (argument.step is not None)
        return ":".join("" if bound is None else format_argument(bound) for bound in bounds)
    if argument is Ellipsis:
        return "..."
    if callable(argument) and hasattr(argument, "__name__"):
        return str(argument.__name__)
    text = repr(argument)
    return text if len(text) <= LONGEST_LITERAL else text[:LONGEST_LITERAL] + "..."


def format_node(node: Node) -> str:
    outputs = ", ".join(f"{value}: {value.type}" for value in node.outputs) or f"%{node.id}"
    arguments = [format_argument(argument) for argument in node.args]
    arguments += [f"{name}={format_argument(item)}" for name, item in node.kwargs.items()]
    text = f"{node.op}({', '.join(arguments)})"
    if node.kind in (Kind.INPUT, Kind.CONSTANT):
        text = f"{node.op} {node.label or ''}".rstrip()
    elif node.kind is Kind.GUARD:
        text = f"guard {text} == {format_argument(node.expected)}"
    elif node.kind is Kind.ESCAPE:
        text = f"escape {text}"
    if node.writes:
        text += f" writes {', '.join(map(repr, node.writes))}"
    if node.after:
        text += f" after {', '.join(f'%{writer}' for writer in node.after)}"
    if node.error:
        text += f" raised {node.error.splitlines()[0]}"
    notes = ["backward" * (node.stage > 0), node.scope.path]
    if site := node.site:
        notes.append(f"{site.source.title}:{site.line}")
    comment = ", ".join(filter(None, notes))
    return f"{outputs} = {text}" + (f"  # {comment}" if comment else "")
