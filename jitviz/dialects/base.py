"""What jitviz needs to know about an array library."""

import inspect
import math
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import xxhash

from jitviz.dialects.facts import OpInfo
from jitviz.errors import ReplayError
from jitviz.ir import Array, ArrayType, Graph, Layout, Node, Stats

_Answer = TypeVar("_Answer")


def per_class(function: Callable[[type], _Answer]) -> Callable[[type], _Answer]:
    """Remember what `function` says of each class."""
    return cast(Callable[[type], _Answer], lru_cache(maxsize=1024)(function))


class Wrapper:
    """Stands in for the array in `_data`, which may be a wrapper itself."""

    __slots__ = ("_data",)
    _data: Any


def plain(obj: Any) -> Any:
    while isinstance(obj, Wrapper):
        obj = obj._data
    return obj


class Operator(NamedTuple):
    """An op as a remote call names it."""

    running: Callable[[], AbstractContextManager[object]]
    name: str  # as in the `op` column
    schema: str
    last_item: str  # of a message's tuple
    function: Callable[..., Any]
    # A stack gives every argument by position, and those after the `*` have to go by name.
    positional: int | None = None
    keywords: tuple[str, ...] = ()

    def apply(self, stack: Sequence[object]) -> object:
        with self.running():
            if self.positional is None or len(stack) > self.positional + len(self.keywords):
                return self.function(*stack)
            named = dict(zip(self.keywords, stack[self.positional :], strict=False))
            return self.function(*stack[: self.positional], **named)


def unmatched(schema: str, cause: str) -> LookupError:
    return LookupError(f"Cannot find matching operator for schema {schema[:500]!r}. {cause}")


def unexpected(name: str) -> LookupError:
    return LookupError(
        f"Unexpected operator name {reprlib.repr(name)}: a call can name only an array op, "
        "such as numpy.matmul or aten.add.Tensor"
    )


