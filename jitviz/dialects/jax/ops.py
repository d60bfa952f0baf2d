"""What evaluates a node: its primitive, found in a list of names."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from jitviz.dialects.jax import arrays, literals, names, private
from jitviz.errors import ReplayError
from jitviz.ir import ArrayType, Node

# Keywords of ours. A primitive outside the list is held itself, which no file can do.
LIVE = "primitive"
CHECK = "check"  # raises if the callbacks in it would not do what they did
REFUSED = "effect"  # the primitive in it that must not run again
PARTITIONABLE = "threefry_partitionable"  # a setting that decides which bits a key gives


def function_of(node: Node) -> Callable[..., Any]:
    name, outputs = node.op.removeprefix("jax."), [value.type for value in node.outputs]
    if name == names.ITEM:
        return lambda array: array.item()
    if name in names.PRINTS:
        return lambda *_, **__: None
    if name == names.ASARRAY:
        return partial(_from_host, outputs[0])
    run = _primitive_of(name, dict(node.kwargs))
    scalars = (item for item in node.args if isinstance(item, np.generic))
    kinds = [*outputs, *(value.type for value in node.operands)]
    kinds += [ArrayType("jax", item.dtype.name, ()) for item in scalars]
    wide, setting = list(filter(arrays.is_wide, kinds)), node.kwargs.get(PARTITIONABLE)

    def evaluate(*args: Any, **_: Any) -> Any:
        arrays.THREAD.replayed_ops += not arrays.THREAD.is_unseen
        bits = nullcontext() if setting is None else jax.threefry_partitionable(setting)
        with arrays.allowing(*wide), bits:
            found = run(*map(literals.operand, args))
            pairs = zip(found if isinstance(found, list | tuple) else [found], outputs, strict=True)
            results = [arrays.with_weakness(_on_device(item), kind.weak) for item, kind in pairs]
        return results[0] if len(results) == 1 else results

    return evaluate


def _primitive_of(name: str, kwargs: dict[str, Any]) -> Callable[..., Any]:
    kwargs.pop(PARTITIONABLE, None)
    if effect := kwargs.get(REFUSED):
        return partial(_refuse, effect)
    if isinstance(live := kwargs.pop(LIVE, None), Primitive):
        return partial(_bind, live, kwargs.pop(CHECK, None), kwargs)
    if name in names.IDENTITIES:
        return lambda *args: args
    parameters = {key: literals.decode(item) for key, item in kwargs.items()}
    if name in names.SCATTERS:
        return partial(getattr(lax, name.replace("-", "_")), **parameters)
    if name not in private.primitives():
        raise ReplayError(f"jax.{name} is not an array op of JAX {jax.__version__}")
    return partial(private.primitives()[name].bind, **parameters)


def _bind(
    primitive: Primitive, check: Callable[[], None] | None, params: dict[str, Any], *args: Any
) -> list[Any]:
    if check:
        check()
    found = primitive.bind(*args, **primitive.get_bind_params(params))
    return list(found) if primitive.multiple_results else [found]


def _refuse(name: str, *_: object) -> None:
    raise RuntimeError(f"running {name} again would repeat its effect")


def _on_device(item: Any) -> Any:
    return item if isinstance(item, jax.Array) else jax.device_put(item)


def _from_host(kind: ArrayType, data: Any) -> Any:
    with jax.enable_x64(arrays.is_wide(kind)):
        return jax.device_put(data.copy() if isinstance(data, np.ndarray) else data)
