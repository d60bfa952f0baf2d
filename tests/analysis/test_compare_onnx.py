import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnxruntime import quantization

import jitviz as jv

RNG = np.random.default_rng(0)
IMAGE = RNG.normal(size=(1, 3, 16, 16)).astype(np.float32)
WEIGHTS = {
    name: (RNG.normal(size=shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)
    for name, shape in {"w": (8, 3, 3, 3), "wb": (4, 8, 1, 1), "ws": (3, 8, 1, 1)}.items()
}


def detector(path, pixels=640, tail=None):
    """Its boxes are in pixels, and its scores between 0 and 1."""
    nodes = [
        helper.make_node("Conv", ["x", "w"], ["c"], pads=[1] * 4),
        helper.make_node("Relu", ["c"], ["h"]),
        helper.make_node("Conv", ["h", "wb"], ["b"]),
        helper.make_node("Sigmoid", ["b"], ["unit"]),
        helper.make_node("Mul", ["unit", "pixels"], ["boxes"]),
        helper.make_node("Conv", ["h", "ws"], ["s"]),
        helper.make_node("Sigmoid", ["s"], ["scores"]),
        helper.make_node("Concat", ["boxes", "scores"], ["joined" if tail else "y"], axis=1),
        *([helper.make_node(tail, ["joined"], ["y"])] if tail else []),
    ]
    arrays = WEIGHTS | {"pixels": np.array(pixels, np.float32)}
    graph = helper.make_graph(
        nodes,
        "detector",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", 3, 16, 16])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None] * 4)],
        [numpy_helper.from_array(array, name) for name, array in arrays.items()],
    )
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=9), path)
    return path


def quantised(path, form):
    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{"x": IMAGE}])

        def get_next(self):
            return next(self.feeds, None)

    target = path.with_name("int8.onnx")
    kind = quantization.QuantType.QInt8 if form == "QDQ" else quantization.QuantType.QUInt8
    form = quantization.QuantFormat[form]
    quantization.quantize_static(path, target, Reader(), quant_format=form, activation_type=kind)
    return jv.load(target, sample=IMAGE)


@pytest.mark.parametrize("tail", [None, "Transpose", "Abs"])
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_scores_that_share_a_scale_with_boxes_are_lost_at_the_concat(tmp_path, form, tail):
    path = detector(tmp_path / "float.onnx", tail=tail)
    exact, rough = jv.load(path, sample=IMAGE), quantised(path, form)
    for rtol in (1e-4, 0.05):
        found = exact.first_divergence(rough, rtol=rtol)
        assert (found.op, found.kind) == ("onnx.Concat", "fault")
        assert found.error < 0.02
        assert "joined parts" in found.verdict
        assert any("Concat" in rough.graph.node(node).op for node in found.other_suspects)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_sound_quantisation_is_rounding(tmp_path, form):
    path = detector(tmp_path / "float.onnx", pixels=1.5)
    exact, rough = jv.load(path, sample=IMAGE), quantised(path, form)
    assert exact.first_divergence(rough).kind == "rounding"
    assert exact.first_divergence(rough, rtol=0.05) is None


def test_a_file_compares_with_pytorch_once_it_has_been_called(tmp_path):
    def in_torch(x, activation):
        w, wb, ws = map(torch.from_numpy, WEIGHTS.values())
        h = activation(torch.conv2d(x, w, padding=1))
        return torch.cat([torch.conv2d(h, wb).sigmoid() * 640, torch.conv2d(h, ws).sigmoid()], 1)

    file = jv.load(detector(tmp_path / "float.onnx"))
    x = torch.from_numpy(IMAGE)
    right, wrong = (jv.trace(in_torch, (x, item)) for item in (torch.relu, torch.tanh))
    with pytest.raises(jv.ReplayError, match="sample="):
        right.compare(file)
    file(IMAGE)
    assert right.first_divergence(file) is None
    assert "onnx.Relu" in {file.graph.node(at).op for at in file.first_divergence(wrong).suspects}
