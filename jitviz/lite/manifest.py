"""What a .jvm file holds. docs/file-formats.md describes it."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct

from jitviz import container
from jitviz.lite import values

FORMAT = container.Format(kind="jvm", version=2, title="lowered module")

Index = Annotated[int, Meta(ge=0)]
_NUMBER = "|".join([r"bool|u?int(8|16|32|64)|float(16|32|64)", *values.SMALL_TYPES.values()])
Dtype = Annotated[str, Meta(pattern=f"^({_NUMBER})$")]
PortType = Annotated[
    str, Meta(pattern=rf"^({_NUMBER}|string|(sequence|map|optional)\([\w(), ]+\))$")
]
Reading = bool | int | float | list[int]  # what Python read from an array
Plain = bool | int | float | str | None


class Port(Struct):
    """An input or output of the ONNX model."""

    name: str
    dtype: PortType  # the caller's
    model_dtype: PortType


class Input(Port):
    label: str
    shape: list[Index | str | None] | None
    repeats: Index | None = None  # the input that was the very same array when traced


class Check(Struct):
    """A guard: something that Python read from these outputs, and that must read the same."""

    handle: Index
    reading: Literal["item", "bool", "int", "shape", "ndim", "equal", "allclose", "left_aligned"]
    outputs: list[Index]
    expected: Reading


class Condition(Struct):
    """What must be true of the sizes of the dynamic axes."""

    formula: str
    handle: Index
    cause: str  # a sentence that leads to the handle's line
    place: str = ""  # that line's file and number, for a runtime that has no debug info
    is_enforced: bool = False  # an op fails by itself where it is false


class SizeLimits(Struct):
    """The sizes that a method takes. Its inputs' shapes have the names."""

    conditions: list[Condition]
    may_be_empty: list[str]
    example: dict[str, Index]  # sizes that meet the conditions, at which it is translated
    is_exported: bool = False  # by torch.export, which looked at no size below 2


class ArrayAt(Struct, tag="array"):
    position: Index  # among the inputs in an argument, and among the outputs in a result


class Constant(Struct, tag="constant"):
    value: Plain


class Omitted(Struct, tag="opaque"):
    """Neither an array nor plain data, such as a device. A result has None in its place."""


class Items(Struct, tag="items"):
    kind: Literal["tuple", "list", "dict"]
    items: list[tuple[int | str, "CallTree"]]
    is_object: bool = False  # a dict of its attributes, which may lack those that hold no array


CallTree = ArrayAt | Constant | Omitted | Items


class Parameter(Struct):
    name: str
    kind: Annotated[int, Meta(ge=0, le=4)]  # as `inspect.Parameter` numbers them
    tree: CallTree | None  # None if it was left out when traced
    default: Constant | Omitted | None


class StoredWeight(Struct):
    name: str
    part: str
    dtype: Dtype
    shape: list[Index]

    def read(self, stored: container.Container) -> np.ndarray:
        return np.frombuffer(stored.part(self.part), values.dtype_named(self.dtype)).reshape(
            self.shape
        )


class StoredMethod(Struct):
    model: str  # the part that holds the ONNX model, without its weights
    weights: list[StoredWeight]
    inputs: list[Input]
    outputs: list[Port]
    handles: dict[str, list[Index]]  # by ONNX node, before and after the session's fusions
    checks: list[Check]
    writes: list[tuple[Index, Index]]  # an input, and the output that is its new content
    parameters: list[Parameter]
    result: CallTree
    limits: SizeLimits | None = None  # since version 2
    is_onnx: bool = False  # likewise: its source was an ONNX model, and it is called as one


class Manifest(Struct):
    module_id: Annotated[str, Meta(pattern="^[0-9a-f]{16}$")]
    main: str | None
    methods: dict[str, StoredMethod]


def positions_in(tree: CallTree | None) -> list[int]:
    found, pending = [], [tree]
    while pending:
        tree = pending.pop()
        if isinstance(tree, ArrayAt):
            found.append(tree.position)
        elif isinstance(tree, Items):
            pending += [child for _, child in tree.items]
    return found
