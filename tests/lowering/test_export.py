"""What `to_onnx` keeps and warns of, and that no write loses an older file."""

import shutil
import warnings
from collections import namedtuple

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from transformers import BertConfig, BertModel

import jitviz as jv
from jitviz import lite
from jitviz.errors import JitvizWarning
from tests.lowering import sample
from tests.lowering.test_mishaps import contents, disk_full_after, interrupted

X = np.array([1.0, -2.0, 3.0], np.float32)
TABLE = np.arange(3.0)
Pair = namedtuple("Pair", "first second")


def export(function, arguments, folder, **options):
    """A default session for the file, and the warnings."""
    low = jv.lower(jv.trace(function, arguments), threads=1, **options)
    with warnings.catch_warnings(record=True, action="always") as caught:
        low.to_onnx(folder / "m.onnx")
    assert all(item.category is JitvizWarning and item.filename == __file__ for item in caught)
    onnx.checker.check_model(folder / "m.onnx", full_check=True)
    return onnxruntime.InferenceSession(folder / "m.onnx"), [str(item.message) for item in caught]


def flat(result):
    if isinstance(result, dict | tuple | list):
        parts = result.values() if isinstance(result, dict) else result
        return [leaf for part in parts for leaf in flat(part)]
    return [] if result is None else [np.asarray(result)]


