"""Recording the arrays that the user's code allocates, converts or draws.

No dispatch protocol sees `np.zeros(3)`. While a trace runs, the user's own code in that thread
gets a recording stand-in for such a function. Libraries and other threads get the real one.
"""

import json
import sys
from functools import cache, partial, wraps
from types import FrameType, ModuleType
from typing import Any

import numpy as np

from jitviz.capture.bytecode import is_loading, is_loading_to_call
from jitviz.capture.call_hook import HOOK
from jitviz.capture.libraries import is_followed
from jitviz.capture.patches import Cleanup, Patch, SharedPatch, interception, set_attribute
from jitviz.capture.recorder import THREAD, Recorder, recording
from jitviz.dialects import plain
from jitviz.dialects.numpy import effects, ops
from jitviz.dialects.numpy.capture.arguments import innermost_recorder
from jitviz.dialects.numpy.capture.calls import apply
from jitviz.dialects.numpy.capture.stand_ins import TracedNumber
from jitviz.dialects.numpy.capture.traced import Traced, call_untraced, is_plain_numbers, release
from jitviz.dialects.numpy.dialect import is_generator
from jitviz.dialects.numpy.ops import Function
from jitviz.ir import Array, map_leaves

_MAY_RETURN_ARGUMENT = ("array", "asarray", "asanyarray", "ascontiguousarray", "asfortranarray")
_READERS = ("load", "loadtxt", "genfromtxt", "fromfile")
_READS_ARCHIVE = np.lib.npyio.NpzFile.__getitem__.__code__
_SCALAR_TYPES = (
    *("float16", "float32", "float64", "complex64", "complex128", "bool_", "intp"),
    *("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
)


def _recording(op: str, original: Function) -> Function:
    @wraps(original, updated=())
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return _record(op, original, args, kwargs, sys._getframe(1))

    return stand_in


def _record(op: str, original: Function, args: Any, kwargs: Any, frame: FrameType) -> Array:
    recorders = recording()
    holder = innermost_recorder((args, kwargs))
    if holder is None and not (recorders and is_followed(frame)):
        return original(*args, **kwargs)
    for recorder in recorders:
        recorder.stand_ins.expect()
    if HOOK.in_library:
        return call_untraced(HOOK.in_library, original, args, kwargs)
    if args and type(args[0]) is np.ndarray and op.removeprefix("numpy.") in _MAY_RETURN_ARGUMENT:
        converted = original(*args, **kwargs)
        if np.may_share_memory(converted, args[0]):
            return converted  # an array that is only passed through stays the user's own
    if op == "numpy.random.default_rng" and args and is_generator(plain(args[0])):
        return args[0] if isinstance(args[0], np.random.Generator) else original(*args)
    function = original
    for recorder in recorders or filter(None, [holder]):
        function = partial(_apply_in, recorder, op, function, frame)
    return function(*args, **kwargs)


def _apply_in(
    recorder: Recorder, op: str, function: Function, frame: FrameType, /, *args: Any, **kwargs: Any
) -> Any:
    written = effects.written_by(op, args, kwargs)
    return apply(op, function, args, kwargs, frame, written, recorder)


def _reading(original: Function) -> Function:
    """What a block reads from a file is an input, since no variable held it before."""

    @wraps(original, updated=())
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        data, frame = original(*args, **kwargs), sys._getframe(1)
        if frame.f_code is _READS_ARCHIVE:
            frame = frame.f_back or frame
        if is_plain_numbers(data) and is_followed(frame):
            for recorder in recording():
                if recorder.inputs.take:
                    data = recorder.inputs.take(data)
        return data

    return stand_in


def _new_array(*args: Any, **kwargs: Any) -> Any:
    """`np.ndarray(shape, dtype)`."""
    if len(args) > 2 or kwargs.keys() - {"shape", "dtype", "order"}:
        return call_untraced("numpy.ndarray", vars(np)["ndarray"], args, kwargs)
    return _record("numpy.empty", vars(np)["empty"], args, kwargs, sys._getframe(1))


def _cast(scalar_type: type) -> Function:
    """`np.float32(x)`."""

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        data = plain(args[0]) if len(args) == 1 and isinstance(args[0], Traced) else None
        if isinstance(data, np.generic) or (isinstance(data, np.ndarray) and data.ndim):
            return args[0].astype(scalar_type, copy=False)
        return call_untraced(f"numpy.{scalar_type.__name__}", scalar_type, args, kwargs)

    return stand_in


class _Joiner:
    """Stands in for `np.r_` or `np.c_`, which would take a traced array out of the trace."""

    def __init__(self, real: Any) -> None:
        self.__wrapped__ = real

    def __getitem__(self, key: object) -> Array:
        real = self.__wrapped__
        items = key if type(key) is tuple else (key,)
        traced = any(isinstance(item, TracedNumber) for item in items)
        if not traced or not all(map(_is_joinable, items)):
            return real[key]
        dtype = real[map_leaves(items, plain)].dtype
        return np.concatenate([self._part(item, dtype) for item in items], axis=real.axis)

    def _part(self, item: Array, dtype: np.dtype[Any]) -> Array:
        if not isinstance(item, TracedNumber):
            return self.__wrapped__[(item,)].astype(dtype)
        array = item if item.dtype == dtype else item.astype(dtype)
        ndmin = self.__wrapped__.ndmin
        return np.reshape(array, (-1, 1)[:ndmin]) if array.ndim < ndmin else array


def _is_joinable(item: object) -> bool:
    """False for a directive such as "0,2", and for a subclass, whose type the result takes."""
    is_plain = type(item) in (np.ndarray, slice, list, bool, int, float)
    return is_plain or isinstance(item, TracedNumber | np.number)


def stand_ins() -> dict[ModuleType, dict[str, Any]]:
    """For functions: by module, then by name."""
    special = sys.modules.get("scipy.special")
    if special and vars(special).keys() >= set(ops.SPECIAL_FUNCTIONS):
        return _numpy_stand_ins() | {special: _special_stand_ins(special)}
    return _numpy_stand_ins()


@cache
def _special_stand_ins(special: ModuleType) -> dict[str, Function]:
    names = ops.SPECIAL_FUNCTIONS
    return {name: _recording(f"scipy.special.{name}", vars(special)[name]) for name in names}


@cache
def _numpy_stand_ins() -> dict[ModuleType, dict[str, Any]]:
    random = {
        op.rpartition(".")[2]: _recording(op, function)
        for op, function in ops.random_ops().items()
        if op.count(".") == 2 and not isinstance(function, type)
    }
    creators = {name: _recording(f"numpy.{name}", vars(np)[name]) for name in ops.CREATORS}
    joiners = {name: _Joiner(vars(np)[name]) for name in ("r_", "c_")}
    readers = {name: _reading(vars(np)[name]) for name in _READERS}
    return {np: creators | joiners | readers, np.random: random}


def _applies(frame: FrameType, name: str, real: object) -> bool:
    if not THREAD.recorders or not is_followed(frame):
        return False
    # A class stays itself, unless it is only being called.
    return is_loading_to_call(frame, name) if isinstance(real, type) else is_loading(frame, name)


@cache
def _interception(module: ModuleType) -> Patch:
    constructors: dict[ModuleType, dict[str, Function]] = {
        np: {"ndarray": _new_array} | {name: _cast(vars(np)[name]) for name in _SCALAR_TYPES},
        np.random: {"RandomState": _recording("numpy.random.RandomState", np.random.RandomState)},
    }
    return interception(module, stand_ins()[module] | constructors.get(module, {}), _applies)


@SharedPatch
def patch(undo: Cleanup) -> None:
    for module in stand_ins():
        _interception(module)(undo)
    # For `.npz` files. Python 3.13 would go on calling a `__getitem__` that is often replaced.
    set_attribute(undo, np.lib.format, "read_array", _reading(np.lib.format.read_array))
    refuse = json.JSONEncoder.default

    # A thread that is older than the trace has no hook that would give `json` real numbers.
    def default(self: json.JSONEncoder, item: object) -> object:
        if not isinstance(item, Traced):
            return refuse(self, item)
        data = release(item, "python.json", lasting=False)
        return data if isinstance(data, int | float) else self.default(data)

    set_attribute(undo, json.JSONEncoder, "default", default)
