"""From a Python call to a flat list of arrays, and from a flat list to its result."""

import reprlib
from collections.abc import Mapping, Sequence
from inspect import Parameter, Signature
from keyword import iskeyword
from typing import Any

import numpy as np

from jitviz.errors import ReplayError, UsageError
from jitviz.lite import values
from jitviz.lite.manifest import (
    ArrayAt,
    CallTree,
    Constant,
    Input,
    Items,
    StoredMethod,
    positions_in,
)

OTHER_SHAPES = (
    "A lowered module takes only what it was traced with. For other inputs, trace and lower "
    "again: jv.lower(jv.trace(fn, args))."
)
OTHER_SIZES = (
    f"{OTHER_SHAPES} For any size of an axis of a PyTorch model, name that axis: "
    'jv.lower(trace, dynamic={"x": {0: "batch"}}).'
)


class WrongCall(UsageError, TypeError):
    """The arguments do not fit the signature."""


class Flattener:
    """Gives the arrays of a call, in the order of the model's inputs."""

    def __init__(self, method: StoredMethod) -> None:
        self._method = method
        kinds: Any = type(Parameter.KEYWORD_ONLY)
        taken = [Parameter(_identifier(item.name), kinds(item.kind)) for item in method.parameters]
        self._signature = Signature(taken)
        self._identifiers = {item.name: _identifier(item.name) for item in method.parameters}

    def __call__(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
        method, identifiers = self._method, self._identifiers
        if method.is_onnx:
            dtypes = {port.label: port.dtype for port in method.inputs}
            args, kwargs = values.as_keywords(dtypes, args, kwargs)
        keywords = {identifiers.get(name, name): item for name, item in kwargs.items()}
        try:
            given = self._signature.bind_partial(*args, **keywords).arguments
        except TypeError as error:
            taken = ", ".join(item.name for item in method.parameters if item.tree)
            raise WrongCall(f"{error}: this method takes {taken or 'no arguments'}") from None
        arrays: dict[int | None, Any] = {}
        for item in method.parameters:
            if identifiers[item.name] in given:
                tree = item.tree or item.default
                if item.tree is None and not isinstance(tree, Constant):
                    fault = f"argument {item.name} was not given when traced"
                    raise ReplayError(f"{fault}. {OTHER_SHAPES}")
                _match(tree, given[identifiers[item.name]], item.name, arrays)
            elif item.tree is not None and item.tree != item.default:
                was = "" if method.is_onnx else ", which was given when traced"
                raise WrongCall(f"missing argument {item.name}{was}")
        return [arrays.get(at, arrays.get(port.repeats)) for at, port in enumerate(method.inputs)]


def _identifier(name: str) -> str:
    """An ONNX input may have a name, such as `input.1`, that no parameter can."""
    return name if name.isidentifier() and not iskeyword(name) else f"_{name.encode().hex()}"


def _match(tree: CallTree | None, given: Any, path: str, arrays: dict[int | None, Any]) -> None:
    if isinstance(tree, ArrayAt):
        if arrays.setdefault(tree.position, given) is not given:
            raise _differs(path, "the same array as another argument", "a separate one")
    elif isinstance(tree, Constant):
        if repr(given) != repr(tree.value):
            raise _differs(path, repr(tree.value), reprlib.repr(given))
    elif isinstance(tree, Items):
        keys = [key for key, _ in tree.items]
        if tree.kind == "dict":
            needed = {k for k, child in tree.items if not tree.is_object or positions_in(child)}
            fits = isinstance(given, Mapping) and needed <= set(given) <= set(keys)
        else:
            fits = isinstance(given, tuple | list) and list(range(len(given))) == keys
        if not fits:
            was = f"keys {keys}" if tree.kind == "dict" else f"{len(keys)} items"
            raise _differs(path, f"a {tree.kind} with {was}", reprlib.repr(given))
        for key, child in tree.items:
            if tree.kind != "dict" or key in given:
                _match(child, given[key], f"{path}[{key!r}]", arrays)


def check_inputs(inputs: Sequence[Input], arrays: Sequence[Any], is_onnx: bool = False) -> None:
    if len(arrays) != len(inputs):
        raise WrongCall(f"this method takes {len(inputs)} arrays, not {len(arrays)}")
    for port, array in zip(inputs, arrays, strict=True):
        if is_onnx:
            if fault := values.misfit(array, port.dtype, port.shape):
                raise ReplayError(f"the input {port.label} {fault}.")
            continue
        if not isinstance(array, np.ndarray | np.generic):
            raise WrongCall(f"{port.label} must be a NumPy array, not a {type(array).__name__}")
        if array.dtype != port.dtype:
            raise _differs(port.label, f"of dtype {port.dtype}", f"of dtype {array.dtype}")
        if port.shape is not None and not values.fits(array.shape, port.shape):
            was, now = f"of shape {tuple(port.shape)}", f"of shape {array.shape}"
            raise _differs(port.label, was, now, OTHER_SIZES)
        if port.repeats is not None and not np.array_equal(array, arrays[port.repeats], True):
            raise _differs(port.label, f"the same as {inputs[port.repeats].label}", "different")


def _differs(path: str, was: str, now: str, mend: str = OTHER_SHAPES) -> ReplayError:
    return ReplayError(f"argument {path} was {was} when traced, and is {now} now. {mend}")


def build(tree: CallTree, outputs: Sequence[np.ndarray]) -> object:
    if isinstance(tree, ArrayAt):
        return outputs[tree.position]
    if not isinstance(tree, Items):
        return tree.value if isinstance(tree, Constant) else None
    items = {key: build(child, outputs) for key, child in tree.items}
    if tree.kind == "dict":
        return items
    return tuple(items.values()) if tree.kind == "tuple" else list(items.values())
