"""`jv.lower` refuses a wrong translation, and never a right one."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import jitviz as jv
from jitviz.lowering.ort.from_torch.aten import rules
from tests.lowering import test_own_backend as own
from tests.lowering.models import error_of, line_of, randn


def shifted_root(x):
    square = x * x
    root = np.sqrt(square)
    return root + 1


MISTAKES = {
    "another op": np.cbrt,
    "a little off": lambda x, dtype: np.sqrt(x) * 1.01,
    "one element": lambda x, dtype: np.where(x == x.max(), 0, np.sqrt(x)),
    "a NaN": lambda x, dtype: np.where(x == x.min(), np.nan, np.sqrt(x)),
    "another shape": lambda x, dtype: np.sqrt(x)[:1],
}


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_wrong_kernel_is_refused_with_its_op_and_line(mistake, precision, monkeypatch):
    monkeypatch.setitem(own.OPS, "numpy.sqrt", MISTAKES[mistake])
    trace = jv.trace(shifted_root, np.linspace(2, 9, 500, dtype=np.float32))
    with pytest.raises(jv.LoweringError, match="1 op stops it") as caught:
        jv.lower(trace, own.Tiny(), precision=precision)
    assert "numpy.sqrt: its translation is wrong" in str(caught.value)
    assert f"line {line_of(shifted_root, 'np.sqrt')}" in str(caught.value)


def test_a_dropped_nan_is_refused(monkeypatch):
    monkeypatch.setitem(own.OPS, "numpy.sqrt", lambda x, dtype: np.nan_to_num(np.sqrt(x)))
    with pytest.raises(jv.LoweringError, match=r"gives 0\.0 where the source gives nan"):
        jv.lower(jv.trace(shifted_root, np.array([1, np.nan], np.float32)), own.Tiny())


def test_a_wrong_pytorch_translation_is_refused(monkeypatch):
    def waves(x):
        return (x + 1).sin() * 2

    monkeypatch.setitem(rules.RULES, "sin", [rules.AtenRule(torch.cos, None)])
    with pytest.raises(jv.LoweringError, match=r"1 op stops it.\s+aten.sin.default: its transl"):
        jv.lower(jv.trace(waves, randn(4)), precision="int8", calibration=[randn(4)])


@pytest.mark.parametrize("wrong", [torch.clone, torch.zeros_like])
def test_a_translation_that_needs_no_kernel_is_checked_too(wrong, monkeypatch):
    monkeypatch.setitem(rules.RULES, "sin", [rules.AtenRule(wrong, None)])
    with pytest.raises(jv.LoweringError, match="its translation is wrong"):
        jv.lower(jv.trace(lambda x: x.sin(), randn(4)))


def touchy_torch(x):
    centred = x - x.mean(1, keepdim=True)
    ties = x.round()
    return (
        (centred.sum(1), centred @ torch.ones(64, 3), centred.cumsum(1)[:, -1]),
        (functional.layer_norm(x * 1e-2 + 1e3, [64]), (x + 1e4).var(1), (x * 1e6).sin()),
        ((x * 0.1 * 10).floor(), (x / 3 * 3 == x), (x * 1e4).softmax(1), (x * 40).exp()),
        (ties.sort(1), ties.topk(5, sorted=False), ties.max(1), ties.median(1), ties.argmin()),
        (functional.gelu(x - 7), functional.silu(x - 30), (x * 9).tanh() - 1),
        x.bfloat16().softmax(1) @ x.bfloat16().T,
    )


def touchy_numpy(x):
    centred = x - x.mean(1, keepdims=True)
    ties = np.round(x)
    return (
        (centred.sum(1), (x + 1e4).std(1), np.tan(x * 1e5), np.floor(x * 0.1 * 10), x % 0.1),
        (np.argsort(ties), ties.argmax(1)),
        np.linalg.inv(x @ x.T * 1e-5 + 1),
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_ill_conditioned_ops_and_ties_are_no_reason_to_refuse(seed):
    x = randn(8, 64, seed=seed)
    assert "unchecked" not in repr(jv.lower(jv.trace(touchy_torch, x)))
    assert "unchecked" not in repr(jv.lower(jv.trace(touchy_numpy, x.numpy())))


def test_a_model_that_is_full_of_nan_lowers():
    def layers(x):
        wide = functional.interpolate(x, 9, mode="linear", align_corners=True)
        return functional.conv1d(wide, x[:, :, :3], padding=1).softmax(-1).argmax(-1), wide.amax(2)

    x = randn(2, 2, 5)
    x[0, 0, 0], x[1, 1, 3] = torch.nan, torch.inf
    assert jv.lower(jv.trace(layers, x))(x)[1].isnan().any()


def test_an_input_that_changed_since_the_trace_is_no_reason_to_refuse():
    x = torch.tensor([1.0, -1.0, 2.0])
    trace = jv.trace(lambda x: x[x > 0].view(2, 1) * 2, x)
    x.abs_()
    with pytest.warns(jv.JitvizWarning, match="not checked"):
        low = jv.lower(trace)
    assert low(torch.tensor([-1.0, 3.0, 4.0])).tolist() == [[6], [8]]


def test_without_inputs_it_says_so_and_takes_a_sample():
    net, x = torch.nn.Linear(3, 2), randn(2, 3)
    program = torch.export.export(net, (x,))
    program._example_inputs = None
    with pytest.warns(jv.JitvizWarning, match="not checked.*calibration"):
        assert "unchecked" in repr(jv.lower(jv.load(program)))
    low = jv.lower(jv.load(program), calibration=[x])
    assert "unchecked" not in repr(low)
    assert error_of(low(x), net(x)) < 1e-6


def test_a_phase_on_the_branch_cut_is_not_refused():
    def phases(x):  # the padding mirrors the first frame, so its spectrum is real
        return torch.stft(x, 32, window=torch.hann_window(32), return_complex=True).angle().cos()

    x = randn(128)
    torch.testing.assert_close(jv.lower(jv.trace(phases, x))(x), phases(x), atol=1e-3, rtol=0)
