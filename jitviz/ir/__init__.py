"""One intermediate representation for NumPy, PyTorch and imported programs."""

from jitviz.ir.graph import Graph, Layout, Obstacle
from jitviz.ir.node import (
    CONSTANT,
    INPUT,
    NO_KWARGS,
    PARAMETER,
    ArrayType,
    Form,
    Kind,
    Node,
    Symbol,
    Value,
    map_leaves,
    map_values,
    values_in,
)
from jitviz.ir.scope import Scope, ScopeKind
from jitviz.ir.source import Frame, Origin, SourceFile, Stack
from jitviz.ir.stats import Stats

__all__ = [
    "CONSTANT",
    "INPUT",
    "NO_KWARGS",
    "PARAMETER",
    "ArrayType",
    "Form",
    "Frame",
    "Graph",
    "Kind",
    "Layout",
    "Node",
    "Obstacle",
    "Origin",
    "Scope",
    "ScopeKind",
    "SourceFile",
    "Stack",
    "Stats",
    "Symbol",
    "Value",
    "map_leaves",
    "map_values",
    "values_in",
]
