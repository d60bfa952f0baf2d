"""A trace that was saved and loaded is held to eager code, and to the trace that it came from."""

import dataclasses
import enum
import subprocess
import sys
import textwrap

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import jitviz as jv
from jitviz.dialects import op_info
from jitviz.ir import Form
from jitviz.traces.trace import data_of
from tests.capture.test_programs import build, inputs_of
from tests.cases.programs import PROGRAMS
from tests.compare import assert_same


@pytest.fixture
def reload(tmp_path):
    def through_a_file(trace, **options):
        trace.save(tmp_path / "t.jvt", **options)
        return jv.load(tmp_path / "t.jvt")

    return through_a_file


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_loaded_program_shows_and_replays_the_same(name, reload):
    program = build(name)
    trace = jv.trace(program.fn, *inputs_of(program, 1), stats=True)
    loaded = reload(reload(trace))

    pd.testing.assert_frame_equal(loaded.to_frame(), trace.to_frame())
    assert str(loaded.graph) == str(trace.graph)
    assert [node.site.text for node in loaded.graph] == [node.site.text for node in trace.graph]
    assert_same(loaded.result, None if name == "cache_object" else trace.result)
    if not program.replays:
        return
    for node in trace.graph:
        regular = all(value.type.form is not Form.IRREGULAR for value in node.outputs)
        makers = [trace.graph.nodes[value.buffer.node].op for value in node.outputs]
        # These leave memory uninitialised.
        regular &= not any(map(op_info(node.op).is_opaque, node.outputs))
        if regular and not any("empty" in op or "rnn" in op for op in makers):
            assert_same(loaded.value(node.id), trace.value(node.id))
    for number in (1, 2):
        plain_inputs, inputs = inputs_of(program, number), inputs_of(program, number)
        expected = program.fn(*plain_inputs[0], **plain_inputs[1])
        try:
            actual = loaded(*inputs[0], **inputs[1])
        except jv.ReplayError:
            assert program.may_refuse and number != 1
        else:
            assert_same((actual, inputs), (expected, plain_inputs))


def test_gradients_stages_and_stale_statistics_survive(reload):
    def fn(x):
        y = x * 2
        head = y[:2]
        y.add_(1)
        return net(y).sum() + head.sum()

    net = nn.Linear(3, 2)
    trace = jv.trace(fn, torch.randn(3), backward=True, stats=True)
    loaded = reload(trace)

    assert_same(loaded.gradients, trace.gradients)
    for name in ("stage", "num_stages", "eval_count", "var_flags", "output_edges"):
        assert getattr(loaded.state, name) == getattr(trace.state, name)
    assert data_of(trace).read_stats
    assert repr(data_of(loaded).read_stats) == repr(data_of(trace).read_stats)
    assert [node.forward for node in loaded.graph] == [node.forward for node in trace.graph]


def test_a_failed_trace_keeps_its_error(reload):
    with pytest.raises(ValueError, match="broadcast") as raised:
        jv.trace(lambda x: x + x[:2], np.ones(3))
    loaded = reload(jv.last_trace())
    assert (type(loaded.error).__name__, str(loaded.error)) == ("ValueError", str(raised.value))
    assert loaded.graph.nodes[-1].error == jv.last_trace().graph.nodes[-1].error
    with pytest.raises(jv.ReplayError, match="raised ValueError"):
        loaded(np.ones(3))


def test_first_nonfinite_works_after_loading(reload):
    trace = jv.trace(lambda x: (x - 2).log().sum() * 2, torch.arange(4.0), stats=True)
    assert reload(trace).first_nonfinite().op == "aten.log.default"


def test_random_values_are_those_of_the_traced_run(reload):
    def fn(x, rng):
        noise = np.random.randn(300, 300)[0, :4] + np.random.rand(4) + rng.normal(size=4)
        return torch.dropout(x, 0.5, True) + torch.from_numpy(noise).to(x)

    trace = jv.trace(fn, (torch.ones(4), np.random.default_rng(0)))
    assert_same(reload(trace).value(len(trace.graph) - 1), trace.result)


