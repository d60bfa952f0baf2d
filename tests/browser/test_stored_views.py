"""What notebooks have stored goes on opening. These samples never change: add new ones."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from jitviz.views import stored

SAMPLES = Path(__file__).parents[1] / "views" / "data"

SHOWN = {
    "stored-1-trace": ["NaN starts in log, at sample.py:2", "np.tanh(np.log(x))"],
    "stored-1-diff": ["sin", "cos", "added"],
    "stored-1-module": ["Net", "forward", "matmul"],
    "stored-1-lowered": ["first comes from", "square", "fp16", "self.weight"],
    "stored-1-lowered-2": ["worst of 2 samples", "first comes from", "All 2 samples"],
    "stored-1-trie": ["3 steps", "numpy.tanh", "fork"],
    "stored-1-cluster": ["numpy.add", "done"],
    "stored-1-autograd": ["gate", "relu", "sigmoid", "10 nodes"],
    "stored-2-autograd": ["gate", "relu", "sigmoid", "10 nodes"],
    "stored-2-diff": ["The runs part at one place", "first divergence", "np.tanh(x * scale)"],
}


def test_every_sample_is_opened():
    assert {sample.stem for sample in SAMPLES.glob("stored-*.json")} == SHOWN.keys()


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("stored-*.json")), ids=lambda p: p.stem)
@pytest.mark.also_firefox
def test_a_stored_output_opens(page, tmp_path, sample):
    path = tmp_path / "old.html"
    path.write_text(stored.page_of(json.loads(sample.read_text()), "old"), encoding="utf-8")

    page.goto(path.as_uri())

    for text in SHOWN[sample.stem]:
        expect(page.locator(".jv-root").first).to_contain_text(text)
    assert not page.errors
