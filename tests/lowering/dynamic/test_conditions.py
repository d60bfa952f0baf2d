"""A module with dynamic axes is right, or refuses with the condition and the line."""

import random
from itertools import product

import numpy as np
import pytest
import torch
from torch import nn

import jitviz as jv
from jitviz import lite
from jitviz.lite.manifest import FORMAT
from tests.lowering import sample
from tests.lowering.dynamic.models import AXES
from tests.lowering.models import error_of, line_of, randn
from tests.lowering.test_files import fuzzed

pytestmark = pytest.mark.slow


def lowered(function, *shape, backend="interpreter"):
    return jv.lower(jv.trace(function, randn(*shape)), backend, dynamic={"x": AXES})


def taken(low, function, shapes):
    """The shapes that it takes, on each of which it is right."""
    found = []
    for shape in shapes:
        x = randn(*shape, seed=1)
        try:
            result = low(x)
        except jv.ReplayError:
            continue
        assert error_of(result, function(x)) < 1e-5
        found.append(shape)
    return found


def long_or_short(x):
    if x.shape[1] > 4:
        return x * 2
    return x + 1


def test_a_branch_is_refused_in_the_module_and_its_file_and_named_by_to_onnx(tmp_path):
    low, line = lowered(long_or_short, 1, 6, backend="onnxruntime"), line_of(long_or_short, "if x")
    assert taken(low, long_or_short, [(1, 5), (3, 90), (2, 4)]) == [(1, 5), (3, 90)]
    condition = "length is 4, and this module holds only where length > 4"
    with pytest.raises(jv.ReplayError, match=rf"(?s){condition}.*line {line}, .*if x.shape\[1\]"):
        low(randn(2, 4))
    low.save(tmp_path / "m.jvm")
    module = lite.load(tmp_path / "m.jvm")
    assert module(np.ones((2, 7), np.float32)).sum() == 28
    with pytest.raises(jv.ReplayError, match=rf"(?s){condition}.*conditions.py, line {line}") as at:
        module(np.ones((2, 4), np.float32))
    assert jv.symbolicate(at.value, tmp_path / "m.jvdebug").endswith("> 4:  <--- HERE")
    assert b"x.shape" not in (tmp_path / "m.jvm").read_bytes()
    with pytest.warns(jv.JitvizWarning, match=rf"(?s)only where length > 4.*line {line}"):
        low.to_onnx(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("function", "condition"),
    [
        (lambda x: x.view(2, 3) * 2, r"batch \* length"),
        (lambda x: x + torch.ones(3), "length == 3"),
        (lambda x: sum(x[:, step] for step in range(x.shape[1])), "length == 3"),
        (lambda x: x * np.sqrt(int(x.shape[1])), "length == 3"),
        (lambda x: torch.stack([part.sum() for part in x.unbind(1)]), "length == 3"),
    ],
)
def test_a_fixed_size_is_refused(function, condition):
    low = lowered(function, 2, 3)
    assert taken(low, function, [(2, 3)])
    with pytest.raises(jv.ReplayError, match=rf"(?s)only where .*{condition}.*lambda x"):
        low(randn(2, 5))


def test_to_onnx_warns_of_a_size_that_an_op_fixes(tmp_path):
    low = lowered(lambda x: x + torch.ones(3), 2, 3, backend="onnxruntime")
    with pytest.warns(jv.JitvizWarning, match="only where length == 3"):
        low.to_onnx(tmp_path / "m.onnx")


def alone_or_not(x):
    y = x + x.mean(0)  # an op that asks whether the batch is 1, before the program does
    return y if x.shape[0] == 1 else y - 1


def count_of_positives(x):
    return x * int((x > 0).sum())


@pytest.mark.parametrize("function", [alone_or_not, lambda x: x.sum(1, keepdim=True).squeeze()])
def test_a_size_of_one_that_takes_its_own_branch_is_kept_apart(function):
    shapes = [(1, 3), (1, 8), (2, 3), (5, 2)]
    assert taken(lowered(function, 1, 3), function, shapes) == shapes[:2]
    low = lowered(function, 4, 3)
    assert taken(low, function, shapes) == shapes[2:]
    with pytest.raises(jv.ReplayError, match="batch is 1, and this module holds only where batch"):
        low(randn(1, 3))


def test_a_size_of_one_that_runs_the_same_ops_is_taken():
    def scaled(x, is_causal=False):
        return x * 2 if x.shape[1] > 1 and is_causal else x.t().contiguous()[:4]

    shapes = list(product((1, 3), (1, 2, 7)))
    for traced in [(1, 1), (2, 5)]:
        assert taken(lowered(scaled, *traced), scaled, shapes) == shapes


@pytest.mark.parametrize("function", [count_of_positives, lambda x: x.view(1, 3).neg()])
def test_the_sample_is_taken_where_a_wider_one_would_go_another_way(function):
    x = randn(1, 3).abs()
    low = jv.lower(jv.trace(function, x), "interpreter", dynamic={"x": AXES})
    assert error_of(low(x), function(x)) == 0
    with pytest.raises(jv.ReplayError, match=r"(?s)only where batch == 1.*conditions.py"):
        low(x.repeat(2, 1))


