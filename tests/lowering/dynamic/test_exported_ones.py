"""torch.export looks at no size below 2, so whatever runs its program at one says so."""

import warnings

import pytest
import torch
from torch.export import Dim

import jitviz as jv
from jitviz import lite

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::jitviz.JitvizWarning")]


class Alone(torch.nn.Module):
    def forward(self, x):
        return x + 1 if x.shape[0] < 2 else x * 3


class Pairs(torch.nn.Module):
    def forward(self, x):
        return x + 1 if x.shape[0] == 2 else x * 3


def exported(model, size):
    return torch.export.export(model, (torch.ones(4),), dynamic_shapes=[{0: size}])


def test_every_way_to_call_it_warns_at_one_and_zero(tmp_path):
    program = exported(Alone(), Dim("batch"))
    assert program.module()(torch.ones(1)) == 3 != Alone()(torch.ones(1))
    torch.export.save(program, tmp_path / "m.pt2")
    t = jv.load(tmp_path / "m.pt2", trust=True)
    t.save(tmp_path / "m.jvt")
    low = jv.lower(t, dynamic={"x": ["batch"]})
    low.save(tmp_path / "m.jvm")
    small = lite.load(tmp_path / "m.jvm")
    calls = [t, jv.load(program), jv.load(tmp_path / "m.jvt"), low, lambda x: small(x.numpy())]
    for call in calls:
        assert call(torch.ones(2)).tolist() == [3, 3]
        for size in (1, 0):
            text = f"axis 0 of x has the size {size}, which was never looked at"
            with pytest.warns(jv.JitvizWarning, match=text) as caught:
                assert call(torch.ones(size)).tolist() == [3] * size
            assert [item.filename for item in caught] == [__file__]
    with pytest.warns(jv.JitvizWarning, match="never looked at"):
        jv.load(program, sample=torch.ones(1))
    with pytest.warns(jv.JitvizWarning, match="may differ from the model where batch is 1 or 0"):
        low.to_onnx(tmp_path / "m.onnx")


def test_a_derived_size_of_two_has_its_guard():
    t = jv.load(exported(Pairs(), 2 * Dim("half")))
    assert t(torch.ones(4)).sum() == 12
    with pytest.raises(jv.ReplayError, match="!= 2"):
        t(torch.ones(2))


def test_a_size_that_export_ruled_out_is_only_refused(tmp_path):
    t = jv.load(exported(Alone(), Dim("batch", min=3)))
    low = jv.lower(t)
    for call in (t, low):
        with pytest.raises(jv.ReplayError):
            call(torch.ones(1))
    with warnings.catch_warnings(record=True, action="always") as caught:
        low.to_onnx(tmp_path / "m.onnx")
    assert not [item for item in caught if "never looked at" in str(item.message)]


def test_the_advice_gets_the_models_own_result():
    t = jv.trace(Alone(), torch.ones(1))
    assert jv.lower(t, "interpreter", dynamic={"x": ["batch"]})(torch.ones(1)) == 2