RESULTS = {
    "output_0 output_1 output_2": lambda x: (h := x * 3, h, h * 2),
    "output_0 output_1 output_2 output_3": lambda x: (x, x * 2, x, x[:]),
    "output_0 output_2 output_3 output_4": lambda x: (x + 1, None, 2.5, len(x), True),
    "last all_0 all_1": lambda x: {"last": (h := x * 2), "all": (x, h)},
    "x y": lambda x: {"x": x, "y": x},
    "a_0_ a_0": lambda x: {"a": [x + 1], "a_0": x + 2},
    "output_0_0 output_1_0": lambda x: (same := [x * 2], same),
    "output_0 output_1": lambda x: Pair(h := -x, h),
    "ones table again 1/2": lambda x: {
        "ones": np.ones(2),
        "table": TABLE,
        "again": TABLE,
        "1/2": x,
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("make", [np.array, torch.tensor])
@pytest.mark.parametrize("names", RESULTS)
def test_every_output_keeps_its_name_and_position(names, make, precision, tmp_path):
    session, said = export(RESULTS[names], make(X), tmp_path, precision=precision)
    assert [item.name for item in session.get_outputs()] == names.split() and not said
    outputs = session.run(None, {"x": X + 1})
    for actual, expected in zip(outputs, flat(RESULTS[names](X + 1)), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_an_output_that_cannot_keep_its_name_is_named(tmp_path):
    session, said = export(lambda x: {"x": x + 1}, X, tmp_path)
    assert len(said) == 1 and "calls the output x x_" in said[0]
    np.testing.assert_array_equal(session.run(["x_"], {"x": X})[0], X + 1)


def test_each_dropped_guard_is_named_with_its_line(tmp_path):
    def shrink(x):
        while np.abs(x).max() > 1:
            x = x / 2
        return x * int(x.argmax())

    _, (loop, number) = export(shrink, X, tmp_path)
    assert "3 guards" in loop and "while np.abs(x).max() > 1:" in loop
    assert "read 2 " in number and "return x * int(x.argmax())" in number
    low = jv.lower(jv.trace(shrink, X))
    with warnings.catch_warnings(action="error"), pytest.raises(JitvizWarning):
        low.to_onnx(tmp_path / "strict.onnx")
    assert not (tmp_path / "strict.onnx").exists()


def test_an_ignored_input_is_named(tmp_path):
    _, (unused,) = export(lambda x, like: x + np.ones(like.shape), (X, X + 1), tmp_path)
    assert "the input like, and ignores" in unused
    _, (repeated,) = export(lambda query, key: query * key, (X, X), tmp_path)
    assert "the input key, and ignores" in repeated and "same array as query" in repeated


@pytest.mark.slow
@torch.no_grad()
def test_a_bert_traced_without_padding_warns_and_one_with_padding_is_right(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    bert = BertModel(BertConfig(vocab_size=9, num_hidden_layers=1, **sizes)).eval()
    ids = torch.randint(0, 9, (1, 6))

    def encode(ids, attention_mask):
        return bert(ids, attention_mask, output_hidden_states=True)

    def mask(length):
        return (torch.arange(6) < length).long()[None]

    _, (guard, ignored) = export(encode, (ids, mask(6)), tmp_path)
    assert "return bert(ids, attention_mask" in guard and "input attention_mask" in ignored
    session, said = export(encode, (ids, mask(5)), tmp_path)
    assert not any("ignores" in text for text in said)
    names = "last_hidden_state pooler_output hidden_states_0 hidden_states_1"
    assert [item.name for item in session.get_outputs()] == names.split()
    outputs = session.run(None, {"ids": ids.numpy(), "attention_mask": mask(2).numpy()})
    for actual, expected in zip(outputs, flat(encode(ids, mask(2))), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def log_of(path):
    with pytest.raises(jv.BackendError) as raised:
        lite.load(path)(*sample.arguments(3, 50))
    return str(raised.value)


@pytest.mark.parametrize("names", [("m.v1", "m.v2", "m.v1.jvm"), ("m", "m.jvm"), ("m.jvm", "m")])
def test_no_module_loses_its_debug_file_to_another(names, tmp_path):
    for name in names:
        sample.lowered().save(tmp_path / name)
    assert len(list(tmp_path.glob("*.jvdebug"))) == len(names)
    for name in names:
        debug = tmp_path / f"{name.removesuffix('.jvm')}.jvdebug"
        assert "<--- HERE" in jv.symbolicate(log_of(tmp_path / name), debug)


def test_saving_again_leaves_one_pair(tmp_path):
    for _ in range(2):
        sample.lowered().save(tmp_path / "m.v1")
    assert sorted(contents(tmp_path)) == ["m.v1", "m.v1.jvdebug"]
    assert "<--- HERE" in jv.symbolicate(log_of(tmp_path / "m.v1"), tmp_path / "m.jvdebug")


def test_a_debug_file_that_is_named_after_the_stem_is_found_and_kept(tmp_path):
    shutil.copy(sample.FOLDER / "v1.jvm", tmp_path / "m.v1")
    shutil.copy(sample.FOLDER / "v1.jvdebug", tmp_path / "m.jvdebug")
    log = log_of(tmp_path / "m.v1")
    for other in ("m.v2", "m.jvm"):
        sample.lowered().save(tmp_path / other)
        for name in ("m.jvdebug", "m.v1.jvdebug"):
            assert "<--- HERE" in jv.symbolicate(log, tmp_path / name)


def test_a_model_and_its_external_data_are_replaced_together(tmp_path, monkeypatch):
    monkeypatch.setattr("jitviz.lowering.ort.export.files.MAX_INLINE_WEIGHTS", 0)
    weights = np.ones((3, 100), np.float32), np.full((3, 200), 2, np.float32)
    old, new = (jv.lower(jv.trace(lambda x, w=w: x @ w, X)) for w in weights)
    old.to_onnx(tmp_path / "m.onnx")
    before, at = contents(tmp_path), 0
    while interrupted(lambda: new.to_onnx(tmp_path / "m.onnx"), at):
        assert contents(tmp_path) == before
        at += 1
    (result,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": X})
    np.testing.assert_array_equal(result, X @ weights[1])


@pytest.mark.front_end
@pytest.mark.parametrize("name", ["save", "to_svg", "to_html", "dump_to_dot_file"])
def test_a_full_disk_leaves_the_old_file(name, tmp_path):
    owner = jv.TrieCache() if name == "dump_to_dot_file" else jv.trace(np.sin, X)
    getattr(owner, name)(tmp_path / "file")
    before = contents(tmp_path)
    with pytest.raises(OSError, match="too large"), disk_full_after(5):
        getattr(owner, name)(tmp_path / "file")
    assert contents(tmp_path) == before
