"""Recording the arrays that the user's code allocates, converts or draws.

No dispatch protocol sees `np.zeros(3)`. While a trace runs, the user's own code in that thread
gets a recording stand-in for such a function. Libraries and other threads get the real one.
"""

import json
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial, wraps
from types import FrameType
from typing import Any

import numpy as np

from jitviz.capture.bytecode import is_users_frame
from jitviz.capture.numpy.calls import apply, innermost_recorder, release
from jitviz.capture.numpy.traced import Traced
from jitviz.capture.patches import SharedPatch, intercepting_class, set_attribute, set_class
from jitviz.capture.recorder import THREAD
from jitviz.dialects import plain
from jitviz.dialects.numpy import effects, is_generator, ops

_MAY_RETURN_ARGUMENT = ("array", "asarray", "asanyarray", "ascontiguousarray", "asfortranarray")


def _recording(op: str, original: Callable[..., Any]) -> Callable[..., Any]:
    converts = op.removeprefix("numpy.") in _MAY_RETURN_ARGUMENT

    @wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        frame = sys._getframe(1)
        recorders = [recorder for recorder in THREAD.recorders if recorder.recording]
        holder = innermost_recorder((args, kwargs))
        if holder is None and not (recorders and is_users_frame(frame)):
            return original(*args, **kwargs)
        if converts and args and type(args[0]) is np.ndarray:
            # An array that is only passed through stays the user's own.
            converted = original(*args, **kwargs)
            if np.may_share_memory(converted, args[0]):
                return converted
        if op == "numpy.random.default_rng" and args and is_generator(plain(args[0])):
            return args[0] if isinstance(args[0], np.random.Generator) else original(*args)
        function = original
        for recorder in recorders or [holder]:
            function = partial(_apply_in, recorder, op, function, frame)
        return function(*args, **kwargs)

    return stand_in


def _apply_in(
    recorder: Any, op: str, function: Any, frame: FrameType, /, *args: Any, **kwargs: Any
) -> Any:
    written = effects.written_by(op, args, kwargs)
    return apply(op, function, args, kwargs, frame, written, recorder)


@cache
def stand_ins() -> dict[Any, dict[str, Callable[..., Any]]]:
    """By module, then by name."""
    draws = [op for op in ops.random_ops() if op.count(".") == 2]
    random = {op.rpartition(".")[2]: _recording(op, ops.random_ops()[op]) for op in draws}
    return {
        np: {name: _recording(f"numpy.{name}", vars(np)[name]) for name in ops.CREATORS},
        np.random: random,
    }


def _applies(frame: FrameType) -> bool:
    return bool(THREAD.recorders) and is_users_frame(frame)


@cache
def _intercepting_classes() -> dict[Any, type]:
    return {
        module: intercepting_class(module, functions, _applies)
        for module, functions in stand_ins().items()
    }


def _patch(undo: ExitStack) -> None:
    for module, cls in _intercepting_classes().items():
        set_class(undo, module, cls)
    refuse = json.JSONEncoder.default

    def default(self: json.JSONEncoder, item: Any) -> Any:
        if not isinstance(item, Traced):
            return refuse(self, item)
        data = release(item, "python.json", lasting=False)
        return data if isinstance(data, int | float) else self.default(data)

    set_attribute(undo, json.JSONEncoder, "default", default)


PATCH = SharedPatch(_patch)
