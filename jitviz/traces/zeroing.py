"""What zeroing a value changes downstream, found by running with and without it in step."""

from dataclasses import dataclass, field

import numpy as np

from jitviz.analysis.targets import Target, Targets
from jitviz.dialects import dialect_named, dialect_of, op_info
from jitviz.errors import ReplayError
from jitviz.ir import Array, Form, Graph, Value
from jitviz.runtime.interpreter import Arrays
from jitviz.traces.data import RunData
from jitviz.traces.patched_run import PatchedRun
from jitviz.traces.patches import main_outputs, patch_of


@dataclass(eq=False)
class Zeroing:
    """An error is the L2 norm of the change, relative to that of the value as it was."""

    target: Target
    errors: dict[int, float] = field(default_factory=dict)  # the largest of each later node
    results: dict[Value, float] = field(default_factory=dict)  # empty after a refusal
    refusal: str = ""  # why the run stopped early
    skips_backward: bool = False


def zero(data: RunData, name: int | str) -> Zeroing:
    graph = data.graph
    target = Targets(graph).resolve(name)
    run = PatchedRun(data, [patch_of(graph, target, _zeros)])
    found = Zeroing(target, skips_backward=run.skips_backward)
    results = graph.returned
    before = data.value_store.start(results, writers=run.node_ids(results))
    after = run.start()
    try:
        for node in run.nodes:
            before.run_through(node.id)
            after.run_through(node.id)
            if node.id > target.at.id and not op_info(node.op).is_uninitialised:
                errors = _errors(node.outputs, before.arrays, after.arrays)
                found.errors.update({node.id: max(errors.values())} if errors else {})
        found.results = _errors(tuple(results), before.finish(), after.finish())
    except ReplayError as error:
        found.refusal = run.cause_of(error) or str(error)
    return found


def python_for(graph: Graph, name: int | str, variable: str) -> str:
    """The code that makes the same patch of the trace in `variable`."""
    values = Targets(graph).resolve(name).values
    dialect = dialect_named(values[0].type.library)
    module = dialect.array_module or dialect.array_name.partition(".")[0]
    function = f"{module}.zeros_like"
    if len(values) > 1:
        main = main_outputs(graph, values)
        function = (
            f"lambda outputs: {function}(outputs[{main[0].index}])"
            if len(main) == 1
            else f"lambda outputs: tuple(map({function}, outputs))"
        )
    return f"import {module}\nzeroed = {variable}.patched({{{name!r}: {function}}})"


def _zeros(given: Array) -> Array:
    if isinstance(given, tuple):
        return tuple(map(_zeros, given))
    dialect = dialect_of(given)
    if dialect is None or (kind := dialect.type_of(given)).form is Form.GENERATOR:
        return given
    if kind.form is Form.IRREGULAR:
        return given * 0
    return dialect.from_numpy(np.zeros_like(dialect.to_numpy(given)), kind)


def _errors(values: tuple[Value, ...], before: Arrays, after: Arrays) -> dict[Value, float]:
    errors = {}
    for value in values:
        if value.type.form is not Form.GENERATOR and value in before and value in after:
            to_numpy = dialect_named(value.type.library).to_numpy
            old, new = to_numpy(before[value]), to_numpy(after[value])
            if old.dtype.kind in "biufcV":
                errors[value] = _relative_change(old, new)
    return errors


@np.errstate(all="ignore")
def _relative_change(old: np.ndarray, new: np.ndarray) -> float:
    """Infinite where an element starts or stops being finite. What was all zeros changes by 1."""
    if old.shape != new.shape:
        return np.inf
    wide = np.complex128 if old.dtype.kind == "c" else np.float64
    old, new = old.astype(wide).ravel(), new.astype(wide).ravel()
    if not (finite := np.isfinite(old) & np.isfinite(new)).all():
        if not np.array_equal(old[~finite], new[~finite], equal_nan=True):
            return np.inf
        old, new = old[finite], new[finite]
    change = float(np.linalg.norm(new - old))
    return change and change / (float(np.linalg.norm(old)) or change)
