"""A lowered module."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from types import CodeType
from typing import TYPE_CHECKING, Any

from jitviz import container
from jitviz.display import Displayable
from jitviz.errors import BackendError, ReplayError, UsageError
from jitviz.ir import Node
from jitviz.lite.manifest import FORMAT
from jitviz.lite.module import DEBUG_INFO_ATTRIBUTE
from jitviz.lowering import debug_file
from jitviz.lowering.compiled import CompiledMethod
from jitviz.lowering.debug_info import (
    BackendDebugInfo,
    NamedKernel,
    Place,
    all_nodes,
    describe,
    frame_of,
)
from jitviz.lowering.entry import Entry
from jitviz.lowering.kept_samples import KeptSamples
from jitviz.lowering.selection import as_targets, matching
from jitviz.lowering.symbolicate import explanation, tags_in
from jitviz.runtime.module import NoSuchMember

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Recipe:
    """What every choice of `keep_fp32` has in common."""

    type_name: str
    main: str | None
    backend: str
    precision: str
    places: dict[int, Place]
    # The instruction that called `jv.lower`, so that a view can quote the call.
    caller: tuple[CodeType, int] | None = None
    unchecked: tuple[str, ...] = ()  # the methods that no sample was at hand for


class LoweredModule(Entry, Displayable):
    """Made by `jv.lower`. Call it like the original. Other methods are attributes, or items."""

    def __init__(
        self, recipe: Recipe, methods: Mapping[str, CompiledMethod], keep: tuple[int | str, ...]
    ) -> None:
        self._recipe = recipe
        self._methods = dict(methods)
        self._keep = keep
        self._samples = {name: KeptSamples() for name in methods}
        graphs = {name: method.source.graph for name, method in methods.items()}
        folded = set[int]().union(*(method.source.folded for method in methods.values()))
        kernels, module_id = list(self._named_kernels()), os.urandom(8).hex()
        info = describe(graphs, recipe.places, kernels, folded, module_id, recipe.type_name)
        setattr(self, DEBUG_INFO_ATTRIBUTE, info)

    @property
    def debug_info(self) -> BackendDebugInfo:
        return vars(self)[DEBUG_INFO_ATTRIBUTE]

    @property
    def backend(self) -> str:
        return self._recipe.backend

    @property
    def precision(self) -> str:
        return self._recipe.precision

    @property
    def keep_fp32(self) -> tuple[int | str, ...]:
        """As it was given to `jv.lower`; after a fit, handles."""
        return self._keep

    def kernels(self) -> pd.DataFrame:
        """What the back end runs, in order."""
        info = self.debug_info
        rows = [
            (*kernel[:4], info._columns(info._leading(kernel.handles))[1], kernel.method)
            for kernel in info._kernels
        ]
        return frame_of(rows, ("kernel", "op_type", "handles", "precision", "scope", "method"))

    def save(self, path: container.FilePath) -> None:
        """Write the module for `jitviz.lite`, and its debug info beside it, as a .jvdebug file."""
        debug_files = debug_file.files_for(container.expanded(path), self.debug_info)
        parts = self._exporter("be saved for the lite runtime").module_parts(self)
        container.write_together({**debug_files, path: container.pieces_of(FORMAT, parts)})

    def __getitem__(self, name: str) -> LoweredMethod:
        return LoweredMethod(self, self._method(name))

    __iter__ = None  # Python would otherwise iterate through `__getitem__`

    def __getattr__(self, name: str) -> LoweredMethod:
        if "_methods" not in vars(self):  # `copy` asks before there is any state
            raise AttributeError(name)
        return self[name]

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *filter(str.isidentifier, self._methods)]

    def __repr__(self) -> str:
        kernels = self.debug_info._kernels
        full = sum(kernel.precision == "fp32" for kernel in kernels)
        mixed = f", {full:,} in fp32" if self.precision != "fp32" else ""
        where = f"{self._recipe.type_name} on {self.backend}, {self.precision}"
        unchecked = ", unchecked" if self._recipe.unchecked else ""
        return f"<LoweredModule {where}: {len(kernels):,} kernels{mixed}{unchecked}>"

    def _target(self) -> tuple[LoweredModule, CompiledMethod]:
        return self, self._method()

    def _method(self, name: str | None = None) -> CompiledMethod:
        name = name or self._recipe.main
        if name not in self._methods:
            raise NoSuchMember(
                f"{self._recipe.type_name} has no lowered method {name or 'forward'!r}. "
                f"It has {', '.join(self._methods)}."
            )
        return self._methods[name]

    def _keeping(self, keep_fp32: Iterable[int | str]) -> LoweredModule:
        """The same lowering with another `keep_fp32`. It exports and calibrates nothing again."""
        targets = as_targets(keep_fp32)
        keep = frozenset[int]().union(*(matching(item, self._recipe.places) for item in targets))
        methods = {name: replace(method, keep=keep) for name, method in self._methods.items()}
        module = LoweredModule(self._recipe, methods, targets)
        module._samples = {name: samples.copy() for name, samples in self._samples.items()}
        return module

    def _named_kernels(self) -> Iterator[NamedKernel]:
        places = self._recipe.places
        handle_of = {place.node: handle for handle, place in places.items()}
        count = 0
        for name, method in self._methods.items():
            for kernel in method.executable.kernels:
                inside = [
                    node for handle in kernel.handles for node in _inside(places[handle].node)
                ]
                handles = (*kernel.handles, *(handle_of[node] for node in inside))
                title = f"{kernel.op_type}_{count}"
                yield NamedKernel(
                    title, kernel.op_type, handles, kernel.precision, kernel.reads, name
                )
                count += 1

    def _exporter(self, deed: str) -> Any:
        if self.backend != "onnxruntime":
            raise UsageError(
                f"a module on the {self.backend} back end cannot {deed}: lower it for onnxruntime"
            )
        return import_module("jitviz.lowering.ort.export")

    def _to_bytes(self) -> bytes:
        """What `save` writes, and `jitviz.lite.from_bytes` reads."""
        return container.pack(FORMAT, self._exporter("run on the lite runtime").module_parts(self))

    def _explain(self, text: str) -> BackendError:
        """The error whose text came from a lite runtime."""
        handles = next((handles for _, handles in tags_in(text)), ())
        return self._symbolicated(BackendError(text.partition("\n[jitviz module")[0], handles))

    def _symbolicated(self, error: BackendError) -> BackendError:
        error._module_id = self.debug_info._module_id
        error._explanation = explanation(self.debug_info, error.handles)
        return error

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Errors in the block lead to the source, those of workers too."""
        try:
            yield
        except BackendError as error:
            if not error.handles and tags_in(str(error)):
                raise self._explain(str(error)) from None
            self._symbolicated(error)
            raise
        except ReplayError as error:
            for _, handles in tags_in(str(error)):
                error.args = (f"{error}\n{explanation(self.debug_info, handles)}",)
            raise


def _inside(node: Node) -> list[Node]:
    return [inner for subgraph in node.subgraphs for inner in all_nodes(subgraph)]


class LoweredMethod(Entry):
    """One method of a lowered module."""

    def __init__(self, module: LoweredModule, method: CompiledMethod) -> None:
        self._module = module
        self._compiled = method

    def _target(self) -> tuple[LoweredModule, CompiledMethod]:
        return self._module, self._compiled

    def __repr__(self) -> str:
        return f"<LoweredMethod {self._compiled.name} of {self._module!r}>"
