"""Lowering a model of which there is only an ONNX file."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
from onnx import numpy_helper

import jitviz as jv
from jitviz import lite
from tests.lowering.models import assert_handles_add_up, error_of, handles_of
from tests.releases import RELEASE

MODEL = """
<ir_version: 7, opset_import: ["" : 11]>
net (float[batch, length, 16] "input.1", bool flag) => (float[batch, length, 32] "out:0") {
    hidden = MatMul("input.1", weight)
    spread = Softmax<axis = 1>(hidden)
    wide = Unsqueeze<axes = [0]>(spread)
    narrow = Squeeze<axes = [0]>(wide)
    "out:0" = If(flag) <
        then_branch = yes () => (float[batch, length, 32] a) { a = Add(hidden, narrow) },
        else_branch = no () => (float[batch, length, 32] b) { b = Neg(hidden) }
    >
}
"""


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    model = onnx.parser.parse_model(MODEL)
    weight = np.random.default_rng(0).normal(size=(16, 32)).astype(np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weight, "weight"))
    path = tmp_path_factory.mktemp("imported") / "model.onnx"
    onnx.save(model, path)
    return path


def feeds(batch, length, flag=True):
    data = np.random.default_rng(length).normal(size=(batch, length, 16)).astype(np.float32)
    return {"input.1": data, "flag": np.array(flag)}


def ports(session):
    return [(item.name, item.shape) for item in (*session.get_inputs(), *session.get_outputs())]


@pytest.mark.parametrize(("precision", "within"), [("fp32", 1e-6), ("fp16", 2e-3), ("int8", 3e-2)])
def test_it_runs_at_any_shape_under_its_own_names(path, precision, within, tmp_path):
    samples = [feeds(1, 2), feeds(3, 5, False), feeds(2, 9)]
    calibration = [jv.Args(**sample) for sample in samples]
    low = jv.lower(jv.load(path), precision=precision, calibration=calibration)
    assert_handles_add_up(low)
    low.to_onnx(tmp_path / "out.onnx")
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    low.save(tmp_path / "m.jvm")
    original, exported = map(onnxruntime.InferenceSession, (path, tmp_path / "out.onnx"))
    assert ports(exported) == ports(original)
    for sample in samples:
        (expected,) = original.run(None, sample)
        results = [
            low(**sample),
            lite.load(tmp_path / "m.jvm")(**sample),
            exported.run(None, sample),
        ]
        assert max(error_of(result, expected) for result in results) < within
        assert low.compare(**sample).error.iloc[-1] < within
        assert len(low.profile(**sample)) == len(low.kernels())


def test_a_subgraphs_kernels_come_before_the_one_that_holds_it(path):
    low = jv.lower(jv.load(path))
    assert low.kernels().op_type.tolist()[-3:] == ["Add", "Neg", "If"]
    (handle,) = handles_of(low, op="onnx.Neg")
    for flag, stop in [(True, None), (False, (handle,))]:
        debugger = low.debug(**feeds(1, 3, flag))
        debugger.break_at(handle)
        assert debugger.resume() == stop


def test_an_exported_program_lowers_with_fixed_or_symbolic_shapes():
    net, x = torch.nn.Linear(4, 2), torch.ones(3, 4)
    assert error_of(jv.lower(jv.load(torch.export.export(net, (x,))))(x * 2), net(x * 2)) < 1e-6
    program = torch.export.export(net, (x,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    if RELEASE < (2, 13):
        with pytest.raises(jv.JitvizError, match=r"^Lowering for any size needs PyTorch 2\.13 or"):
            jv.lower(jv.load(program))
    else:
        assert error_of(jv.lower(jv.load(program))(x[:2] * 2), net(x[:2] * 2)) < 1e-6
    assert error_of(jv.lower(jv.trace(program.module(), x))(x * 2), net(x * 2)) < 1e-6
