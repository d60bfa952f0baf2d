"""What `kernels()`, the summary and `to_onnx` say is true of what runs."""

import ast
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import parser

import jitviz as jv
from jitviz.lowering.ort.export import files

X = np.float32([[1, 2], [3, 4]])


def loaded(text, folder):
    header = '<ir_version: 9, opset_import: ["": 18]>'
    onnx.save(parser.parse_model(header + text), folder / "source.onnx")
    return jv.load(folder / "source.onnx")


def warnings_of(low, folder, **options):
    with warnings.catch_warnings(record=True, action="always") as caught:
        low.to_onnx(folder / "model.onnx", **options)
    assert all(item.category is jv.JitvizWarning and item.filename == __file__ for item in caught)
    return [str(item.message) for item in caught]


@pytest.mark.parametrize("backend", ["onnxruntime", "interpreter"])
def test_fp16_is_said_to_be_simulated_and_integers_are_not_in_it(backend):
    low = jv.lower(
        jv.trace(lambda x, n: (np.exp(x), -n), (X, np.arange(2))), backend, precision="fp16"
    )
    rows = low.kernels()[["precision", "computes_in"]].to_numpy().tolist()
    assert rows == [["fp16", "float32"], ["fp32", "int64"]]
    assert "2 kernels, 1 in fp16 (simulated), 1 in fp32>" in repr(low)


def test_a_module_with_nothing_to_quantise_says_so():
    traced = jv.trace(np.exp, np.ones(2))
    assert "0 in int8, 1 in fp32" in repr(jv.lower(traced, precision="int8-dynamic"))
    assert jv.lower(traced).kernels().computes_in.tolist() == ["float64"]


def test_a_product_that_has_no_int8_kernel_is_not_called_int8(tmp_path):
    text = """m (float[2, 2] x) => (float[2, 2] y) <float[2, 2] w = {0.3, 1, 0.7, 2}> {
        y = Gemm<alpha = 2.0>(x, w, x)
    }"""
    low = jv.lower(loaded(text, tmp_path), precision="int8", calibration=[X])
    gemm = low.kernels().set_index("op_type").loc["Gemm"]
    assert (gemm.precision, gemm.computes_in) == ("fp32", "float32")
    assert low.fit_precision([X], 1e-6, progress=False).compare(X).error.max() < 1e-6


def test_a_file_that_hides_an_overflow_is_reported(tmp_path):
    def normalise(x):
        return x / np.sqrt((x * x).mean())

    low = jv.lower(jv.trace(normalise, X), precision="fp16")
    assert not warnings_of(low, tmp_path)
    (message,) = warnings_of(low, tmp_path, samples=[X, 300 * X])
    assert "departs from low(x)" in message and "hides an overflow" in message
    fitted = low.fit_precision([300 * X], progress=False)
    assert warnings_of(low, tmp_path) == [message]  # it has met that sample now
    assert not warnings_of(low, tmp_path, check=False) and not warnings_of(fitted, tmp_path)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "int8-dynamic"])
def test_a_file_with_a_wrong_weight_is_reported(precision, tmp_path, monkeypatch):
    weight = np.random.default_rng(0).normal(size=(2, 600)).astype(np.float32)
    low = jv.lower(jv.trace(lambda x: x @ weight, X), precision=precision, calibration=[X])
    assert not warnings_of(low, tmp_path)

    def spoilt(net):
        reversed_rows = {name: w[::-1].copy() for name, w in net.large_weights().items()}
        return replace(net, weights=net.weights | reversed_rows)

    monkeypatch.setattr(files, "stored_once", spoilt)
    (message,) = warnings_of(low, tmp_path)
    assert "gives an output, output, that departs from low(x)" in message


def test_a_model_that_came_with_no_sample_is_checked_if_it_can_be(tmp_path):
    easy = "m (float[n, 2] x) => (float[n, 2] y) { y = Exp(x) }"
    assert not warnings_of(jv.lower(loaded(easy, tmp_path)), tmp_path)
    picky = """m (float[n] x) => (float[k, 3] y) <int64[2] shape = {-1, 3}> {
        y = Reshape(x, shape)
    }"""
    low = jv.lower(loaded(picky, tmp_path))
    (message,) = warnings_of(low, tmp_path)
    assert "its results were not checked" in message and "samples=[x]" in message
    low(np.ones(6, np.float32))
    assert not warnings_of(low, tmp_path)


def test_every_warning_in_the_package_names_our_class():
    calls = [
        (path.name, ast.unparse(node))
        for path in Path(jv.__file__).parent.rglob("*.py")
        if "warn(" in (text := path.read_text())
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("warn", "warnings.warn")
    ]
    assert calls and not [call for call in calls if "JitvizWarning" not in call[1]]
