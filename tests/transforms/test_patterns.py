"""The fusions of lazy steps take the usual spellings, and no near miss."""

import numpy as np
import onnx_ir
import onnxruntime
import pytest

import jitviz as jv
from jitviz.lowering.ort.from_numpy.patterns import fuse
from jitviz.lowering.ort.from_numpy.translator import translate
from tests.transforms.idioms import function_of

ROWS = "-1, keepdims=True"


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("text", "fused"),
    [
        (f"e = np.exp(x - x.max({ROWS})); e / e.sum({ROWS}), e", {"Softmax"}),
        (f"e = np.exp(x - x.max({ROWS})); e / e.sum(-1)", set()),
        (f"e = np.exp(x - x.max(0, keepdims=True)); e / e.sum({ROWS})", set()),
        (f"e = np.exp(x - (2 * x).max({ROWS})); e / e.sum({ROWS})", set()),
        ("0.5 * x * (1 + np.tanh(0.7978846 * (x + 0.044715 * x**3))), x", {"Gelu"}),
        ("y = x * x.T; (np.tanh(y * 0.7978846 * (1 + 0.044715 * y * y)) + 1) * 0.5 * y", {"Gelu"}),
        ("0.5 * x * (1 + np.tanh(0.8 * (x + 0.044715 * x**3)))", set()),
        ("0.5 * x * (2 + np.tanh(0.7978846 * (x + 0.044715 * x**3)))", set()),
        ("0.5 * x.T * (1 + np.tanh(0.7978846 * (x + 0.044715 * x**3)))", set()),
    ],
)
def test_fused_code_gives_what_eager_gives(text, fused):
    function = function_of(text, "x")
    x = np.random.default_rng(0).normal(size=(5, 5)).astype(np.float32)
    x[0, 0], x[1, 1], x[2, 2] = np.nan, -np.inf, np.inf
    model = translate(jv.trace(function, x).graph).model
    fuse(model)
    assert {node.op_type for node in model.graph} & {"Softmax", "Gelu"} == fused
    session = onnxruntime.InferenceSession(onnx_ir.to_proto(model).SerializeToString())
    expected = function(x)
    actual = session.run(None, {model.graph.inputs[0].name: x})[0]
    np.testing.assert_allclose(
        actual, expected[0] if type(expected) is tuple else expected, 1e-5, 1e-6
    )
