"""Inside the control flow of torch.export and TorchScript, held to eager PyTorch."""

import linecache

import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan, while_loop

import jitviz as jv

pytestmark = pytest.mark.slow


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2).requires_grad_(False)

    def forward(self, xs):
        def step(total, row):
            return total + row, torch.log(row)

        total, logs = scan(step, torch.zeros(2), xs)
        mixed = torch.cond(total.sum() > 0, self.linear, torch.cos, (logs,))
        (grown,) = while_loop(lambda y: y.abs().sum() < 99, lambda y: (y * 2,), (total,))
        return mixed, grown


def test_an_exported_program_opens_to_its_lines_and_rounds(tmp_path):
    net, xs = Net(), torch.tensor([[1.0, 2], [3, 4], [5, -6], [7, 8]])
    trace = jv.load(torch.export.export(net, (xs,), strict=True), sample=xs)
    trace.save(tmp_path / "t.jvt")
    for each in (trace, jv.load(tmp_path / "t.jvt")):
        found = each.first_nonfinite()
        assert (found.op, found.round, found.file) == ("aten.log.default", 2, __file__)
        assert "torch.log(row)" in linecache.getline(__file__, found.line)
        torch.testing.assert_close(each.value(found.node, round=1), xs[1].log())
        torch.testing.assert_close(each.value("linear"), net.linear(xs.log()), equal_nan=True)
        rows = each.to_frame().set_index("op")
        assert list(rows.runs[["aten.cos.default", "aten.abs.default", "aten.mul.Tensor"]]) == [
            0,
            4,
            3,
        ]
    patched = trace.patched({found.node: torch.zeros_like})
    torch.testing.assert_close(patched.result[0], net.linear(torch.zeros(4, 2)))
    assert patched.first_nonfinite() is None
    assert (
        patched.first_divergence(patched.patched({"linear": torch.neg})).op == "aten.linear.default"
    )


def test_a_scripted_modules_frame_has_its_blocks():
    def halve(x, n: int):
        for _ in range(n):
            if x.sum() > 1:
                x = x / 2
        return x

    frame = jv.load(torch.jit.script(halve)).to_frame().set_index("node")
    (divide,) = frame[frame.op.str.startswith("aten.div")].itertuples()
    assert (divide.body, frame.op[divide.parent]) == ("then", "prim.If")
    assert frame.label[divide.inputs[0]].startswith("x")
