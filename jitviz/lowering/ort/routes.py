"""Which route to ONNX a graph takes."""

from importlib import import_module
from typing import NamedTuple

from jitviz.ir import Graph, Node
from jitviz.lite.sizes import Sizes
from jitviz.lowering.core.backend import Untranslatable
from jitviz.lowering.ort.translation import Translation, library_of


class Route(NamedTuple):
    module: str  # which has `translate`, and imports the library
    is_verbatim: bool = False  # the graph is ONNX already, and runs as it was written
    loses_nan: bool = False  # its translation's kernels may pass over a NaN
    frees_lengths: bool = False  # a length that depends on the data may differ from the traced


ROUTES = {
    "torch": Route("jitviz.lowering.ort.from_torch.translator", loses_nan=True),
    "numpy": Route("jitviz.lowering.ort.from_numpy.translator", frees_lengths=True),
    "onnx": Route("jitviz.lowering.ort.from_onnx", is_verbatim=True),
}


def translate(graph: Graph, example: Sizes | None = None) -> Translation:
    """A graph with dynamic axes comes with an `example` of their sizes."""
    if example is not None:
        return import_module(ROUTES["torch"].module).translate(graph, example)
    if strangers := [node for node in graph.nodes if not ROUTES.get(library_of(node))]:
        reason = 'its library has no translation to ONNX. Use backend="interpreter"'
        raise Untranslatable([(node, reason) for node in strangers])
    routes = {route_of(node) for node in graph.nodes}
    routes = {route for route in routes if route.is_verbatim} or routes
    if len(routes) == 1:
        return import_module(routes.pop().module).translate(graph)
    from jitviz.lowering.ort.from_torch.mixed import translate_mixed  # which imports PyTorch

    return translate_mixed(graph)


def route_of(node: Node) -> Route:
    return ROUTES[library_of(node)]
