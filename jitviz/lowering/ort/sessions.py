"""Sessions for nets, and for single kernels of them."""

from collections.abc import Iterable
from typing import Any

import onnxruntime

from jitviz.lite.engine import Engine, session_options
from jitviz.lowering.ort.net import Net, Op


def engine_of(net: Net, options: Any, providers: list[Any]) -> Engine:
    model = net.skeleton().SerializeToString()
    return Engine(model, net.large_weights(), handles_by_name(net.ops), options, providers)


def handles_by_name(ops: Iterable[Op]) -> dict[str, list[int]]:
    return {op.name: list(op.handles) for op in ops}


def verbatim_options(threads: int | None) -> Any:
    """For a graph that must run just as it is."""
    options = session_options(threads)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def kernel_options() -> Any:
    """Hundreds of these sessions live at once, so none keeps threads or memory of its own."""
    options = verbatim_options(threads=1)
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    return options