class Dialect(ABC):
    """Describes, copies and compares one library's arrays, and evaluates its ops.

    No method is seen by a running trace. A source of random numbers counts as an array. The
    defaults serve a library whose arrays are never written.
    """

    name: str
    capture: str | None = None  # its `LibraryCapture` as "module:Class", loaded by the first trace
    step_capture = ""  # in the same way, what records a training step for a watch
    symbolic_capture = ""  # and what records code again with symbols for its sizes, if anything can
    retraces = ""  # and a function that reports each `Retrace` to a watch, if it has compiled ones
    codec: str | None = None  # its subclass of `Codec`, in the same way
    array_name: str  # of its array class, whose methods a failed call is named after
    array_module = ""  # where its `zeros_like` is, if not where that class is
    is_immutable = False  # if so, a patch takes an array's place and is never written to it
    public_modules: tuple[str, ...] = ()  # where users find functions that others define
    needs_stand_ins = False  # whether a trace follows only the arrays that it has replaced
    copy_op: str  # the op that copies an array
    strides_in_bytes = True  # in a `Layout`, or else in elements
    strides_matter = False  # whether other strides can make the same program run other ops
    # Whether back ends run its ops as they are, random ones too, and take all its values as such.
    is_native = False

    @abstractmethod
    def function(self, node: Node) -> Callable[..., Any]:
        """What evaluates `node`. Raises `ReplayError` for anything but an array op."""

    @abstractmethod
    def type_of(self, array: Array) -> ArrayType: ...

    @abstractmethod
    def to_numpy(self, array: Array) -> np.ndarray:
        """The data on the CPU, widened if NumPy lacks its dtype. It may share memory."""

    @abstractmethod
    def from_numpy(self, data: np.ndarray, kind: ArrayType) -> Array:
        """`data` with the dtype, device and form of `kind`. It may share memory."""

    def literal(self, name: str) -> Any:
        """What a `Symbol` of this library stands for."""
        raise ReplayError(f"{self.name}.{name} is no literal")

    def layout(self, array: Array) -> Layout:
        return Layout(())

    def extent(self, array: Array) -> tuple[int, int] | None:
        """The range of addresses that the array reaches, if it has any."""
        return None

    def copy_together(self, arrays: Sequence[Array]) -> list[Array]:
        """Copies with the same strides, which overlap just as the originals do."""
        return [self.from_numpy(self.to_numpy(item).copy(), self.type_of(item)) for item in arrays]

    def assign(self, target: Array, source: Array) -> None:
        raise ReplayError(f"a {self.array_name} cannot be written")

    def take(self, array: Array, index: int, axis: int) -> Array:
        """The slice that a scan gives one round of its body."""
        return array[(*[slice(None)] * range(len(array.shape))[axis], index, ...)]

    def stack(self, arrays: Sequence[Array], axis: int) -> Array:
        """What the rounds of a loop gave, along a new axis."""
        data = np.stack([self.to_numpy(array) for array in arrays], axis)
        return self.from_numpy(data, self.type_of(arrays[0]))

    def digest(self, array: Array) -> str:
        """A hash of all the data."""
        data = np.asarray(self.to_numpy(array), order="C")
        digest = xxhash.xxh3_128(f"{data.dtype.str}{data.shape}".encode())
        digest.update(data.reshape(-1).view(np.uint8).data)
        return digest.hexdigest()

    def digest_for(self, escape: Node) -> Callable[[Array], str]:
        """What gives the digest that an escape expects, for the same data."""
        return self.digest

    def first_elements(self, array: Array, count: int) -> np.ndarray:
        return self.to_numpy(array).flat[:count]

    def stats(self, array: Array) -> Stats | Callable[[], Stats] | None:
        """Statistics; or, where waiting would stall a device, a function that fetches them."""
        data = self.to_numpy(array)
        if data.dtype.kind not in "biufc":
            return None
        if not data.size:
            return Stats(math.nan, math.nan, 0, 0)
        with np.errstate(all="ignore"):
            sizes = np.abs(data) if data.dtype.kind == "c" else data
            low, high = float(sizes.min()), float(sizes.max())
        if math.isfinite(low) and math.isfinite(high):
            return Stats(low, high, 0, 0)
        finite = sizes[np.isfinite(sizes)]
        low, high = (finite.min(), finite.max()) if finite.size else (math.nan, math.nan)
        nan = int(np.count_nonzero(np.isnan(data)))
        return Stats(float(low), float(high), nan, data.size - finite.size - nan)

    def random_state(self, device: str) -> Any:
        """That of the library's global generator, if it has one."""
        return None

    def set_random_state(self, device: str, state: Any) -> None:
        raise ReplayError(f"{self.name} has no global generator")

    # These three are asked of a library that `has_devices`.
    def device_name(self, device: object) -> str:
        """Of what a user gave. `UsageError` if that is no device."""
        raise NotImplementedError

    def find_device(self, name: str) -> str | None:
        """Its full name, if this machine has it."""
        raise NotImplementedError

    def moved_literal(self, literal: object, targets: Mapping[str, str]) -> object:
        """An op's argument, or the device that `targets` has for it."""
        raise NotImplementedError

    def accepts(self, obj: object) -> bool:
        """Whether this object of the library's is an array that can be traced."""
        return True

    def parameter_names(self, node: Node) -> list[str]:
        """What the library calls the op's positional arguments."""
        parameters = inspect.signature(self.function(node)).parameters.values()
        return [item.name for item in parameters if item.kind <= item.POSITIONAL_OR_KEYWORD]

    def operator(self, name: str, schema: str | None = None) -> Operator:
        """An op by its name, or by a message's name and schema. `LookupError` says why not."""
        raise unexpected(name)

    def draws(self, graph: Graph, node: Node, info: OpInfo) -> bool:
        """Whether this call reads a generator that the program did not seed itself."""
        return info.is_random

    def generators_set_by(self, node: Node, devices: Collection[str]) -> set[str]:
        """Those of `devices` whose global generator this call seeds or restores."""
        return set()

    def seeded(self, node: Node, seed: int) -> Node:
        """Of a native op that draws: the same op, drawing what a back end does for this seed."""
        return node

    def widened(self, node: Node) -> Node:
        """Of a native op: the same op, computing in float32 what it declares in float16."""
        return node

    def attention(self, node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Array:
        """The weights of an op that `attends`, given its arguments, before any dropout.

        `NotImplementedError` names an argument that it cannot follow.
        """
        raise NotImplementedError(f"{self.name} has no fused attention")

    def has_type(self, array: Array, expected: ArrayType) -> bool:
        """Whether an op's result in a replay is what the later steps were chosen for."""
        found = self.type_of(array)
        if expected.dynamic:
            is_same_rank = len(found.shape or ()) == len(expected.shape or ())
            return is_same_rank and found.dtype == expected.dtype
        return found == expected

    def is_trainable(self, array: Array) -> bool:
        return False

    def with_strides(self, array: Array, strides: tuple[int, ...]) -> Array:
        """The same elements with these strides, if `strides_matter`."""
        return array

    def escape(self, array: Array) -> np.ndarray:
        """Like `to_numpy`, but a running trace sees the data leave."""
        return np.asarray(array)

    def unchecked_use(self) -> Callable[[], str | None]:
        """For a watch that is to stop at NaN: what to say if the library has run unchecked."""
        return lambda: None

    def is_intercepted(self) -> bool:
        """Whether a trace or another tool is watching this thread's ops."""
        return False

    def thread_settings(self) -> Callable[[], AbstractContextManager[object]]:
        """What another thread must enter to work on this thread's arrays."""
        return nullcontext

    def copy(self, array: Array) -> Array:
        return self.copy_together([array])[0]

    def fingerprint(self, array: Array) -> object:
        """Something that changes when a weight does, and is cheap enough to take of each."""
        return self.digest(array)

    def fingerprints(self, arrays: Sequence[Array]) -> list[object]:
        return list(map(self.fingerprint, arrays))

    def alias(self, array: Array) -> Array:
        """The same memory under another object, whose attributes ops may set harmlessly."""
        return array

    def running(self) -> AbstractContextManager[object]:
        """The settings under which recorded ops do just what they did."""
        return nullcontext()
