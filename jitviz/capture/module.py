"""`jv.trace_module`: recording several methods of one object."""

from collections.abc import Mapping
from typing import Any

from jitviz.capture.function import trace
from jitviz.errors import UsageError
from jitviz.runtime.method import GraphFunction, Method
from jitviz.runtime.module import Module, module_of
from jitviz.runtime.objects import is_module


def trace_module(obj: Any, samples: Mapping[str, Any]) -> Module:
    """Call each named method of `obj` once on its sample, and return them as a `Module`.

    `obj` is an `nn.Module`, or any object that holds NumPy arrays. A dotted name, such as
    "encoder.forward", is a submodule's method.
    """
    if not isinstance(samples, Mapping) or not samples:
        raise UsageError('trace_module takes a sample for each method, as in {"forward": x}')
    if isinstance(obj, type):
        raise UsageError(f"trace_module takes an instance, not the class {obj.__name__}")
    module = module_of(obj)
    owners = dict(module.named_modules())
    # Every name is checked before any method runs, since running one may change the object.
    targets = [(*_find(owners, name), sample) for name, sample in samples.items()]
    for owner, name, function, sample in targets:
        traced = trace(function, sample)
        traced.result = None
        graph_function = GraphFunction(name, traced.graph, traced._surroundings, traced)
        owner._methods[name] = Method(owner, graph_function)
    return module


def _find(owners: dict[str, Module], dotted: Any) -> tuple[Module, str, Any]:
    if not isinstance(dotted, str):
        raise UsageError(f"trace_module takes methods by name, not as {dotted!r}")
    path, _, name = dotted.rpartition(".")
    if path not in owners:
        raise UsageError(f"{owners['']._type_name} has no submodule {path!r}")
    owner = owners[path]
    function = getattr(owner._raw, name, None)
    if not callable(function):
        raise UsageError(f"{owner._type_name} has no method {name!r}")
    if is_module(owner._raw) and name == "forward":
        function = owner._raw  # with its hooks, as its users call it
    return owner, name, function
