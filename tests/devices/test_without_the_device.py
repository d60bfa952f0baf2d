"""Files from an accelerator, on a machine that lacks it."""

import io
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch
from msgspec import msgpack
from torch import nn
from torch.testing import assert_close

import jitviz as jv
from jitviz import container
from jitviz.traces.file_format import FORMAT
from tests.devices import sample

GPU = "cuda:99"


def renamed(item, device):
    if isinstance(item, dict):
        return {renamed(key, device): renamed(part, device) for key, part in item.items()}
    if isinstance(item, list):
        return [renamed(part, device) for part in item]
    return item.replace("standin:0", device) if isinstance(item, str) else item


@pytest.fixture(params=["standin:0", GPU, "mps:9"])
def loaded(request, tmp_path):
    """PyTorch here does not even know the first of these names."""
    parts = dict(container.read(sample.PATH, FORMAT).parts)
    for name in ("tables", "content", "lifetimes"):
        parts[name] = msgpack.encode(renamed(msgpack.decode(parts[name]), request.param))
    container.write(tmp_path / "t.jvt", FORMAT, parts)
    with pytest.warns(jv.JitvizWarning, match=f"recorded on {request.param}, which this") as told:
        trace = jv.load(tmp_path / "t.jvt")
    assert (trace.notices, told[0].filename) == ([str(told[0].message)], __file__)
    assert trace.memory().devices == [request.param]
    return trace


def test_a_trace_gives_its_values_times_and_first_nan(loaded):
    (mixed, rooted), x = loaded.graph.outputs, sample.sample_input()
    expected = sample.attend(x)[0]
    assert_close(loaded.result[0], expected)
    assert_close(loaded.value(mixed.node)[0], expected)
    assert_close(loaded.value(rooted.node), loaded.result[1], equal_nan=True)
    assert_close(loaded.attention(mixed.node) @ (x + torch.arange(8)), expected)
    assert_close(loaded(2 * x)[0], sample.attend(2 * x)[0])
    assert loaded.first_nonfinite().op == "aten.sqrt.default"
    assert loaded.to_frame().iloc[-1][["time_us", "clock"]].tolist() == [80, "device"]


def test_it_opens_without_pytorch():
    code = (
        "import sys; sys.modules['torch'] = None; import jitviz as jv; "
        f"print(jv.load({str(sample.PATH)!r}).graph.inputs[0].outputs[0].type)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout == "float32[1, 2, 5, 8]@standin:0\n"


def test_a_device_that_is_not_here_means_the_cpu_and_one_that_is_none_is_refused(tmp_path):
    jv.trace(torch.exp, torch.zeros(2)).save(path := tmp_path / "t.jvt")
    with pytest.warns(jv.JitvizWarning, match=f"has no device {GPU}"):
        assert jv.load(path, device=GPU)(torch.zeros(2)).tolist() == [1, 1]
    with pytest.raises(ValueError, match=r"takes a PyTorch device, .* not 'gpu'"):
        jv.load(path, device="gpu")
    jv.trace(np.exp, np.zeros(2)).save(path)
    assert jv.load(path, device="cpu").notices == []
    with pytest.raises(ValueError, match="arrays have no device"):
        jv.load(path, device="cuda")


class Shifted(nn.Linear):
    def forward(self, x):
        return super().forward(x.to("cpu", torch.float32)) + torch.arange(2, device=x.device)


@pytest.mark.slow
def test_an_exported_program_gives_values_and_lowers(tmp_path, monkeypatch):
    net, x, saved = Shifted(2, 2), torch.randn(3, 2), io.BytesIO()
    with monkeypatch.context() as patch:  # as the pickles of its example input name their device
        patch.setattr(torch.serialization, "location_tag", lambda storage: GPU)
        torch.export.save(torch.export.export(net, (x,)), saved, extra_files={"a.json": "{"})
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(tmp_path / "net.pt2", "w") as new:
        for name in old.namelist():
            on_cpu, on_gpu = b'{"type": "cpu", "index": null}', b'{"type": "cuda", "index": 99}'
            new.writestr(name, old.read(name).replace(on_cpu, on_gpu))
    with pytest.warns(jv.JitvizWarning, match=f"recorded on {GPU}"):
        trace = jv.load(tmp_path / "net.pt2", trust=True)
    assert_close(trace.value(trace.graph.outputs[0].node), net(x))
    assert_close(jv.lower(trace)(2 * x), net(2 * x))


@pytest.mark.parametrize("method", ["replay", "capture_begin"])
def test_a_cuda_graph_is_not_taken_for_nothing(monkeypatch, method):
    monkeypatch.setattr(torch.cuda.CUDAGraph, method, lambda graph: None)
    trace = jv.trace(lambda x: getattr(torch.cuda.CUDAGraph, method)(None) or x + 1, torch.ones(2))
    assert "CUDA graph" in trace.notices[0]
    with pytest.raises(jv.ReplayError, match="CUDA graph"):
        trace(torch.ones(2))
