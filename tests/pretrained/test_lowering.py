import pytest
import torch
import transformers

import jitviz as jv
from benchmarks import models, shipping
from tests.lowering.models import assert_handles_add_up, error_of, handles_of, kernel_of


def test_resnet_50():
    model, image = models.load("ResNet-50"), models.sample("ResNet-50", seed=1)
    low = jv.lower(jv.trace(model, models.sample("ResNet-50")))
    assert error_of(low(image), model(image)) < 1e-4
    assert_handles_add_up(low)
    norms = handles_of(low, op="batch_norm")
    assert len(norms) == 53
    assert {kernel_of(low, norm).op_type for norm in norms} == {"Conv", "FusedConv"}


def test_a_layer_of_resnet_50_stays_in_fp32_under_int8():
    model, image = models.load("ResNet-50"), models.sample("ResNet-50")
    scope = "resnet.encoder.stages.1.layers.1.layer.1"
    low = jv.lower(jv.trace(model, image), precision="int8", calibration=[image], keep_fp32=[scope])
    kernels = low.kernels()
    assert (kernels.op_type == "QLinearConv").sum() == 52
    convolution, norm, relu = handles_of(low, scope=scope)
    kernel = kernel_of(low, norm)
    assert (kernel.handles, kernel.precision) == ((convolution, norm, relu), "fp32")
    own = low.compare(image).set_index("handle").own_error
    assert own[relu] < 1e-4 and own[handles_of(low, op="convolution")].median() > 1e-3


@pytest.mark.parametrize("name", ["DistilBERT", "GPT-2"])
def test_text_models_with_a_padded_batch(name):
    def batch(seed, length):
        mask = torch.ones(2, 16, dtype=torch.long)
        mask[1, length:] = 0
        return {"input_ids": models.sample(name, seed)[:, :32].view(2, 16), "attention_mask": mask}

    model = models.load(name)
    low = jv.lower(jv.trace(model, kwargs=batch(0, 9)))
    result, expected = low(**batch(1, 4)), model(**batch(1, 4))
    assert type(result) is type(expected)
    assert error_of(result, expected) < 1e-4
    assert_handles_add_up(low)


def test_minilm_in_int8_is_a_quarter_of_the_size(tmp_path):
    model = shipping.Encoder().eval()
    sample, other = shipping.batches(shipping.sentences()[:8], 4)
    low = jv.lower(jv.trace(model, sample), precision="int8-dynamic", dynamic=shipping.AXES)
    file = shipping.our_file(low, tmp_path / "model.onnx")
    assert file.megabytes < 1.03 * sum(weight.numel() for weight in model.parameters()) / 1e6
    assert (
        shipping.cosine_distance(torch.tensor(file.embed([other])), model(*other).detach()) < 0.03
    )


def test_the_flan_t5_encoder_is_wrong_in_fp16_until_it_is_fitted():
    name = "google/flan-t5-small"
    encoder = transformers.T5EncoderModel.from_pretrained(name).eval()
    text = "translate English to German: The house is wonderful and the garden is large."
    batch = dict(transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt"))
    low = jv.lower(jv.trace(encoder, kwargs=batch), precision="fp16")
    assert error_of(low(**batch), encoder(**batch)) > 0.5

    frame = low.compare(**batch)
    first = frame[frame.own_error > 0.1].iloc[0]
    assert (
        first.op.startswith("aten.pow") and first.scope.endswith("layer_norm") and first.nonfinite
    )

    fitted = low.fit_precision([jv.Args(**batch)], 1e-2, progress=False)
    assert error_of(fitted(**batch), encoder(**batch)) <= 1e-2
    handles = fitted.debug_info.to_frame()
    products = handles[handles.op.isin(["aten.mm.default", "aten.bmm.default"])]
    kept = products[products.handle.isin(fitted.keep_fp32)]
    assert len(kept) <= len(products) / 10
    assert "encoder.block.6.layer.1.DenseReluDense.wo" in set(kept.scope)
