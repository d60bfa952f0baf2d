"""How far each reduced kernel, by itself, moves the results.

A kernel's own error tells little of that. In a transformer all int8 products are off by a few
percent, and yet two or three of them cause most of the error at the end.
"""

import math
from collections.abc import Callable, Iterator

from jitviz.errors import JitvizError
from jitviz.ir import Value
from jitviz.lowering.core.backend import Executable, Inputs, Outputs
from jitviz.lowering.core.program import Program
from jitviz.lowering.core.whole_run import stepped
from jitviz.lowering.debug.comparison import Values
from jitviz.lowering.interpreter.backend import Interpreted


def influences(
    program: Program,
    lowered: Executable,
    inputs: Inputs,
    source: Values,
    error_of: Callable[[Outputs], float],
) -> Iterator[tuple[int, float]]:
    """Handles, with the error of a source run that takes only their kernel's values instead."""
    lowered, exact = stepped(program, lowered), Interpreted(program.widened)
    run, seen = lowered.start(inputs), set[Value]()
    unseen: list[set[int]] = []  # for each kernel, the reduced handles that wait for a value
    for kernel in lowered.kernels:
        made = {value: array for value, array in run.step().items() if value in source}
        waiting = set() if kernel.precision == "fp32" else set(kernel.handles)
        # A conversion that several products share is part of each, and no cause of its own.
        own = waiting.copy()
        waiting.update(*(unseen[earlier] for earlier in kernel.reads))
        unseen.append(set() if made else waiting)
        if waiting and made.keys() - seen:
            error = _error_with(exact, inputs, made, error_of)
            yield from ((handle, error) for handle in own or waiting)
        seen.update(made)
        for value in made:
            run.substitute(value, source[value])


def _error_with(
    exact: Interpreted, inputs: Inputs, changed: Values, error_of: Callable[[Outputs], float]
) -> float:
    run = exact.start(inputs)
    try:
        for _ in exact.kernels:
            for value, array in run.step().items():
                if value in changed and changed[value].size == array.size:
                    run.substitute(value, changed[value].reshape(array.shape).astype(array.dtype))
        return error_of(run.outputs())
    except JitvizError:
        return math.inf
