"""From a program to executables on ONNX Runtime."""

from collections.abc import Iterator, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from jitviz.ir import Node
from jitviz.lite.engine import Providers, checked_providers, feeds_for
from jitviz.lite.manifest import Condition
from jitviz.lowering.core.backend import Backend, Build, Inputs, Untranslatable
from jitviz.lowering.core.program import Program
from jitviz.lowering.core.size_search import breaking
from jitviz.lowering.ort.graph.net import Net, Op, dtype_name
from jitviz.lowering.ort.graph.sessions import engine_of, verbatim_options
from jitviz.lowering.ort.graph.tagging import tagged_net
from jitviz.lowering.ort.passes.half import Halving
from jitviz.lowering.ort.passes.int8_dynamic import DynamicQuantising
from jitviz.lowering.ort.passes.keeping_nan import keeping_nan
from jitviz.lowering.ort.passes.long_sums import may_be_long, with_long_sums_widened
from jitviz.lowering.ort.passes.simplifying import fold_norms, fold_weights, merge_repeats, narrowed
from jitviz.lowering.ort.passes.support import Support
from jitviz.lowering.ort.routes import route_of, translate
from jitviz.lowering.ort.running.executable import OrtExecutable, ports_of
from jitviz.lowering.ort.translation import Translation


class OrtBackend(Backend):
    name = "onnxruntime"
    precisions = ("fp32", "fp16", "int8", "int8-dynamic")

    def __init__(self, providers: Providers | None = None, threads: int | None = None) -> None:
        self.providers = checked_providers(providers)
        self.threads = threads
        # Any precision is checked in fp32 too, and one translation serves both.
        self._translated: WeakKeyDictionary[Program, Net] = WeakKeyDictionary()

    def prepare(self, program: Program, precision: str, calibration: Sequence[Inputs]) -> Build:
        net = self._runnable(program, precision)
        make = partial(OrtExecutable, program, self.providers, self.threads)
        if precision == "fp32":
            only = make(net)
            return lambda keep: only
        if precision == "fp16":
            halving = partial(Halving, net, rounded={})
            return lambda keep: make(
                halving(keep, real=False).build(), lambda: halving(keep, real=True).build()
            )
        if precision == "int8-dynamic":
            dynamic = DynamicQuantising(net)
            return lambda keep: make(dynamic.variant(keep))
        from jitviz.lowering.ort.passes.int8 import Quantising

        def calibrate(part: Net) -> Iterator[list[np.ndarray]]:
            ports, _ = ports_of(program, net)
            engine = engine_of(part, verbatim_options(self.threads), self.providers)
            return (engine.run(part.outputs, feeds_for(ports, inputs)) for inputs in calibration)

        quantising = Quantising(net, calibrate)
        return lambda keep: make(quantising.variant(keep))

    def _runnable(self, program: Program, precision: str) -> Net:
        """The net in full precision."""
        support = Support(self.providers)
        if program not in self._translated:
            self._translated[program] = tagged_net(program, _translation(program))
        # An int8 convolution has lost its NaNs already, and a plain pool after it stays in int8.
        mended = {program.handle_of(n) for n in program.graph.nodes if route_of(n).loses_nan}
        net = keeping_nan(self._translated[program], mended, in_pools=precision != "int8")
        if precision == "fp32":
            net = support.recast(with_long_sums_widened(net, _on_large_arrays(program)))
        else:
            net = support.recast(narrowed(net))
        if support.lacking(net):  # such as a loop in float64, which casts cannot mend
            net = narrowed(net)
        if lacking := support.lacking(net):
            raise Untranslatable(_reasons(program, net, lacking))
        return fold_norms(merge_repeats(fold_weights(net, self.providers)))


def _translation(program: Program) -> Translation:
    """What it assumes of the sizes is added to the program's limits."""
    if (limits := program.limits) is None:
        return translate(program.graph)
    translation = translate(program.graph, limits.example)
    for node_id, formula in translation.assumptions:
        known = [item.formula for item in limits.conditions]
        if formula not in known:
            is_implied = breaking(formula, limits.example, known) is None
            handle, cause = program.handles[node_id], "The translation of this op needs that:"
            limits.conditions.append(Condition(formula, handle, cause, is_enforced=is_implied))
    return translation


def _on_large_arrays(program: Program) -> set[int]:
    """The handles of the ops that may hold a long sum. An imported model runs as it was written."""
    translated = [node for node in program.graph.nodes if not route_of(node).is_verbatim]
    return {program.handle_of(node) for node in translated if any(map(may_be_long, node.operands))}


def _reasons(program: Program, net: Net, lacking: list[Op]) -> list[tuple[Node, str]]:
    nodes = {program.handle_of(node): node for node in program.graph.nodes}
    reasons = []
    for op in lacking:
        dtypes = ", ".join(dict.fromkeys(dtype_name(net.types[name]) for name in op.reads))
        reasons.append((nodes[op.handles[0]], f"ONNX Runtime has no {op.op_type} for {dtypes}"))
    return reasons
