"""Small ONNX models of the kinds that people publish, with ONNX Runtime as their oracle."""

import numpy as np
import onnx.parser
import onnxruntime
from onnx import numpy_helper

OPSETS = '"": 21, "com.microsoft": 1, "ai.onnx.ml": 3'


def model_of(text, opsets=OPSETS, **weights):
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]>\n{text}")
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    return model


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def run(model, feed):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    outputs = onnxruntime.InferenceSession(source).run(None, feed)
    return outputs[0] if len(outputs) == 1 else outputs


def exported(low, folder, **options):
    low.to_onnx(folder / "out.onnx", **options)
    return onnx.load(folder / "out.onnx")


def precisions(low, op):
    """Those of the kernels that compute the source's ops of this type."""
    frame, kernels = low.debug_info.to_frame(), low.kernels()
    handles = set(frame.handle[frame.op.str.endswith(f".{op}")])
    return [k.precision for k in kernels.itertuples() if handles.intersection(k.handles)]
