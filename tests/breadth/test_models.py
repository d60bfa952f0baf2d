"""Pretrained models of many kinds are traced, replayed, saved and lowered: `make breadth`."""

import pytest
import torch
import transformers

import jitviz as jv
from tests.compare import assert_same, seed

pytestmark = pytest.mark.pretrained


def tokens(length=12):
    return torch.randint(100, 2000, (1, length))


def text():
    return {"input_ids": tokens(), "attention_mask": torch.tensor([[1] * 9 + [0] * 3])}


def decoding():
    return text() | {"use_cache": False}


def translation():
    return decoding() | {"decoder_input_ids": tokens(5)}


def image():
    return {"pixel_values": torch.randn(1, 3, 224, 224)}


def spectrogram():
    features = torch.randn(1, 80, 3000)
    return {"input_features": features, "decoder_input_ids": tokens(4), "use_cache": False}


MODELS = {
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", spectrogram),
    "facebook/wav2vec2-base-960h": (
        "AutoModelForCTC",
        lambda: {"input_values": torch.randn(1, 8000)},
    ),
    "facebook/detr-resnet-50": ("AutoModelForObjectDetection", image),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", translation),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", decoding),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", image),
    "facebook/dinov2-small": ("AutoModel", image),
    "sentence-transformers/all-mpnet-base-v2": ("AutoModel", text),
    "FacebookAI/roberta-base": ("AutoModelForMaskedLM", text),
}


def load(loader, name):
    if "detr" not in name:
        return loader.from_pretrained(name, dtype=torch.float32).eval()
    # Its own backbone needs timm and torchvision, so it gets the ResNet-50 of transformers.
    backbone = transformers.AutoBackbone.from_pretrained("microsoft/resnet-50")
    model = loader.from_pretrained(name, backbone_config=backbone.config)
    model.model.backbone.model = backbone
    return model.eval()


@pytest.fixture(scope="module", params=MODELS)
def case(request):
    loader, inputs = MODELS[request.param]
    model = load(getattr(transformers, loader), request.param)
    seed(0)
    traced, fresh = inputs(), inputs()
    with torch.no_grad():
        return (
            jv.trace(model, jv.Args(**traced), stats=True),
            model(**traced),
            fresh,
            model(**fresh),
        )


def test_the_trace_has_eagers_bits_and_blames_nothing(case):
    trace, expected, _, _ = case
    assert_same(trace.result, expected)
    trace.graph.verify()
    assert trace.first_nonfinite() is None


def test_replay_has_eagers_bits_also_from_a_file(case, tmp_path):
    trace, _, inputs, expected = case
    assert_same(trace(**inputs), expected)
    trace.save(tmp_path / "model.jvt")
    assert_same(jv.load(tmp_path / "model.jvt")(**inputs), expected)
    (tmp_path / "model.jvt").unlink()


def test_the_lowered_model_agrees(case):
    trace, _, inputs, expected = case
    actual = jv.lower(trace)(**inputs)
    assert (actual[0] - expected[0]).norm() / expected[0].norm() < 1e-4
