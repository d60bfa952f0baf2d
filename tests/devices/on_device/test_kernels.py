"""The ops that only GPUs have: lowered, moved to the CPU, counted and searched for NaN."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import jitviz as jv
from jitviz.dialects import op_info
from tests.devices.on_device.cases import CASES, WITHOUT_BACKWARD

CLOSE = {"rtol": 1e-3, "atol": 1e-4, "check_device": False}


def moved_to_cpu(trace, folder):
    trace.save(folder / "t.jvt")
    return jv.load(folder / "t.jvt", device="cpu")


@pytest.mark.standin
def test_every_kernel_lowers_from_the_device_and_from_its_file(tmp_path):
    cases = {name: make() for name, make in CASES.items()}

    def run_all(inputs):
        return {name: fused(inputs[name]) for name, (fused, _, _) in cases.items()}

    sample, inputs = ({name: torch.randn(case[2]) for name, case in cases.items()} for _ in "ab")
    on_cpu = {name: x.cpu() for name, x in inputs.items()}
    with torch.no_grad():
        trace = jv.trace(run_all, (sample,))
        expected = {name: plain(on_cpu[name]) for name, (_, plain, _) in cases.items()}
        assert_close(jv.lower(trace)(inputs), expected, **CLOSE)
        loaded = moved_to_cpu(trace, tmp_path)
    assert_close(loaded(on_cpu), expected, **CLOSE)
    assert_close(jv.lower(loaded)(on_cpu), expected, **CLOSE)


@pytest.mark.standin
@pytest.mark.parametrize("name", sorted(CASES.keys() - WITHOUT_BACKWARD))
def test_a_backward_pass_runs_on_the_cpu(name, tmp_path):
    fused, plain, shape = CASES[name]()

    def gradient(function, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x).sin().sum(), x)[0] * 2

    trace = jv.trace(lambda x: gradient(fused, x), torch.randn(shape), stats=True)
    assert trace.first_nonfinite() is None
    loaded, x = moved_to_cpu(trace, tmp_path), torch.randn(shape, device="cpu")
    assert_close(loaded(x), gradient(plain, x), **CLOSE)
    assert_close(loaded.value(loaded.graph.outputs[0].node), trace.result, **CLOSE)
    assert trace.first_divergence(loaded, rtol=1e-3) is None


@pytest.mark.standin
@pytest.mark.parametrize(
    ("name", "category", "flops"),
    [
        *[(name, "attention", 4 * 2 * 5 * 5 * 8) for name in ("efficient", "cudnn attention")],
        ("mps attention", "attention", 4 * 2 * 5 * 5 * 8),
        ("flash", "attention", 4 * 2 * 3 * 5 * 8),
        ("cudnn rnn", "product", 2 * 6 * (4 * 6 + 6 * 6)),
        ("mps lstm", "product", 2 * 6 * 4 * (4 * 6 + 3 * 6 * 6)),
        ("gru cell", "product", 4 * 3 * 30),
        ("cudnn batch norm", "norm", 4 * 96),
    ],
)
def test_categories_and_flops(name, category, flops):
    fused, _, shape = CASES[name]()
    frame = jv.trace(fused, torch.randn(shape)).to_frame()
    (row,) = frame[frame.op.str.contains("attention|rnn|lstm|gru|norm")].itertuples()
    assert (op_info(row.op).category, row.flops) == (category, flops)


@pytest.mark.standin
@pytest.mark.parametrize("name", ["efficient", "flash", "cudnn attention", "mps attention"])
def test_attention_weights_give_the_kernels_result(name):
    fused, _, shape = CASES[name]()
    trace = jv.trace(fused, torch.randn(shape), stats=True)
    (node,) = [node for node in trace.graph if "attention" in node.op]
    values = trace.value(node.args[2].node)
    assert_close(trace.attention(node.id) @ values, trace.value(node.id)[0], **CLOSE)
    assert trace.to_frame()[["nan", "inf"]].values.sum() == 0


@pytest.mark.parametrize("stats", [True, False])
@pytest.mark.parametrize("spoils", ["before", "after"])
def test_the_padding_of_attentions_sums_is_not_blamed(spoils, stats):
    layer, x = nn.Linear(8, 8), torch.randn(1, 2, 5, 8)

    def step(x):
        query = layer(x).sqrt() if spoils == "before" else layer(x)
        mixed = functional.scaled_dot_product_attention(query, query, query)
        (mixed.sqrt() if spoils == "after" else mixed).mean().backward()

    assert jv.trace(step, x, stats=stats).first_nonfinite().op == "aten.sqrt.default"


class Stock(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(nn.Conv1d(16, 16, 3, padding=1), nn.BatchNorm1d(16))
        self.lstm, self.gru = nn.LSTM(16, 16, 2, dropout=0.5), nn.GRU(16, 16)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32)

    def forward(self, x):
        x = self.image(x.permute(1, 2, 0)).permute(2, 0, 1)
        return self.encoder(self.gru(self.lstm(x)[0])[0])


def test_stock_layers_lower_with_whichever_kernels_the_device_picks(tmp_path):
    net, x = Stock().eval(), torch.randn(2, 2, 16)
    with torch.no_grad():
        trace = jv.trace(net, torch.randn_like(x))
        with torch.device("cpu"):
            expected = copy.deepcopy(net).cpu()(x.cpu())
    result = jv.lower(trace)(x)
    assert result.device == x.device
    assert_close(result, expected, **CLOSE | {"atol": 1e-2})  # a GPU may multiply in TF32
    assert_close(moved_to_cpu(trace, tmp_path)(x.cpu()), expected, **CLOSE)


def test_a_change_that_keeps_a_weights_sum_is_noticed():
    weight = torch.randn(70, 70)
    trace = jv.trace(lambda x: x @ weight, torch.ones(70))
    weight.data[1, 1:3] = weight[1, 1:3].flip(0)
    with pytest.raises(jv.ReplayError, match="has changed"):
        trace.value(2)


@pytest.mark.standin
def test_the_peak_is_the_allocators(module):
    net, x = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 8)), torch.ones(512, 64)

    def step():
        net(x).square().sum().backward()
        net.zero_grad()

    module.reset_peak_memory_stats()
    before = module.memory_allocated()
    step()
    peak = module.max_memory_allocated() - before
    assert math.isclose(jv.trace(step).memory(x.device).peak, peak, rel_tol=0.01)
