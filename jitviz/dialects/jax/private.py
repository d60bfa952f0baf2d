"""Every name that we use of JAX's outside `jax.extend` and its public modules."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import jax
from jax._src import core, dtypes, pjit, xla_bridge
from jax._src.array import ArrayImpl as ArrayImpl
from jax._src.interpreters import partial_eval
from jax.extend.core import Primitive, get_opaque_trace_state

from jitviz.dialects.jax import names
from jitviz.ir import Array

EVALUATION = core.eval_trace
JITTED = type(jax.jit(abs))
KeyArray = next(cls for cls in jax.Array.__subclasses__() if cls.__name__ == "PRNGKeyArray")
TRACE_STATE = type(get_opaque_trace_state())
DATA_PROPERTY = "_value"  # of `ArrayImpl`: every read of its data in Python goes through this
JIT_TRACER = pjit, "_trace_for_jit"  # called where a jitted function meets a new signature


@cache
def primitives() -> dict[str, Primitive]:
    """Those of `names.PRIMITIVES`. `jax.extend` lacks some, such as `split`."""
    packages = ("jax._src.lax.", "jax._src.random.", "jax._src.prng", "jax._src.ad_util")
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(packages)]
    members = (item for module in modules for item in list(vars(module).values()))
    found = (item for item in members if isinstance(item, Primitive))
    return {item.name: item for item in found if item.name in names.PRIMITIVES}


def reference_to(trace: Any) -> object:
    """What a `TRACE_STATE` is made of."""
    return trace._weakref


def live_arrays() -> list[Array]:
    """It starts no back end, which would take a GPU's memory."""
    backends = xla_bridge.backends().values() if xla_bridge.backends_are_initialized() else ()
    return [array for backend in backends for array in backend.live_arrays()]


def data_of(array: Array) -> Array:
    """The array that holds the bits of a key, or else the array itself."""
    return array if type(array) is ArrayImpl else array._base_array


def generator_of(key: Array) -> object:
    return key._impl


def accept_class(cls: type, real: Callable[[Any], Any], convert: Callable[[Any], Any]) -> None:
    """Have JAX type an instance as `real(instance)`, and compute with `convert(instance)`."""
    core.pytype_aval_mappings[cls] = lambda item: jax.typeof(real(item))
    dtypes.register_canonicalize_value_handler(cls, convert)


def canonical(item: object) -> Any:
    return dtypes.canonicalize_value(item)


def runs_one_primitive(function: object) -> bool:
    """Whether JAX jitted this itself, to run a primitive outside any `jit`."""
    return getattr(function, "_apply_primitive", False) is True


class Signature(NamedTuple):
    """What a function was traced for. The tree of `(args, kwargs)` has its static arguments."""

    settings: object
    tree: Any
    types: tuple[Any, ...]
    names: tuple[str, ...] | None


def signatures_of(function: object) -> list[Signature]:
    """Those in JAX's cache of traced functions."""
    keys = partial_eval.trace_to_jaxpr.cache_keys()
    return [
        Signature(settings, given[0].tree, given[0].vals, given[1].arg_names)
        for reference, settings, given, _ in keys
        if reference() is function
    ]


def static_value(node_data: tuple[type, Any]) -> tuple[Any] | None:
    """The static argument that a node of a signature's tree holds, if it holds one."""
    cls, held = node_data
    is_static = (cls.__module__, cls.__name__) == ("jax._src.tree_util", "Static")
    return (held.val,) if is_static else None
