"""What `dynamic=` takes, and from which sources."""

from collections import UserDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import jitviz as jv
from jitviz import lite
from jitviz.errors import UsageError
from tests.lowering.dynamic.models import AXES, run_file
from tests.lowering.models import error_of, randn, seeded

pytestmark = pytest.mark.slow


def nested(batch, past, *, scale=2, **extra):
    return batch["ids"].sum(1) * scale + past[0][0].sum(-1) + past[0][1].sum(-1) + extra["bias"]


def call(size, length):
    past = [(randn(size, length + 2), randn(size, length + 2, seed=1))]
    return jv.Args(UserDict(ids=randn(size, length)), past, scale=3, bias=randn(size))


PAST = {0: "batch", -1: "past"}


@pytest.mark.parametrize(
    "dynamic",
    [
        {"batch": AXES, "past": PAST},
        {"ids": ["batch", "length"], "past": [[PAST, PAST]]},
        {"batch": {"ids": {-2: "batch", -1: "length"}}, "past[0]": PAST},
        {"batch['ids']": AXES, "past[0][0]": PAST, "past[0][1]": PAST},
    ],
)
def test_nested_arguments_are_named_in_any_way(dynamic):
    low = jv.lower(
        jv.trace(nested, call(1, 3)), "interpreter", dynamic=dynamic | {"bias": ["batch"]}
    )
    other = call(4, 7)
    assert error_of(low(*other.args, **other.kwargs), nested(*other.args, **other.kwargs)) < 1e-6


@pytest.mark.parametrize(
    ("dynamic", "message"),
    [
        ({"bais": {0: "n"}}, r"no array was traced under that name.*past\[0\]\[1\].*mean 'bias'"),
        ({"scale": {0: "n"}}, "no array was traced under that name"),
        ({"bias": {1: "n"}}, r"axis 1 of .*bias.*which is float32\[1\]"),
        ({"bias": {0: "batch size"}}, "It takes a name"),
        ({"bias": {0: Dim("n")}}, "It takes a name"),
        ({"bias": "batch"}, "It takes its axes"),
        ({"bias": {0: "n", -1: "m"}}, "both n and m"),
        ({"bias": {0: "n - 1"}}, "calls no axis 'n'"),
        ({"batch": {"mask": AXES}}, "had no such item"),
        ({"ids": {0: "n", 1: "n"}}, "does not fit the traced sample"),
        (["bias"], "by its name"),
    ],
)
def test_a_mistake_is_named(dynamic, message):
    with pytest.raises(UsageError, match=message):
        jv.lower(jv.trace(nested, call(1, 3)), "interpreter", dynamic=dynamic)


def test_the_error_for_another_shape_points_to_dynamic(conv_low, tmp_path):
    conv_low.save(tmp_path / "m.jvm")
    with pytest.raises(jv.ReplayError, match="dynamic="):
        conv_low(randn(3, 3, 8, 8))
    with pytest.raises(jv.ReplayError, match="dynamic="):
        lite.load(tmp_path / "m.jvm")(randn(3, 3, 8, 8).numpy())


def test_methods_share_names_or_have_their_own(tagger, ids):
    module = jv.trace_module(tagger, {"forward": jv.Args(ids, scale=2.0), "embed": ids})
    other = torch.arange(20).view(4, 5)
    low = jv.lower(module, "interpreter", dynamic={"ids": AXES})
    assert error_of(low(other, scale=2.0), tagger(other, scale=2.0)) < 1e-6
    low = jv.lower(module, "interpreter", dynamic={"embed": {"ids": AXES}})
    assert error_of(low.embed(other), tagger.embed(other)) < 1e-6
    with pytest.raises(jv.ReplayError, match="dynamic="):
        low(other, scale=2.0)
    alone = jv.lower(module.embed, "interpreter", dynamic={"ids": AXES})
    assert error_of(alone(other), tagger.embed(other)) < 1e-6


def test_weights_are_as_they_are_now_and_settings_as_they_were():
    model, x = seeded(lambda: nn.Sequential(nn.Linear(3, 2), nn.Dropout())), randn(5, 3)
    t = jv.trace(model, x[:1])
    nn.init.ones_(model[0].weight)
    assert error_of(jv.lower(t, "interpreter", dynamic={"input": ["n"]})(x), model(x)) < 1e-6
    model.train()
    with pytest.raises(jv.ReplayError, match="training was False when traced"):
        jv.lower(t, "interpreter", dynamic={"input": ["n"]})


def test_a_model_that_learns_is_refused_and_left_alone():
    model = nn.BatchNorm1d(3)
    t, mean = jv.trace(model, randn(4, 3)), model.running_mean.clone()
    with pytest.raises(jv.LoweringError, match="changes the state running_mean"):
        jv.lower(t, dynamic={"input": ["n"]})
    assert torch.equal(model.running_mean, mean)


def test_sources_that_cannot_run_on_symbols_say_why(tmp_path):
    with pytest.raises(jv.LoweringError, match=r"sizes of a numpy.ndarray are plain numbers"):
        jv.lower(jv.trace(lambda x: x / len(x), np.ones(3)), dynamic={"x": ["n"]})
    jv.trace(lambda x: x / len(x), torch.ones(3)).save(tmp_path / "t.jvt")
    with pytest.raises(jv.LoweringError, match="running its code again, and a trace from a file"):
        jv.lower(jv.load(tmp_path / "t.jvt"), dynamic={"x": ["n"]})


class Thirds(nn.Module):
    def forward(self, x, y):
        if x.shape[1] % 3 == 0:
            x = x + 1
        return x.reshape(x.shape[0] * x.shape[1], 1) * max(x.shape[0], 3) / x.shape[1] + y.sum()


def test_an_exported_program_keeps_its_sizes_and_what_it_assumed_of_them(tmp_path):
    batch = Dim("batch", max=9)
    shapes = ({0: batch, 1: Dim.AUTO}, {0: 2 * batch})
    program = torch.export.export(Thirds(), (randn(2, 6), randn(4)), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "m.pt2")
    t = jv.load(tmp_path / "m.pt2", trust=True)
    with pytest.raises(jv.ReplayError, match="% 3"):
        t(randn(2, 4), randn(4))
    low, x, y = jv.lower(t, dynamic={"x": AXES}), randn(1, 9), randn(2)
    with pytest.warns(jv.JitvizWarning, match="axis 0 of x has the size 1"):
        assert error_of(low(x, y), Thirds()(x, y)) < 1e-6
    assert low.compare(x, y).error.max() < 1e-6
    assert low.debug_info.to_frame().node.tolist() == t.to_frame().index.tolist()
    for wrong, message in [((2, 4, 4), "length % 3 == 0"), ((10, 3, 20), "batch <= 9")]:
        with pytest.raises(jv.ReplayError, match=message):
            low(randn(*wrong[:2]), randn(wrong[2]))
    with pytest.raises(jv.ReplayError, match=r"must be 2\*batch"):
        low(x, randn(4))
    with pytest.warns(jv.JitvizWarning) as caught:
        low.to_onnx(tmp_path / "m.onnx")
    assert "batch <= 9 and length % 3 == 0" in str(caught[0].message)
    assert "where batch is 1 or 0, which" in str(caught[1].message)
    assert error_of(run_file(tmp_path / "m.onnx", x=x, y=y), Thirds()(x, y)) < 1e-6
