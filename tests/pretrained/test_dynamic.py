"""From one sample to a file for other batches, lengths and image sizes."""

from pathlib import Path

import pytest
import torch
import transformers

import jitviz as jv
from benchmarks import models
from tests.lowering.dynamic import models as small
from tests.lowering.dynamic.models import AXES, run_file
from tests.lowering.models import error_of, randn
from tests.manual.examples import BLOCK

pytestmark = pytest.mark.filterwarnings("error::jitviz.JitvizWarning")


def test_minilm_from_one_unpadded_sentence(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    sample = tokenizer("One sentence, with no padding.", return_tensors="pt")
    low = jv.lower(jv.trace(model, kwargs=sample), dynamic=dict.fromkeys(sample, AXES))
    low.to_onnx(tmp_path / "m.onnx")
    for texts in (["Hi.", "A longer one, so that the others are padded.", "Two"], ["word " * 510]):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        with torch.no_grad():
            assert error_of(run_file(tmp_path / "m.onnx", **batch), model(**batch)) < 1e-5


def test_resnet_50_on_other_batches_and_image_sizes(tmp_path):
    model, axes = models.load("ResNet-50"), {0: "batch", 2: "height", 3: "width"}
    low = jv.lower(jv.trace(model, models.sample("ResNet-50")), dynamic={"pixel_values": axes})
    low.to_onnx(tmp_path / "m.onnx")
    for images in (randn(3, 3, 97, 160), randn(1, 3, 300, 225), randn(2, 3, 32, 32)):
        with torch.no_grad():
            assert (
                error_of(run_file(tmp_path / "m.onnx", pixel_values=images), model(images)) < 1e-4
            )


def test_gpt2_decodes_with_its_cache(tmp_path):
    model = models.load("GPT-2")
    sample, dynamic = small.decoding_step(model)
    jv.lower(jv.trace(model, kwargs=sample), dynamic=dynamic).to_onnx(tmp_path / "m.onnx")
    ids, mask = (part.flip(1) for part in small.padded(7, 3))
    found = small.decode_with_file(tmp_path / "m.onnx", model, ids, mask, 4)
    with torch.no_grad():
        assert error_of(found, small.decode_without_cache(model, ids, mask, 4)) < 1e-4


def test_the_readme_ships_a_small_file_for_any_batch(tmp_path, monkeypatch):
    readme = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
    (code,) = [block["code"] for block in BLOCK.finditer(readme) if "dynamic=" in block["code"]]
    monkeypatch.chdir(tmp_path)
    exec(code, names := {"torch": torch, "jv": jv, "__name__": "readme"})
    ids, mask = names["encode"](["Not among the samples.", "Nor is this longer one, by any means."])
    (found,) = run_file("encoder.onnx", ids=ids, mask=mask)
    assert (torch.from_numpy(found) * names["embed"](ids, mask)).sum(1).min() > 0.99
    assert Path("encoder.onnx").stat().st_size < 30e6
