"""`nonfinite="raise"` stops at a planted fault, which only the data gives away."""

import copy
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import jitviz as jv
from jitviz.dialects.torch import private
from jitviz.trie.watch.torch import checks

NAN = float("nan")
# What in the batch's first column sets each fault off, and the op, stage and line to blame.
FAULTS = {
    "forward": (-5.0, "aten.log.default", 0, "log()"),
    "gradient": (2.0, "aten.div.Tensor", 1, "sqrt()"),
    "batch": (NAN, "input", 0, "self.first("),
}


class Net(nn.Module):
    def __init__(self, checkpoints=None, rows=8):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 1)
        self.middle = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Tanh())
        self.table = nn.Embedding(rows, 8)
        self.checkpoints = checkpoints

    def block(self, hidden, x):
        hidden = self.middle(hidden) + self.table.weight[0]
        gate = x[:, :1] + 0 * hidden[:, :1]
        hidden = hidden + (gate + 3).log()
        return hidden + (gate - 2).square().sqrt()

    def forward(self, x):
        hidden = self.first(x)
        if self.checkpoints is None:
            hidden = self.block(hidden, x)
        else:
            hidden = checkpoint(self.block, hidden, x, use_reentrant=self.checkpoints)
        return {"loss": self.last(hidden).float().square().mean()}


def batches(fault=None, count=12, seed=0):
    data = torch.rand(
        count, 6, 4, generator=torch.Generator(torch.get_default_device()).manual_seed(seed)
    )
    at = random.Random(seed).randrange(3, count - 2)
    if fault:
        data[at, 1, 0] = FAULTS[fault][0]
    return [batch.clone() for batch in data], at


def train(net, optimiser, data, *, every=1, clip=None, autocast=False, keep=False, end=None):
    for index, x in enumerate(data):
        with torch.autocast("cpu", enabled=autocast):
            loss = net(x)["loss"]
        loss.backward()
        if (index + 1) % every == 0:
            if clip:
                clip(net.parameters(), 0.01)
            optimiser.step()
            optimiser.zero_grad(set_to_none=not keep)
        loss.item()
        if end:
            end()


def state(net, optimiser):
    return copy.deepcopy((net.state_dict(), optimiser.state_dict()["state"]))


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def stopped(loop, **options):
    with pytest.raises(jv.NonFiniteError) as raised, jv.watch(nonfinite="raise", **options) as w:
        loop(w)
    assert private.active_modes() == [] and private.global_optimiser_hooks() == ()
    return raised.value, w


def assert_blames(error, fault):
    _, op, stage, text = FAULTS[fault]
    found = error.trace.first_nonfinite()
    assert (error.found.node, found.op, found.stage) == (found.node, op, stage), str(error)
    assert found.user_file == __file__
    assert text in error.trace.graph.nodes[found.node].user_site.text and text in str(error)


