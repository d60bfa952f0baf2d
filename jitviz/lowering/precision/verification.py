"""Holding a full-precision executable to its source on one sample, a kernel at a time.

As for `own_error`, each value is replaced by the source's once it is measured, so no kernel
inherits an error.
"""

import warnings

import numpy as np

from jitviz.dialects import op_info
from jitviz.errors import BackendError, JitvizError
from jitviz.ir import Kind, Node, Value
from jitviz.ir.nesting import all_nodes
from jitviz.ir.passes import last_writers, nodes_behind
from jitviz.lowering.core.backend import Executable, Inputs, Untranslatable
from jitviz.lowering.core.program import Program, is_native, is_portable
from jitviz.lowering.core.whole_run import stepped
from jitviz.lowering.interpreter.backend import Interpreted
from jitviz.lowering.precision.deviations import Deviation, deviation_of, precisions_of, unexplained


def _mend(node: Node) -> str:
    start = "Use" if any(map(is_native, node.outputs)) else "Write it with other ops, or use"
    return f'{start} backend="interpreter"'


class SourceFailed(Exception):
    """The source itself does not run on the sample, so there is nothing to compare with."""


def verify(program: Program, executable: Executable, inputs: Inputs) -> None:
    """Raise `Untranslatable` with each op whose kernels compute something else."""
    # The program has given its warnings once already.
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        found, measured = _deviations(program, stepped(program, executable), inputs)
        found |= _of_constant_results(program, executable, inputs, measured)
        fused = {value: _fused_into(program, value, measured) for value in found}
        wrong = unexplained(program, inputs, found, fused) if found else []
    reasons = []
    for value in wrong:
        for node in [node for node in fused[value] if not node.is_view] or fused[value]:
            reasons.append((node, f"its translation is wrong: {found[value]}. {_mend(node)}"))
    if reasons:
        raise Untranslatable(reasons)


def _deviations(
    program: Program, executable: Executable, inputs: Inputs
) -> tuple[dict[Value, Deviation], set[Value]]:
    """Where kernels differ from the source, and every value that was measured."""
    source, run = _SourceValues(program, executable, inputs), executable.start(inputs)
    precisions, results = precisions_of(program.graph), set(program.graph.outputs)
    found: dict[Value, Deviation] = {}
    measured: set[Value] = set()
    for position, kernel in enumerate(executable.kernels):
        try:
            made = run.step()
        except BackendError as error:
            source.finish()
            raise failure(program, error.handles or kernel.handles, error) from error
        executable.release()
        # A loop or branch is held to its results.
        wanted = source.take({v: a for v, a in made.items() if v not in program.inner}, position)
        deviating = set()  # ops that do nothing share an array, and only the first is to blame
        for value, array in wanted.items():
            # An imported model may be quantised already, and its kernels round as they please.
            if kernel.precision == "fp32" and _is_plain(value) and id(made[value]) not in deviating:
                deviation = deviation_of(made[value], array, precisions[value.node])
                if value in results and np.shape(made[value]) != array.shape:
                    deviation = Deviation(np.asarray(made[value]), array, None, 0)
                if deviation:
                    found[value] = deviation
                    deviating.add(id(made[value]))
        for value in reversed(wanted):
            run.substitute(value, wanted[value])
        measured.update(wanted)
    return found, measured


def _is_plain(value: Value) -> bool:
    """Text, sequences and small types pass only through ops that a session runs as they are."""
    return not is_native(value) or (is_portable(value) and value.type.dtype != "bfloat16")


def _of_constant_results(
    program: Program, executable: Executable, inputs: Inputs, measured: set[Value]
) -> dict[Value, Deviation]:
    """A back end may take a result for a constant, and give it with no kernel at all."""
    graph, precisions = program.graph, precisions_of(program.graph)
    running = {handle for kernel in executable.kernels for handle in kernel.handles}
    written = last_writers(graph)
    unseen = [
        (position, value)
        for position, value in enumerate(graph.outputs)
        if value not in measured and value.buffer not in written and _is_plain(value)
        for node in [graph.nodes[value.node]]
        if node.kind is Kind.OP and program.handle_of(node) not in running
        if not op_info(graph.nodes[value.buffer.node].op).is_uninitialised
    ]
    if not unseen:
        return {}
    made, wanted = executable.run_seeded(inputs), Interpreted(program).run_seeded(inputs)
    found = {v: deviation_of(made[at], wanted[at], precisions[v.node]) for at, v in unseen}
    return {value: deviation for value, deviation in found.items() if deviation}


def failure(program: Program, handles: tuple[int, ...], error: BackendError) -> Untranslatable:
    reason = f"its translation does not run: {str(error).splitlines()[0].rstrip('.')}"
    nodes = [node for node in all_nodes(program.graph) if program.handle_of(node) in handles]
    return Untranslatable([(node, f"{reason}. {_mend(node)}") for node in nodes])


class _SourceValues:
    """Runs the source only as far as the kernels have come, and keeps only what they may make."""

    def __init__(self, program: Program, executable: Executable, inputs: Inputs) -> None:
        source = Interpreted(program)
        self._run = source.start(inputs)
        self._ahead = source.ops[::-1]
        self._values: dict[Value, np.ndarray] = {}
        ends = {h: at for at, kernel in enumerate(executable.kernels) for h in kernel.handles}
        self._due: list[int] = []  # by node id, the last kernel that may make its values
        for node in program.graph.nodes:
            earlier = (self._due[maker] for maker in node.inputs)
            self._due.append(max([ends.get(program.handle_of(node), 0), *earlier]))

    def take(self, values: dict[Value, np.ndarray], position: int) -> dict[Value, np.ndarray]:
        """The source's arrays for what the kernel at `position` made, in the source's order."""
        last = max((value.node for value in values), default=-1)
        while self._ahead and self._ahead[-1].id <= last:
            self._step()
        taken = {value: array for value, array in self._values.items() if value in values}
        self._values = {v: a for v, a in self._values.items() if self._due[v.node] > position}
        return taken

    def finish(self) -> None:
        while self._ahead:
            self._step()
            self._values.clear()

    def _step(self) -> None:
        node = self._ahead.pop()
        try:
            made = self._run.step()
        except JitvizError as error:
            raise SourceFailed(str(error).splitlines()[0]) from error
        if op_info(node.op).is_uninitialised:  # a back end zeroes it
            made = {value: np.zeros_like(array) for value, array in made.items()}
            for value, array in made.items():
                self._run.substitute(value, array)
        self._values |= {value: made[value] for value in node.outputs if value in made}


def _fused_into(program: Program, value: Value, measured: set[Value]) -> list[Node]:
    """The op that makes `value`, and those before it whose values no kernel shows."""
    nodes = program.graph.nodes

    def is_shown(other: Value) -> bool:
        return other in measured or nodes[other.node].kind is not Kind.OP

    return [*nodes_behind(program.graph, nodes[value.node].operands, is_shown), nodes[value.node]]
