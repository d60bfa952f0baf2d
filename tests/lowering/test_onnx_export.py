"""What an imported model keeps when it is written again."""

import numpy as np
import onnx
import pytest

import jitviz as jv
from tests.lowering.models import error_of
from tests.lowering.published import exported, model_of, normal, run

pytestmark = pytest.mark.filterwarnings(
    "error::jitviz.JitvizWarning", "ignore:.*was lowered, but not checked"
)

MASK = """full = ConstantOfShape<value = float[1] {{{}}}>(size)  mask = Trilu(full, one)
    scores = Add(x, mask)  z = Softmax(scores)"""
SCALED = "wide = Cast<to = 1>(bytes)  w = Mul(wide, scale)  z = MatMul(x, w)"


@pytest.mark.parametrize("precision", ["fp32", "int8-dynamic"])
def test_metadata_outlasts_a_saved_trace_and_the_lowering(precision, tmp_path):
    text = "net (float[B, 8] x) => (float[B, 8] y) { t = Transpose(w)  y = MatMul(x, t) }"
    model, metadata = model_of(text, w=normal(8, 8)), {"names": "{0: 'café'}", "stride": "32"}
    onnx.helper.set_model_props(model, metadata)
    jv.load(model).save(tmp_path / "m.jvt", weights=True)
    for source in (model, tmp_path / "m.jvt"):
        written = exported(jv.lower(jv.load(source), precision=precision), tmp_path)
        assert {item.key: item.value for item in written.metadata_props} == metadata


@pytest.mark.parametrize(
    ("name", "ops"), [("w", ""), ("x", ""), ("c", "c = Constant<value = float[2] {1, 2}>()")]
)
def test_a_lone_output_that_no_op_computes_keeps_its_name(name, ops, tmp_path):
    inputs, feed = ("float[2] x", {"x": normal(2)}) if name == "x" else ("", {})
    model = model_of(f"net ({inputs}) => (float[2] {name}) {{ {ops} }}", w=normal(2))
    written = exported(jv.lower(jv.load(model)), tmp_path)
    assert [item.name for item in written.graph.output] == [name]
    np.testing.assert_array_equal(run(written, feed), run(model, feed))


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8-dynamic"])
@pytest.mark.parametrize(
    ("steps", "in_branch"),
    [(MASK.format(-3.4e38), False), (MASK.format(-1e9), True), (SCALED, False), (SCALED, True)],
    ids=["mask", "mask in a branch", "scaled", "scaled in a branch"],
)
def test_folding_does_not_grow_the_file(steps, in_branch, precision, tmp_path):
    branches = f"""y = If(go) <then_branch = a () => (float[128, 128] z) {{ {steps} }},
        else_branch = b () => (float[128, 128] q) {{ q = Neg(x) }}>"""
    text = f"""net (float[128, 128] x {", bool go" * in_branch}) => (float[128, 128] y)
        <int64[2] size = {{128, 128}}, int64 one = {{1}}, float scale = {{0.01}}>
        {{ {branches if in_branch else f"{steps}  y = Identity(z)"} }}"""
    weights = {"bytes": (20 * normal(128, 128)).astype(np.int8)} if steps is SCALED else {}
    model = model_of(text, **weights)
    feed = {"x": normal(128, 128, seed=1)} | ({"go": np.array(True)} if in_branch else {})
    written = exported(jv.lower(jv.load(model), precision=precision), tmp_path, samples=[feed])
    onnx.checker.check_model(written, full_check=True)
    assert written.ByteSize() < model.ByteSize() + 2500
    within = {"fp32": 1e-6, "fp16": 5e-3, "int8-dynamic": 0.05}[precision]
    assert error_of(run(written, feed), run(model, feed)) < within
