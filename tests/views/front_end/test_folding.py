"""What gets a box, and under which name."""

import numpy as np
import pytest
import torch
from torch import nn

import jitviz as jv
from examples import architectures


def test_a_sequential_is_its_layers_with_their_settings(draw):
    texts = draw(architectures.convnet()).texts

    assert texts[:4] == ["input", "Conv2d 3→64, 7×7, stride 2", "BatchNorm2d 64", "ReLU"]
    assert texts[-4:] == ["AdaptiveAvgPool2d to 1×1", "Flatten", "Linear 8→10", "result"]
    assert len(texts) == 15 + 2


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("layer", "shape", "settings"),
    [
        (nn.Conv1d(4, 6, 5, dilation=2), (1, 4, 20), "4→6, kernel 5, dilation 2"),
        (nn.Conv2d(4, 8, (1, 3), (2, 1), groups=2), (1, 4, 8, 8), "4→8, 1×3, stride 2×1, groups 2"),
        (nn.Conv2d(4, 8, 3), (4, 8, 8), "4→8, 3×3"),
        (nn.ConvTranspose2d(6, 2, 2, stride=2), (1, 6, 4, 4), "6→2, 2×2, stride 2"),
        (nn.MaxPool2d(3, 2), (1, 2, 9, 9), "3×3, stride 2"),
        (nn.AvgPool1d(2), (1, 2, 8), "kernel 2"),
        (nn.AdaptiveMaxPool2d((2, 3)), (1, 2, 9, 9), "to 2×3"),
        (nn.Linear(3, 5), (2, 4, 3), "3→5"),
        (nn.Linear(3, 5, bias=False), (4, 3), "3→5"),
        (nn.LayerNorm((4, 3)), (2, 4, 3), "4×3"),
        (nn.GroupNorm(2, 6), (2, 6, 3), "6, 2 groups"),
        (nn.InstanceNorm1d(6), (2, 6, 3), "6"),
        (nn.GRUCell(3, 7), (2, 3), "3→7"),
        (nn.LSTM(3, 7, 2, bidirectional=True), (5, 2, 3), "3→7, 2 layers, bidirectional"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_layers_settings_are_those_that_it_was_made_with(draw, mode, layer, shape, settings):
    with mode():
        trace = jv.trace(nn.Sequential(layer), torch.randn(shape))
    assert f"{type(layer).__name__} {settings}" in draw(trace).texts


def test_plumbing_is_a_wire_unless_asked_for(draw):
    def program(x):
        return np.sin(np.cos(x).T.astype(np.float32).reshape(-1)[1:])

    trace = jv.trace(program, np.ones((2, 3)))

    hidden = draw(trace)
    assert [(a.text, b.text) for a, b in hidden.links()] == [
        ("x", "cos"),
        ("cos", "sin"),
        ("sin", "result"),
    ]
    assert len(draw(trace, plumbing=True).boxes) == len(trace.graph) + 1


def test_an_op_that_raised_is_never_hidden(draw):
    with pytest.raises(ValueError, match="reshape"):
        jv.trace(lambda x: np.sin(x).reshape(5), np.ones(6))
    assert draw(jv.last_trace()).box("reshape").text.endswith("raised 6")


def test_time_steps_and_the_backward_pass_are_a_box_each(draw):
    picture = draw(architectures.lstm())

    assert picture.box("for step").text.endswith("×20 LSTMCell 16→32")
    assert "h, c" in [text for text, *_ in picture.labels]
    assert [a.text for a, b in picture.links() if b == picture.box("backward pass")] == [
        "loss = nll_loss2d"
    ]
    assert len(picture.boxes) == len(picture.wires) + 1 < 12


def test_a_simulation_is_one_pass_in_the_users_words(draw):
    picture = draw(architectures.simulation())

    assert [frame.text for frame in picture.frames] == ["for _ in range(200) ×200"]
    names = ["offset", "distance", "force", "vel", "pos", "kinetic", "199"]
    assert [text.split()[0] for text in picture.texts[3:-3]] == names
    assert "vel = vel + dt * force" in picture.texts
    assert picture.texts[-3:] == ["pos", "vel", "energies 200 arrays"]


def test_a_variable_names_only_the_op_that_gave_it(draw):
    def program(x):
        y = np.cos(np.sin(x))
        a, b = np.exp(y), np.tanh(y)
        both = [np.add(a, b)]
        return both[0] * 2

    texts = draw(jv.trace(program, np.ones(2))).texts
    assert texts == ["x", "sin", "y = cos", "exp", "tanh", "add", "multiply", "result"]


def test_a_loop_whose_first_pass_differs_folds_from_its_top(draw):
    def program(x):
        for step in range(8):
            x = np.sin(x)
            if step == 0:
                x = np.negative(x)
            x = np.cos(x)
            x = np.tanh(x)
        return x

    texts = draw(jv.trace(program, np.ones(2)), layers=False).texts
    loop = "for step in range(8) ×7 x"
    assert texts == ["x", "sin", "negative", "cos", "tanh", loop, "result"]


def test_a_loop_over_the_same_numbered_modules_is_a_loop(draw):
    cell1, cell2 = nn.GRUCell(3, 3), nn.GRUCell(3, 3)

    def stacked(xs):
        low = high = None
        for x in xs:
            low = cell1(x, low)
            high = cell2(low, high)
        return high

    picture = draw(jv.trace(stacked, torch.ones(6, 2, 3)))
    assert picture.texts[:4] == ["xs", "unbind", "cell1 GRUCell 3→3", "cell2 GRUCell 3→3"]
    assert picture.box("5 more passes")


def test_experts_fold_though_some_got_no_token(draw):
    class Sparse(architectures.MixtureOfExperts):
        def forward(self, x, chosen):
            out = torch.zeros_like(x)
            for number, expert in enumerate(self.experts):
                mine = chosen == number
                if mine.any():
                    out[mine] = expert(x[mine])
            return out

    picture = draw(jv.trace(Sparse(experts=5), (torch.ones(4, 16), torch.tensor([1, 1, 3, 4]))))

    experts = [picture.box(f"experts.{number}") for number in (1, 3, 4)]
    assert [frame.text for frame in picture.frames] == ["experts.1, 3, 4 ×5"]
    assert len({box.top for box in experts}) == 1
    picture.check_geometry()


def test_like_blocks_are_named_for_their_modules(draw):
    assert draw(architectures.graph_network()).box("rounds.0–2 MessagePassing ×3")
    picture = draw(architectures.translator())
    assert [frame.text.split()[0] for frame in picture.frames] == [
        "transformer",
        "encoder",
        "decoder",
    ]
    assert sum(text.startswith("layers.0–2") for text in picture.texts) == 2


def test_expand_opens_scopes_by_path_or_glob(draw):
    trace = architectures.graph_network()

    assert draw(trace, expand="rounds.1").box("message Linear 32→16")
    assert draw(trace, expand=["rounds.*"]).texts.count("update GRUCell 16→16") == 3
    with pytest.raises(jv.JitvizError, match=r"matches 'round'.*encode, rounds\.0"):
        draw(trace, expand="round")
    with pytest.raises(jv.JitvizError, match="not 2"):
        draw(trace, expand=2)


def test_a_librarys_own_loop_is_not_counted_as_calls_of_the_users(draw):
    net = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
    optimiser = torch.optim.Adam(net.parameters())

    def train(x):
        net(x).sum().backward()
        optimiser.step()

    def shift(x):
        for _ in range(20):
            x.add_(1)

    train(torch.ones(2, 3))
    steps = [text for text in draw(jv.trace(train, torch.ones(2, 3))).texts if "step()" in text]
    assert len(steps) == 1 and "×" not in steps[0]
    assert any("×20" in text for text in draw(jv.trace(shift, torch.ones(2))).texts)
