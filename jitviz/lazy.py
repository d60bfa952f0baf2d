"""Lazy NumPy arrays, whose ops wait in a trie until `jv.mark_step()` or a read."""

from importlib import import_module

from jitviz.errors import UsageError, require
from jitviz.trie.counters import counters
from jitviz.trie.lazy.array import array
from jitviz.trie.lazy.queue import QUEUE

__all__ = ["array", "counters", "set_backend"]


def set_backend(name: str) -> None:
    """Run later steps, in all threads, on `"numpy"` (the default) or `"onnxruntime"`.

    ONNX Runtime takes the ops that it can, and its results differ from NumPy's by rounding.

    >>> jv.lazy.set_backend("onnxruntime")
    >>> np.asarray(jv.lazy.array([1.0, 2.0]) * 2)
    array([2., 4.])
    >>> jv.lazy.set_backend("numpy")
    """
    if name not in ("numpy", "onnxruntime"):
        raise UsageError(f'lazy steps run on "numpy" or "onnxruntime", not on {name!r}')
    backend = None
    if name == "onnxruntime":
        for module in ("onnxruntime", "onnx_ir"):
            require(module, "onnx")
        backend = import_module("jitviz.lowering.ort.from_numpy.lazy_steps").compile_step
    QUEUE.flush()
    QUEUE.backend = backend


def __dir__() -> list[str]:
    return __all__
