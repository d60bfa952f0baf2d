import os

import onnxruntime
import pytest
import transformers
from huggingface_hub import hf_hub_download

import jitviz as jv
from tests.lowering.models import error_of
from tests.lowering.test_imported import ports


def test_a_sentence_encoder_in_int8_at_three_lengths(tmp_path):
    name = "Xenova/all-MiniLM-L6-v2"
    path = hf_hub_download(name, "onnx/model.onnx")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = ("Hello.", "The house is wonderful and the garden is large.", "It rains again. " * 12)
    samples = [jv.Args(**tokenizer(text, return_tensors="np")) for text in texts]
    low = jv.lower(jv.load(path), precision="int8", calibration=samples)
    original = onnxruntime.InferenceSession(path)

    def worst(low):
        return max(error_of(low(**s.kwargs), original.run(None, s.kwargs)) for s in samples)

    assert low.compare_many(samples).error.iloc[-1] == pytest.approx(worst(low), rel=1e-2)
    fitted = low.fit_precision(samples, 0.1, progress=False)
    assert worst(fitted) <= 0.1 < worst(low)
    assert 0 < len(fitted.keep_fp32) < 24  # of 48 products
    fitted.to_onnx(tmp_path / "int8.onnx")
    exported = onnxruntime.InferenceSession(tmp_path / "int8.onnx")
    assert ports(exported) == ports(original)
    assert (tmp_path / "int8.onnx").stat().st_size < 0.85 * os.path.getsize(path)
    for sample in samples:
        assert error_of(exported.run(None, sample.kwargs), original.run(None, sample.kwargs)) < 0.2
