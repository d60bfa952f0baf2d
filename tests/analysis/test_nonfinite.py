"""Each program marks the line that must be blamed."""

import contextlib
import linecache

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import jitviz as jv
from jitviz.analysis.nonfinite import nonfinite_path
from jitviz.traces.trace import data_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

X = np.array([[1.0, -2.0, 3.0], [4.0, 5.0, -6.0], [0.0, 2.0, 1.0]], np.float32)
LOWER = np.tril(np.ones((3, 3), bool))


def softmax(xp, x):
    weights = xp.exp(x - xp.amax(x, -1)[:, None])  # all masked
    return weights / weights.sum(-1)[:, None]


def masked(xp, x):
    return xp.where(xp.asarray(LOWER), x, -np.inf)


def plain_nan(xp, x):
    y = xp.sqrt(x)  # blame
    return (y @ x).sum()


def overflow_then_nan(xp, x):
    y = xp.exp(x * 30)  # blame
    return y / y.sum()


def real_nan_under_a_mask(xp, x):
    mask = masked(xp, xp.zeros_like(x))
    scores = xp.sqrt(x)  # blame
    return softmax(xp, scores + mask)


def discarded_then_real(xp, x):
    safe = xp.where(x > 0, xp.log(x), 0.0)
    return xp.sqrt(safe - 1)  # blame


def discarded_beside_real(xp, x):
    harmless = xp.sqrt(x)
    harmful = xp.sqrt(x - 10)  # blame
    return xp.where(x >= 0, harmless, harmful)


def born_beside_a_harmless_nan(xp, x):
    harmless = xp.sqrt(x)
    y = xp.log(harmless - 1.5)  # blame
    return xp.where(x >= 0, y, 0.0)


def sliced_away(xp, x):
    harmless = xp.sqrt(x)
    harmful = xp.sqrt(-x)  # blame
    return xp.concatenate([harmless, harmful])[2:]


def overwritten(xp, x):
    y = xp.sqrt(x)
    y[2] = xp.log(x[2])  # blame
    y[:2] = 0.0
    return y


def beside_garbage(xp, x):
    garbage = xp.full_like(x, np.nan)
    del garbage
    out = xp.empty_like(x)
    out[0] = x[0]
    out[1] = xp.sqrt(x[1])  # blame
    out[2] = x[2]
    return out * 2


def written_through_an_alias(xp, x):
    y = x * 2
    row = y[2]
    row /= row  # blame
    return y


def spoilt_argument(xp, x):
    x[0] /= 0.0  # blame


def injected_infinity(xp, x):
    y = x * 2
    y[0, 0] = np.inf  # blame
    return y @ x


def masked_target(xp, x):
    return masked(xp, x)[0].sum()  # blame


def returned_as_a_number(xp, x):
    y = xp.sqrt(x)  # blame
    return float(y.sum())


def several_outputs(xp, x):
    y = xp.sqrt(x)  # blame
    return xp.frexp(y)[0]


def attention(xp, x):
    return softmax(xp, masked(xp, x)) @ x


def returned_mask(xp, x):
    return masked(xp, x) / 2, xp.triu(xp.ones_like(x) * -np.inf, 1)


def masks_made_in_other_ways(xp, x):
    return x - xp.triu(xp.full_like(x, np.inf), 1), xp.log(xp.tril(xp.ones_like(x)))


def discarded(xp, x):
    return xp.where(x > 0, xp.log(x), 0.0), xp.nan_to_num(xp.sqrt(x))


def cleaned_in_place(xp, x):
    y = xp.sqrt(x)
    row = y[0]
    y[x < 0] = 0.0
    return row


def unfilled(xp, x):
    garbage = xp.full_like(x, np.nan)
    del garbage
    out = xp.empty_like(x)
    out[0] = x[0]
    return out


def no_distance_yet(xp, x):
    return xp.minimum(xp.full_like(x, np.inf), xp.where(x > 0, x, np.inf))


HARMFUL = [
    *(plain_nan, overflow_then_nan, real_nan_under_a_mask, discarded_then_real),
    *(beside_garbage, written_through_an_alias, spoilt_argument, injected_infinity),
    *(masked_target, returned_as_a_number, several_outputs),
]
NEEDS_ELEMENTS = [discarded_beside_real, born_beside_a_harmless_nan, sliced_away, overwritten]
HARMLESS = [
    *(attention, returned_mask, masks_made_in_other_ways),
    *(discarded, cleaned_in_place, unfilled, no_distance_yet),
]
both = pytest.mark.parametrize("xp", [np, torch], ids=["numpy", "torch"])


def traced(program, xp, x=X):
    return jv.trace(lambda x: program(xp, x), xp.asarray(x.copy()), stats=True)


def text_of(record):
    return linecache.getline(record.file, record.line)


def by_counts(t):
    return nonfinite_path(t.graph, data_of(t).stats, data_of(t).read_stats, None)


@both
@pytest.mark.parametrize("program", HARMFUL + NEEDS_ELEMENTS)
def test_the_marked_line_is_blamed(program, xp):
    t = traced(program, xp)

    found = t.first_nonfinite()

    assert "# blame" in text_of(found)
    assert found.nan or found.inf
    path = data_of(t).nonfinite_path()
    assert path[0] == found.node
    assert path == sorted(set(path))
    assert found.node in t.graph.ancestors([path[-1]])


@both
@pytest.mark.parametrize("program", HARMFUL)
def test_counts_alone_agree(program, xp):
    t = traced(program, xp)
    assert by_counts(t)[0] == t.first_nonfinite().node


@both
@pytest.mark.parametrize("program", HARMLESS)
def test_nothing_harmless_is_blamed(program, xp):
    assert traced(program, xp).first_nonfinite() is None


