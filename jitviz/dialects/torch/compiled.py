"""What `torch.compile` builds, as plain records. The hooks in `private` fill them in.

A `Call` in one of Dynamo's graphs becomes some `AtenOp`s, forward and backward. Each of those is
decomposed into `Step`s. Inductor rewrites the steps, and fuses them into a `Program`'s `Launch`es.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple, Protocol

import torch
from torch import fx

Place = tuple[str, int]  # a file and a line
# An object, the name of one of its functions, and what makes a replacement from the original.
Hook = tuple[Any, str, Callable[[Any], Any]]


class TensorType(NamedTuple):
    dtype: str
    shape: tuple[int | None, ...]  # None for a length that is symbolic

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorType:
        lengths = () if tensor.is_nested else tensor.shape
        shape = tuple(length if type(length) is int else None for length in lengths)
        return cls(str(tensor.dtype).removeprefix("torch."), shape)


@dataclass(eq=False)
class Call:
    """A node of a Dynamo graph: one call of a PyTorch function."""

    places: tuple[Place, ...]  # innermost first


@dataclass(eq=False)
class AtenOp:
    """One op as it reached the dispatcher, before it was decomposed."""

    name: str
    types: list[TensorType]
    is_view: bool = False
    call: Call | None = None
    is_backward: bool = False
    is_accumulation: bool = False  # autograd's sum of two gradients of one tensor
    steps: list[Step] = field(default_factory=list)


@dataclass(eq=False)
class Step:
    """A node of the joint forward and backward graph, before any of Inductor's passes."""

    position: int
    target: object
    op: AtenOp | None
    inputs: list[Step]
    results: list[tuple[AtenOp, int]]  # the outputs of ops that it is, by their index
    users: list[Step] = field(default_factory=list)
    is_placed: bool = False  # some program has it, or what replaced it


@dataclass(eq=False)
class DynamoGraph:
    module: fx.GraphModule
    graph: fx.Graph  # a copy, since a back end may change the module's own
    backend: str
    code: str
    identity: object  # equal where the same lines were compiled again for the same types
    ops: dict[Call, list[AtenOp]] = field(default_factory=dict)  # in order
    outputs: list[Call | None] = field(default_factory=list)


@dataclass(eq=False)
class Launch:
    """One statement of a program that runs a kernel, or else only names a kernel's result."""

    name: str
    is_generated: bool
    is_kernel: bool
    nodes: list[fx.Node]  # those that it computes
    buffers: dict[str, fx.Node]  # the variables that hold a node's value just after it
    outputs: dict[str, list[fx.Node]] = field(default_factory=dict)  # by argument: what makes it
    arguments: Sequence[str] = ()
    definition: str = ""
    call: str = ""


@dataclass(eq=False)
class Program:
    """What Inductor made of a forward or a backward graph."""

    module: fx.GraphModule  # after all its passes
    stage: int
    launches: list[Launch] = field(default_factory=list)
    covers: dict[fx.Node, list[Step]] = field(default_factory=dict)  # the steps that each does
    equals: dict[fx.Node, Step] = field(default_factory=dict)  # the step whose value each has


class Failure(NamedTuple):
    error: Exception
    places: tuple[Place, ...]  # of the op that it is about, or else of the graph's first
    is_of_op: bool


class Listener(Protocol):
    """Hears one run of compiled code."""

    def call_graph(self, graph: DynamoGraph, run: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Return `run(*args)`."""

    def call_program(self, program: Program, run: Callable[..., Any], inputs: list[Any]) -> Any:
        """Return `run(inputs)`."""

    def launch_begins(self) -> None: ...

    def launch_ends(self, position: int, frame: FrameType) -> None: ...


@dataclass(eq=False)
class Build:
    """All that has been compiled for one function. FX nodes hold indices into these lists."""

    calls: list[Call] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    breaks: dict[Place, tuple[str, str, Sequence[Place]]] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)
    overridden: set[str] = field(default_factory=set)  # options that were turned off
    compiling: DynamoGraph | None = None
    may_compile: bool = True
    # Its part of Dynamo's caches.
    region: int = -1
    callbacks: dict[int, Any] = field(default_factory=dict)
    shapes_seen: Mapping[Any, Any] = field(default_factory=dict)


class Refused(BaseException):
    """Dynamo had to compile, and was not to. It lets only a `BaseException` through untouched."""


class _Active(threading.local):
    """The hooks are in place for all threads, and do nothing in one that has no `build`."""

    build: Build | None = None
    listener: Listener | None = None


ACTIVE = _Active()
