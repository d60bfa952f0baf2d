"""ONNX Runtime's providers for devices. This build has none, so they fail as missing ones do."""

import numpy as np
import onnxruntime
import pytest

import jitviz as jv

X = np.linspace(0, 1, 4, dtype=np.float32)


def traced():
    return jv.trace(lambda x: np.exp(x) + x, X)


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.parametrize("provider", ["CUDAExecutionProvider", ("CUDAExecutionProvider", {})])
def test_a_provider_that_is_listed_and_does_not_load_is_an_error(provider, monkeypatch, tmp_path):
    jv.lower(traced()).save(tmp_path / "m.jvm")
    listed = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: listed)
    message = "could not start CUDAExecutionProvider, and would have run on CPUExecutionProvider"
    with pytest.raises(ValueError, match=message):
        jv.lower(traced(), providers=[provider])
    with pytest.raises(ValueError, match=message):
        jv.lite.load(tmp_path / "m.jvm", providers=[provider])


def test_a_provider_that_compiles_subgraphs_runs_and_lists_the_onnx_ops(monkeypatch):
    class Compiling(onnxruntime.InferenceSession):
        def __init__(self, model, options, providers, **rest):
            if options.optimized_model_filepath and providers[0] != "CPUExecutionProvider":
                raise RuntimeError(
                    "[ONNXRuntimeError] : 1 : FAIL : Unable to serialize model as it contains "
                    "compiled nodes. Please disable any execution providers which generate "
                    "compiled nodes."
                )
            super().__init__(model, options, ["CPUExecutionProvider"], **rest)
            self.get_providers = lambda: providers

    monkeypatch.setattr(onnxruntime, "InferenceSession", Compiling)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CoreMLExecutionProvider"])
    with pytest.warns(jv.JitvizWarning, match="kernels of its own"):
        lowered = jv.lower(traced(), providers="CoreMLExecutionProvider")
    np.testing.assert_allclose(lowered(X), np.exp(X) + X, rtol=1e-6)
    assert lowered.kernels().op_type.tolist() == ["Exp", "Add"]
    with pytest.raises(ValueError, match="no times by kernel"):
        lowered.profile(X)
