"""NumPy's lowerable functions on NaN, infinity, large and tiny values, and large integers."""

import warnings

import numpy as np
import onnx_ir
import onnxruntime
import pytest

import jitviz as jv
from jitviz.ir.tree import tree_values
from jitviz.lowering.ort.from_numpy.translator import translate
from tests.transforms.idioms import function_of
from tests.transforms.test_remove_writes import leaves

DTYPES = ["float64", "float32", "int64", "uint64", "int32", "int8", "uint8"]


def hard_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind != "f":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        sizes = [0, 1, 2, 3, 7, 8, 31, 63, 64, 100, 1000, 1_000_003, 2**24 + 1, 2**31, 2**32 + 1]
        sizes += [2**53 + 1, 2**53 + 2, high // 2, high // 2 + 2, high - 1, high, high + 1]
        values = {value for size in sizes for value in (size, -size) if low <= value <= high}
        return np.array(sorted(values), dtype)
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 1e-30, 1e-18, 1e-9, 1e-4, 0.1, 0.3, 0.5]
    sizes += [1 - info.epsneg, 1, 1 + info.eps, 1.5, 2, 2.5, 3, 6, 9, 20, 27, 100, 1000, 2.0**29]
    sizes += [np.log(info.max) + 0.3, 1e9, 1e15, 1e30, info.max / 2, info.max, np.inf]
    with np.errstate(over="ignore"):
        sizes = np.unique(np.array(sizes, np.float64).astype(dtype))
    return np.concatenate([-sizes[::-1], sizes, [dtype.type(np.nan)]])


def hard_inputs(dtype):
    """`x` is sorted, `a` and `b` hold every pair, and each row of `m` is a few values."""
    x = hard_values(dtype)
    a, b = (part.ravel() for part in np.meshgrid(x, x))
    random = np.random.default_rng(0)
    m = np.concatenate([random.choice(x, (150, 5)), np.repeat(x, 5).reshape(-1, 5)])
    # Long enough for a vectorised kernel, with one hard value in each row.
    wide = random.integers(1, 3, (len(x) * 2, 37)).astype(dtype)
    wide[np.arange(len(wide)), random.integers(0, 37, len(wide))] = np.tile(x, 2)
    return x, a, b, m, wide


def _calls(template, names):
    return [template.format(name) for name in names.split()]


def _lines(text):
    return text.strip().splitlines()


_REDUCING = """sum prod max min argmax argmin any all ptp sort median count_nonzero
nansum nanprod nanmax nanmin maximum.accumulate minimum.reduce"""

