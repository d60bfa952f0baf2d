"""`jv.trace_module`: recording several methods of one object."""

from collections.abc import Callable, Mapping

from jitviz.capture.function import trace
from jitviz.errors import UsageError
from jitviz.runtime.module import GraphFunction, Method, Module, module_of, parts_of
from jitviz.runtime.state.objects import is_module
from jitviz.traces.trace import data_of


def trace_module(obj: object, samples: Mapping[str, object]) -> Module:
    """Call each named method of `obj` once on its sample, and return them as a `Module`.

    `obj` is an `nn.Module`, or any object that holds NumPy arrays. A dotted name, such as
    "encoder.forward", is a submodule's method.

    >>> class Net:
    ...     def forward(self, x):
    ...         return x * 2
    >>> jv.trace_module(Net(), {"forward": np.ones(2)})(np.arange(2.0))
    array([0., 2.])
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
        graph_function = GraphFunction(name, traced.graph, data_of(traced).captured_state, traced)
        parts_of(owner).methods[name] = Method(owner, graph_function)
    return module


def _find(owners: dict[str, Module], dotted: object) -> tuple[Module, str, Callable[..., object]]:
    if not isinstance(dotted, str):
        raise UsageError(f"trace_module takes methods by name, not as {dotted!r}")
    path, _, name = dotted.rpartition(".")
    if path not in owners:
        raise UsageError(f"{parts_of(owners['']).type_name} has no submodule {path!r}")
    parts = parts_of(owners[path])
    function = getattr(parts.raw, name, None)
    if not callable(function):
        raise UsageError(f"{parts.type_name} has no method {name!r}")
    if is_module(parts.raw) and name == "forward":
        function = parts.raw  # with its hooks, as its users call it
    return owners[path], name, function
