"""ONNX Runtime as a back end for lazy steps."""

import onnx_ir

from jitviz.errors import BackendError
from jitviz.ir import Graph
from jitviz.lite.engine import Engine, checked_providers, session_options
from jitviz.lowering.core.backend import Untranslatable
from jitviz.lowering.ort.from_numpy.patterns import fuse
from jitviz.lowering.ort.from_numpy.translator import translate
from jitviz.trie.lazy.offload import Kernel, Refused


def compile_step(graph: Graph) -> Kernel:
    try:
        model = translate(graph).model
    except Untranslatable as error:
        raise Refused([node.id for node, _ in error.reasons]) from error
    fuse(model)
    options = session_options()
    # A trie keeps many plans, and the threads of an idle one must not hold a core.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    serialised = onnx_ir.to_proto(model).SerializeToString()
    try:
        engine = Engine(serialised, {}, {}, options, checked_providers(None))
    except BackendError as error:
        raise Refused from error
    inputs = [str(value.name) for value in model.graph.inputs]
    outputs = [str(value.name) for value in model.graph.outputs]
    return lambda arrays: engine.run(outputs, dict(zip(inputs, arrays, strict=True)))
