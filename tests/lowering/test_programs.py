"""A lowered module gives what eager execution gives, or refuses."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import jitviz as jv
from tests.cases.numerical import transformer
from tests.cases.programs import PROGRAMS
from tests.compare import seed
from tests.lowering.models import assert_handles_add_up, error_of, handles_of, line_of, randn

BACKENDS = ["onnxruntime", "interpreter"]


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "lazy_modules"])
def test_tricky_programs(name, backend):
    seed(0)
    program = PROGRAMS[name]()
    traced = jv.trace(program.fn, *program.inputs())
    seed(1)
    args, kwargs = program.inputs()
    try:
        low = jv.lower(traced, backend)
        result = low(*args, **kwargs)
    except (jv.LoweringError, jv.ReplayError):
        assert program.may_refuse
        return
    seed(1)
    eager_args, eager_kwargs = program.inputs()
    expected = program.fn(*eager_args, **eager_kwargs)
    assert type(result) is type(expected)
    assert error_of([result, args], [expected, eager_args]) < 1e-5
    assert_handles_add_up(low)


def frozen(module):
    return module.eval().requires_grad_(False)


def fills_a_buffer(x):
    out = torch.empty(2, 5, 8)
    out[0], out[1] = x[1], 1
    out[:, 2] *= x[0, :2]
    return out


def changes_a_constant_after_reading_it(x):
    factor = torch.ones(8)
    first = x * factor
    factor += 1
    return first + x * factor


def routes_to_experts(x):
    rows, experts = x.flatten(0, 1), torch.arange(96.0).view(3, 8, 4).sin()
    choices, order = rows[:, :3].argmax(1).sort(stable=True)
    ends = choices.float().histc(3, 0, 2).cumsum(0, dtype=torch.int32)
    return functional.grouped_mm(rows[order], experts, offs=ends), x.histc(7, -1, 1)


def infers(module):
    return torch.inference_mode()(lambda x: module(x))


def with_padding(layer):
    return lambda x: layer(x, src_key_padding_mask=x[..., 0] > 1)


def attending(attention):
    return lambda x: attention(x, x, x)


IDIOMS = {
    "buffer": lambda: fills_a_buffer,
    "changing constant": lambda: changes_a_constant_after_reading_it,
    "nothing to compute": lambda: lambda x: (x, x, torch.ones(2)),
    "lstm": lambda: nn.LSTM(8, 5, 2, bidirectional=True, batch_first=True),
    "fused encoder layer": lambda: with_padding(
        frozen(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
    ),
    "fused attention": lambda: attending(frozen(nn.MultiheadAttention(8, 2, batch_first=True))),
    "inference mode": lambda: infers(frozen(nn.Sequential(nn.Linear(8, 4), nn.Dropout()))),
    "no float64 kernel": lambda: (
        lambda x: functional.conv1d(x.double(), torch.ones(1, 5, 2).double())
    ),
    "no bool kernel": lambda: lambda x: torch.where(x > 0, x > 1, x < -1),
    "many outputs": lambda: lambda x: (x.topk(2), x.max(1), x.var(0), x.argmin()),
    "unique": lambda: lambda x: x * torch.unique((x * 0).long()).numel(),
    "selected": lambda: lambda x: x.masked_select(x[0].abs() >= 0),
    "adaptive pools": lambda: (
        lambda x: (
            functional.adaptive_max_pool2d(x, (3, 4)),
            functional.adaptive_avg_pool3d(x[None], (1, 2, 3)),
            functional.interpolate(x[None], (7, 11), mode="nearest-exact"),
            functional.interpolate(x, scale_factor=1.7, mode="nearest-exact"),
        )
    ),
    "ranks": lambda: (
        lambda x: (
            (x.median(), x.median(2), x.kthvalue(2, 1, True), x.aminmax(), x.aminmax(dim=1)),
            torch.searchsorted(x.sort().values, x, right=True),
            torch.bucketize(x, torch.linspace(-1, 1, 5)),
        )
    ),
    "scans": lambda: lambda x: (x.cumprod(1), x.cummax(2).values, (x * 99).logcumsumexp(1)),
    "pairs": lambda: lambda x: (torch.cdist(x, x + 1, 1), functional.bilinear(x, x, x.mT @ x)),
    "distribution": lambda: lambda x: torch.distributions.Normal(x, x.exp()).log_prob(x * 2),
    "experts": lambda: routes_to_experts,
    "small index": lambda: lambda x: x.scatter_add(2, torch.zeros(2, 5, 1).long(), x),
    "numpy on constants": lambda: lambda x: x + torch.from_numpy(np.sinc(np.arange(8, dtype="f"))),
    "seeded draws": lambda: lambda x: x + torch.tensor(np.random.default_rng(3).random(8, "f")),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", IDIOMS)
def test_pytorch_idioms(name):
    seed(0)
    fn = IDIOMS[name]()
    low, x = jv.lower(jv.trace(fn, randn(2, 5, 8))), randn(2, 5, 8, seed=1)
    assert error_of(low(x), fn(x)) < 1e-5
    frame, debugger = low.compare(x), low.debug(x)
    assert frame.empty == (name == "nothing to compute") and (frame.error <= 1e-5).all()
    assert_handles_add_up(low)
    debugger.resume()
    for handle in frame.handle[frame.op.str.contains(r"copy_|mul_|select|slice")]:
        assert error_of(debugger.value(handle), debugger.source_value(handle)) < 1e-5


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(("backend", "precision"), [*zip(BACKENDS, ["fp32", "fp16"], strict=True)])
def test_an_encoder_that_nests_its_padded_batch(backend, precision):
    def batch(*lengths):
        padding = torch.arange(5) >= torch.tensor(lengths)[:, None]
        return {"src": randn(2, 5, 8, seed=sum(lengths)), "src_key_padding_mask": padding}

    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = frozen(nn.TransformerEncoder(layer, 2, nn.LayerNorm(8)))
    low = jv.lower(jv.trace(encoder, kwargs=batch(4, 2)), backend, precision=precision)
    within = 1e-5 if precision == "fp32" else 1e-2
    assert error_of(low(**batch(3, 5)), encoder(**batch(3, 5))) < within
    assert low.compare(**batch(3, 5)).error.max() < within
    assert handles_of(low, scope="layers.0") and handles_of(low, scope="layers.1")
    padded_on_the_left = {name: item.flip(1) for name, item in batch(3, 5).items()}
    with pytest.raises(jv.ReplayError):
        low(**padded_on_the_left)


def test_numpy_feeds_pytorch():
    def fn(a):
        return torch.from_numpy(np.tanh(a) * 2).relu() + 1, a + 1

    a = np.linspace(-1, 1, 5, dtype=np.float32)
    tensor, array = jv.lower(jv.trace(fn, a * 2))(a)
    torch.testing.assert_close(tensor, fn(a)[0])
    np.testing.assert_array_equal(array, a + 1, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_numpy_transformer(dtype):
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=shape).astype(dtype) / 4 for shape in ((50, 16), (16, 48), (16, 32))]
    low = jv.lower(jv.trace(transformer, (np.arange(7), *weights)))
    tokens = rng.integers(0, 50, 7)
    result, expected = low(tokens, *weights), transformer(tokens, *weights)
    assert result.dtype == expected.dtype
    assert error_of(result, expected) < 1e-4
    assert_handles_add_up(low)


def test_bfloat16_is_computed_wider_and_comes_back():
    x = randn(3, 4).bfloat16()
    result = jv.lower(jv.trace(lambda x: (x @ x.T).softmax(-1), x))(x)
    torch.testing.assert_close(result, (x @ x.T).softmax(-1), atol=0.01, rtol=0)


STEPS = {
    "scale": lambda a, b: a * b,
    "view": lambda a, b: a.T,
    "write": lambda a, b: np.add(a, b, out=a),
    "write a row": lambda a, b: a.__setitem__(1, b[0]) or a,
    "constant": lambda a, b: np.ones((3, 3)),
}


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 9), st.integers(0, 9))),
    st.sampled_from(BACKENDS),
)
def test_any_mix_of_views_writes_and_constants(steps, backend):
    def fn(x):
        pool = [x, np.zeros((3, 3))]
        for name, first, second in steps[:8]:
            pool.append(STEPS[name](pool[first % len(pool)], pool[second % len(pool)]))
        return pool[len(pool) // 2] + 0, pool[-1]

    low = jv.lower(jv.trace(fn, np.ones((3, 3))), backend)
    for start in range(2):  # a second call must not see what the first wrote
        x = np.arange(start, start + 9.0).reshape(3, 3)
        eager = x.copy()
        assert error_of([low(x), x], [fn(eager), eager]) < 1e-12


def test_weights_are_frozen_when_lowered():
    net, x = nn.Linear(4, 4), randn(2, 4)
    traced = jv.trace(net, x)
    net.weight.data += 1
    low, expected = jv.lower(traced, "interpreter"), net(x)
    net.weight.data += 1
    torch.testing.assert_close(low(x), expected)


def shrink(x):
    x += 1
    if x.sum() > 0:
        return x / 2
    return x


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_guard_is_checked_at_each_call_before_any_write(backend):
    low = jv.lower(jv.trace(shrink, np.ones(3)), backend)
    np.testing.assert_array_equal(low(np.full(3, 3.0)), [2, 2, 2])
    x = np.full(3, -5.0)
    for call in (low, low.compare, low.profile):
        with pytest.raises(jv.ReplayError, match=r"another branch(.|\n)*if x.sum\(\) > 0"):
            call(x)
    np.testing.assert_array_equal(x, [-5, -5, -5])
    assert_handles_add_up(low)


def test_a_shape_that_depends_on_the_data_is_checked():
    low = jv.lower(jv.trace(lambda x: x[x > 0] * 2, torch.tensor([1.0, -1, 2])))
    assert low(torch.tensor([-1.0, 3, 4])).tolist() == [6, 8]
    with pytest.raises(jv.ReplayError, match="shape depends on the data"):
        low(torch.ones(3))


def test_other_inputs_are_refused_with_the_mend(conv_low, tagger_low, images, ids):
    with pytest.raises(jv.ReplayError, match=r"\(2, 3, 8, 8\)(.|\n)*jv.lower\(jv.trace"):
        conv_low(images[0][:1])
    with pytest.raises(jv.ReplayError, match="dtype"):
        conv_low(images[0].double())
    with pytest.raises(jv.ReplayError, match=r"scale was 2\.0"):
        tagger_low(ids, scale=3.0)


def test_other_strides_do_not_matter_without_writes(conv_net, conv_low, images):
    image = images[1].contiguous(memory_format=torch.channels_last)
    assert error_of(conv_low(image), conv_net(image)) < 1e-5


def test_other_strides_are_refused_where_they_decide_a_write():
    def fn(x):
        x.reshape(-1)[0] = 7
        return x + 1

    low = jv.lower(jv.trace(fn, np.zeros((2, 2))))
    with pytest.raises(jv.ReplayError, match="strides"):
        low(np.zeros((2, 2)).T)


class Troubled(nn.Module):
    def __init__(self):
        super().__init__()
        self.drop = nn.Dropout()

    def forward(self, x):
        spectrum = torch.linalg.eigvalsh(x @ x.T)
        first = x.tolist()[0][0]
        return self.drop(torch.special.bessel_j0(x)) + spectrum.sum() + first


@pytest.mark.slow
def test_one_error_lists_all_that_cannot_be_lowered():
    with pytest.raises(jv.LoweringError, match="4 ops") as raised:
        jv.lower(jv.trace(Troubled(), randn(3, 4)))
    for text in ("eigh", "tolist", "bessel_j0", " in drop: it draws"):
        assert text in str(raised.value)
    for text in ("eigvalsh", "tolist", "bessel_j0"):
        assert f"line {line_of(Troubled, text)}," in str(raised.value)


class Recurrent:
    def __init__(self):
        self.state = np.zeros(3)

    def step(self, x):
        self.state = self.state + x
        return self.state * 2

    def store(self, x):
        self.state = x * 2
        return x + 1

    def read(self, x):
        return self.state + x


@pytest.mark.parametrize("methods", [["step"], ["read", "store"]])
def test_rebound_state_is_refused(methods):
    module = jv.trace_module(Recurrent(), dict.fromkeys(methods, np.ones(3)))
    with pytest.raises(jv.LoweringError, match="changes the state state"):
        jv.lower(module, "interpreter")


def test_written_state_is_refused():
    with pytest.raises(jv.LoweringError, match=r"running_mean.*\.eval\(\)"):
        jv.lower(jv.trace(nn.BatchNorm1d(4), randn(3, 4)), "interpreter")


@pytest.mark.parametrize(
    "draw",
    [lambda: np.random.rand(3), lambda: np.random.default_rng().random(3), lambda: random.random()],
)
def test_random_numbers_are_never_baked_in(draw):
    with pytest.raises(jv.LoweringError, match="random numbers"):
        jv.lower(jv.trace(lambda x: x + draw(), np.ones(3)), "interpreter")


@pytest.mark.parametrize("ones", [np.ones, torch.ones])
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_lowered_call_inside_a_trace_is_no_constant(ones, backend):
    low = jv.lower(jv.trace(lambda x: x * 2, ones(3)), backend)
    traced = jv.trace(lambda x: low(x + 1) + 1, ones(3))
    assert traced.result.tolist() == [5, 5, 5]
    with pytest.raises(jv.ReplayError):
        traced(ones(3) * 2)


def test_a_negative_embedding_index_fails_as_in_pytorch(tagger_low, ids):
    with pytest.raises(jv.BackendError, match="secret_table"):
        tagger_low.embed(-ids)


def test_forked_work_lowers():
    def fn(x):
        return jv.wait(jv.fork(np.tanh, x)) + jv.wait(jv.fork(np.exp, x))

    x = np.arange(3.0)
    assert error_of(jv.lower(jv.trace(fn, x * 2))(x), np.tanh(x) + np.exp(x)) < 1e-12


def test_a_block_lowers():
    with jv.tracing() as traced:
        x = traced.input(np.ones(3), "x")
        y = np.exp(x) + 1
    x = np.arange(3.0)
    assert error_of(jv.lower(traced)(x=x), traced(x=x)) < 1e-12
    assert y.shape == (3,)


def test_a_saved_trace_lowers(conv_net, conv_trace, images, tmp_path):
    conv_trace.save(tmp_path / "net.jvt")
    low = jv.lower(jv.load(tmp_path / "net.jvt"), "interpreter")
    assert error_of(low(images[1]), conv_net(images[1])) == 0
    conv_trace.save(tmp_path / "net.jvt", weights=False)
    with pytest.raises(jv.JitvizError, match="weights=True"):
        jv.lower(jv.load(tmp_path / "net.jvt"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "tvm"}, "no back end 'tvm'"),
        ({"precision": "fp8"}, "no precision 'fp8'"),
        ({"backend": "interpreter", "precision": "int8"}, "no precision 'int8'"),
        ({"providers": ["WarpExecutionProvider"]}, "CPUExecutionProvider"),
        ({"precision": "int8"}, "calibration"),
        ({"precision": "int8", "calibration": randn(2, 3, 8, 8)}, "list of samples"),
        ({"precision": "int8", "calibration": [randn(1)]}, "shape"),
        ({"precision": "fp16", "keep_fp32": ["haed"]}, "Did you mean 'head'"),
        ({"precision": "fp16", "keep_fp32": [10_000]}, "no handle 10000"),
        ({"precision": "fp16", "keep_fp32": [1.5]}, "neither a handle"),
    ],
)
def test_wrong_options(conv_trace, options, message):
    with pytest.raises(jv.JitvizError, match=message):
        jv.lower(conv_trace, **options)


def test_a_model_must_be_traced_first(conv_net):
    with pytest.raises(jv.JitvizError, match="Trace it first"):
        jv.lower(conv_net)
