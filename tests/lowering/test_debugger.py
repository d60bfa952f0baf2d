import pytest
import torch

import jitviz as jv
from tests.lowering.models import ConvNet, RmsNorm, error_of, handles_of, line_of, randn


@pytest.fixture
def debugger(conv_low, images):
    return conv_low.debug(images[1])


def test_stepping_visits_each_kernel(conv_net, conv_low, debugger, images):
    visited = []
    while debugger.current is not None:
        visited.append(debugger.current)
        debugger.step()
    assert visited == conv_low.kernels().handles.tolist()
    assert debugger.step() is None and debugger.resume() is None and debugger.reason == "end"
    torch.testing.assert_close(debugger.value(visited[-1][-1]), conv_net(images[1]))
    assert debugger.restart() == visited[0]


def test_breakpoints_stop_before_their_kernel(conv_low, debugger):
    kernels = conv_low.kernels().handles.tolist()
    debugger.break_at(kernels[0][-1])
    debugger.break_at("stems.2.*")
    debugger.break_at(f"models.py:{line_of(ConvNet, 'self.head(')}")
    debugger.clear(f"models.py:{line_of(ConvNet, 'self.head(')}")
    debugger.break_at("head")
    assert [debugger.resume() for _ in range(4)] == [kernels[0], kernels[2], kernels[-1], None]
    debugger.restart()
    assert debugger.resume() == kernels[0] and debugger.reason == "breakpoint"


def test_a_line_breakpoint(overflowing_fp16):
    debugger = overflowing_fp16.debug(randn(3, 8))
    debugger.break_at(f"lowering/models.py:{line_of(RmsNorm, 'rsqrt')}")
    assert debugger.resume() == tuple(handles_of(overflowing_fp16, op="mean"))
    assert debugger.resume() is None


@pytest.mark.parametrize(
    ("target", "message"),
    [("nowhere", "no scope"), ("models.py:1", "no line"), (1, "folded"), (999, "no handle")],
)
def test_a_breakpoint_that_could_never_stop(debugger, target, message):
    with pytest.raises(jv.JitvizError, match=message):
        debugger.break_at(target)


def test_step_over(conv_low, debugger, overflowing_fp16):
    assert debugger.step_over("stems") == tuple(handles_of(conv_low, op="mean"))
    other = overflowing_fp16.debug(randn(3, 8))
    other.break_at("norm")
    other.resume()
    assert other.step_over() == tuple(handles_of(overflowing_fp16, scope="out"))


def test_values_beside_the_sources(conv_net, conv_low, debugger, images):
    conv, norm, relu = conv_low.kernels().handles[0]
    with pytest.raises(jv.JitvizError, match="not run yet"):
        debugger.value(relu)
    stem = conv_net.stems[0]
    torch.testing.assert_close(debugger.source_value(relu), stem(images[1]))
    debugger.step()
    torch.testing.assert_close(debugger.value(relu), stem(images[1]))
    # These never exist in the fused kernel.
    torch.testing.assert_close(debugger.value(conv), stem.conv(images[1]))
    torch.testing.assert_close(debugger.value(norm)[0], stem.norm(stem.conv(images[1])))
    torch.testing.assert_close(debugger.value(1), stem.conv.weight)
    frame = debugger.to_frame().set_index("handle")
    assert frame.error[relu] == pytest.approx(error_of(frame.value[relu], frame.source_value[relu]))


def test_an_int8_value_is_shown_as_floats(conv_net, conv_int8, images):
    debugger = conv_int8.debug(images[1])
    debugger.resume()
    (relu,) = handles_of(conv_int8, scope="stems.0", op="relu")
    assert 1e-4 < error_of(debugger.value(relu), conv_net.stems[0](images[1])) < 0.1


