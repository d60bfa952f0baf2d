import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto

import jitviz as jv
from jitviz.lowering.module import LoweredModule, lowering_of
from tests.lowering.models import assert_handles_add_up, error_of, handles_of, kernel_of, randn
from tests.lowering.sample import FOLDER

BACKENDS = ["onnxruntime", "interpreter"]


def exported(low, folder):
    """The checked model, and a session with ONNX Runtime's own defaults."""
    path = folder / "model.onnx"
    low.to_onnx(path)
    onnx.checker.check_model(path, full_check=True)
    return onnx.load(path), onnxruntime.InferenceSession(path)


def weight_types(model):
    return {tensor.data_type for tensor in model.graph.initializer if np.prod(tensor.dims) > 100}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fp16_rounds_and_overflows_as_numpys_does(backend, dtype):
    def fn(x):
        return np.sqrt(x * x) / 3 + 0.1

    x = np.array([300, 0.1234567, 1e-5, -17.77, 255.9], dtype)
    with np.errstate(over="ignore"):
        expected = fn(x.astype(np.float16)).astype(dtype)
    assert expected[0] == np.inf
    result = jv.lower(jv.trace(fn, x), backend, precision="fp16")(x)
    np.testing.assert_allclose(result, expected, rtol=0 if backend == "onnxruntime" else 1e-3)
    assert result.dtype == dtype


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_mask_is_no_error(backend):
    def fn(x, keep):
        return (x + (1 - keep) * torch.finfo(torch.float32).min).softmax(-1)

    sample = (randn(2, 3), torch.tensor([1.0, 1, 0]))
    low = jv.lower(jv.trace(fn, sample), backend, precision="fp16")
    assert error_of(low(*sample), fn(*sample)) < 2e-3
    frame = low.compare(*sample)
    assert frame.error.max() < 2e-3 and not frame.nonfinite.any()


def test_fusion_stays_on_in_fp16(conv_net, conv_trace, images, tmp_path):
    low = jv.lower(conv_trace, precision="fp16", keep_fp32=["stems.1"])
    convolutions = low.kernels().query("op_type == 'FusedConv'")
    assert convolutions.precision.tolist() == ["fp16", "fp32", "fp16"]
    assert 1e-5 < error_of(low(images[1]), conv_net(images[1])) < 3e-3
    assert low.keep_fp32 == ("stems.1",)
    assert_handles_add_up(low)
    model, session = exported(low, tmp_path)
    assert weight_types(model) == {TensorProto.FLOAT16, TensorProto.FLOAT}
    assert error_of(session.run(None, {"image": images[1].numpy()}), low(images[1])) < 3e-3


def test_an_exported_fp16_scatter_runs(tmp_path):
    def fn(x):
        sums = np.zeros(2, np.float32)
        np.add.at(sums, [0, 1, 0], x)
        return sums

    x = np.arange(3, dtype=np.float32)
    _, session = exported(jv.lower(jv.trace(fn, x), precision="fp16"), tmp_path)
    assert session.run(None, {"x": x})[0].tolist() == [2, 1]


def test_int8_runs_int8_kernels(conv_net, conv_int8, images, tmp_path):
    kernels = conv_int8.kernels().query("precision == 'int8'").op_type.tolist()
    assert (kernels.count("QLinearConv"), kernels.count("QGemm")) == (3, 1)
    assert 1e-4 < error_of(conv_int8(images[1]), conv_net(images[1])) < 5e-2
    model, session = exported(conv_int8, tmp_path)
    assert weight_types(model) == {TensorProto.UINT8}
    assert {node.domain for node in model.graph.node} == {""}
    assert error_of(session.run(None, {"image": images[1].numpy()}), conv_int8(images[1])) < 5e-2


