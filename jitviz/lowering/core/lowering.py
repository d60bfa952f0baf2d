"""What a `LoweredModule` holds. The debugger, the views and `rpc` work on this."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Self

from jitviz.ir.nesting import nodes_inside
from jitviz.lowering.core import handles
from jitviz.lowering.core.backend import Build, Executable, Inputs
from jitviz.lowering.core.findings import KeptSamples
from jitviz.lowering.core.frozen import FrozenMethod
from jitviz.lowering.core.handles import HandleTable, MethodNode, NamedKernel, Targets
from jitviz.runtime.module import NoSuchMember


@dataclass(eq=False)
class CompiledMethod:
    """One method: its source, and what a back end made of it."""

    name: str
    source: FrozenMethod
    precision: str
    calibration: Sequence[Inputs]
    build: Build
    keep: frozenset[int]
    example: Inputs | None = None  # the traced inputs, or else those of the first call
    executable: Executable = field(init=False)

    def __post_init__(self) -> None:
        self.executable = self.build(self.keep)


@dataclass(eq=False, repr=False)
class Lowering:
    """A module's compiled methods, for one choice of `keep_fp32`."""

    type_name: str
    main: str | None
    backend: str
    precision: str
    places: dict[int, MethodNode]
    caller: tuple[CodeType, int]  # the instruction that called `jv.lower`, which a view quotes
    unchecked: tuple[str, ...]  # the methods that no sample was at hand for
    methods: Mapping[str, CompiledMethod]
    keep_fp32: Targets

    def __post_init__(self) -> None:
        self.samples = {name: KeptSamples() for name in self.methods}
        graphs = {name: method.source.graph for name, method in self.methods.items()}
        folded = {handle for method in self.methods.values() for handle in method.source.folded}
        folded = folded.union(*(method.executable.folded for method in self.methods.values()))
        kernels, module_id = list(self._named_kernels()), os.urandom(8).hex()
        self.table = HandleTable(self.type_name, graphs, self.places, kernels, folded, module_id)

    def method(self, name: str | None = None) -> CompiledMethod:
        """The main one, if no name is given."""
        name = name or self.main
        if name is None or name not in self.methods:
            fault = f"{self.type_name} has no lowered method {name or 'forward'!r}"
            raise NoSuchMember(f"{fault}. It has {', '.join(self.methods)}.")
        return self.methods[name]

    def keeping(self, keep_fp32: Iterable[int | str]) -> Self:
        """The same lowering with another `keep_fp32`. It exports and calibrates nothing again."""
        targets = handles.as_targets(keep_fp32)
        keep = handles.matching_any(targets, self.places)
        methods = {name: replace(method, keep=keep) for name, method in self.methods.items()}
        variant = replace(self, methods=methods, keep_fp32=targets)
        variant.samples = {name: samples.copy() for name, samples in self.samples.items()}
        variant.table.findings.searches = self.table.findings.searches
        return variant

    def _named_kernels(self) -> Iterator[NamedKernel]:
        """A kernel also gets the handles of the subgraphs that it runs as a whole."""
        handle_of = {place.node: handle for handle, place in self.places.items()}
        kernels = [(name, k) for name, own in self.methods.items() for k in own.executable.kernels]
        running = {self.places[handle].node for _, kernel in kernels for handle in kernel.handles}
        for index, (name, kernel) in enumerate(kernels):
            bodies = [nodes_inside(self.places[handle].node) for handle in kernel.handles]
            inside = [node for nodes in bodies if running.isdisjoint(nodes) for node in nodes]
            held = (*kernel.handles, *(handle_of[node] for node in inside))
            title = f"{kernel.op_type}_{index}"
            yield NamedKernel(title, kernel.op_type, held, kernel.precision, kernel.reads, name)
