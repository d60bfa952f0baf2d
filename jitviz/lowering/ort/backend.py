"""From a program to executables on ONNX Runtime."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from jitviz.dialects import op_info
from jitviz.errors import warn_caller
from jitviz.ir import Node
from jitviz.ir.nesting import all_nodes
from jitviz.lite.engine import Providers, checked_providers, feeds_for
from jitviz.lite.manifest import Condition
from jitviz.lowering.core.backend import Backend, Build, Inputs, Untranslatable
from jitviz.lowering.core.program import Program
from jitviz.lowering.core.size_search import breaking
from jitviz.lowering.ort.graph.bodies import (
    Path,
    Variants,
    everywhere,
    variants_of,
    with_local_integers,
)
from jitviz.lowering.ort.graph.net import Net, Op, dtype_name
from jitviz.lowering.ort.graph.sessions import engine_of, verbatim_options
from jitviz.lowering.ort.graph.tagging import tagged_net
from jitviz.lowering.ort.passes.half import Halving, has_halves, widened
from jitviz.lowering.ort.passes.int8_dynamic import DynamicQuantising
from jitviz.lowering.ort.passes.keeping_nan import keeping_nan
from jitviz.lowering.ort.passes.long_sums import may_be_long, with_long_sums_widened
from jitviz.lowering.ort.passes.narrowing import narrowed
from jitviz.lowering.ort.passes.quantised import already_quantised
from jitviz.lowering.ort.passes.simplifying import fold_norms, fold_weights, merge_repeats
from jitviz.lowering.ort.passes.support import Support
from jitviz.lowering.ort.passes.unfusing import unfused
from jitviz.lowering.ort.passes.upgrading import upgraded
from jitviz.lowering.ort.routes import route_of, translate
from jitviz.lowering.ort.running.control import frames_at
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

        def make(net: Net, deployed: Callable[[], Net] | None = None) -> OrtExecutable:
            real = deployed and (lambda: with_local_integers(deployed()))
            return OrtExecutable(
                program, self.providers, self.threads, with_local_integers(net), real
            )

        # The CPU provider would hide the rounding of a model that came in fp16, too.
        is_in_half = has_halves(net) and any(route_of(node).is_verbatim for node in program.graph)
        if precision == "fp32" and not is_in_half:
            only = make(net)
            return lambda keep: only
        if precision in ("fp32", "fp16"):
            simulated, real = (_in_half(net, precision == "fp32", real) for real in (False, True))
            return lambda keep: make(simulated(keep), partial(real, keep))
        if precision == "int8-dynamic":
            variants = _in_int8(
                upgraded(net, 11), lambda part, path: DynamicQuantising(part).variant
            )
        else:
            variants = _in_int8(
                upgraded(net, 13), partial(self._calibrated, program, net, calibration)
            )
        return lambda keep: make(variants(keep))

    def _calibrated(
        self, program: Program, net: Net, calibration: Sequence[Inputs], graph: Net, path: Path
    ) -> Variants:
        """The int8 variants of one graph of `net`."""
        from jitviz.lowering.ort.passes.int8 import Quantising

        ports, _ = ports_of(program, net)
        is_reached = True

        def calibrate(part: Net) -> Iterator[list[np.ndarray]]:
            nonlocal is_reached
            is_reached = False
            part = part.for_any_shapes() if path else part
            engine = engine_of(part, verbatim_options(self.threads), self.providers)
            calls = (feeds_for(ports, inputs) for inputs in calibration)
            for feeds in frames_at(program, path, calls, self.providers):
                is_reached = True
                yield engine.run(part.outputs, feeds)

        quantising = Quantising(graph, calibrate)
        if is_reached or not path:
            return quantising.variant
        warn_caller(_unreached(program, path))
        return lambda keep: graph

    def _runnable(self, program: Program, precision: str) -> Net:
        """The net in full precision."""
        support = Support(self.providers)
        if program not in self._translated:
            self._translated[program] = tagged_net(program, _translation(program))
        # An int8 convolution has lost its NaNs already, and a plain pool after it stays in int8.
        mended = {program.handle_of(n) for n in program.graph.nodes if route_of(n).loses_nan}
        net = keeping_nan(self._translated[program], mended, in_pools=precision != "int8")
        if precision == "fp32":
            net = with_long_sums_widened(net, _on_large_arrays(program))
        net = everywhere(net if precision == "fp32" else narrowed(net), support.recast)
        if support.lacking(net):  # such as a loop in float64, which casts cannot mend
            net = narrowed(net)
        if lacking := support.lacking(net):
            raise Untranslatable(_reasons(program, net, lacking))
        return everywhere(
            net, lambda part: fold_norms(merge_repeats(fold_weights(part, self.providers)))
        )


def _in_half(net: Net, only_declared: bool, real: bool) -> Variants:
    rounded: dict[str, np.ndarray] = {}
    return variants_of(
        net,
        lambda part, path: lambda keep: Halving(part, keep, rounded, real, only_declared).build(),
    )


def _in_int8(net: Net, quantise: Callable[[Net, Path], Variants]) -> Variants:
    def prepare(part: Net, path: Path) -> Variants:
        done = {handle for op in already_quantised(part) for handle in op.handles}
        variants = quantise(part, path)
        return lambda keep: variants(keep | done)

    return variants_of(everywhere(net, lambda part: unfused(widened(part))), prepare)


def _unreached(program: Program, path: Path) -> str:
    _, op, body = path[-1]
    node = next(n for n in all_nodes(program.graph) if program.handle_of(n) in op.handles)
    return (
        f"no calibration sample runs the {body.name} of this {op.op_type}, so that stays in fp32.\n"
        f"{op_info(node.op).place(node)}\n"
        'Add a sample that runs it, or use precision="int8-dynamic", which needs none.'
    )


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
    nodes = {program.handle_of(node): node for node in all_nodes(program.graph)}
    reasons = []
    for op in lacking:
        dtypes = ", ".join(dict.fromkeys(dtype_name(net.types[name]) for name in op.reads))
        reasons.append((nodes[op.handles[0]], f"ONNX Runtime has no {op.op_type} for {dtypes}"))
    return reasons
