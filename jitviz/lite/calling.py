"""From a Python call to a flat list of arrays, and from a flat list to its result."""

import inspect
import reprlib
from collections.abc import Mapping, Sequence
from keyword import iskeyword
from typing import Any

import numpy as np

from jitviz.errors import ReplayError, UsageError
from jitviz.lite.manifest import Array, Constant, Input, Items, Method, Tree

OTHER_SHAPES = (
    "A lowered module takes only what it was traced with. For other inputs, trace and lower "
    "again: jv.lower(jv.trace(fn, args))."
)


class WrongCall(UsageError, TypeError):
    """The arguments do not fit the signature."""


def signature_of(method: Method) -> inspect.Signature:
    kinds: Any = type(inspect.Parameter.KEYWORD_ONLY)
    return inspect.Signature(
        [inspect.Parameter(_identifier(item.name), kinds(item.kind)) for item in method.parameters]
    )


def _identifier(name: str) -> str:
    """An ONNX input may have a name, such as `input.1`, that no parameter can."""
    return name if name.isidentifier() and not iskeyword(name) else f"_{name.encode().hex()}"


def flatten(
    method: Method, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """The arrays of a call, in the order of the model's inputs."""
    names = {_identifier(item.name): item.name for item in method.parameters}
    keywords = {_identifier(k) if k in names.values() else k: item for k, item in kwargs.items()}
    try:
        bound = signature.bind_partial(*args, **keywords).arguments
    except TypeError as error:
        taken = ", ".join(item.name for item in method.parameters if item.tree)
        raise WrongCall(f"{error}: this method takes {taken or 'no arguments'}") from None
    given = {names[name]: item for name, item in bound.items()}
    arrays: dict[int, Any] = {}
    for item in method.parameters:
        if item.name in given:
            tree = item.tree or item.default
            if item.tree is None and not isinstance(tree, Constant):
                raise ReplayError(f"argument {item.name} was not given when traced. {OTHER_SHAPES}")
            _match(tree, given[item.name], item.name, arrays)
        elif item.tree is not None and item.tree != item.default:
            raise WrongCall(f"missing argument {item.name}, which was given when traced")
    return [
        arrays.get(position, arrays.get(-1 if port.repeats is None else port.repeats))
        for position, port in enumerate(method.inputs)
    ]


def _match(tree: Tree | None, given: Any, path: str, arrays: dict[int, Any]) -> None:
    if isinstance(tree, Array):
        if arrays.setdefault(tree.position, given) is not given:
            raise _differs(path, "the same array as another argument", "a separate one")
    elif isinstance(tree, Constant):
        if repr(given) != repr(tree.value):
            raise _differs(path, repr(tree.value), reprlib.repr(given))
    elif isinstance(tree, Items):
        keys = [key for key, _ in tree.items]
        if tree.kind == "dict":
            fits = isinstance(given, Mapping) and set(given) == set(keys)
        else:
            fits = isinstance(given, tuple | list) and list(range(len(given))) == keys
        if not fits:
            was = f"keys {keys}" if tree.kind == "dict" else f"{len(keys)} items"
            raise _differs(path, f"a {tree.kind} with {was}", reprlib.repr(given))
        for key, child in tree.items:
            _match(child, given[key], f"{path}[{key!r}]", arrays)


def check_inputs(inputs: Sequence[Input], arrays: Sequence[Any]) -> None:
    if len(arrays) != len(inputs):
        raise WrongCall(f"this method takes {len(inputs)} arrays, not {len(arrays)}")
    for port, array in zip(inputs, arrays, strict=True):
        if not isinstance(array, np.ndarray | np.generic):
            raise WrongCall(f"{port.label} must be a NumPy array, not a {type(array).__name__}")
        if array.dtype != port.dtype:
            raise _differs(port.label, f"of dtype {port.dtype}", f"of dtype {array.dtype}")
        if port.shape is not None and not _fits(array.shape, port.shape):
            raise _differs(port.label, f"of shape {tuple(port.shape)}", f"of shape {array.shape}")
        if port.repeats is not None and not np.array_equal(array, arrays[port.repeats], True):
            raise _differs(port.label, f"the same as {inputs[port.repeats].label}", "different")


def _fits(shape: Sequence[int], allowed: Sequence[int | str | None]) -> bool:
    return len(shape) == len(allowed) and all(
        length == wanted or not isinstance(wanted, int)
        for length, wanted in zip(shape, allowed, strict=True)
    )


def _differs(path: str, was: str, now: str) -> ReplayError:
    return ReplayError(f"argument {path} was {was} when traced, and is {now} now. {OTHER_SHAPES}")


def build(tree: Tree, outputs: Sequence[np.ndarray]) -> Any:
    if isinstance(tree, Array):
        return outputs[tree.position]
    if not isinstance(tree, Items):
        return tree.value if isinstance(tree, Constant) else None
    items = {key: build(child, outputs) for key, child in tree.items}
    if tree.kind == "dict":
        return items
    return tuple(items.values()) if tree.kind == "tuple" else list(items.values())
