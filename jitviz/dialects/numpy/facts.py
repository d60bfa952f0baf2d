"""The facts of NumPy's and SciPy's ops, and of what Python reads from an array."""

from typing import ClassVar

from jitviz.dialects.facts import OpInfo, named, starting
from jitviz.dialects.numpy.ops import function_named

_GLOBAL_STATES = (
    *("python.random_state", "python.set_random_state"),
    *("python.numpy_random_state", "python.set_numpy_random_state"),
)


class NumpyOpInfo(OpInfo):
    READINGS: ClassVar = {
        **dict.fromkeys(("numpy.ndarray.item", "python.float"), "item"),
        **dict.fromkeys(("python.int", "python.index"), "int"),
        **dict.fromkeys(("python.shape", "numpy.shape"), "shape"),
        **{"python.bool": "bool", "numpy.ndim": "ndim"},
        **{"numpy.array_equal": "equal", "numpy.allclose": "allclose"},
    }
    INITIALISED: ClassVar = {"numpy.empty_like": "numpy.zeros_like"}
    REFUSALS: ClassVar = {
        "python.random_state": (
            "the traced code drew from Python's random module, which would give other numbers now",
            "Draw with NumPy or PyTorch, whose draws are recorded.",
        ),
        "python.numpy_random_state": (
            "a library drew from np.random, which would give other numbers now",
            "Draw in your own code, whose draws are recorded, or give the library a seed.",
        ),
    }

    rearranges = starting("numpy.transpose", "numpy.ndarray.reshape")
    may_alias = named(
        *("reshape", "ravel", "astype", "array", "asarray", "asanyarray"),
        *("ascontiguousarray", "asfortranarray"),
    )
    has_workspace = named(
        *("std", "var", "norm", "median", "percentile", "quantile", "cov", "corrcoef", "unique"),
        *("nanstd", "nanvar", "nanmean", "nansum", "nanmedian", "nanpercentile", "nanquantile"),
        *("isclose", "allclose", "isin", "logsumexp", "softmax", "log_softmax"),
        *("svd", "qr", "eig", "eigh", "inv", "pinv", "solve", "lstsq", "det", "slogdet"),
        *("fft", "ifft", "fft2", "ifft2", "fftn", "ifftn", "rfft2", "irfft2", "rfftn", "irfftn"),
        *("einsum", "tensordot", "multi_dot", "matrix_power", "cross", "polyval", "sinc"),
        *("gradient", "diff", "average", "trapezoid", "unwrap", "nan_to_num", "histogram"),
        *("nanargmax", "nanargmin", "nancumsum", "nancumprod", "nanprod", "argwhere"),
        *("setdiff1d", "intersect1d", "union1d", "setxor1d", "histogram2d", "histogramdd"),
    )
    is_random = starting("numpy.random.", *_GLOBAL_STATES)
    is_kept = starting("numpy.random.")
    has_hidden_state = starting("numpy.random.", *_GLOBAL_STATES)
    reads_types_only = named("iscomplexobj", "isrealobj", "size", "can_cast")

    def __init__(self, op: str) -> None:
        super().__init__(op)
        if op.startswith(("numpy.", "scipy.")):
            self.stem = op.rpartition(".")[2]

    @property
    def is_array_op(self) -> bool:
        # SciPy need not be installed to view a file.
        return self.op.startswith("scipy.special.") or function_named(self.op) is not None
