"""From a program to executables on ONNX Runtime."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from jitviz.ir import Node
from jitviz.lite.engine import checked_providers, feeds_for
from jitviz.lowering.backend import Backend, Build, Executable, Inputs
from jitviz.lowering.ort.executable import OrtExecutable, ports_of
from jitviz.lowering.ort.half import Halving
from jitviz.lowering.ort.keeping_nan import keeping_nan
from jitviz.lowering.ort.long_sums import may_be_long, with_long_sums_widened
from jitviz.lowering.ort.net import Net, Op, dtype_name
from jitviz.lowering.ort.rewrites import fold_norms, fold_weights, merge_repeats, narrowed
from jitviz.lowering.ort.routes import translate
from jitviz.lowering.ort.sessions import engine_of, verbatim_options
from jitviz.lowering.ort.support import Support
from jitviz.lowering.ort.tagging import tagged_net
from jitviz.lowering.program import Program
from jitviz.lowering.translation import Untranslatable


class OrtBackend(Backend):
    name = "onnxruntime"
    precisions = ("fp32", "fp16", "int8")

    def __init__(self, providers: Any = None, threads: int | None = None) -> None:
        self.providers = checked_providers(providers)
        self.threads = threads
        # Any precision is checked in fp32 too, and one translation serves both.
        self._translated: WeakKeyDictionary[Program, Net] = WeakKeyDictionary()

    def prepare(self, program: Program, precision: str, calibration: Sequence[Inputs]) -> Build:
        net = self._runnable(program, precision)
        if precision == "fp32":
            only = OrtExecutable(program, net, lambda: net, self.providers, self.threads)
            return lambda keep: only
        if precision == "fp16":
            halving = Halving(net)
            run, deploy = halving.simulated, halving.real
        else:
            from jitviz.lowering.ort.int8 import Quantising

            quantising = Quantising(net, lambda part: self._run(program, net, part, calibration))
            run = deploy = quantising.variant

        def build(keep: frozenset[int]) -> Executable:
            variant = run(keep)
            return OrtExecutable(
                program, variant, lambda: deploy(keep), self.providers, self.threads
            )

        return build

    def _runnable(self, program: Program, precision: str) -> Net:
        """The net in full precision."""
        support = Support(self.providers)
        if program not in self._translated:
            self._translated[program] = tagged_net(program, translate(program.graph))
        # An int8 convolution has lost its NaNs already, and a plain pool after it stays in int8.
        mended = {program.handle_of(n) for n in program.graph.nodes if n.op.startswith("aten.")}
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

    def _run(
        self, program: Program, net: Net, part: Net, samples: Sequence[Inputs]
    ) -> Iterator[list[np.ndarray]]:
        ports, _ = ports_of(program, net)
        engine = engine_of(part, verbatim_options(self.threads), self.providers)
        for inputs in samples:
            yield engine.run(part.outputs, feeds_for(ports, inputs))


def _on_large_arrays(program: Program) -> set[int]:
    """The handles of the ops that may hold a long sum. An imported model runs as it was written."""
    return {
        program.handle_of(node)
        for node in program.graph.nodes
        if node.op.startswith(("aten.", "numpy."))
        if any(map(may_be_long, node.operands))
    }


def _reasons(program: Program, net: Net, lacking: list[Op]) -> list[tuple[Node, str]]:
    nodes = {program.handle_of(node): node for node in program.graph.nodes}
    reasons = []
    for op in lacking:
        dtypes = ", ".join(dict.fromkeys(dtype_name(net.types[name]) for name in op.reads))
        reasons.append((nodes[op.handles[0]], f"ONNX Runtime has no {op.op_type} for {dtypes}"))
    return reasons