def saturating_kernels(path):
    """Those of a default session whose weights saturate without VNNI, whatever this CPU has.

    There, two products of an activation up to 255 and a signed weight are added in 16 bits.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(path.with_name("optimised.onnx"))
    onnxruntime.InferenceSession(path, options)
    graph = onnx.load(options.optimized_model_filepath).graph
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    risky = {
        name
        for name, array in arrays.items()
        if array.dtype == np.int8 and 2 * 255 * abs(array.astype(int)).max() >= 2**15
    }
    return [node.op_type for node in graph.node if risky.intersection(node.input)]


def with_even_weights(layer):
    """Each weight is at the end of its range, but for a channel that was pruned."""
    torch.nn.init.ones_(layer.weight)
    layer.weight.data[1] = 0
    return layer.requires_grad_(False)


EVEN = np.ones((64, 64), np.float32)
WORST_CASES = {
    "Conv": (with_even_weights(torch.nn.Conv2d(8, 8, 3)), torch.ones(1, 8, 5, 5)),
    "Gemm": (with_even_weights(torch.nn.Linear(64, 8)), torch.ones(2, 64)),
    "MatMul": (lambda x: x @ EVEN, EVEN[:2]),
    "MatMul, weight first": (lambda x: EVEN @ x, EVEN * 2),
}


@pytest.mark.parametrize("name", WORST_CASES)
def test_int8_files_are_right_in_a_default_session_on_any_cpu(name, tmp_path):
    fn, x = WORST_CASES[name]
    low = jv.lower(jv.trace(fn, x), precision="int8", calibration=[x])
    assert "int8" in set(low.kernels().precision)
    _, session = exported(low, tmp_path)
    assert not saturating_kernels(tmp_path / "model.onnx")
    (result,) = session.run(None, {session.get_inputs()[0].name: np.asarray(x)})
    assert error_of(result, fn(x)) < 1e-2
    assert error_of(result, fn(x)) == pytest.approx(low.compare(x).error.iloc[-1], abs=1e-5)
    low.save(tmp_path / "model.jvm")
    assert error_of(jv.lite.load(tmp_path / "model.jvm")(np.asarray(x)), result) < 1e-6


def test_a_stored_module_with_signed_weights_does_not_saturate():
    project = jv.lite.load(FOLDER / "v1-int8.jvm")  # x @ np.ones((64, 32))
    np.testing.assert_allclose(project(np.ones((2, 64), np.float32)), 64, rtol=1e-5)


def test_a_kernel_kept_under_int8_really_runs_in_fp32(conv_trace, images, tmp_path):
    low = jv.lower(conv_trace, precision="int8", calibration=images, keep_fp32=["stems.1"])
    (kept,), (other,) = (handles_of(low, scope=f"stems.{n}.conv") for n in (1, 2))
    assert kernel_of(low, kept).op_type == "FusedConv"
    inside = set(handles_of(low, scope="stems.1"))
    assert {k.precision for k in low.kernels().itertuples() if inside & set(k.handles)} == {"fp32"}
    own = low.compare(images[1]).set_index("handle").own_error
    assert own[kept] < 1e-5 and own[other] > 1e-3
    # Whoever runs the exported model gets the same, with no option to set.
    low.to_onnx(tmp_path / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
    types = [node.op_type for node in onnx.load(tmp_path / "optimised.onnx").graph.node]
    assert (types.count("QLinearConv"), types.count("FusedConv")) == (2, 1)


def test_keeping_everything_is_fp32(conv_net, conv_int8, images):
    low = LoweredModule(lowering_of(conv_int8).keeping(["*"]))
    assert set(low.kernels().precision) == {"fp32"}
    assert error_of(low(images[1]), conv_net(images[1])) < 1e-5


def test_int8_for_numpy_in_float64(tmp_path):
    rng = np.random.default_rng(0)
    weight, samples = rng.normal(size=(32, 32)), list(rng.normal(size=(3, 4, 32)))
    traced = jv.trace(lambda x: np.tanh(x @ weight / 8), samples[0])
    low = jv.lower(traced, precision="int8", calibration=iter(samples))
    expected = np.tanh(samples[1] @ weight / 8)
    assert low(samples[1]).dtype == np.float64
    assert 1e-4 < error_of(low(samples[1]), expected) < 3e-2
    assert error_of(exported(low, tmp_path)[1].run(None, {"x": samples[1]}), expected) < 3e-2


def test_an_exported_model_has_the_traced_names(tagger, tagger_low, ids, tmp_path):
    _, session = exported(tagger_low, tmp_path)
    assert [item.name for item in session.get_outputs()] == ["logits", "extra_0"]
    assert error_of(session.run(None, {"ids": ids.numpy()}), tagger(ids, scale=2.0)) < 1e-6


def test_large_weights_go_beside_the_model(conv_low, images, tmp_path, monkeypatch):
    monkeypatch.setattr("jitviz.lowering.ort.export.files.MAX_INLINE_WEIGHTS", 0)
    _, session = exported(conv_low, tmp_path)
    assert (tmp_path / "model.onnx.data").stat().st_size > 0
    assert error_of(session.run(None, {"image": images[1].numpy()}), conv_low(images[1])) < 1e-5
