"""What ONNX models take and give besides plain arrays, their random ops, and their names."""

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

import jitviz as jv
from jitviz import lite
from jitviz.lite import values
from tests.lowering.models import error_of
from tests.lowering.published import exported, model_of, normal, precisions, run

MODELS = {
    "zip map": (
        """(float[N, 2] x) => (int64[N] label, seq(map(string, float)) y) {
        p = Softmax(x) label = ArgMax<axis = 1, keepdims = 0>(p)
        y = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(p) }""",
        {"x": np.float32([[0, 0], [0, 99]])},
    ),
    "map": (
        """(map(string, float) x) => (float[1, 2] y) {
        v = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(x) y = Neg(v) }""",
        {"x": {"b": 2.0}},
    ),
    "ragged sequence": (
        """(seq(float[N]) x) => (float[M] y, seq(float[N]) more) <float[1] k = {4}> {
        none = SequenceEmpty() one = SequenceInsert(none, k) j = ConcatFromSequence<axis = 0>(x)
        y = Neg(j) more = SequenceInsert(one, y) }""",
        {"x": [np.float32([1, 2]), np.float32([3, 4, 5])]},
    ),
    "text": (
        """(string[N] x) => (string[N] y, float[N] z) <string[1] end = {"é"}> {
        y = StringConcat(x, end)
        z = ai.onnx.ml.LabelEncoder<keys_strings = ["aé"], values_floats = [2.0]>(y) }""",
        {"x": np.array(["a", "bc"], object)},
    ),
    "absent optional": (
        """(float[1] x, optional(float[1]) o) => (bool y, float[1] z) {
        y = OptionalHasElement(o) z = Neg(x) }""",
        {"x": np.float32([1])},
    ),
    "small types inside": (
        """(float[3] x) => (float[3] y) <float s = {0.5}> {
        b = Cast<to = 16>(x) c = Cast<to = 1>(b)
        e = QuantizeLinear<output_dtype = 17>(c, s) f = DequantizeLinear(e, s)
        i = QuantizeLinear<output_dtype = 22>(f, s) y = DequantizeLinear(i, s) }""",
        {"x": np.float32([1.5, -2, 9])},
    ),
}


def listed(result):
    return list(result.values()) if isinstance(result, dict) else result


@pytest.mark.parametrize("name", MODELS)
def test_any_value_passes_through_replay_lowering_and_files(name, tmp_path):
    text, feed = MODELS[name]
    model = model_of(f"net {text}")
    trace, want = jv.load(model, sample=feed), run(model, feed)
    trace.save(tmp_path / "t.jvt")
    results = [
        trace.result,
        jv.load(tmp_path / "t.jvt")(feed),
        jv.lower(trace, "interpreter")(feed),
    ]
    for precision in ("fp32", "fp16"):
        low = jv.lower(trace, precision=precision)
        low.save(tmp_path / "m.jvm")
        results += [
            low(feed),
            lite.load(tmp_path / "m.jvm")(feed),
            run(exported(low, tmp_path), feed),
        ]
        frame = low.compare_many([feed])
        assert len(frame) and frame.error.max() < 1e-3
        assert low.fit_precision([feed], progress=False).keep_fp32 == ()
        assert low.debug(feed).resume() is None
    for result in results:
        found = listed(result)
        if name == "zip map":  # fp16 rounds 1e-43 away
            assert found[0].tolist() == [0, 1] and found[1] == [
                pytest.approx(row) for row in want[1]
            ]
        else:
            np.testing.assert_equal(found, want)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4"])
def test_small_types_as_inputs_outputs_and_weights(dtype, tmp_path):
    numbers = np.random.default_rng(0).integers(0, 7, 2001).astype(np.float32)
    x = numbers.astype(getattr(ml_dtypes, dtype))
    kind, code = dtype.replace("_", ""), numpy_helper.from_array(x).data_type
    widen = "Cast<to = 1>(w)" if dtype == "bfloat16" else "DequantizeLinear(w, s)"
    text = f"""net ({kind}[N] x, float s) => ({kind}[N] y) {{
        a = Cast<to = 1>(x) b = {widen}
        m = Max(a, b) y = Cast<to = {code}>(m) }}"""
    trace = jv.load(model_of(text, '"": 23', w=x[::-1].copy()), sample=(x, np.float32(1)))
    low = jv.lower(trace)
    low.save(tmp_path / "m.jvm")
    again = jv.load(exported(low, tmp_path))
    for call in (trace, low, lite.load(tmp_path / "m.jvm"), again):
        result = call(x, np.float32(1))
        assert result.dtype == x.dtype
        np.testing.assert_array_equal(result.astype("f4"), np.maximum(numbers, numbers[::-1]))


@pytest.mark.parametrize("dtype", ["int4", "uint4", "int2", "uint2", "float4_e2m1fn"])
@pytest.mark.parametrize("length", [0, 1, 6, 7])
def test_packing_agrees_with_onnx(dtype, length):
    array = np.random.default_rng(length).integers(-8, 8, length).astype(getattr(ml_dtypes, dtype))
    data = values.packed(array)
    assert data.tobytes() == numpy_helper.from_array(array).raw_data
    assert values.unpacked(data, array.dtype, array.shape).tolist() == array.tolist()


