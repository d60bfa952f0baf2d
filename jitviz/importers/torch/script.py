"""TorchScript modules as ours. Their graphs are for looking at, and PyTorch runs their calls."""

import io
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch.jit import ScriptModule

from jitviz.analysis import frames
from jitviz.analysis.bodies.inlined import Inlined
from jitviz.container import FilePath, reading
from jitviz.dialects.torch.releases import NEWEST_TESTED, OLDEST, release
from jitviz.errors import FormatError, UsageError, VersionError
from jitviz.importers.provenance import Stacks
from jitviz.importers.torch import read_by
from jitviz.importers.torch.script_graph import graph_of
from jitviz.ir import Obstacle
from jitviz.ir.nesting import Nesting, has_bodies
from jitviz.runtime.executor import completed
from jitviz.runtime.module import GraphFunction, Module

if TYPE_CHECKING:
    import pandas as pd

_PLUMBING = ("__getstate__", "__setstate__", "__len__", "__contains__")
_NOT_OURS = (
    "only PyTorch runs a TorchScript graph. Trace one run of the module, which gives a graph "
    "that jitviz can replay and lower: jv.trace(torch.jit.load(path), sample)"
)


def load(path: FilePath) -> Module:
    try:
        with reading(path) as file, read_by("TorchScript", path):
            module = torch.jit.load(file, map_location="cpu")
    except FormatError as error:
        if has_torchscript():
            raise
        raise VersionError(
            f"{os.fspath(path)} is a TorchScript module, and PyTorch {release()} has no "
            f"TorchScript. Open it with PyTorch {OLDEST} to {NEWEST_TESTED}. A trace that you save "
            "there opens here: jv.trace(torch.jit.load(path), sample).save('model.jvt')"
        ) from error.__cause__
    return _convert(module, module.original_name, path)


def has_torchscript() -> bool:
    """Whether this PyTorch reads TorchScript that it wrote. What is removed may keep its name."""
    try:
        with warnings.catch_warnings(action="ignore"):
            unit: Any = torch.jit.CompilationUnit("def same(x): return x\n")
            torch.jit.load(io.BytesIO(unit.same.save_to_buffer()))
    except Exception:
        return False
    return True


def from_module(module: ScriptModule) -> Module:
    return _convert(module, module.original_name)


def _convert(module: ScriptModule, type_name: str, path: FilePath | None = None) -> Module:
    """The methods are the module's own. Those of its submodules are scopes in their graphs."""
    stacks = Stacks()
    names = [name for name in module._c._method_names() if name not in _PLUMBING]
    functions = {name: _ScriptFunction(module, name, stacks) for name in names}
    stacks.complete(path)
    return _ScriptModule(type_name, functions=functions, **_members(module))


def from_function(function: Any) -> Module:
    """As PyTorch saves one: a module with the function for its `forward`."""
    return _convert(torch.jit.load(io.BytesIO(function.save_to_buffer())), function.name)


def _members(module: Any) -> dict[str, Any]:
    children = module.named_children()
    return {
        "children": {name: Module(item.original_name, **_members(item)) for name, item in children},
        "parameters": dict(module.named_parameters(recurse=False)),
        "buffers": dict(module.named_buffers(recurse=False)),
    }


class _ScriptModule(Module):
    def to_frame(self) -> "pd.DataFrame":
        """A trace's frame for each method, one after the other, with the `method`'s name."""
        import pandas as pd

        graphs = {name: method.graph for name, method in self.named_methods()}
        if not any(map(has_bodies, graphs.values())):
            rows = [(name, node) for name, graph in graphs.items() for node in graph]
            return frames.to_frame(node for _, node in rows).assign(method=[at for at, _ in rows])
        parts = (
            Inlined(Nesting(graph)).to_frame({}, None).assign(method=name)
            for name, graph in graphs.items()
        )
        return pd.concat(parts, ignore_index=True)


class _ScriptFunction(GraphFunction):
    def __init__(self, module: ScriptModule, name: str, stacks: Stacks) -> None:
        method = module._c._get_method(name)
        super().__init__(name, graph_of(module, method, stacks))
        self.graph.obstacles.append(Obstacle(_NOT_OURS))
        self._script_executor = _ScriptExecutor(method)

    def get_executor(self) -> Any:
        return self._script_executor


class _ScriptExecutor:
    def __init__(self, method: Callable[..., object]) -> None:
        self._method = method

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self._method(*args, **kwargs)

    def run_async(
        self, args: Sequence[object], kwargs: Mapping[str, object], _: object
    ) -> Future[object]:
        return completed(self._method, *args, **kwargs)

    def __getattr__(self, name: str) -> NoReturn:
        raise _NotReplayable(_NOT_OURS)


class _NotReplayable(UsageError, AttributeError):
    """Something asked for the parts of a replay."""
