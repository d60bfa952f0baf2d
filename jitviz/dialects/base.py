"""What jitviz needs to know about an array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any, TypeVar, cast

import numpy as np

from jitviz.ir import ArrayType, Layout, Node, Stats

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


class Dialect(ABC):
    """Describes, copies and compares one library's arrays, and evaluates its ops.

    No method is seen by a running trace. A source of random numbers counts as an array.
    """

    name: str
    strides_matter = False  # whether other strides can make the same program run other ops

    @abstractmethod
    def function(self, node: Node) -> Callable[..., Any]:
        """What evaluates `node`. Raises `ReplayError` for anything but an array op."""

    @abstractmethod
    def literal(self, name: str) -> Any:
        """What a `Symbol` of this library stands for."""

    @abstractmethod
    def type_of(self, array: Any) -> ArrayType: ...

    @abstractmethod
    def layout(self, array: Any) -> Layout: ...

    @abstractmethod
    def extent(self, array: Any) -> tuple[int, int] | None:
        """The range of addresses that the array reaches, if it has any."""

    @abstractmethod
    def copy_together(self, arrays: Sequence[Any]) -> list[Any]:
        """Copies with the same strides, which overlap just as the originals do."""

    @abstractmethod
    def assign(self, target: Any, source: Any) -> None: ...

    @abstractmethod
    def digest(self, array: Any) -> str:
        """A hash of all the data."""

    @abstractmethod
    def stats(self, array: Any) -> Stats | Callable[[], Stats] | None:
        """Statistics; or, where waiting would stall a device, a function that fetches them."""

    @abstractmethod
    def to_numpy(self, array: Any) -> np.ndarray:
        """The data on the CPU, widened if NumPy lacks its dtype. It may share memory."""

    @abstractmethod
    def random_state(self, device: str) -> Any: ...

    @abstractmethod
    def set_random_state(self, device: str, state: Any) -> None: ...

    def accepts(self, obj: Any) -> bool:
        """Whether this object of the library's is an array that can be traced."""
        return True

    def copy(self, array: Any) -> Any:
        return self.copy_together([array])[0]

    def fingerprint(self, array: Any) -> object:
        """Something that changes when a weight does, and is cheap enough to take of each."""
        return self.digest(array)

    def alias(self, array: Any) -> Any:
        """The same memory under another object, whose attributes ops may set harmlessly."""
        return array

    def running(self) -> AbstractContextManager[Any]:
        """The settings under which recorded ops do just what they did."""
        return nullcontext()