NOISY = """net (float[400] x, int64 n) => (float[400] y) <float rate = {0.5}, bool on = {1}> {
    a = RandomNormalLike(x)  b = RandomNormal<shape = [400]>()  d = Dropout(x, rate, on)
    gap = Sub(a, b)  start = Add(gap, d)
    y = Loop(n, , start) <body = f (int64 i, bool go, float[400] s) => (bool more, float[400] t) {
        more = Identity(go)  u = RandomUniformLike(s)  coin = Bernoulli(u)  t = Add(s, coin) }>
}"""


@pytest.mark.parametrize("backend", ["onnxruntime", "interpreter"])
def test_random_ops_draw_at_each_call_and_alike_while_measured(backend):
    feed = {"x": np.zeros(400, np.float32), "n": np.array(0)}
    trace = jv.load(model_of(NOISY), sample=feed)
    low = jv.lower(trace, backend, precision="fp16")
    for call in (trace, low):
        first, second = call(feed), call(feed)
        assert 1.1 < first.std() < 1.7 < (first - second).std()  # √2, and 2
    feed = {"x": normal(400), "n": np.array(3)}
    assert 0 < low.compare(feed).error.max() < 2e-3
    assert low.fit_precision([feed], progress=False).keep_fp32 == ()


def test_a_seeded_op_draws_what_a_new_session_does():
    model = model_of("net (float[9] x) => (float[9] y) { y = RandomUniformLike<seed = 3.0>(x) }")
    feed = {"x": normal(9)}
    for call in (jv.load(model), jv.load(model), jv.lower(jv.load(model, sample=feed))):
        np.testing.assert_array_equal(call(feed), run(model, feed))


NAMED = """net (float[1, 8] x) => (float[1, 8] y) {
    [MatMul_12] hidden = MatMul(x, w)
    ["/head/TopK"] top, places = TopK(hidden, k)
    ["/head/MatMul_40"] y = MatMul(top, w) }"""


@pytest.fixture(scope="module")
def named():
    model = model_of(NAMED, w=normal(8, 8), k=np.int64([8]))
    return jv.load(model, sample={"x": normal(1, 8)}), {"x": normal(1, 8)}


def test_a_node_or_value_is_found_by_its_name(named):
    trace, feed = named
    hidden = feed["x"] @ normal(8, 8)
    for name in ("MatMul_12", "hidden"):
        assert error_of(trace.value(name), hidden) < 1e-6
        assert not trace.patched({name: lambda value: value * 0}).result.any()
    np.testing.assert_array_equal(trace.value("places"), np.argsort(-hidden))
    assert len(trace.value("/head/TopK")) == 2
    assert not trace.patched({"top": np.zeros((1, 8), np.float32)}).result.any()
    with pytest.raises(ValueError, match=r"no node, value or scope 'MatMul_4'.*'/head/MatMul_40'"):
        trace.value("MatMul_4")


@pytest.mark.parametrize(
    ("name", "kept"),
    [
        ("MatMul_12", [0]),
        ("hidden", [0]),
        ("/head/MatMul_40", [1]),
        ("/head", [1]),
        ("*MatMul*", [0, 1]),
    ],
)
def test_a_name_keeps_its_node_and_stops_the_debugger(named, name, kept):
    trace, feed = named
    low = jv.lower(trace, precision="fp16", keep_fp32=[name])
    assert [at for at, found in enumerate(precisions(low, "MatMul")) if found == "fp32"] == kept
    assert [type(item) for item in low.keep_fp32] == [str if name in ("/head", "*MatMul*") else int]
    debugger = low.debug(feed)
    debugger.break_at(name)
    debugger.resume()
    assert debugger.reason == "breakpoint"


def test_errors_speak_of_the_file(tmp_path):
    model = model_of("""net (float[N, 4] x) => (float[2, 4] y) <int64[2] to = {2, 4}> {
        ["/block.7/Reshape_3"] y = Reshape(x, to) }""")
    trace, low = jv.load(model), jv.lower(jv.load(model))
    low.save(tmp_path / "m.jvm")
    for call in (trace, low, low.compare):
        with pytest.raises(jv.JitvizError, match=r"Node '/block\.7/Reshape_3', in block\.7"):
            call(normal(3, 4))
    for call in (trace, low, lite.load(tmp_path / "m.jvm")):
        with pytest.raises(jv.ReplayError, match=r"float32\[N, 4\], and is a float32\[2, 5\]\.$"):
            call({"x": normal(2, 5)})
        with pytest.raises(TypeError, match="takes x"):
            call({"x": normal(2, 4), "extra": normal(1)})
    with pytest.raises(ValueError, match=r"no scope or node\. Did you mean '/block\.7/Reshape_3'"):
        jv.lower(trace, keep_fp32=["/block.7/Reshape_2"])
    with pytest.raises(jv.LoweringError, match="The node that gives 'y'"):
        jv.lower(
            jv.load(model_of("net (float x) => (float y) { y = my.Op(x) }", '"": 21, "my": 1'))
        )
