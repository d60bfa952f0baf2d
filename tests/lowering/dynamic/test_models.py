"""Everyday models and ops, at sizes other than the traced ones."""

import copy

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import jitviz as jv
from jitviz import lite
from jitviz.lowering.debug.info import table_of
from jitviz.lowering.module import lowering_of
from jitviz.traces.data import RunData
from jitviz.views.lowered.structure import kernel_graph
from tests.lowering.dynamic import models
from tests.lowering.dynamic.models import AXES, padded, run_file
from tests.lowering.models import assert_handles_add_up, error_of, handles_of, randn, seeded

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::jitviz.JitvizWarning")]
BATCHES = [padded(9, 3, 1), padded(1), padded(2, 2), padded(512, 40)]


@pytest.fixture(scope="module")
def embed():
    return models.pooling(models.bert())


@pytest.fixture(scope="module")
def trace(embed):
    return jv.trace(embed, padded(6))


@pytest.fixture(scope="module")
def low(trace):
    return jv.lower(trace, dynamic={"ids": AXES, "mask": AXES})


def test_one_unpadded_sentence_gives_files_for_any_padded_batch(embed, low, tmp_path):
    low.to_onnx(tmp_path / "m.onnx")
    low.save(tmp_path / "m.jvm")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    (output,) = onnx.load(tmp_path / "m.onnx").graph.output
    assert [n.dim_param or n.dim_value for n in output.type.tensor_type.shape.dim] == ["batch", 16]
    module = lite.load(tmp_path / "m.jvm")
    for ids, mask in BATCHES:
        exported = run_file(tmp_path / "m.onnx", ids=ids, mask=mask)
        results = [low(ids, mask), exported, module(ids.numpy(), mask.numpy())]
        assert max(error_of(result, embed(ids, mask)) for result in results) < 1e-5
    with pytest.raises(jv.ReplayError, match=r"(?s)length <= 512.*modeling_bert.py, line"):
        low(*padded(513))


def test_handles_compare_and_the_debugger_work_at_any_size(trace, low):
    assert_handles_add_up(low)
    traced, frame = trace.to_frame(), low.debug_info.to_frame()
    assert set(traced.scope[traced.op.str.contains("addmm")]) <= set(frame.scope)
    (dense,) = handles_of(low, op="linear", scope="intermediate.dense")
    assert frame.set_index("handle").user_file[dense] == models.__file__
    assert (
        "batch×length×16"
        in jv.Trace(RunData(table_of(low.debug_info).graphs["forward"])).to_dot().source
    )
    for ids, mask in BATCHES[:2]:
        assert low.compare(ids, mask).error.max() < 1e-5
        debugger = low.debug(ids, mask)
        debugger.resume()
        assert debugger.value(dense).shape == (*ids.shape, 32)
        assert error_of(debugger.value(dense), debugger.source_value(dense)) < 1e-5
    assert len(low.profile(*BATCHES[0])) == len(low.kernels())


@pytest.mark.parametrize("precision", ["fp16", "int8", "int8-dynamic"])
def test_precisions_calibrate_and_fit_at_mixed_lengths(embed, trace, precision, tmp_path):
    samples, dynamic = [padded(4, 2), padded(1), padded(17, 5, 9)], {"ids": AXES, "mask": AXES}
    rough = jv.lower(trace, dynamic=dynamic, precision=precision, calibration=samples)
    errors = [error_of(rough(*sample), embed(*sample)) for sample in samples]
    assert 1e-5 < max(errors) < 0.05
    fitted = rough.fit_precision(samples, 0.7 * max(errors), progress=False)
    assert fitted.keep_fp32
    assert max(error_of(fitted(*s), embed(*s)) for s in samples) <= 0.7 * max(errors)
    fitted.to_onnx(tmp_path / "m.onnx")
    ids, mask = padded(30, 7)
    assert error_of(run_file(tmp_path / "m.onnx", ids=ids, mask=mask), embed(ids, mask)) < 0.05


