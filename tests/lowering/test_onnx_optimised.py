"""Files that were fused, halved or quantised before they were published."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import (
    CalibrationDataReader,
    QuantType,
    quantize_dynamic,
    quantize_static,
)

import jitviz as jv
from tests.lowering.models import error_of
from tests.lowering.published import exported, model_of, normal, precisions, run

IDS = {
    "ids": np.int32([[1, 5, 2, 0], [3, 3, 9, 4]]),
    "mask": np.int32([[1, 1, 1, 0], [1, 1, 0, 0]]),
}
ENCODER = """
net (int32[B, L] ids, int32[B, L] mask) => (float[B, L, 32] y) {{
    e, lengths = com.microsoft.EmbedLayerNormalization(ids, , words, places, , gain, shift, mask)
    a = com.microsoft.Attention<num_heads = 4, unidirectional = {}>(e, qkv, bias, {})
    n = com.microsoft.SkipLayerNormalization(a, e, gain, shift)
    m = com.microsoft.FusedMatMul<alpha = 0.5, transB = 1>(n, w)
    g = com.microsoft.BiasGelu(m, shift)
    y = MatMul(g, w)
}}"""
WEIGHTS = {"words": normal(10, 32), "places": normal(8, 32, seed=1), "qkv": normal(32, 96) / 6}
WEIGHTS |= {"gain": normal(32) / 9 + 1, "shift": normal(32) / 9, "bias": normal(96) / 9}
WEIGHTS |= {"w": normal(32, 32, seed=2) / 6}


def test_values_after_a_fused_op_have_their_types():
    frame = jv.load(model_of(ENCODER.format(0, "mask"), **WEIGHTS)).to_frame().query("kind == 'op'")
    assert set(frame.dtype) == {"float32"}
    assert frame["shape"].iloc[-2] == ("B", "L", 32)


@pytest.mark.parametrize(("causal", "mask"), [(0, "lengths"), (1, "mask")])
@pytest.mark.parametrize(
    ("precision", "within"), [("fp16", 5e-3), ("int8", 0.06), ("int8-dynamic", 0.06)]
)
def test_fused_ops_and_all_after_them_are_lowered(causal, mask, precision, within, tmp_path):
    model = model_of(ENCODER.format(causal, mask), **WEIGHTS)
    low = jv.lower(jv.load(model), precision=precision, calibration=[IDS])
    for op in ("Attention", "FusedMatMul", "MatMul"):
        assert precision.partition("-")[0] in precisions(low, op)
    written, want = exported(low, tmp_path, samples=[IDS]), run(model, IDS)
    assert within / 100 < error_of(low(IDS), want) < within
    assert error_of(run(written, IDS), want) < within
    assert not [w for w in written.graph.initializer if w.data_type == 1 and np.prod(w.dims) > 96]
    kept = jv.lower(jv.load(model), precision=precision, calibration=[IDS], keep_fp32=["*"])
    assert error_of(kept(IDS), want) < 1e-5


@pytest.mark.parametrize(
    ("declared", "shapes"), [("B, 1", [(2, 1)]), ("1, 1", [(1, 1)]), ("M, K", [(2, 1), (2, 4)])]
)
def test_an_attention_in_int8_takes_a_mask_of_one_column(declared, shapes, tmp_path):
    text = f"""net (float[B, L, 32] x, int32[{declared}] mask) => (float[B, L, 32] y) {{
        y = com.microsoft.Attention<num_heads = 4>(x, qkv, bias, mask) }}"""
    model = model_of(text, qkv=WEIGHTS["qkv"], bias=WEIGHTS["bias"])
    low = jv.lower(jv.load(model), precision="int8-dynamic")
    assert "int8" in precisions(low, "Attention")
    for shape in shapes:
        mask = np.arange(np.prod(shape), dtype=np.int32).reshape(shape) % 2
        feed = {"x": normal(2, 4, 32, seed=3), "mask": mask}
        for got in (low(feed), run(exported(low, tmp_path, samples=[feed]), feed)):
            assert error_of(got, run(model, feed)) < 0.06
        assert low.compare(feed).error.max() < 0.06


def test_fused_convolutions_and_gemms_run_in_int8():
    model = model_of(
        """net (float[1, 4, 6, 6] x) => (float[1, 8] y) {
        c = com.microsoft.FusedConv<activation = "Clip", activation_params = [0.0, 2.0]>(x, k)
        f = Flatten(c)
        y = com.microsoft.FusedGemm<activation = "LeakyRelu", activation_alpha = 0.3>(f, w, b) }""",
        k=normal(4, 4, 3, 3) / 4,
        w=normal(64, 8),
        b=normal(8),
    )
    feed = {"x": normal(1, 4, 6, 6)}
    low = jv.lower(jv.load(model), precision="int8", calibration=[feed])
    assert {"QLinearConv", "QGemm"} <= set(low.kernels().op_type)
    assert error_of(low(feed), run(model, feed)) < 0.05


def test_an_overflow_after_a_fused_op_shows():
    text = (
        "net (float[2] x) => (float[2] y) { a = com.microsoft.Gelu(x) b = Mul(a, a) y = Sqrt(b) }"
    )
    low = jv.lower(jv.load(model_of(text)), precision="fp16")
    assert np.isinf(low(np.float32([400, 1]))).tolist() == [True, False]


HALVED = {
    "casts": """(float[2] x) => (float[2] y) {
        h = Cast<to = 10>(x) s = Mul(h, h) r = Sqrt(s) y = Cast<to = 1>(r) }""",
    "ports": "(float16[2] x) => (float16[2] y) { s = Mul(x, x) r = Sqrt(s) y = Abs(r) }",
}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("kind", "dtype"), [("casts", "float32"), ("ports", "float16")])
def test_a_file_in_fp16_shows_its_overflow_and_can_be_mended(kind, dtype, precision, tmp_path):
    trace, x = jv.load(model_of(f"net {HALVED[kind]}")), np.array([300, 2], dtype)
    low = jv.lower(trace, precision=precision)
    np.testing.assert_array_equal(low(x), np.array([np.inf, 2], dtype), strict=True)
    assert precisions(low, "Mul") == ["fp16"]
    mended = jv.lower(trace, precision=precision, keep_fp32=["s", "r"])
    np.testing.assert_array_equal(mended(x), x, strict=True)
    written = onnx.shape_inference.infer_shapes(exported(mended, tmp_path), strict_mode=True).graph
    (square,) = (node.output[0] for node in written.node if node.op_type == "Mul")
    assert [v.type.tensor_type.elem_type for v in written.value_info if v.name == square] == [1]


IN_A_BRANCH = """(float16[2] x) => (float16[2] y) {
    top = ReduceMax<keepdims = 0>(x)  c = Cast<to = 9>(top)
    y = If(c) <then_branch = a () => (float16[2] r) { s = Mul(x, x) r = Sqrt(s) },
               else_branch = b () => (float16[2] n) { n = Neg(x) }> }"""


@pytest.mark.parametrize(
    ("text", "dtype", "precision"),
    [(HALVED["casts"], "f4", "fp16"), (HALVED["ports"], "f2", "fp32"), (IN_A_BRANCH, "f2", "fp32")],
    ids=["casts", "ports", "branch"],
)
def test_a_file_in_fp16_is_measured_against_itself_in_fp32(text, dtype, precision):
    low, x = (
        jv.lower(jv.load(model_of(f"net {text}")), precision=precision),
        np.array([300, 2], dtype),
    )
    assert low.compare(x).query("nonfinite and op != 'onnx.If'").op.iloc[0] == "onnx.Mul"
    debugger = low.debug(x)
    debugger.break_on_nonfinite()
    debugger.resume()
    assert debugger.reason == "nonfinite"
    assert debugger.source_value("s").tolist() == [90_000, 4]
    fitted = low.fit_precision([x], progress=False)
    np.testing.assert_array_equal(fitted(x), x, strict=True)
    assert fitted.compare(x).error.max() < 1e-3


def test_a_result_that_fp16_cannot_hold_fails_a_fit():
    low = jv.lower(jv.load(model_of("net (float16[1] x) => (float16[1] y) { y = Mul(x, x) }")))
    with pytest.raises(jv.LoweringError, match="no keep_fp32 meets"):
        low.fit_precision([np.float16([300])], progress=False)


def test_the_default_leaves_a_files_fp32_parts_alone():
    text = """net (float16[2] x) => (float16[2] y) {
        w = Cast<to = 1>(x) s = Mul(w, w) r = Sqrt(s) y = Cast<to = 10>(r) }"""
    assert jv.lower(jv.load(model_of(text)))(np.float16([300, 2])).tolist() == [300, 2]


@pytest.mark.parametrize("precision", ["int8", "int8-dynamic"])
def test_a_file_in_fp16_is_quantised(precision):
    text = "net (float16[2, 32] x) => (float16[2, 32] y) { h = Tanh(x) y = MatMul(h, w) }"
    model, feed = model_of(text, w=normal(32, 32).astype("f2")), {"x": normal(2, 32).astype("f2")}
    low = jv.lower(jv.load(model), precision=precision, calibration=[feed])
    assert set(precisions(low, "MatMul")) == {"int8"}
    assert low(feed).dtype == np.float16 and error_of(low(feed), run(model, feed)) < 0.03


IMAGE = {"x": normal(1, 8, 6, 6)}


class Samples(CalibrationDataReader):
    def __init__(self):
        self.feeds = iter([IMAGE])

    def get_next(self):
        return next(self.feeds, None)


@pytest.fixture(scope="module", params=["static", "dynamic"])
def quantised(request, tmp_path_factory):
    model = model_of(
        """net (float[1, 8, 6, 6] x) => (float[1, 32] y) {
        c = Conv(x, k) r = Relu(c) both = Concat<axis = 1>(r, r) f = Flatten(both)
        m = MatMul(f, w) y = Erf(m) }""",
        '"": 20',
        k=normal(8, 8, 3, 3),
        w=np.abs(normal(256, 32)) / 999,
    )
    path = tmp_path_factory.mktemp("quantised") / "model.onnx"
    if request.param == "static":
        quantize_static(model, path, Samples(), activation_type=QuantType.QUInt8, reduce_range=True)
    else:
        quantize_dynamic(model, path, reduce_range=True)
    return onnx.load(path)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "int8-dynamic"])
def test_a_quantised_file_stays_small_and_right(quantised, precision, tmp_path):
    low = jv.lower(jv.load(quantised, sample=IMAGE), precision=precision, calibration=[IMAGE])
    written, want = exported(low, tmp_path), run(quantised, IMAGE)
    assert error_of(low(IMAGE), want) < 0.02
    assert error_of(run(written, IMAGE), want) < 0.02
    assert written.ByteSize() < 1.2 * quantised.ByteSize()
    assert not {"MatMul", "Conv"} & set(low.kernels().op_type)
