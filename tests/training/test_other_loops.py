"""Loops that do more than one backward pass and one update of plain weights."""

import copy

import pytest
import torch
from torch import nn

import jitviz as jv
from tests.training.test_stopping import (
    Net,
    assert_blames,
    assert_same,
    batches,
    stopped,
    train,
)


@pytest.fixture(autouse=True)
def own_random_stream():
    with torch.random.fork_rng():
        yield


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool, torch.float8_e4m3fn, None])
def test_an_optimiser_may_hold_weights_that_have_no_norm(dtype):
    net, (data, at) = Net(), batches("forward")
    net.extra = nn.Parameter(torch.ones(2).to(dtype), False) if dtype else nn.LazyLinear(2)
    optimiser = torch.optim.Adam(net.parameters())
    error, _ = stopped(lambda w: train(net, optimiser, data))
    assert error.step == at
    assert_blames(error, "forward")


class Sharpness(torch.optim.SGD):
    """It climbs along the gradients that it finds, and descends by those from up there."""

    @torch.no_grad()
    def step(self, closure):
        climbs = {weight: 0.01 * weight.grad for weight in self.param_groups[0]["params"]}
        for weight, climb in climbs.items():
            weight += climb
        self.zero_grad()
        with torch.enable_grad():
            closure()
        for weight, climb in climbs.items():
            weight -= climb
        super().step()
        self.zero_grad()


@pytest.mark.parametrize("faulty_pass", [0, 1])
def test_an_optimiser_that_moves_before_it_evaluates(faulty_pass):
    net, (data, at) = Net(), batches("forward")
    optimiser = Sharpness(net.parameters(), 1e-3)
    pairs = [(x, data[0]) if faulty_pass == 0 else (data[0], x) for x in data]

    def loop(w):
        for first, second in pairs:
            net(first)["loss"].backward()
            optimiser.step(lambda x=second: net(x)["loss"].backward())

    error, _ = stopped(loop)
    assert error.step == at and all(weight.isfinite().all() for weight in net.parameters())
    assert_blames(error, "forward")


def test_spoilt_weights_are_not_called_intact():
    net, (data, _), divisors = Net(), batches(), iter([1, 1, 0])
    optimiser = torch.optim.SGD(net.parameters(), 1e-3)

    def end():
        net.last.bias.data = net.last.bias.data / next(divisors)

    error, _ = stopped(lambda w: train(net, optimiser, data, end=end))
    assert "already in last.bias" in str(error) and "intact" not in str(error)


def test_a_generators_fault_is_found_behind_an_updated_critic_with_running_statistics(tmp_path):
    critic, maker, (data, at) = Net(), nn.Linear(4, 4), batches("gradient")
    one, two = (torch.optim.SGD(part.parameters(), 1e-3) for part in (critic, maker))
    before = {}

    def loop(w):
        for x in data:
            before.update({name: item.clone() for name, item in critic.named_buffers()})
            fake = maker(data[0]) * 0
            one.zero_grad()
            critic(data[1] + fake.detach())["loss"].backward()
            one.step()
            two.zero_grad()
            critic(x + fake)["loss"].backward()
            two.step()

    error, _ = stopped(loop)
    assert error.step == at
    assert_blames(error, "gradient")
    assert_same(dict(critic.named_buffers()), before)
    error.trace.save(tmp_path / "step.jvt")
    assert jv.load(tmp_path / "step.jvt").first_nonfinite().node == error.found.node


def test_a_failure_does_not_take_back_a_loaded_checkpoint():
    trained, net, (data, at) = Net(), Net(), batches("batch")
    train(trained, torch.optim.SGD(trained.parameters(), 1e-3), data[:2])

    def loop(w):
        net.load_state_dict(trained.state_dict())
        train(net, torch.optim.SGD(net.parameters(), 1e-3), data[at:])

    stopped(loop)
    assert_same(net.state_dict(), trained.state_dict())


@pytest.mark.parametrize("is_new", [False, True])
def test_buffers_that_stay_spoilt_are_named(is_new):
    nets, (data, at) = [Net()], batches("batch")

    def loop(w):
        nets.append(Net() if is_new else copy.deepcopy(nets[0]))
        train(nets[is_new], torch.optim.SGD(nets[is_new].parameters(), 1e-3), data[at:])

    error, _ = stopped(loop)
    is_spoilt = nets[is_new].middle[0].running_mean.isnan().any()
    assert is_spoilt == ("middle.0.running_var, which could not be put back" in str(error))
    assert is_spoilt != ("were put back" in str(error))


def test_a_failure_does_not_take_back_the_last_steps_average():
    net, (data, at) = Net(), batches("batch")
    optimiser, mean = (
        torch.optim.SGD(net.parameters(), 1e-3),
        torch.optim.swa_utils.AveragedModel(net),
    )
    stopped(lambda w: train(net, optimiser, data, end=lambda: mean.update_parameters(net)))
    assert mean.n_averaged == at
    assert_same(list(mean.module.buffers()), list(net.buffers()))


@pytest.mark.parametrize("skipper", ["scaler", "loop"])
def test_a_skipped_batch_that_spoils_running_statistics_is_a_warning(skipper):
    net, (data, at) = Net(), batches("batch")
    optimiser = torch.optim.SGD(net.parameters(), 1e-3)
    scaler = torch.amp.GradScaler("cpu", enabled=skipper == "scaler")
    words = f"In step {at} .* middle.0.running_mean.* comes in with the input"
    with pytest.warns(jv.JitvizWarning, match=words) as caught, jv.watch(nonfinite="raise") as w:
        for x in data:
            optimiser.zero_grad()
            loss = net(x)["loss"]
            if skipper == "scaler" or loss.isfinite():
                scaler.scale(loss).backward()
                scaler.step(optimiser)
                scaler.update()
    assert len(caught) == 1 and "running_mean" in repr(w)