TESTS = ["b == 1", "n == 1", "n > 1", "b * n > 1", "n > 3", "b == n", "n % 2", "b == 1 and n > 3"]
STEPS = [
    *("x", "x + 1", "x * n", "x[:, :2]", "x[:, -3:]", "x.cumsum(1)", "x.repeat(1, 2)"),
    *("x + torch.arange(n)", "x.t().reshape(b, n)", "x / len(x)", "x * max(b, 2)"),
]


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_are_right_or_refuse(seed):
    rng, lines = random.Random(seed), ["def program(x):"]
    for _ in range(3):
        step = rng.choice(STEPS)
        other = rng.choice([step, step, rng.choice(STEPS)])
        lines += ["    b, n = x.shape", f"    x = {step} if {rng.choice(TESTS)} else {other}"]
    names = {"torch": torch}
    exec("\n".join([*lines, "    return x * 2"]), names)
    traced = rng.choice([1, 1, 3]), rng.choice([1, 2, 5])
    shapes = product((1, 2, 3, 5), range(1, 7))
    assert traced in taken(lowered(names["program"], *traced), names["program"], shapes)


def test_axes_with_one_name_must_be_equal():
    t = jv.trace(lambda x, y: x.sum() + y.sum(), (randn(2, 3), randn(4)))
    low = jv.lower(t, "interpreter", dynamic={"x": AXES, "y": {0: "length + 1"}})
    assert low(torch.ones(1, 8), torch.ones(9)) == 17
    with pytest.raises(jv.ReplayError, match=r"axis 0 of y has the size 8.*8 on axis 1 of x"):
        low(torch.ones(1, 8), torch.ones(8))
    with pytest.raises(jv.ReplayError, match="batch is 0"):
        low(torch.ones(0, 8), torch.ones(9))


def test_a_written_argument_is_written_at_any_size_and_must_not_overlap():
    t = jv.trace(lambda x, y: x.add_(y).sum() + y, (randn(2, 3), randn(2, 3)))
    low, x = jv.lower(t, dynamic={"x": AXES, "y": AXES}), torch.ones(1, 5)
    assert low(x, torch.ones(1, 5)).tolist() == [[11] * 5] and x.sum() == 10
    with pytest.raises(jv.ReplayError, match="x is written, and overlaps"):
        low(x, x)


class Table(nn.Module):
    """It makes a longer table when it needs one, as rotary embeddings do."""

    def __init__(self):
        super().__init__()
        self.table, self.seen = torch.arange(4.0), []

    def forward(self, x):
        self.seen.append(x)
        self.last = x.sum()
        if x.shape[1] > len(self.table):
            self.table = torch.arange(x.shape[1]).float()
        return x + self.table[: x.shape[1]]


def test_lowering_leaves_the_model_and_the_last_trace_as_they_were():
    model = Table()
    t, before = jv.trace(model, randn(1, 3)), dict(vars(model))
    low = jv.lower(t, "interpreter", dynamic={"x": AXES})
    assert all(item is before[name] for name, item in vars(model).items())
    assert len(model.seen) == 1 and jv.last_trace() is t and "len" not in globals()
    assert not torch.compiler.is_exporting() and torch.is_grad_enabled()
    assert taken(low, Table(), [(2, 4), (3, 1), (1, 5)]) == [(2, 4), (3, 1)]


def test_code_that_acts_otherwise_on_symbols_is_refused():
    def sly(x):
        return x + 1 if x.shape[1] > 5 and not torch.compiler.is_exporting() else x * 1

    with pytest.raises(jv.LoweringError, match="does not compute what it does on symbolic sizes"):
        lowered(sly, 1, 6)
    with pytest.raises(jv.LoweringError, match=r"(?s)uses a size as a key.*\{3: 2\}"):
        lowered(lambda x: x * {3: 2}[x.shape[1]], 2, 3)


def test_a_translation_that_is_wrong_at_other_sizes_is_caught(monkeypatch):
    from jitviz.lowering.ort.from_torch.aten.rules import RULES, AtenRule

    def install(function):
        monkeypatch.setitem(RULES, "sin", [AtenRule(function, None)])
        return lowered(lambda x: x.sin(), 2, 3, backend="onnxruntime")

    with pytest.raises(jv.LoweringError, match=r"where batch is .* its translation is wrong"):
        install(lambda x: x.sin() * x.shape[1] / 3)
    low = install(lambda x: x.sin() * torch.sym_min(x.shape[1], 2) / 2)
    assert taken(low, torch.sin, [(1, 9), (3, 1)]) == [(1, 9)]


SAMPLE = sample.FOLDER / "v2-dynamic.jvm"


def test_the_sample_of_version_2_opens():
    module = lite.load(SAMPLE)
    assert module(np.float32([[1, 3], [2, 6]])).tolist() == [2, 4]
    with pytest.raises(jv.ReplayError, match=r"(?s)length <= 4.*pooling.py, line 2") as caught:
        module(np.ones((1, 5), np.float32))
    assert "x.shape[1] > 4" in jv.symbolicate(caught.value, SAMPLE.with_suffix(".jvdebug"))


def test_fuzzed_limits_raise_only_our_errors():
    outcomes = set()
    for data in fuzzed(SAMPLE, FORMAT, ("manifest",), 400):
        try:
            outcomes.add(lite.from_bytes(data, threads=1)(np.ones((2, 3), np.float32)) is None)
        except jv.JitvizError as error:
            outcomes.add(type(error))
    assert {False, jv.FormatError} <= outcomes