def test_value_breakpoints_stop_at_the_first_offender(overflowing_fp16):
    debugger = overflowing_fp16.debug(randn(3, 8))
    square = handles_of(overflowing_fp16, scope="norm")[0]
    debugger.break_on_nonfinite()
    debugger.resume()
    assert (debugger.reason, debugger.previous) == ("nonfinite", (square,))
    assert debugger.value(square).isinf().any() and debugger.source_value(square).isfinite().all()
    assert debugger.resume() is None
    debugger.clear()
    debugger.break_on_error(1e-6)
    debugger.restart()
    debugger.resume()
    grow = tuple(handles_of(overflowing_fp16, scope="grow"))
    assert (debugger.reason, debugger.previous) == ("inaccurate", grow)


def test_it_stays_before_a_kernel_that_fails(tagger_low, ids):
    debugger = tagger_low.embed.debug(ids + 50)
    with pytest.raises(jv.BackendError, match="<--- HERE") as raised:
        debugger.resume()
    assert (debugger.reason, debugger.current) == ("error", raised.value.handles)


def test_a_value_that_was_written_through_a_view():
    def fn(x):
        y = x * 2
        y[:, :2] = y[:, 2:] + 1
        y[0].mul_(3)
        return y.sum(0)

    x = torch.arange(8.0).view(2, 4)
    low = jv.lower(jv.trace(fn, x * 0))
    debugger, frame = low.debug(x), low.debug_info.to_frame().set_index("op")
    debugger.resume()
    assert debugger.value(frame.handle["aten.copy_.default"]).tolist() == [[5, 7], [13, 15]]
    assert debugger.value(frame.handle["aten.mul_.Tensor"]).tolist() == [15, 21, 12, 18]
    assert debugger.value(frame.handle["aten.mul.Tensor"]).tolist() == (x * 2).tolist()


def test_a_new_error_limit_counts_after_a_stop():
    def grow(x):
        for _ in range(6):
            x = x * 1.0004  # which fp16 rounds away, so the error grows
        return x

    x = torch.ones(4)
    debugger = jv.lower(jv.trace(grow, x), "interpreter", precision="fp16").debug(x)
    for limit, steps in [(1e-4, 1), (1e-3, 3), (1.9e-3, 5)]:
        debugger.break_on_error(limit)
        debugger.resume()
        assert (debugger.reason, len(debugger.to_frame())) == ("inaccurate", steps)


class Loops(torch.nn.Module):
    def __init__(self):
        super().__init__()
        kinds = (torch.nn.Linear(4, 4), torch.nn.Softmax(-1), torch.nn.LayerNorm(4))
        self.layers = torch.nn.ModuleList(kinds)
        self.cell = torch.nn.Linear(4, 4)

    def helper(self, x):
        return self.layers[1](self.cell(x).cos())

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        for _ in range(4):
            x = self.cell(x)  # shared
        for _ in range(2):
            x = (x * x * x).sin()
        for _ in range(5):
            x = torch.nn.functional.normalize(x)
        for f in (torch.relu, torch.nn.functional.normalize, torch.tanh, torch.atan, torch.atan):
            x = f(x)
        x = self.layers[1](self.layers[1](x).exp())
        return self.helper(x)


@pytest.mark.parametrize("backend", ["interpreter", "onnxruntime"])
def test_a_breakpoint_stops_in_each_round_of_a_loop_and_once_elsewhere(backend):
    x = randn(2, 4)
    debugger = jv.lower(jv.trace(Loops(), x), backend).debug(x)
    rounds = {"layer(x)": 3, "shared": 4, "sin": 2, "normalize(": 5, "exp": 1, "self.helper(": 1}
    rounds["x = f(x)"] = 5
    targets = {f"test_debugger.py:{line_of(Loops, text)}": n for text, n in rounds.items()}
    for target, expected in (targets | {"cell": 5}).items():
        debugger.clear()
        debugger.break_at(target)
        debugger.restart()
        assert len(list(iter(debugger.resume, None))) == expected, target