@both
def test_a_fully_masked_row_blames_the_op_that_made_the_nan(xp):
    t = traced(lambda xp, x: softmax(xp, xp.where(x > 3, x, -np.inf)), xp)
    assert "# all masked" in text_of(t.first_nonfinite())
    assert by_counts(t)[0] == t.first_nonfinite().node


def test_a_fully_padded_sequence_blames_the_softmax():
    layer, x = nn.MultiheadAttention(4, 2, batch_first=True), torch.ones(2, 3, 4)
    padding = torch.tensor([[False, False, True], [True, True, True]])
    t = jv.trace(layer, jv.Args(x, x, x, key_padding_mask=padding), stats=True)
    assert t.first_nonfinite().op == "aten._softmax.default"


def test_a_mask_that_is_passed_in_is_not_blamed():
    mask = torch.zeros(3, 3)
    mask[1] = -torch.inf
    t = jv.trace(lambda x, mask: (x + mask).softmax(-1), (torch.asarray(X), mask), stats=True)
    assert t.first_nonfinite().op == "aten._softmax.default"


@both
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_input_is_named(xp, bad):
    x = X.copy()
    x[1, 1] = bad
    found = traced(attention, xp, x).first_nonfinite()
    assert (found.kind, found.label) == ("input", "x")


def test_arrays_that_are_cut_from_one_are_told_apart():
    def step(first, second):
        first /= first  # blame
        second += 1

    flat = np.arange(4.0)
    assert "# blame" in text_of(jv.trace(step, (flat[:2], flat[2:]), stats=True).first_nonfinite())


def test_the_record_has_the_frames_columns_and_the_path_is_connected():
    t = traced(plain_nan, np)
    assert list(t.first_nonfinite()._fields) == list(t.to_frame().columns)
    ops = [t.graph.nodes[node].op for node in data_of(t).nonfinite_path()]
    assert ops == ["numpy.sqrt", "numpy.matmul", "numpy.sum"]


def test_without_statistics_it_computes_the_values_again_or_says_why_not():
    x = X.copy()
    assert jv.trace(np.sqrt, x).first_nonfinite().op == "numpy.sqrt"
    assert jv.trace(np.exp, x).first_nonfinite() is None
    t = jv.trace(np.sqrt, x)
    x[...] = 1
    with pytest.raises(jv.JitvizError, match=r"(?s)stats=True.*has changed"):
        t.first_nonfinite()


def test_a_run_that_raised_is_searched_from_where_it_stopped():
    def checked(x):
        loss = x.sqrt().sum()  # blame
        assert torch.isfinite(loss)

    with pytest.raises(AssertionError):
        jv.trace(checked, torch.asarray(X), stats=True)
    assert "# blame" in text_of(jv.last_trace().first_nonfinite())


def test_what_a_caught_op_read_is_no_result_of_a_run_that_failed_later():
    def fails(x):
        logs = x.log()
        with contextlib.suppress(RuntimeError):
            logs.reshape(7, 11)
        torch.where(x > 0, logs, 0.0).view(7, 11)

    with pytest.raises(RuntimeError, match="invalid for input"):
        jv.trace(fails, torch.asarray(X), stats=True)
    assert jv.last_trace().first_nonfinite() is None


def test_a_block_may_leave_masks_and_discarded_values_alive():
    x = torch.asarray(X)
    with jv.tracing(stats=True) as t:
        mask = torch.full((3, 3), -torch.inf).triu(1)
        scores = x + mask
        logs = x.log()
        out = scores.softmax(-1) + torch.where(x > 0, logs, 0.0)
    assert out.isfinite().all()
    assert t.first_nonfinite() is None


def root_at_zero(x):
    return (x * x).sqrt().sum()  # blame


def hidden_log(x):
    logs = x.abs().log()  # blame
    return torch.where(x > 0, logs, 0.0).sum()


@pytest.mark.parametrize("program", [root_at_zero, hidden_log])
def test_a_nan_in_a_gradient_leads_to_its_forward_line(program):
    found = jv.trace(program, torch.asarray(X), stats=True, backward=True).first_nonfinite()
    assert found.stage == 1
    assert "# blame" in text_of(found)


def training_step(model, optimiser):
    x = torch.ones(4, 3)
    with jv.tracing(stats=True) as t:
        optimiser.zero_grad()
        model(x).square().mean().backward()
        optimiser.step()
    return t


def small_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 1))


@pytest.mark.parametrize("copied_bytes", [2**20, 0])
def test_a_bad_weight_is_named(monkeypatch, copied_bytes):
    monkeypatch.setattr("jitviz.capture.recorder.MAX_COPIED_WEIGHT_BYTES", copied_bytes)
    model = small_model()
    model[3].weight.data[0, 2] = torch.nan
    t = training_step(model, torch.optim.SGD(model.parameters(), 0.1))
    state = torch.get_rng_state()
    assert t.first_nonfinite().label == "model.3.weight"
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("foreach", [False, True])
def test_a_nan_that_reaches_only_a_weight_is_found(foreach):
    model = small_model()
    t = training_step(model, torch.optim.Adam(model.parameters(), eps=0, foreach=foreach))
    assert "addcdiv" in t.first_nonfinite().op


def test_a_transformer_is_clean_until_a_weight_overflows():
    config = transformers.GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=9)
    model = transformers.GPT2Model(config).eval()
    call = jv.Args(torch.tensor([[1, 2, 3]]), attention_mask=torch.tensor([[1, 1, 0]]))
    assert jv.trace(model, call, stats=True).first_nonfinite() is None

    model.h[1].mlp.c_fc.weight.data *= 1e30
    model.h[1].mlp.c_proj.weight.data *= 1e30
    assert jv.trace(model, call, stats=True).first_nonfinite().scope == "h.1.mlp.c_proj"