def test_a_random_state_that_pytorch_rejects_is_damage(reload):
    trace = jv.trace(torch.rand_like, torch.ones(10_000))
    data_of(trace).value_store.kept.clear()
    data_of(trace).value_store.random_states[1] = ("torch", "cpu", torch.ones(2))
    with pytest.raises(jv.FormatError, match="damaged"):
        reload(trace).value(1)


def test_without_weights_no_data_is_stored(reload, tmp_path):
    secret = np.full(64, 1234.5678)
    net = nn.Linear(64, 64)
    trace = jv.trace(lambda x: net(torch.from_numpy(x * secret).float()), secret.copy())
    loaded = reload(reload(trace, weights=False))

    assert secret[:1].tobytes() not in (tmp_path / "t.jvt").read_bytes()
    assert not loaded.graph.arrays
    assert loaded.result is None
    pd.testing.assert_frame_equal(loaded.to_frame(), trace.to_frame())
    with pytest.raises(jv.ReplayError, match="not saved"):
        loaded(secret)
    with pytest.raises(jv.ReplayError, match="weights=True"):
        loaded.value(0)


def test_weights_are_saved_as_they_are_now(reload):
    net, x = nn.Linear(3, 3), torch.randn(3)
    trace = jv.trace(net, x)
    with torch.no_grad():
        net.weight.add_(1)
    net.bias = nn.Parameter(torch.ones(3))
    loaded = reload(trace)
    assert_same(loaded(x), net(x).detach())
    with pytest.raises(jv.ReplayError, match="weight has changed"):
        loaded.value(len(loaded.graph) - 1)


class Recurrent:
    def __init__(self):
        self.state = {"h": np.zeros(3), "pair": (np.ones(3), np.arange(3.0))}
        self.total = np.zeros(3)

    def __call__(self, x):
        first, second = self.state["pair"]
        self.state = {"h": np.tanh(self.state["h"] + x), "pair": (second, first + x)}
        self.total += first
        return self.state["h"] * self.total


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mean = nn.BatchNorm1d(3), torch.zeros(3)

    def forward(self, x):
        self.mean = 0.9 * self.mean + x.mean(0)
        return (self.norm(x) + self.mean + self.norm.running_var).detach()


@pytest.mark.parametrize(
    ("make", "draw"),
    [(Recurrent, lambda: np.random.randn(3)), (Averaging, lambda: torch.randn(4, 3))],
)
def test_state_carries_on_from_call_to_call_and_file_to_file(make, draw, reload):
    eager = make()
    loaded = jv.trace(eager, draw())
    for _ in range(2):
        loaded = reload(loaded)
        for _ in range(3):
            x = draw()
            assert_same(loaded(x), eager(x))


def test_python_state_that_the_call_changes_is_refused(reload):
    class Counter:
        count = 1

        def __init__(self):
            self.count = 1

        def __call__(self, x):
            self.count += 1
            return x * self.count

    with pytest.raises(jv.ReplayError, match="changes count"):
        reload(jv.trace(Counter(), np.ones(2)))(np.ones(2))


def test_an_argument_that_was_also_a_global_must_stay_the_same(reload):
    weight = torch.randn(3)
    loaded = reload(jv.trace(lambda x: x * weight, weight))
    assert_same(loaded(weight.clone()), weight * weight)
    with pytest.raises(jv.ReplayError, match="reached by name"):
        loaded(torch.randn(3))


def test_a_block_replays_on_its_saved_inputs(reload):
    x = np.arange(3.0)
    with jv.tracing() as trace:
        x = trace.input(x)
        x += 1
        y = x * 2
    loaded = reload(trace)
    assert_same([loaded()["y"], loaded()["y"], loaded.result["y"]], [y] * 3)


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2


@dataclasses.dataclass
class Settings:
    mode: Mode
    sizes: tuple