LOOPS = {
    "plain": ({}, {}, {}),
    "accumulating": ({}, {}, {"every": 3}),
    "clipping": ({}, {"foreach": True}, {"clip": nn.utils.clip_grad_norm_}),
    "kept gradients": ({}, {"fused": True}, {"keep": True}),
    "autocast": ({}, {}, {"autocast": True}),
    "checkpoint": ({"checkpoints": False}, {}, {}),
    "reentrant": ({"checkpoints": True}, {}, {}),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("kind", LOOPS)
def test_it_stops_with_the_state_of_an_unwatched_run(kind, fault, tmp_path):
    model, settings, loop = LOOPS[kind]
    data, at = batches(fault, seed=len(kind))
    every = loop.get("every", 1)
    net = Net(**model)
    optimiser = torch.optim.AdamW(net.parameters(), **settings)
    train(net, optimiser, data[: at // every * every], **loop)
    expected = state(net, optimiser)

    net = Net(**model)
    optimiser = torch.optim.AdamW(net.parameters(), **settings)
    error, w = stopped(lambda w: train(net, optimiser, data, **loop))

    assert error.step == at // every == len(w.steps()) - 1
    assert_blames(error, fault)
    assert_same(state(net, optimiser), expected)
    inputs = [error.trace.value(node.id) for node in error.trace.graph.inputs]
    assert any(x.shape == (6, 4) and x.allclose(data[at], equal_nan=True) for x in inputs)
    assert "Stopped" in repr(w) and "settled" not in repr(w)
    error.trace.save(tmp_path / "step.jvt")
    loaded = jv.load(tmp_path / "step.jvt")
    assert loaded.first_nonfinite().node == error.found.node
    for operand in error.found.inputs:
        assert_same(loaded.value(operand), error.trace.value(operand))


def test_values_come_back_as_they_were_through_dropout_and_batch_norm():
    net, (data, _), seen = Net(), batches("forward"), []
    net.middle.register_forward_hook(lambda _, args, out: seen.append(out.detach().clone()))
    error, _ = stopped(lambda w: train(net, torch.optim.SGD(net.parameters(), 1e-3), data))
    tanh = next(node for node in error.trace.graph if node.op == "aten.tanh.default")
    assert_same(error.trace.value(tanh.id), seen[-1])
    assert tanh.scope.path.endswith("middle.2")


@pytest.mark.parametrize("marks", ["each", "mark_step", "optimiser", "module", "accumulating"])
def test_the_loops_own_marks_number_the_steps(marks):
    net, (data, at) = Net(), batches("forward", seed=5)
    optimiser = torch.optim.SGD(net.parameters(), 1e-3)
    every = at + 2 if marks == "accumulating" else 1

    def loop(w):
        items = w.each(data) if marks in ("each", "accumulating") else data
        train(
            net, optimiser, items, every=every, end=jv.mark_step if marks == "mark_step" else None
        )

    error, w = stopped(loop, step={"optimiser": optimiser, "module": net}.get(marks))
    assert error.step == at and len(w.steps()) == max(at + 1, every)
    assert_blames(error, "forward")


@pytest.mark.parametrize("fault", ["batch", "forward"])
@pytest.mark.parametrize(
    "make", [torch.from_numpy, torch.tensor, lambda rows: torch.tensor(rows.tolist())]
)
def test_a_batch_made_from_numpy_or_a_list_is_the_input(make, fault, tmp_path):
    net, (data, at) = Net(), batches(fault)
    arrays = [batch.numpy().copy() for batch in data]
    optimiser = torch.optim.SGD(net.parameters(), 1e-3)
    error, _ = stopped(lambda w: train(net, optimiser, map(make, arrays)))
    assert error.step == at
    error.trace.save(tmp_path / "step.jvt")
    for trace in (error.trace, jv.load(tmp_path / "step.jvt")):
        (batch,) = (node for node in trace.graph.inputs if node.outputs[0].type.shape)
        assert batch.label == "x" or make is torch.tensor  # which copies what it has read
        assert trace.first_nonfinite().op == FAULTS[fault][1]
        assert_same(trace.value(batch.id), data[at])


def test_a_loaders_batch_is_the_input():
    net, (data, at) = Net(), batches("batch")
    loader = DataLoader(TensorDataset(torch.cat(data)), batch_size=6)
    optimiser = torch.optim.SGD(net.parameters(), 1e-3)
    error, _ = stopped(lambda w: train(net, optimiser, (x for (x,) in loader)))
    assert (error.step, error.found.label) == (at, "x")
    assert_same(error.trace.value(error.found.node), data[at])


@pytest.mark.slow
@pytest.mark.parametrize("fault", [*FAULTS, "optimiser"])
@pytest.mark.parametrize("driver", ["loop", "Trainer"])
def test_a_model_of_over_64_mib(driver, fault, tmp_path):
    net, (data, at) = Net(rows=2_200_000), batches(fault if fault in FAULTS else None, 6, seed=2)
    net.table.weight.requires_grad_(fault == "gradient")
    before = {}

    def note(module, args):
        before.update(copy.deepcopy(dict(module.first.named_parameters())))
        before["calls"] = before.get("calls", -1) + 1
        if fault == "optimiser" and before["calls"] == at:
            holder.optimizer.state[net.last.bias]["exp_avg_sq"].fill_(-1e9)

    net.register_forward_pre_hook(note)
    if driver == "loop":
        holder = type("Holder", (), {"optimizer": torch.optim.AdamW(net.parameters(), fused=True)})
        error, _ = stopped(lambda w: train(net, holder.optimizer, data))
    else:
        from transformers import Trainer, TrainingArguments

        arguments = TrainingArguments(
            tmp_path, per_device_train_batch_size=1, report_to=[], disable_tqdm=True, use_cpu=True
        )
        left = iter(data)
        holder = Trainer(net, arguments, lambda _: {"x": next(left)}, range(6))
        error, _ = stopped(lambda w: holder.train())
    assert error.step == at
    if fault == "optimiser":
        assert (error.found.op, error.found.label) == ("torch.optim.AdamW.step", "last.bias")
    else:
        assert_blames(error, fault)
        assert_same(net.first.weight, before["weight"])
        assert all(error.trace.value(node) is not None for node in error.found.inputs)


@pytest.mark.parametrize("on_host", [True, False])
def test_nan_from_an_eps_of_zero_names_the_weight(on_host, monkeypatch, tmp_path):
    monkeypatch.setattr(checks, "is_on_host", lambda tensor: on_host)
    net = Net()
    optimiser = torch.optim.Adam(net.parameters(), eps=0)
    error, _ = stopped(lambda w: train(net, optimiser, batches()[0]))
    spoilt = [name for name, weight in net.named_parameters() if weight.isnan().any()]
    assert error.step == 0 and error.found.label == spoilt[0] and "eps is 0" in str(error)
    assert "optimiser.step()" in str(error)
    error.trace.save(tmp_path / "step.jvt")
    loaded = jv.load(tmp_path / "step.jvt")
    assert loaded.value(loaded.first_nonfinite().node).isnan().any()


def test_half_precision_state_that_overflows():
    weight = torch.ones(2, dtype=torch.float16, requires_grad=True)
    optimiser = torch.optim.Adam([weight])
    error, _ = stopped(lambda w: ((weight * 2e4).sum().backward(), optimiser.step()))
    assert "weight's exp_avg_sq" in str(error) and weight.isfinite().all()


def test_a_nan_learning_rate_is_not_applied():
    net, rates = Net(), iter([1e-3, 1e-3, NAN])
    optimiser = torch.optim.SGD(net.parameters(), 1e-3)

    def end():
        optimiser.param_groups[0]["lr"] = next(rates)

    error, _ = stopped(lambda w: train(net, optimiser, batches()[0], end=end))
    assert error.step == 3 and "SGD's lr" in str(error) and "first.weight" in str(error)
    assert all(weight.isfinite().all() for weight in net.parameters())


@pytest.mark.parametrize(
    ("key", "setting"), [("betas", (0.9, NAN)), ("lr", np.float32(NAN)), ("weight_decay", NAN)]
)
def test_no_kind_of_nan_setting_is_applied(key, setting):
    net, (data, _) = Net(), batches()
    optimiser = torch.optim.AdamW(net.parameters())
    train(net, optimiser, data[:1])
    optimiser.param_groups[0][key] = setting
    expected = state(net, optimiser)
    error, _ = stopped(lambda w: train(net, optimiser, data))
    assert f"AdamW's {key}" in str(error)
    assert_same(state(net, optimiser), expected)


@pytest.mark.parametrize("through_data", [False, True])
@pytest.mark.parametrize("spoils_gradients", [False, True])
def test_a_weight_that_the_loop_spoils_is_not_blamed_on_the_optimiser(
    through_data, spoils_gradients, tmp_path
):
    net = nn.Linear(4, 2)
    optimiser = torch.optim.SGD(net.parameters(), 0.1)

    def loop(w):
        for divisor in (2, 2, 0, 2):
            optimiser.zero_grad()
            net(torch.rand(3, 4)).pow(1 + spoils_gradients).sum().backward()
            optimiser.step()
            with torch.no_grad():
                (net.bias.data if through_data else net.bias).div_(divisor)

    error, _ = stopped(loop)
    assert error.step == 3 and "The loop itself wrote bias, last with aten.div_" in str(error)
    assert ".div_(divisor)" in str(error) and net.weight.isfinite().all()
    error.trace.save(tmp_path / "step.jvt")
    assert jv.load(tmp_path / "step.jvt").first_nonfinite().user_line == error.found.user_line


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("lasts", [False, True])
def test_a_skipped_step_is_no_fault_but_a_collapsed_scale_is(fused, lasts):
    net, (data, at) = Net(), batches("gradient")
    optimiser = torch.optim.AdamW(net.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)

    def loop(w):
        for x in data[:at] + [data[at]] * (20 if lasts else 1) + data[at + 1 :]:
            optimiser.zero_grad()
            scaler.scale(net(x)["loss"]).backward()
            scaler.step(optimiser)
            scaler.update()

    if lasts:
        error, _ = stopped(loop)
        assert error.step == at + 6 and "collapsed to 1" in str(error)
        assert_blames(error, "gradient")
        return
    with jv.watch(nonfinite="raise") as w:
        loop(w)
    assert len(w.steps()) == len(data) and "GradScaler skipped 1" in repr(w)
    assert w.gradient_norms().norm.max() < 64 and at not in set(w.gradient_norms().step)


@pytest.mark.parametrize("shared", [True, False])
def test_several_optimisers_make_one_step(shared):
    first, second, (data, at) = nn.Linear(4, 4), Net(), batches("gradient")
    one, two = (torch.optim.SGD(part.parameters(), 1e-3) for part in (first, second))

    def loop(w):
        for x in data:
            one.zero_grad(), two.zero_grad()
            other = first(x).square().mean()
            if shared:
                (other + second(x)["loss"]).backward()
                one.step()
            else:
                other.backward()
                one.step()
                second(x)["loss"].backward()
            two.step()

    error, w = stopped(loop)
    assert error.step == at == len(w.steps()) - 1
    assert_blames(error, "gradient")
    assert "second.last.bias" in set(w.gradient_norms().parameter)


@pytest.mark.parametrize("kind", [torch.optim.LBFGS, torch.optim.Adam])
def test_closures(kind):
    net, (data, at) = Net(), batches("forward")
    optimiser = kind(net.parameters(), lr=0.01)

    def loop(w):
        for x in data:

            def closure(x=x):
                optimiser.zero_grad()
                (loss := net(x)["loss"]).backward()
                return loss

            optimiser.step(closure)

    error, _ = stopped(loop)
    assert error.step == at and all(weight.isfinite().all() for weight in net.parameters())
    assert_blames(error, "forward")


def test_sparse_gradients():
    table = nn.Embedding(10, 3, sparse=True)
    optimiser = torch.optim.SparseAdam(table.parameters())

    def loop(w):
        for divisor in (1.0, 2.0, 0.0):
            optimiser.zero_grad()
            (table(torch.tensor([1, 1, 4])) / divisor).sum().backward()
            optimiser.step()

    error, w = stopped(loop)
    assert (error.step, error.found.op) == (2, "aten.div.Tensor")
    assert w.gradient_norms().norm[0] == pytest.approx(15**0.5)


@pytest.mark.parametrize("through_data", [False, True])
def test_a_hand_written_update_is_stopped_too(through_data):
    net, (data, at) = Net(), batches("gradient")

    def loop(w):
        for x in data:
            net.zero_grad()
            net(x)["loss"].backward()
            with torch.no_grad():
                for weight in net.parameters():
                    (weight.data if through_data else weight).sub_(1e-3 * weight.grad)

    error, _ = stopped(loop)
    assert error.step == at and all(weight.isfinite().all() for weight in net.parameters())
    assert_blames(error, "gradient")


def test_an_update_that_it_cannot_see_is_not_called_fine():
    weight = torch.ones(2, requires_grad=True)
    with pytest.warns(jv.JitvizWarning, match="Nothing was checked"):  # noqa: SIM117
        with jv.watch(nonfinite="raise") as w:
            for _ in w.each(range(4)):
                weight = weight - torch.autograd.grad(weight.log().sum(), weight)[0]
    assert "Nothing was checked" in repr(w)


@pytest.mark.parametrize("kind", ["loss", "clipped"])
def test_what_never_reaches_the_weights_is_a_warning(kind):
    weight = torch.zeros(2, requires_grad=True)
    optimiser = torch.optim.SGD([weight], 0.0)
    op = "aten.log.default" if kind == "loss" else "the backward of aten.sqrt.default"
    with pytest.warns(jv.JitvizWarning, match=op) as caught, jv.watch(nonfinite="raise") as w:
        for _ in range(3):
            optimiser.zero_grad()
            (weight + weight.detach().log() if kind == "loss" else weight.sqrt()).sum().backward()
            nn.utils.clip_grad_value_([weight], 1.0)
            optimiser.step()
    assert len(caught) == 1 and "in 3 updates" in repr(w)


@pytest.mark.filterwarnings("error")
def test_masks_and_huge_gradients_are_no_fault():
    scores = nn.Parameter(torch.tensor([[0.0, -torch.inf, 1.0]]))
    optimiser = torch.optim.SGD([scores], 1e-30)
    with jv.watch(nonfinite="raise") as w:
        for _ in range(2):
            (scores.masked_fill(scores > 5, -torch.inf).softmax(1)[0, 0] * 1e25).backward()
            optimiser.step()
    assert 1e24 < w.gradient_norms().norm[0] < 1e25


def test_the_loop_may_catch_the_error_and_go_on():
    net, (data, at), caught = Net(), batches("batch"), []
    optimiser = torch.optim.AdamW(net.parameters())
    with jv.watch(nonfinite="raise") as w:
        for x in data * 2:
            try:
                train(net, optimiser, [x])
            except jv.NonFiniteError as error:
                caught.append((error.step, error.found.op))
                optimiser.zero_grad()
    assert caught == [(at, "input"), (at + len(data), "input")] and len(w.steps()) == 2 * len(data)
    assert all(item.isfinite().all() for item in net.state_dict().values())
    assert sys._getframe().f_trace is None or sys.gettrace()


def test_nan_in_an_evaluation_and_writes_to_weights_do_not_mislead():
    net, (data, at) = Net(), batches("gradient")
    optimiser, average = torch.optim.SGD(net.parameters(), 1e-3), copy.deepcopy(net)

    def end():
        with torch.no_grad():
            (net.last(torch.zeros(8)) * 0).log().mul(0).item()
            for old, new in zip(average.parameters(), net.parameters(), strict=True):
                old.lerp_(new.data.clamp_(-1, 1), 0.1)

    error, _ = stopped(lambda w: train(net, optimiser, data, end=end))
    assert error.step == at
    assert_blames(error, "gradient")


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_code_stays_compiled_and_is_stopped_in_time(backend):
    torch.compiler.reset()
    layer, (data, at) = nn.Linear(4, 1), batches("forward")
    optimiser = torch.optim.SGD(layer.parameters(), 1e-3)
    step = torch.compile(optimiser.step, backend="eager")

    @torch.compile(backend=backend, fullgraph=True)
    def loss_of(x):
        return (layer(x) * x.log() + torch.compiler.is_compiling()).sum()

    def loop(w):
        for x in data:
            optimiser.zero_grad()
            expected = (layer(x) * x.log() + 1).sum()
            (loss := loss_of(x)).backward()
            torch.testing.assert_close(loss, expected, equal_nan=True)
            step()

    error, w = stopped(loop)
    assert error.step == at and layer.weight.isfinite().all() and w.recompiles().empty
    assert "torch.compile" in str(error) and error.found is not None


def test_long_names_of_weights_are_counted_and_not_all_listed():
    names = [f"bert.encoder.layer.{number}.attention.output.dense.weight" for number in range(3)]
    model = nn.ParameterDict({name.replace(".", "_"): torch.zeros(2) for name in names})
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    with (
        pytest.raises(jv.NonFiniteError, match="dense_weight and 2 more"),
        jv.watch(nonfinite="raise"),
    ):
        sum(weight.log().sum() for weight in model.values()).backward()
        optimiser.step()
