"""Quantised layers show their weights, and replay from a file."""

import pytest
import torch
import torch.ao.nn.quantized as quantised
from torch import nn
from torch.ao import quantization

import jitviz as jv
from tests.compare import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


def dynamic(layer, dtype=torch.qint8):
    return quantization.quantize_dynamic(nn.Sequential(layer).eval(), dtype=dtype)


def static(layer, shape, qconfig=quantization.default_per_channel_qconfig):
    model = nn.Sequential(quantization.QuantStub(), layer, quantization.DeQuantStub()).eval()
    model.qconfig = qconfig
    prepared = quantization.prepare(model)
    prepared(torch.randn(shape))
    return quantization.convert(prepared)


def embedding():
    layer = nn.Embedding(5, 4)
    layer.qconfig = quantization.float_qparams_weight_only_qconfig
    return nn.Sequential(quantised.Embedding.from_float(layer))


PER_TENSOR = quantization.default_qconfig
MODELS = [
    (lambda: dynamic(nn.Linear(3, 4)), (2, 3), {"0.weight", "0.bias"}),
    (lambda: dynamic(nn.Linear(3, 4, bias=False), torch.float16), (2, 3), {"0.weight"}),
    (lambda: dynamic(nn.LSTM(3, 4, 2)), (2, 1, 3), {"0.weight_ih", "0.weight_hh_1", "0.bias_hh"}),
    (lambda: dynamic(nn.GRU(3, 4), torch.float16), (2, 1, 3), {"0.weight_ih", "0.weight_hh"}),
    (lambda: dynamic(nn.LSTMCell(3, 4)), (2, 3), {"0.weight", "0.weight_1"}),
    (lambda: static(nn.Linear(3, 4), (9, 3)), (2, 3), {"1.weight", "1.bias"}),
    (lambda: static(nn.Conv1d(2, 4, 3, 2, 1), (2, 2, 8)), (1, 2, 8), {"1.weight"}),
    (lambda: static(nn.Conv2d(2, 4, 3, groups=2), (2, 2, 5, 5)), (1, 2, 5, 5), {"1.weight"}),
    (lambda: static(nn.Conv3d(1, 2, 2), (2, 1, 3, 3, 3)), (1, 1, 3, 3, 3), {"1.weight"}),
    (
        lambda: static(nn.ConvTranspose2d(2, 3, 3, 2, 1, 1), (2, 2, 4, 4), PER_TENSOR),
        (1, 2, 4, 4),
        {"1.weight"},
    ),
    (embedding, None, {"0.weight"}),
]


@pytest.mark.parametrize(("make", "shape", "names"), MODELS)
def test_weights_are_shown_and_saved(make, shape, names, tmp_path):
    torch.manual_seed(0)
    model = make()
    x, other = (torch.randn(shape) if shape else torch.randint(5, (3,)) for _ in range(2))
    trace = jv.trace(model, x, stats=True)
    trace.graph.verify()
    assert names <= {node.label for node in trace.graph.parameters}
    trace.save(tmp_path / "net.jvt")
    with torch.no_grad():
        for replay in (trace, trace, jv.load(tmp_path / "net.jvt")):
            assert_same(replay(other), model(other))


def test_the_weight_is_the_layers_own_and_a_new_one_is_noticed():
    model, x = dynamic(nn.Linear(3, 4)), torch.ones(2, 3)
    trace = jv.trace(model, x)
    weight = next(node for node in trace.graph.parameters if node.label == "0.weight")
    assert torch.equal(trace.value(weight.id), model[0].weight())
    assert_same(trace.value(len(trace.graph) - 1), model(x))
    model[0].set_weight_bias(model[0].weight(), torch.zeros(4))
    with pytest.raises(jv.ReplayError, match="_packed_params"):
        trace(x)


def test_the_parts_of_a_tensor_subclass_are_named():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = nn.Sequential(nn.Linear(32, 32)).eval()
    quantize_(model, Int8WeightOnlyConfig())
    labels = {node.label for node in jv.trace(model, torch.ones(2, 32)).graph.parameters}
    assert labels == {"0.weight.qdata", "0.weight.scale", "0.bias"}
