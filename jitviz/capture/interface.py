"""What a dialect implements so that its library can be traced."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import NamedTuple

from jitviz.ir import Array, Frame, Kind, Value

# What messages call some state that a replay must find unchanged, and a function that reads it.
Settings = Iterable[tuple[str, Callable[[], object]]]
Labelled = Iterable[tuple[str, Array]]


class Gradients(ABC):
    """One library's part in `backward=True`."""

    @abstractmethod
    def record(self, outputs: list[Array], older: Callable[[], list[object]]) -> dict[str, Array]:
        """Record the gradients of the outputs' sum, and return them by input or weight.

        `older()` lists the Python objects that were there before the call.
        """

    def original_of(self, obj: object) -> object:
        """`obj` with the caller's own arrays where `enter` gave others."""
        return obj

    def detached(self, obj: object) -> object:
        """The call's result, as the caller gets it."""
        return obj


class LibraryCapture(ABC):
    """One library's part in one trace. It is made with the trace's `Recorder`.

    A session calls `start`, then `enter` for each input. The library's hooks report ops while the
    code runs. If that ends without an error, `settle` and `conclude` follow. `close` comes last.
    """

    @abstractmethod
    def start(self) -> None:
        """Switch the hooks on, having listed in `recorder.cleanup` how to undo each."""

    @abstractmethod
    def enter(self, array: Array, kind: Kind, label: str | None) -> tuple[Value, Array]:
        """Add an input, or with `Kind.CONSTANT` a weight. Returns what to pass in its place too."""

    @abstractmethod
    def known(self, array: Array) -> Value | None:
        """The array's value in this trace, if it has one. This records nothing."""

    @abstractmethod
    def bind(self, array: Array, value: Value) -> Array:
        """Have `array` be `value` from now on. Returns what the program should get."""

    def value_of(self, array: Array) -> Value | None:
        """Like `known`, but a weight is added when first read. None means a constant."""
        return self.known(array)

    def name(self, array: Array, label: str) -> None:  # noqa: B027
        """Hear the name of an array around the call, which is a weight if an op reads it."""

    def name_all(self, arrays: Sequence[Array], labels: Sequence[str]) -> None:
        """`name` for each of a model's weights."""
        for array, label in zip(arrays, labels, strict=True):
            self.name(array, label)

    def see_callable(self, function: object) -> Labelled:
        """Hear what `jv.trace` calls. Returns what the library's wrappers hold, to be scanned."""
        return ()

    def named_scope(self, name: str) -> AbstractContextManager[object]:
        """Entered with `jv.scope`, for a library whose compiled calls keep names of their own."""
        return nullcontext()

    def intercepted(self) -> Iterable[Callable[..., object]]:
        """Recording versions of functions that users import by name, each with `__wrapped__`."""
        return ()

    def paused(self) -> AbstractContextManager[object]:
        """A block whose ops are not recorded."""
        return nullcontext()

    def gradients(self, settings: ExitStack) -> Gradients | None:
        """Prepare for `backward=True`, before any input enters. `settings` ends with the call."""
        return None

    def settings(self, weights: Labelled, *, modules: bool, optimisers: bool) -> Settings:
        """The state that bears on a call with these in it, and on the gradients of `weights`."""
        return ()

    def settle(self) -> None:  # noqa: B027
        """Record what the code left behind that no op shows, such as a generator's new state."""

    def conclude(self, inputs: Mapping[Value, Array], unplaced: Sequence[Value]) -> None:  # noqa: B027
        """Report what the trace missed. `unplaced` are weights found in no object around it."""

    def take_stock(self, error: BaseException | None) -> None:  # noqa: B027
        """The hooks are off. Tell `recorder.ledger` what the buffers that are left are for.

        A capture that gives the ledger its buffers adds its library to `ledger.libraries`.
        """

    def close(self, error: BaseException | None) -> None:  # noqa: B027
        """The hooks are off. Take what is left of the trace out of the program's objects.

        `error` is what the traced code raised.
        """


class Retrace(NamedTuple):
    """A library has traced a compiled function. `Dialect.retraces` reports these to a watch."""

    function: str
    cause: str  # a word or two; empty the first time
    reason: str
    site: Frame
    caller: Frame | None


class Inputs(NamedTuple):
    """How arrays that appear while the code runs become inputs. In a function, none do."""

    advice: str = "pass it in as an argument"  # for a notice about one that did not
    # Takes an array that a block has read from a file.
    take: Callable[[Array], Array] | None = None
    # Takes an array that a library gave to a cell, its name, and whether others hold its memory.
    offer: Callable[[Array, str, bool], Array] | None = None
