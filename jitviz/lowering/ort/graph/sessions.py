"""Sessions for nets, and for single kernels of them."""

from onnxruntime import GraphOptimizationLevel, SessionOptions

from jitviz.lite.engine import Engine, Provider, session_options
from jitviz.lowering.ort.graph.net import Net


def engine_of(net: Net, options: SessionOptions, providers: list[Provider]) -> Engine:
    model = net.skeleton().SerializeToString()
    return Engine(model, net.large_weights(), net.handles_by_name(), options, providers)


def verbatim_options(threads: int | None) -> SessionOptions:
    """For a graph that must run just as it is."""
    options = session_options(threads)
    options.graph_optimization_level = GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def kernel_engine(net: Net, providers: list[Provider]) -> Engine:
    """Hundreds of these sessions live at once, so none keeps threads or memory of its own."""
    options = verbatim_options(threads=1)
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    return engine_of(net, options, providers)
