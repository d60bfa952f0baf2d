"""A lowered program against its source, kernel by kernel."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from jitviz.ir import Value
from jitviz.lowering.core.accuracy import distance
from jitviz.lowering.core.backend import Executable, Inputs, Outputs
from jitviz.lowering.core.findings import Row
from jitviz.lowering.core.program import Program
from jitviz.lowering.core.whole_run import stepped
from jitviz.lowering.interpreter.backend import Interpreted

Values = Mapping[Value, np.ndarray]
CheckGuards = Callable[[Outputs], None]


def source_run(program: Program, inputs: Inputs, check: CheckGuards) -> tuple[Values, Outputs]:
    """Each op's values in the source, and the program's outputs, which `check` has passed."""
    source = Interpreted(program.widened)
    run = source.start(inputs)
    values: dict[Value, np.ndarray] = {}
    for _ in source.kernels:
        values |= run.step()
    check(outputs := run.outputs())
    return values, outputs


def compare(program: Program, lowered: Executable, inputs: Inputs, source: Values) -> Iterator[Row]:
    """Yield rows as they are found. A later row for a handle replaces an earlier one.

    Two runs go side by side. One is the real call. In the other, each value is replaced by the
    source's once it is measured, so a kernel's error there is its own. A handle whose value is
    fused away takes the error of the next value that can be seen.
    """
    lowered = stepped(program, lowered)
    real, corrected = lowered.start(inputs), lowered.start(inputs)
    corrected.follow(source)
    running = {handle for kernel in lowered.kernels for handle in kernel.handles}
    rows: dict[Value, Row] = {}
    exact: set[int] = set()  # measured on a value of their own
    unseen: list[set[int]] = []  # for each kernel, the handles that wait for a value
    for kernel in lowered.kernels:
        is_skipped = real.skips_next()
        found, own = real.step(), corrected.step()
        measured = []
        for value in found.keys() & source.keys():
            if value not in rows:  # a value may come twice: in int8, then as floats
                wanted, is_result = source[value], program.is_result(value)
                error, nonfinite = distance(found[value], wanted, is_result=is_result)
                own_error = 0.0
                if value in own:
                    own_error = distance(own[value], wanted, is_result=is_result).error
                rows[value] = Row(program.handle_of(value), error, own_error, nonfinite)
            measured.append(rows[value])
        for value in own.keys() & source.keys():
            corrected.substitute(value, source[value])
        waiting = set(kernel.handles).union(*(unseen[earlier] for earlier in kernel.reads))
        unseen.append(set() if measured or is_skipped else waiting)
        own_handles = {row.handle for row in measured} & running
        for handle in sorted(own_handles):
            yield worst_row(handle, [row for row in measured if row.handle == handle])
        exact |= own_handles
        for handle in sorted(waiting - exact) if measured else ():
            yield worst_row(handle, measured)


def worst_row(handle: int, rows: list[Row]) -> Row:
    _, errors, own_errors, nonfinite = zip(*rows, strict=True)
    return Row(handle, max(errors), max(own_errors), any(nonfinite))
