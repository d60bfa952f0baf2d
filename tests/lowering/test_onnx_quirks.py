"""Rare but valid ONNX models, on which a rewrite could change the answer."""

import ml_dtypes
import numpy as np
import pytest

import jitviz as jv
from jitviz.lowering.ort.export import files
from tests.lowering.models import error_of
from tests.lowering.published import exported, model_of, normal, precisions, run

W = normal(32, 32) / 6
WITHIN = {"fp32": 1e-5, "fp16": 5e-3, "int8": 0.05, "int8-dynamic": 0.05}


def assert_lowers(model, feed, precision, folder, within=None):
    low = jv.lower(jv.load(model, sample=feed), precision=precision, calibration=[feed])
    want, within = run(model, feed), within or WITHIN[precision]
    for got in (low(feed), run(exported(low, folder), feed)):
        assert got.shape == want.shape and error_of(got, want) < within
    assert low.compare(feed).error.max() < within
    return low


@pytest.mark.parametrize("precision", WITHIN)
def test_a_loops_state_may_outgrow_its_declared_shape(precision, tmp_path):
    """PyTorch declares the shape that the state starts with."""
    text = """net (float[B, 32] x, int64 n) => (float[R, 32] y) <float[0, 32] none = {}> {
        y = Loop(n, , none) <body = step (int64 i, bool go, float[0, 32] rows)
            => (bool on, float[R, 32] more) {
                on = Identity(go)  longer = Concat<axis = 0>(rows, x)  m = MatMul(longer, w)
                more = If(go) <then_branch = a () => (float[R, 32] p) { p = MatMul(m, w) },
                               else_branch = b () => (float[R, 32] q) { q = Neg(m) }> }> }"""
    assert_lowers(model_of(text, w=W), {"x": normal(2, 32), "n": np.array(3)}, precision, tmp_path)


@pytest.mark.parametrize("start", ["Identity(first)", "Transpose(x)"])
def test_a_loop_may_start_from_a_value_that_its_body_reads_too(start, tmp_path):
    text = f"""net (float[2, 2] x, int64 n) => (float[2, 2] y) {{
        first = Transpose(x)  start = {start}
        end = Loop(n, , start) <body = step (int64 i, bool go, float[2, 2] s)
            => (bool on, float[2, 2] next) {{ on = Identity(go)  next = Add(s, start) }}>
        y = Mul(end, first) }}"""
    assert_lowers(model_of(text), {"x": normal(2, 2), "n": np.array(3)}, "fp32", tmp_path)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("scales", [(1.5, 2.5), (0.7, 0.4), (1.5, 0.7), None])
def test_an_old_resize_takes_the_same_pixels_in_int8(mode, scales, tmp_path):
    feed, weights = {"x": normal(1, 2, 7, 9)}, {}
    (weights if scales else feed)["s"] = np.float32([1, 1, *(scales or (0.6, 1.7))])
    text = f"""net (float[1, 2, H, W] x {"" if scales else ", float[4] s"})
        => (float[1, 2, I, J] y) {{ y = Resize<mode = "{mode}">(x, s) }}"""
    assert_lowers(model_of(text, '"": 10', **weights), feed, "int8-dynamic", tmp_path, 1e-6)


def test_a_norm_by_pixel_is_not_folded_as_one_by_channel(tmp_path):
    text = """net (float[1, 4, 3, 3] x) => (float[1, 4, 3, 3] y) {
        c = Conv(x, k)  y = BatchNormalization<spatial = 0>(c, g, g, g, g) }"""
    model = model_of(text, '"": 7', k=normal(4, 4, 1, 1), g=normal(4, 3, 3) ** 2 + 1)
    assert_lowers(model, {"x": normal(1, 4, 3, 3)}, "fp32", tmp_path)


@pytest.mark.parametrize(("columns", "row"), [(32, (1, 1, 32)), (1, (5,)), (32, (32,))])
def test_a_row_that_is_added_to_an_integer_product_still_broadcasts(columns, row, tmp_path):
    """One column and a row of thresholds is how ordinal regression ends."""
    text = "net (float[B, 32] x) => (float[] y) { m = MatMul(x, w)  y = Add(m, b) }"
    model = model_of(text, w=normal(32, columns), b=normal(*row))
    low = assert_lowers(model, {"x": normal(8, 32, seed=1)}, "int8-dynamic", tmp_path)
    assert len(low.kernels()) == (1 if row == (columns,) else 2)


@pytest.mark.parametrize("precision", ["fp16", "int8-dynamic"])
def test_an_index_that_is_computed_in_float64_stays_exact(precision, tmp_path):
    text = """net (int64[B] id) => (float[B, 32] y) <double buckets = {31}> {
        d = Cast<to = 11>(id)  m = Mod<fmod = 1>(d, buckets)  at = Cast<to = 7>(m)
        y = Gather(w, at) }"""
    assert_lowers(model_of(text, w=W), {"id": np.int64([10**12 + 7, 98765])}, precision, tmp_path)


