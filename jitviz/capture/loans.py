"""Traced memory that untraced code can reach, as after `tensor.numpy()`."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jitviz.dialects import dialect_named
from jitviz.ir import NO_KWARGS, Value

if TYPE_CHECKING:
    from jitviz.capture.recorder import Recorder

_ASSIGN = {"numpy": "numpy.copyto", "torch": "torch.assign"}


@dataclass(slots=True, eq=False)
class Loan:
    value: Value
    array: Any
    digest: str
    borrower: weakref.ref[Any]  # the loan lasts as long as this does


class Loans:
    """Keeps the graph true in both directions.

    What the borrower writes becomes a write of a constant. What the trace writes, the borrower
    may read, so it escapes again.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.open: dict[Value, list[Loan]] = {}

    def lend(self, value: Value, array: Any, borrower: Any, digest: str | None = None) -> None:
        # Loans that have ended would otherwise keep their arrays alive.
        ended = [
            key
            for key, loans in self.open.items()
            if not any(n.borrower() is not None for n in loans)
        ]
        self.settle(ended)
        self._recorder.fingerprint_parameters([value.buffer])
        digest = digest or _digest(value, array)
        loan = Loan(value, array, digest, weakref.ref(borrower))
        self.open.setdefault(value.buffer, []).append(loan)

    def settle(self, values: Iterable[Value]) -> None:
        """Record what borrowers have written to these values, before an op reads them."""
        for buffer in {value.buffer for value in values} & self.open.keys():
            loans = self.open.pop(buffer)
            for loan in loans:
                digest = _digest(loan.value, loan.array)
                if digest != loan.digest:
                    loan.digest = digest
                    self.record_write(loan.value, loan.array)
            if lasting := [loan for loan in loans if loan.borrower() is not None]:
                self.open[buffer] = lasting

    def expose(self, written: Iterable[Value]) -> None:
        """Let what an op has just written escape to those who hold its memory."""
        for buffer in {value.buffer for value in written} & self.open.keys():
            loans = self.open.pop(buffer)
            for loan in loans:
                op = f"{loan.value.type.library}.shared_memory"
                loan.digest = self._recorder.escape(op, loan.value, loan.array)
            self.open[buffer] = loans

    def record_write(self, target: Value, array: Any) -> None:
        """Record that untraced code has given `array` the data that it has now."""
        recorder = self._recorder
        operands = (target, recorder.constant(array, label="written by untraced code"))
        outputs = [(array, target.type, target.buffer)]
        op = _ASSIGN[target.type.library]
        recorder.record(op, operands, NO_KWARGS, operands, outputs, writes=(target,))


def _digest(value: Value, array: Any) -> str:
    return dialect_named(value.type.library).digest(array)
