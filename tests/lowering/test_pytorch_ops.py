"""Ops that PyTorch's exporter or ONNX Runtime get wrong, element by element against eager.

Each is traced on plain numbers, so that the check in `jv.lower` sees none of the hard ones.
"""

from functools import partial

import pytest
import torch
import transformers
from torch import inf, nan, nn
from torch.nn import functional
from torch.utils import _pytree as pytree

import jitviz as jv
from tests.lowering.models import randn

pytestmark = pytest.mark.slow

EXTREMES = [0, 1e-30, 1e-8, 1e-3, 0.5, 1, 3, 8, 15, 20, 80, 1000, 1e10, 1e30, inf, nan]


def assert_lowers_rightly(function, plain, *hard, rtol=1e-4, atol=1e-36):
    low = jv.lower(jv.trace(function, plain.clone()), threads=1)
    for x in (plain, *hard):
        expected = pytree.tree_leaves(function(x.clone()))
        found = pytree.tree_leaves(low(x.clone()))
        torch.testing.assert_close(found, expected, rtol=rtol, atol=atol, equal_nan=True)
    return low


def holed(*shape):
    """With ties, and with NaN and infinity in some rows."""
    x = (randn(*shape, seed=1) * 2).round()
    x.view(-1)[3::17], x.view(-1)[5::29], x.view(-1)[7::31] = nan, inf, -inf
    return x


def test_functions_keep_their_digits_at_the_extremes():
    def functions(x):
        target = torch.ones_like(x)
        return (
            (x.log1p(), x.expm1(), x.sigmoid(), x.sigmoid().log(), functional.logsigmoid(x)),
            functional.binary_cross_entropy_with_logits(x, target, reduction="none"),
            (x.erfc(), x.clone().expm1_(), x.sign(), x.clamp(min=0)),
            (x.lgamma(), x.digamma(), x.logit(0.1), x.view(4, -1).double().log_softmax(1)),
            (x.log10().floor(), torch.log2(x, out=torch.empty_like(x)).ceil()),
        )

    x = torch.tensor([EXTREMES, [-number for number in EXTREMES]])
    assert_lowers_rightly(functions, randn(*x.shape), x)
    # PyTorch 2.6's own `elu` loses its digits near 0.
    elu = assert_lowers_rightly(functional.elu, randn(*x.shape))
    expected = torch.where(x > 0, x, x.expm1())
    torch.testing.assert_close(elu(x), expected, rtol=1e-4, atol=1e-36, equal_nan=True)