LOOK_UP = "at = Cast<to = 7>(m)  rows = Gather(w, at)"
CONTROL_FLOW = {
    "beside": f"""m = Mod<fmod = 1>(d, buckets)  {LOOK_UP}
        y = If(go) <then_branch = a () => (float[B, 32] p) {{ p = Identity(rows) }},
                    else_branch = b () => (float[B, 32] q) {{ q = Neg(rows) }}>""",
    "branch": f"""m = If(go) <
        then_branch = a () => (double[B] p) {{ p = Mod<fmod = 1>(d, buckets) }},
        else_branch = b () => (double[B] q) {{ q = Min(d, buckets) }}>
        {LOOK_UP}  y = Identity(rows)""",
    "loop": f"""m, z = Loop(two, , d, t) <body = step (int64 i, bool on, double[B] s, double[B] u)
        => (bool more, double[B] next, double[B] v) {{ more = Identity(on)
            big = Mul(s, seven)  next = Mod<fmod = 1>(big, buckets)  v = Tanh(u) }}>
        {LOOK_UP}  k = ReduceMean(z)  f = Cast<to = 1>(k)  y = Mul(rows, f)""",
    "scan": f"""total, m = Scan(seven, d) <num_scan_inputs = 1, body = step (double s, double item)
        => (double next, double out) {{ next = Add(s, item)  out = Mod<fmod = 1>(next, buckets) }}>
        {LOOK_UP}  y = Identity(rows)""",
    "threshold": f"""m = If(go) <then_branch = a () => (bool[B] p) {{ p = Greater(t, edge) }},
                                 else_branch = b () => (bool[B] q) {{ q = Less(t, edge) }}>
        {LOOK_UP}  y = Identity(rows)""",
}


@pytest.mark.filterwarnings("ignore:.*ignores its values")
@pytest.mark.parametrize("precision", ["fp16", "int8-dynamic"])
@pytest.mark.parametrize("kind", CONTROL_FLOW)
def test_indices_and_thresholds_stay_exact_among_loops_and_branches(kind, precision, tmp_path):
    text = f"""net (int64[B] id, double[B] t, bool go) => (float[B, 32] y) <double buckets = {{31}},
        double seven = {{7}}, double edge = {{1700000000.5}}, int64 two = {{2}}> {{
        d = Cast<to = 11>(id)  {CONTROL_FLOW[kind]} }}"""
    times = np.arange(2) + (1.7e9 if kind == "threshold" else 1.0)
    feed = {"id": np.int64([10**12 + 7, 98765]), "t": times, "go": np.array(True)}
    assert_lowers(model_of(text, w=W), feed, precision, tmp_path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bad", [-np.inf, np.nan, -3.4e38])
@pytest.mark.parametrize("name", ["w", "b"])
def test_int8_leaves_a_product_whose_weights_have_no_scale(name, bad, tmp_path):
    text = "net (float[B, 32] x) => (float[B, 32] y) { m = MatMul(x, v)  y = Gemm(m, w, b) }"
    weights, feed = {"v": W / 9, "w": W.T.copy(), "b": normal(32)}, {"x": normal(4, 32, seed=1)}
    weights[name].flat[3] = bad
    model = model_of(text, **weights)
    low = jv.lower(jv.load(model), precision="int8", calibration=[feed])
    assert "int8" in precisions(low, "MatMul") and "int8" not in precisions(low, "Gemm")
    want = run(model, feed)
    for got in (low(feed), run(exported(low, tmp_path), feed)):
        assert error_of(np.delete(got, 3, 1), np.delete(want, 3, 1)) < 0.05
        assert not (np.abs(got[:, 3]) < 1e30).any()


def test_a_tree_in_float64_keeps_its_thresholds(tmp_path):
    text = """net (double[B, 1] x) => (float[B, 1] y) {
        y = ai.onnx.ml.TreeEnsembleRegressor<n_targets = 1, nodes_treeids = [0, 0, 0],
            nodes_nodeids = [0, 1, 2], nodes_featureids = [0, 0, 0],
            nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"],
            nodes_values_as_tensor = double[3] {1700000000.5, 0, 0},
            nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0], target_ids = [0, 0],
            target_treeids = [0, 0], target_nodeids = [1, 2], target_weights = [1.0, 2.0]>(x) }"""
    assert_lowers(model_of(text), {"x": 1.7e9 + np.float64([[0], [1]])}, "fp16", tmp_path)


@pytest.mark.parametrize(
    ("dtype", "name"),
    [("uint8", "int8"), ("int16", "int16"), ("uint4", "int4"), ("float8_e4m3fn", "float8")],
)
def test_a_quantised_file_is_said_to_run_in_its_own_type(dtype, name):
    text = """net (float[4] x) => (float[4] y) <float s = {0.5}> {
        q = QuantizeLinear(x, s, zero)  d = DequantizeLinear(q, s, zero)  y = Erf(d) }"""
    low = jv.lower(jv.load(model_of(text, zero=np.zeros((), getattr(ml_dtypes, dtype, dtype)))))
    assert precisions(low, "QuantizeLinear") == precisions(low, "DequantizeLinear") == [name]


@pytest.mark.filterwarnings("error")
def test_small_types_are_checked_when_they_go_beside_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_INLINE_WEIGHTS", 0)
    text = "net (float s) => (float[64, 64] y) { y = DequantizeLinear(w, s) }"
    model = model_of(text, w=(2 * normal(64, 64)).astype(ml_dtypes.int4))
    jv.lower(jv.load(model)).to_onnx(tmp_path / "m.onnx")
    feed = {"s": np.array(2, np.float32)}
    np.testing.assert_array_equal(run(tmp_path / "m.onnx", feed), run(model, feed))