CASES = [
    *_calls(
        "np.{}(x)",
        """negative positive abs fabs sqrt cbrt square exp exp2 expm1 log log2 log10
        log1p sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh deg2rad
        degrees sign floor ceil trunc fix rint round nan_to_num isnan isinf isfinite isposinf
        isneginf signbit invert logical_not modf angle""",
    ),
    *_calls(
        "np.{}(a, b)",
        """add subtract multiply divide maximum minimum fmax fmin hypot arctan2 logaddexp
        remainder fmod floor_divide divmod copysign heaviside float_power equal not_equal less
        less_equal greater greater_equal bitwise_and bitwise_or bitwise_xor left_shift right_shift
        logical_and logical_xor isclose""",
    ),
    *_calls("special.{}(x)", "expit logit log_expit erf erfc ndtr log1p expm1"),
    *_calls("np.{}(m, 1)", _REDUCING),
    *_calls("np.{}(wide, 1)", _REDUCING + " mean nanmean var std nanvar cumsum cumprod"),
    *_calls("np.{}(wide.T.copy(), 0)", "sum prod max min argmax cumsum"),
    *_calls("x.astype(np.{})", "float64 float32 float16 bool"),
    *_calls("special.{}(wide * 1.0, axis=1)", "logsumexp softmax"),
    *_lines("""
a ** (b if b.dtype.kind == "f" else b & 63)
x**2, x**3, x**0, x**1, x**65
x**0.5, np.reciprocal(x * 1.0)
np.logaddexp2(a, b) + 9, special.log_softmax(wide * 1.0, axis=1) - 1
x**-1.0, 2.0**x, x**-2.0, x**1.5
special.xlogy(a, b)
y = np.log10(x.astype(float)); np.floor(y), np.ceil(y)
y = np.log2(x.astype(float)); np.floor(y), np.ceil(y)
np.maximum(x, 0), np.minimum(x, 0), np.clip(x, 0, 6), np.clip(a, b, 100)
x // 3, x % 3, x // -1, x % -1, np.fmod(x, -1)
x // 1, x * 1, x + 0, x / 1, x * 0, 1 / x * 3, x / 3
x << 3, x >> 3, 1 << x, 100 >> x
np.round(x, 1), np.round(x, -1)
x < 2**63, x == 2**64, x > -1, x >= -(2**70), x == 2**53 + 1, x < 0.1
a < b.astype(np.float64), a == b.astype(np.float32)
np.where(a < b, a, b), np.where(x, x, 1), np.select([a > 1], [b], 0)
np.argsort(m, 1, stable=True), np.argsort(a, stable=True)
np.quantile(m * 1.0, [0, 0.3, 1], 1)
np.diff(a), np.diff(m, 2)
np.logaddexp.reduce(m, 1), np.logaddexp.accumulate(m, 1)
k = wide[-3] if m.dtype.kind != "f" else np.ones(37); wide @ k, np.einsum("ij,j", wide, k)
np.maximum(wide @ np.ones((37, 20), m.dtype) + np.ones(20, m.dtype), 0), np.outer(x, x)
k = wide - wide.mean(-1, keepdims=True); k / np.sqrt((k**2).mean(-1, keepdims=True) + 1e-5) + 9
wide @ np.ones((37, 3), wide.dtype), np.convolve(wide[1], wide[-3, :3]), np.trace(wide)
la.norm(wide, axis=1), la.norm(wide, 1, 1), la.norm(wide, np.inf, 1)
np.average(wide, 1, np.arange(37) % 3), np.trapezoid(wide * 1.0)
np.gradient(x), np.polyval([1, 2], x), np.vander(x, 3)
np.searchsorted(x, a), np.searchsorted(x, a, "right"), np.searchsorted(x[-5:], a)
np.searchsorted(a, x, sorter=np.argsort(a)), x.searchsorted(3)
np.digitize(x, [-1, 0, 1]), np.digitize(x, [1, 0, -1], True), np.digitize(x, np.arange(20)[::-1])
np.isin(x, m[:3]), np.isin(x, m[0], invert=True), np.isin(x, np.arange(-5, 9))
np.interp(x, [-1, 0, 3], [1, 5, 2]), np.interp(np.arange(-2, 30) / 2, np.arange(len(x)), x)
np.histogram(x, np.arange(-3, 12)), np.histogram(x, 10, (-2, 3)), np.histogram(x, [0, 1, 100])
y = b.copy(); np.maximum.at(y, np.arange(len(a)) // 3, a); y
y = b.copy(); np.minimum.at(y, np.arange(len(a)) // 3, a); y
y = b.copy(); np.add.at(y, np.arange(len(a))[::-1], a); y
y = b.copy(); np.multiply.at(y, np.arange(len(a))[::-1], a); y
x[x > 0].max(), x[(x > 0) & (x < 9)].sum(), x[(x > 0) & (x < 9)].prod(), x[x < x].sum()
x[x < x].mean(), x[x < x].prod()
np.tril(m), np.pad(x, 1), np.diag(x), np.flatnonzero(x)
np.abs(a + 1j * b)
y = np.ones(len(m), m.dtype); np.maximum.at(y, np.arange(m.size) // 5, m.ravel()); y
y = np.ones(len(m), m.dtype); np.minimum.at(y, np.arange(m.size) // 5, m.ravel()); y
y = np.zeros(len(x), np.int64); np.add.at(y, np.arange(len(x)), x > 0); y
a < b.astype(np.int64) if a.dtype.kind == "u" else a, np.isin(x, np.arange(20, dtype=np.uint64))
np.sinc(x) + 1, np.unwrap(wide[:, :3] / 3 % 7), np.nanvar(m[:, :2], 1, ddof=1) >= 0
np.sum(wide), np.prod(m[:, :2] if m.dtype.kind == "f" else m, (0, 1)), m.sum((0, 1), keepdims=True)
np.sum(m, 1, np.int8 if m.dtype.kind != "f" else None), np.cumsum(m, 1, m.dtype), m.max(initial=5)
np.bincount(np.arange(len(x)) // 2, x, 40), np.cross(m[:, :3], [1, 0, 0]), np.kron(x, [1, 2])
np.clip(x, 1, 2**15 - 99).astype(np.uint8), np.clip(x * 1.0, 0, 1.5e19).astype(np.uint64)[:-1]
np.clip(x * 1.0, 0, 4e9).astype(np.uint32)[:-1], np.clip(x * 1.0, -9e18, 9e18).astype(np.int64)[:-1]
np.linspace(x[9], x[-9], 7), np.linspace(wide[0, 0], 99, 8, dtype=int), np.histogram(x[2:-3], 7)
"""),
]


