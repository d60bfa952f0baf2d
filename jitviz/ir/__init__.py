"""One intermediate representation for NumPy, PyTorch and imported programs."""

# ruff: noqa: F401
from jitviz.ir.builder import GraphBuilder
from jitviz.ir.graph import Graph, Layout, Obstacle
from jitviz.ir.node import (
    CONSTANT,
    INPUT,
    NO_KWARGS,
    PARAMETER,
    Array,
    ArrayType,
    Form,
    Kind,
    Node,
    Stats,
    Symbol,
    Value,
    leaves_in,
    map_leaves,
    map_values,
    values_in,
)
from jitviz.ir.scope import Scope, ScopeKind
from jitviz.ir.source import Frame, Origin, SourceFile, Stack