def test_a_decoder_takes_and_gives_its_cache(tmp_path):
    model = models.gpt2()
    sample, dynamic = models.decoding_step(model)
    low = jv.lower(jv.trace(model, kwargs=sample), dynamic=dynamic)
    low.to_onnx(tmp_path / "m.onnx")
    graph = onnx.load(tmp_path / "m.onnx").graph
    assert "cache.layers[1].values" in [item.name for item in graph.input]
    parts = [f"cache_layers_{at}_{part}" for at in "01" for part in ("keys", "values")]
    assert [item.name for item in graph.output] == ["logits", *parts]
    ids, mask = (part.flip(1) for part in padded(6, 2))
    found = models.decode_with_file(tmp_path / "m.onnx", model, ids, mask, 4)
    assert error_of(found, models.decode_without_cache(model, ids, mask, 4)) < 1e-5

    with torch.no_grad():
        cache = model(ids[:, :4], attention_mask=mask[:, :4]).cache
        step = {"input_ids": ids[:, 4:], "attention_mask": mask}
        wanted = model(**step, cache=copy.deepcopy(cache))
    layers = [
        {"keys": layer.keys.numpy(), "values": layer.values.numpy()} for layer in cache.layers
    ]
    result = low(**step, cache=cache)
    assert result.cache is cache and cache.get_seq_length() == 6
    assert error_of(result, wanted) < 1e-5
    low.save(tmp_path / "m.jvm")
    module, arrays = lite.load(tmp_path / "m.jvm"), {k: np.asarray(v) for k, v in step.items()}
    result = module(**arrays, cache={"layers": layers})
    assert error_of(result["logits"], wanted.logits) < 1e-5
    assert error_of(result["cache"]["layers"][1]["keys"], wanted.cache.layers[1].keys) < 1e-5
    arrays["attention_mask"] = np.ones((2, 8), np.int64)
    assert module(**arrays, cache=result["cache"])["cache"]["layers"][0]["keys"].shape[2] == 8


def assert_right(function, dynamic, traced, *others, tmp_path):
    low = jv.lower(jv.trace(function, randn(*traced)), dynamic={"x": dynamic})
    low.to_onnx(tmp_path / "m.onnx")
    for shape in others:
        x = randn(*shape, seed=1)
        assert error_of(low(x), function(x)) < 1e-5


def test_ops_on_sequences(tmp_path):
    table = randn(20, 8)
    lstm = seeded(lambda: nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True))
    gru = seeded(lambda: nn.GRU(8, 4))

    def ops(x):
        batch, length, _ = x.shape
        y = x + table[:length]
        y[:, 0] = 0
        later = torch.ones(length, length).triu(1).bool()
        heads = x.view(len(x), length, 4, 2).transpose(1, 2)
        attend = functional.scaled_dot_product_attention
        return (
            (y @ y.mT / length**0.5).masked_fill(later, -1e9).softmax(-1),
            attend(heads, heads[:, :2], heads[:, 2:], is_causal=True, enable_gqa=True),
            *(x[:, :4].sum(1), x[:, -3:].mean(1), x[:, length - 1], x[:, ::2], x[x > 0].sum()),
            *(x[torch.arange(batch), x[..., 0].argmax(1)], x / torch.tensor(length), 2 * length),
            *(x.var(1, correction=0), x.sort(1).values, functional.pad(x, (0, 0, 1, length % 2))),
            *(lstm(x)[0], gru(x)[1]),
        )

    assert_right(ops, AXES, (1, 5, 8), (1, 1, 8), (3, 2, 8), (2, 20, 8), tmp_path=tmp_path)


def test_ops_on_images(tmp_path):
    stem = seeded(lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GroupNorm(2, 4)))

    def ops(x):
        y = stem(x)
        small = functional.max_pool2d(y, 2)
        return (
            functional.interpolate(small, scale_factor=2.0),
            functional.interpolate(small, x.shape[2:], mode="bilinear"),
            *(functional.adaptive_avg_pool2d(y, size) for size in (1, 3)),
            *(functional.adaptive_max_pool2d(y, (2, 5)), functional.pixel_shuffle(y, 2)),
        )

    axes = {0: "batch", 2: "height", 3: "width"}
    assert_right(ops, axes, (1, 3, 12, 12), (2, 3, 9, 15), (1, 3, 30, 4), tmp_path=tmp_path)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_transformer_encoder_gives_at_the_padding_what_it_gave(mode):
    layer = seeded(lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
    encoder = nn.TransformerEncoder(layer, 2).eval()

    def batch(*lengths):
        mask = padded(*lengths)[1] == 0
        return {"src": randn(*mask.shape, 8), "src_key_padding_mask": mask}

    with mode():
        t, wanted = jv.trace(encoder, kwargs=batch(5)), encoder(**batch(7, 2, 4))
    low = jv.lower(t, "interpreter", dynamic=dict.fromkeys(batch(5), AXES))
    assert error_of(low(**batch(7, 2, 4)), wanted) < 1e-5


def test_the_kernel_of_a_shared_size_does_not_cut_a_scope_in_two():
    class Folded(torch.nn.Module):
        def forward(self, x):
            return x.sin().reshape(x.shape[0], x.shape[1], 1, 2).cos()

    class Outer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Folded()

        def forward(self, x):
            return self.inner(x).reshape(x.shape[0], 2, x.shape[1]) + x.exp().sum()

    low = jv.lower(jv.trace(Outer(), torch.ones(2, 3, 2)), dynamic={"x": ["batch", "length"]})
    graph = kernel_graph(lowering_of(low).table, "forward")
    inner = [node for node in graph if node.scope.path == "inner"]
    assert [node.id for node in inner] == list(range(len(inner))) and len(inner) > 3
    assert {graph.nodes[at].scope.path for node in inner for at in node.inputs} == {"inner"}