def lowered(function, arguments):
    """The results of the translated model, in a default session."""
    graph = jv.trace(function, arguments).graph
    model = onnx_ir.to_proto(translate(graph).model)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feeds = {entry.name: array for entry, array in zip(model.graph.input, arguments, strict=True)}
    found = dict(zip(graph.outputs, session.run(None, feeds), strict=True))
    return [found[value] for _, value in tree_values(graph.result)]


def assert_close(actual, expected, dtype):
    """Integers must be equal, and floats must agree to most digits that `dtype` has."""
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected, strict=True)
        return
    size = min(d.itemsize for d in (expected.dtype, np.dtype(dtype)) if d.kind == "f")
    relative, tiny = {2: 4e-3, 4: 4e-6, 8: 1e-13}[size], np.finfo(expected.dtype).tiny
    np.testing.assert_allclose(actual, expected, relative, tiny, strict=True)


def is_checked(case, dtype):
    """False where NumPy has no such function for this dtype."""
    function, arguments = function_of(case, "x, a, b, m, wide"), hard_inputs(dtype)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        try:
            results = [np.asarray(leaf) for leaf in leaves(function(*arguments))]
        except (TypeError, OverflowError, ValueError):
            return False
        for actual, expected in zip(lowered(function, arguments), results, strict=True):
            assert_close(actual, expected, dtype)
    return True


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_hard_values_give_what_eager_gives(case):
    assert [dtype for dtype in DTYPES if is_checked(case, dtype)]


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_whole_roots_and_logarithms_are_whole(dtype):
    def undo(squares, cubes, twos, tens):
        return np.sqrt(squares), np.cbrt(cubes), np.log2(twos), np.log10(tens)

    info, k = np.finfo(dtype), np.arange(250)
    wanted = k, k, np.arange(info.minexp, info.maxexp), np.arange(-30, 31)
    powers = k**2, k**3, 2.0 ** wanted[2], [float(f"1e{n}") for n in wanted[3]]
    results = lowered(undo, tuple(np.array(power, dtype) for power in powers))
    for actual, expected in zip(results, wanted, strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("scale", [1e-60, 1, 1e60])
def test_determinants_and_complex_quotients_keep_float64s_range(scale):
    def function(m, z):
        return np.linalg.det(m), ((z[0] + 1j * z[1]) / (z[2] - 1j * z[3])).imag

    m = np.random.default_rng(0).normal(size=(5, 4, 4)) * scale
    m[0, :, 1] = 0
    arguments = m, m[1] * scale**3
    for actual, expected in zip(lowered(function, arguments), function(*arguments), strict=True):
        np.testing.assert_allclose(actual, expected, 1e-12)


@pytest.mark.parametrize(
    "case",
    [
        "np.searchsorted(x, y)",
        "np.digitize(y, x)",
        "np.interp(y, x, y)",
        "np.isin(y, x)",
        "np.histogram(y, x, weights=y)[0]",
        "np.einsum('i,j,j->i', x, y, y)",
        "np.convolve(x, y)",
        "np.correlate(x, y[:500], 'same')",
        "np.convolve(x > 0, (y[:900] * 9).astype(int), 'valid')",
    ],
)
def test_there_is_no_array_of_all_pairs(case):
    function, random = function_of(case, "x, y"), np.random.default_rng(0)
    x, y = random.normal(size=(2, 3000)).round(2)
    arguments = np.sort(x), y
    graph = translate(jv.trace(function, arguments).graph).model.graph
    largest = max(np.prod(list(value.shape)) for node in graph for value in node.outputs)
    assert largest < x.size * y.size / 10
    np.testing.assert_allclose(lowered(function, arguments)[0], function(*arguments), atol=1e-10)


@pytest.mark.parametrize("mode", ["full", "same"])
@pytest.mark.parametrize("taps", [4, 37])
def test_a_broken_tap_reaches_only_the_elements_that_it_overlaps(mode, taps):
    case = f"np.convolve(x, y, '{mode}'), np.correlate(y, x, '{mode}')"
    function, random = function_of(case, "x, y"), np.random.default_rng(0)
    for broken in ([np.nan], [np.inf], [-np.inf, np.inf], [np.inf, np.nan]):
        x, y = random.normal(size=taps + 9), random.normal(size=taps)
        x[2], x[-2], y[random.choice(taps, len(broken), replace=False)] = 0, np.inf, broken
        with np.errstate(invalid="ignore"):
            for actual, expected in zip(lowered(function, (x, y)), function(x, y), strict=True):
                np.testing.assert_allclose(actual, expected, 1e-10)