def test_pairs_of_extremes():
    def functions(x):
        a, b = x[:, None], x
        return (
            (a.fmax(b), a.fmin(b), a.atan2(b), a.hypot(b), a.copysign(b), a.clamp(min=b)),
            (a.logaddexp(b), a.logaddexp2(b), a % b, a // b, a.heaviside(b)),
        )

    x = torch.tensor([0, 0.1, 1, -1, 3, -7.5, inf, -inf, nan])
    assert_lowers_rightly(functions, randn(len(x)), x, atol=1e-6)


def test_reductions_and_ranks_keep_nan():
    def reductions(x):
        return (
            (x.amax(1), x.amin(), x.max(), x.min(0), x.max(1), x.argmax(1), x.argmin()),
            (x.aminmax(dim=0), x.norm(inf, 1), x.cummax(1), x.cummin(0), x.sort(stable=True)),
            (x.median(1).values, x.nanmedian(1).values, x.diagonal(1), x.trace()),
        )

    assert_lowers_rightly(reductions, randn(7, 9), holed(7, 9))


def test_pools_keep_nan_and_infinity():
    def pools(x):
        return (
            functional.max_pool2d(x, 3, 2, 1),
            functional.max_pool2d(x, 2, dilation=2, ceil_mode=True),
            functional.max_pool1d(x[0], 2),
            functional.max_pool3d(x, 2, 1),
            functional.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
            functional.adaptive_max_pool2d(x, (3, 4), return_indices=True),
            functional.adaptive_max_pool1d(x[0], 4),
        )

    shape = (2, 2, 8, 7)
    assert_lowers_rightly(pools, randn(*shape), holed(*shape), torch.full(shape, -inf))


def test_an_overflow_in_fp16_is_not_hidden_by_a_pool():
    def pooled(x):
        return functional.max_pool2d(x * x - x * x, 2), (x * x - x * x).amax()

    x = torch.tensor([[[1.0, 300.0], [2.0, 3.0]]])
    assert all(part.isnan().all() for part in jv.lower(jv.trace(pooled, x), precision="fp16")(x))


def test_integers_keep_every_bit():
    def arithmetic(x):
        return (
            (x.sum(), x.sum(0), x.prod(1), x.int().sum(1, dtype=torch.int32), x.trace()),
            (x**3, 3 ** (x % 40), x % 1_000_003, x // 7, x.div(-7, rounding_mode="trunc")),
            (x.relu(), x.floor(), x.clamp(min=2**60 + 1), x.addmm(x, x), x.cumprod(1), x.amax(1)),
        )

    x = torch.tensor([[2**60 + 3, -(2**55) - 1], [2**31 + 39, 2**53 + 1]])
    assert_lowers_rightly(arithmetic, torch.tensor([[1, 2], [3, -4]]), x, rtol=0, atol=0)


def test_options_that_change_an_op():
    def options(x):
        return (
            functional.avg_pool2d(x, 2, divisor_override=1),
            functional.avg_pool2d(x, 3, 2, 1, ceil_mode=True, divisor_override=5),
            functional.grid_sample(x, x[..., :2] * 1e9, padding_mode="border", align_corners=True),
            functional.avg_pool3d(x, 2, padding=1, divisor_override=3),
            torch.var_mean(x, 1, correction=0),
        )

    assert_lowers_rightly(options, randn(2, 4, 6, 7), atol=1e-6)


def test_resizing_by_a_scale_that_rounds():
    def resized(x):
        resize = partial(functional.interpolate, scale_factor=1.7)
        return (
            (resize(x[0], mode="linear"), resize(x[None], scale_factor=0.6, mode="trilinear")),
            [resize(x, mode=mode) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")],
            resize(x, scale_factor=0.45, mode="bicubic", antialias=True),
            resize(x, scale_factor=0.6, mode="bilinear", antialias=True, align_corners=True),
        )

    assert_lowers_rightly(resized, randn(2, 4, 6, 7), atol=1e-5)


def test_scatters_reduce_as_asked():
    index = torch.tensor([[0, 0, 2, 0], [3, 1, 1, 3]])

    def scatters(x):
        return [
            x[2:].clone().scatter_reduce_(1, index, x, reduce, include_self=include_self)
            for reduce in ("sum", "prod", "mean", "amax", "amin")
            for include_self in (True, False)
        ]

    assert_lowers_rightly(scatters, randn(4, 5), holed(4, 5), atol=1e-6)


def test_writes_to_a_diagonal():
    def written(x):
        shifted = x.clone()
        shifted.diagonal(1).add_(1)
        return shifted, (x * 2).fill_diagonal_(-inf), x.T.clone().fill_diagonal_(0)

    assert_lowers_rightly(written, randn(5, 5), holed(5, 5))


def test_norms_in_training_use_and_update_the_batchs_statistics():
    def norms(x):
        mean, variance = torch.zeros(3), torch.ones(3)
        return (
            functional.batch_norm(x, mean, variance, x[0, :, 0], x[1, :, 0], training=True),
            functional.instance_norm(x, mean, variance, momentum=0.3),
            functional.batch_norm(x, None, None, training=True),
            nn.InstanceNorm1d(3)(x),
            (mean, variance, functional.batch_norm(x, mean, variance)),
        )

    assert_lowers_rightly(norms, randn(4, 3, 5), randn(4, 3, 5, seed=1) * 3 + 2, atol=1e-5)


def test_the_gradient_of_a_weighted_loss():
    def gradient(x):
        x, weight = x.detach().requires_grad_(), torch.tensor([1.0, 2.0, 5.0])
        loss = functional.cross_entropy(x, torch.tensor([2, -100, 0, 1]), weight)
        return loss.detach(), torch.autograd.grad(loss, x)

    assert_lowers_rightly(gradient, randn(4, 3), randn(4, 3, seed=1), atol=1e-6)


def test_a_query_that_may_see_no_key_gives_zeros():
    def attend(x):
        visible = x[:, :1, None, :, 0] > -9
        mask = visible & torch.ones(4, 4, dtype=torch.bool).tril()
        return (
            functional.scaled_dot_product_attention(x, x, x, mask),
            functional.scaled_dot_product_attention(x, x, x, mask.float().log()),
            functional.scaled_dot_product_attention(x[:, 0], x[:, 0], x[:, 0], mask[:, 0]),
        )

    padded_on_the_left = randn(2, 2, 4, 8, seed=1)
    padded_on_the_left[0, :, :2, 0] = -10
    assert_lowers_rightly(attend, randn(2, 2, 4, 8), padded_on_the_left, atol=1e-5)


def test_gpt_2_on_a_batch_that_is_padded_on_the_left():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2, use_cache=False)
    model, ids = transformers.GPT2Model(config).eval(), torch.randint(50, (2, 6))
    right = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    assert_lowers_rightly(
        lambda mask: model(ids, attention_mask=mask)[0], right, right.flip(1), atol=1e-5
    )


@pytest.mark.parametrize("select", [torch.nonzero, lambda x: x[x > 0] * 2])
def test_a_selection_that_was_empty_is_still_checked(select):
    low = assert_lowers_rightly(select, torch.zeros(2))
    with pytest.raises((jv.ReplayError, jv.BackendError)):
        low(torch.ones(2))


def test_searches():
    def searches(x):
        table = x[:3].sort().values
        return (
            (torch.searchsorted(table, x[3:]), torch.searchsorted(table[0], x, right=True)),
            torch.searchsorted(x[0], x, sorter=x[0].argsort(), out_int32=True),
            (torch.isin(x, x[0]), torch.isin(x, x[0, :3], invert=True), torch.isin(x, 1.0)),
            (torch.bucketize(x, torch.linspace(-2, 2, 9)), x.histc(5, -2, 2)),
        )

    assert_lowers_rightly(searches, randn(6, 11), holed(6, 11))


def test_a_search_of_a_long_table_takes_no_quadratic_memory():
    def search(x):  # comparing all pairs would take 250 GB
        return torch.searchsorted(x.sort().values, x), torch.isin(x, x[::2])

    assert_lowers_rightly(search, randn(500_000))


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_mended_ops_run_in_every_precision(precision):
    def head(x):
        pooled = functional.max_pool2d(functional.conv2d(x, torch.ones(2, 2, 1, 1)), 2)
        return pooled.amax(1).sigmoid().log1p().expm1()

    x = randn(1, 2, 4, 4)
    low = jv.lower(jv.trace(head, x), precision=precision, calibration=[x])
    torch.testing.assert_close(low(x), head(x), rtol=0.03, atol=0)


def test_as_strided_reads_memory_as_it_lies():
    def views(x):
        turned, doubled = x.view(2, 4).t() * 2, x * 2
        return (
            turned.as_strided((2, 2), (2, 1)) + 0,
            doubled[2:4].as_strided((2, 2), (3, 1)) + 0,
            doubled[2:].as_strided((2, 2), (2, 1), 1) + x.as_strided((2, 2), (2, 1), 3),
        )

    low = assert_lowers_rightly(views, randn(8), randn(8, seed=2))
    with pytest.raises(jv.ReplayError, match="storage offset"):
        low(randn(10)[2:])
    with pytest.raises(jv.LoweringError, match="as_strided"):
        jv.lower(jv.trace(views, randn(10)[2:]))


def test_linear_interpolation_keeps_a_nan_in_its_own_channel():
    def resized(x):
        resize = partial(functional.interpolate, x, mode="linear")
        return resize(scale_factor=2), resize(size=4, align_corners=True)

    x = randn(3, 3, 6, seed=1)
    x[1, 1] = nan
    assert_lowers_rightly(resized, randn(3, 3, 6), x, atol=1e-6)


@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_nan_reaches_the_later_steps_of_an_lstm(bidirectional):
    lstm = nn.LSTM(4, 3, bidirectional=bidirectional).eval().requires_grad_(False)

    def states(x):
        start = x[: 1 + bidirectional, :, :3].flip(1).contiguous()
        return lstm(x), lstm(x[2:], (start * 0.5, start.tanh()))

    x = randn(5, 4, 4, seed=1)
    x[3, 1, 2] = x[0, 0, 0] = nan
    assert_lowers_rightly(states, randn(5, 4, 4), x, atol=1e-5)


def test_a_picture_in_bytes_is_resized_to_within_a_level():
    def resized(x):
        return [
            functional.interpolate(x, size, mode=mode, antialias=smooths)
            for mode in ("bilinear", "bicubic")
            for size, smooths in (((5, 7), True), ((23, 16), True), ((11, 29), False))
        ]

    plain, harsh = randn(2, 1, 3, 16, 16)
    pictures = (plain.sigmoid() * 255).byte(), (harsh > 0).byte() * 255
    assert_lowers_rightly(resized, *pictures, rtol=0, atol=1)


def test_an_instance_norm_does_not_overflow_in_fp16():
    x = randn(1, 2, 128, 128) + 10  # each channel sums to more than fp16 holds
    low = jv.lower(jv.trace(functional.instance_norm, x), precision="fp16")
    torch.testing.assert_close(low(x), functional.instance_norm(x), rtol=0, atol=0.03)


def test_lerp_and_ldexp_take_any_layout_and_dtype():
    def functions(x):
        whole = (x * 3).long()
        return (
            (
                x.T.lerp(x, 0.3),
                x[0].lerp(x.T, x.T),
                x[0, 0].lerp(x.T, x),
                x.T.clone().lerp_(x, x.T),
            ),
            (x.ldexp(whole), whole.ldexp(x), whole.ldexp(whole), x.double().ldexp(whole * 50)),
        )

    assert_lowers_rightly(functions, randn(4, 4), randn(4, 4, seed=1), atol=1e-6)
