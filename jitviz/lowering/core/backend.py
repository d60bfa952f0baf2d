"""The interface that a back end implements. docs/lowering.md explains it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jitviz.errors import UsageError
from jitviz.ir import Node, Value
from jitviz.lowering.core.program import Program

Inputs = Sequence[np.ndarray]  # in the order of `program.graph.inputs`
Outputs = Sequence[np.ndarray]  # in the order of `program.graph.outputs`

# The precision of a kernel that computes in floats, on weights that are stored in 8 bits.
INT8_WEIGHTS = "int8-weights"


@dataclass(frozen=True, slots=True)
class Kernel:
    """One unit of work. `reads` are the positions of the earlier kernels that feed it.

    `computes_in` is the dtype of its arithmetic, which is wider where a precision is simulated.
    """

    op_type: str
    handles: tuple[int, ...]
    precision: str
    reads: tuple[int, ...] = ()
    computes_in: str | None = None


class Run(ABC):
    """One call, made a kernel at a time."""

    @abstractmethod
    def step(self) -> dict[Value, np.ndarray]:
        """Run the next kernel, and return those of the program's values that it made."""

    @abstractmethod
    def substitute(self, value: Value, array: np.ndarray) -> None:
        """Let later kernels read `array` for a value that the last step returned."""

    def skips_next(self) -> bool:
        """Whether the next kernel lies in a body that this call does not enter."""
        return False

    def follow(self, source: Mapping[Value, np.ndarray]) -> None:  # noqa: B027
        """Start each round of a loop from the source's values, so that it inherits no error."""


class Executable(ABC):
    """A compiled program. A kernel that fails raises `BackendError` with its handles.

    It may leave out `start` and `profile`. What needs them is then refused, or done without.
    """

    caveat = ""  # what the user is warned of, if `kernels` are not just what runs

    @property
    @abstractmethod
    def kernels(self) -> Sequence[Kernel]:
        """In running order."""

    @abstractmethod
    def run(self, inputs: Inputs) -> list[np.ndarray]:
        """The arrays of `program.graph.outputs`. The inputs stay as they are."""

    def run_seeded(self, inputs: Inputs) -> list[np.ndarray]:
        """As `run`, with the random draws of `program.seeded()`. A `Run` draws those too."""
        return self.run(inputs)

    @property
    def folded(self) -> frozenset[int]:
        """The handles of the ops whose results it has turned into weights."""
        return frozenset()

    def start(self, inputs: Inputs) -> Run:
        """A call that is made a kernel at a time."""
        raise UsageError("this back end cannot run its kernels one at a time")

    def profile(self, inputs: Inputs) -> list[float]:
        """The microseconds that each kernel takes. Unless a back end gives its own, it refuses.

        >>> from jitviz.lowering import Executable
        >>> class Untimed(Executable):
        ...     kernels, run = (), list
        >>> Untimed().profile([])
        Traceback (most recent call last):
        jitviz.errors.UsageError: this back end cannot time its kernels
        """
        raise UsageError("this back end cannot time its kernels")

    def file_size(self) -> int | None:
        """About how many bytes it takes to deploy, if the back end writes files."""
        return None

    def release(self) -> None:  # noqa: B027
        """Let go of whatever was made only so that kernels could run one at a time."""


def lacks(executable: Executable) -> list[str]:
    """Those of "step" and "profile" that it cannot do."""
    methods = {"step": "start", "profile": "profile"}
    return [
        ability
        for ability, name in methods.items()
        if getattr(getattr(executable, name), "__func__", None) is getattr(Executable, name)
    ]


# From the handles to keep in fp32 to an executable.
Build = Callable[[frozenset[int]], Executable]


class Untranslatable(Exception):
    """Every node that a back end cannot run, with the reason. `jv.lower` words the error."""

    def __init__(self, reasons: list[tuple[Node, str]]) -> None:
        super().__init__("; ".join(f"{node.op}: {reason}" for node, reason in reasons))
        self.reasons = reasons


class Backend(ABC):
    """Turns a program into kernels. Pass an instance of a subclass to `jv.lower`.

    >>> from jitviz.lowering import Backend, Untranslatable
    >>> class Empty(Backend):
    ...     name = "empty"
    ...     def prepare(self, program, precision, calibration):
    ...         raise Untranslatable([(program.graph.nodes[-1], "it has no kernels")])
    >>> jv.lower(jv.trace(np.sin, np.ones(2)), Empty())
    Traceback (most recent call last):
    jitviz.errors.LoweringError: ...numpy.sin: it has no kernels...
    """

    name: str
    precisions: tuple[str, ...] = ("fp32",)

    @abstractmethod
    def prepare(self, program: Program, precision: str, calibration: Sequence[Inputs]) -> Build:
        """Do the work that all choices of `keep_fp32` share, since a fit tries many.

        Raises `Untranslatable` with every node of `program.graph` that cannot be run.
        """
