"""The types of a model's values, as far as ONNX can tell them without a run."""

from contextlib import suppress

import onnx
from onnx import shape_inference, version_converter

# Before it, a Reshape to a computed shape gives an unknown rank, and so does all that follows.
_FIRST_OPSET_WITH_RANKS = 15


def infer_types(model: onnx.ModelProto) -> onnx.ModelProto:
    inferred = shape_inference.infer_shapes(model, data_prop=True)
    unranked = {item.name: item for item in inferred.graph.value_info if not _has_rank(item)}
    opset = next((item.version for item in model.opset_import if not item.domain), None)
    if unranked and opset and opset < _FIRST_OPSET_WITH_RANKS:
        # The converter lacks some ops. Only its types are taken, so the model stays the user's.
        with suppress(RuntimeError, version_converter.ConvertError, shape_inference.InferenceError):
            newer = version_converter.convert_version(model, _FIRST_OPSET_WITH_RANKS)
            for item in shape_inference.infer_shapes(newer, data_prop=True).graph.value_info:
                if item.name in unranked and _has_rank(item):
                    unranked[item.name].type.CopyFrom(item.type)
    return inferred


def _has_rank(item: onnx.ValueInfoProto) -> bool:
    return item.type.tensor_type.HasField("shape")