def test_leaves_that_have_a_name_or_only_plain_parts_survive(reload):
    def fn(x, activation, mode, table):
        return activation(x), Settings(mode, (1, 2)), x.shape, x.dtype, Settings

    table = pd.DataFrame({"a": [1]})
    args = (torch.randn(2), torch.relu, Mode.FAST, table)
    loaded = reload(jv.trace(fn, args))
    assert_same(loaded(*args)[:-1], fn(*args)[:-1])
    assert loaded(*args)[-1] is Settings
    for at, other in ((1, torch.tanh), (2, Mode.EXACT), (3, table + 1)):
        with pytest.raises(jv.ReplayError, match="when traced"):
            loaded(*args[:at], other, *args[at + 1 :])


def test_leaves_that_cannot_be_stored_stop_only_a_replay(reload):
    x = np.ones(2)
    unused = reload(jv.trace(lambda x, log=print: x + 1, x))
    assert_same(unused(x), x + 1)
    taken = reload(jv.trace(lambda x, f: f(x), (x, lambda x: x * 2)))
    with pytest.raises(jv.ReplayError, match="argument f was <unsaved"):
        taken(x, lambda x: x * 3)
    given = reload(jv.trace(lambda x: (x + 1, np), x))
    assert_same(given.value(1), x + 1)
    with pytest.raises(jv.ReplayError, match="which a file cannot hold"):
        given(x)


@torch.library.custom_op("storage_test::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def test_a_custom_op_is_shown_but_never_run(reload):
    trace = jv.trace(lambda x: double(x + 1) + 1, torch.ones(2))
    loaded = reload(trace)
    assert list(loaded.to_frame().op) == list(trace.to_frame().op)
    assert_same(loaded.value(1), torch.full((2,), 2.0))
    for attempt in (lambda: loaded(torch.ones(2)), lambda: loaded.value(3)):
        with pytest.raises(jv.ReplayError, match=r"double\.default is not an array op"):
            attempt()


@pytest.mark.parametrize("op", ["os.system", "numpy.load", "aten.from_file.default", "rpc.call"])
def test_a_file_runs_nothing_but_array_ops(op, reload):
    trace = jv.trace(np.sin, np.ones(2))
    trace.graph.nodes[-1].op = op
    with pytest.raises(jv.ReplayError, match="not an array op"):
        reload(trace)(np.ones(2))


@pytest.mark.front_end
def test_a_pytorch_trace_is_viewed_and_saved_again_without_pytorch(tmp_path):
    def fn(x):
        return net(x).to(torch.float64) + torch.ones(2, device="cpu"), x.dtype

    net, x = nn.Sequential(nn.Linear(3, 2), nn.Dropout(0.0)), torch.randn(3)
    trace = jv.trace(fn, x, stats=True, backward=True)
    trace.save(tmp_path / "t.jvt")
    script = """
        import sys
        import jitviz as jv

        if sys.argv[1] == "blocked":
            sys.modules["torch"] = None
        t = jv.load("t.jvt")
        print(len(t.to_frame()), t.first_nonfinite())
        jv.show(t), str(t.graph), t.to_dot(), t.to_html("t.html"), t.save("again.jvt")
        assert sys.modules.get("torch") is None
        try:
            print(t.value(0).shape)
        except jv.JitvizError as error:
            print(error)
    """
    for mode, answer in (("blocked", "'torch' extra"), ("free", "torch.Size([3])")):
        command = [sys.executable, "-c", textwrap.dedent(script), mode]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.stdout.startswith(f"{len(trace.graph)} None\n"), done.stderr
        assert answer in done.stdout
        assert_same(jv.load(tmp_path / "again.jvt")(x), trace(x))


def test_a_running_trace_is_not_saved(tmp_path):
    with jv.tracing() as trace, pytest.raises(jv.JitvizError, match="still recording"):
        trace.save(tmp_path / "t.jvt")


def test_lowering_a_loaded_trace_refuses_other_data_for_an_array_also_reached_by_name(tmp_path):
    x = np.arange(3.0)
    jv.trace(lambda given: given + x, x).save(tmp_path / "t.jvt", weights=True)
    lowered = jv.lower(jv.load(tmp_path / "t.jvt"), "interpreter")
    np.testing.assert_array_equal(lowered(x.copy()), x + x)
    with pytest.raises(jv.ReplayError, match="also an array that the code reached by name"):
        lowered(x + 1)
