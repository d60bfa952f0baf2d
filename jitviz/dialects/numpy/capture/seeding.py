"""Noticing how generators are seeded during a trace: by a number, or by the operating system."""

import os
import random
import sys
from functools import wraps
from types import FrameType
from typing import Any

import numpy as np

from jitviz.capture.bytecode import (
    UNKNOWN,
    being_called,
    is_loading_to_call,
    is_users_frame,
    resolve,
    running_step,
    variables_in,
)
from jitviz.capture.frames import outwards
from jitviz.capture.libraries import is_programs
from jitviz.capture.patches import Cleanup, SharedPatch, interception, set_attribute
from jitviz.capture.recorder import THREAD, recording
from jitviz.dialects.numpy.capture.state import STATES

_SEED, _SET_STATE = random.seed, random.setstate
_INSTANCE_SEED, _URANDOM = random.Random.seed, vars(random)["_urandom"]


@wraps(_SEED)
def _seed(a: Any = None, version: int = 2) -> None:
    """What is drawn after `random.seed(0)` is the same in every call."""
    for recorder in recording():
        stream = STATES[recorder].python_stream
        if not stream.is_seeded:
            stream.settle()
        stream.is_seeded = True
    _SEED(a, version)
    if a is None:
        _note_entropy(sys._getframe(1))


@wraps(_SET_STATE)
def _set_state(state: Any) -> None:
    _SET_STATE(state)
    for recorder in recording():
        STATES[recorder].python_stream.is_seeded = False


@wraps(_INSTANCE_SEED)
def _instance_seed(self: random.Random, a: Any = None, version: int = 2) -> None:
    _INSTANCE_SEED(self, a, version)
    if a is None and (caller := _caller(sys._getframe(1))):
        _note_entropy(caller)


def _urandom(size: int) -> bytes:
    """`SystemRandom` and `secrets` draw through this, and NumPy seeds its generators so."""
    caller = _caller(sys._getframe(1))
    if caller and _wants_entropy(caller):
        _note_entropy(caller)
    return _URANDOM(size)


def _caller(frame: FrameType) -> FrameType | None:
    """Who asked. None for an import, the standard library, NumPy or jitviz."""
    while frame.f_globals.get("__name__") in ("random", "secrets") and frame.f_back:
        frame = frame.f_back
    if not recording() or not is_programs(frame.f_code, frame.f_globals):
        return None
    outer = recording()[-1].locator.is_outer
    inner = (caller for caller in outwards(frame) if not outer(caller))
    return None if any("importlib" in item.f_code.co_filename for item in inner) else frame


def _wants_entropy(frame: FrameType) -> bool:
    function, step = being_called(frame), running_step(frame)
    if step is None or function is UNKNOWN or function is vars(np.random)["RandomState"]:
        # `RandomState(0)` takes entropy too, and then replaces it.
        seeds = step.operands[1:2] if step else ()
        return all(resolve(seed, variables_in(frame)) is None for seed in seeds)
    # A library that asks `secrets` is making up a name.
    return is_users_frame(frame) or str(getattr(function, "__module__", "")).startswith("numpy")


def _note_entropy(frame: FrameType) -> None:
    place = f"{frame.f_code.co_name}, line {frame.f_lineno},"
    for recorder in recording():
        recorder.obstruct(
            f"{place} drew random numbers from an unseeded generator that is not recorded: "
            "give it a seed, or draw from np.random.default_rng() in your own code"
        )


def _is_calling(frame: FrameType, name: str, real: object) -> bool:
    return bool(THREAD.recorders) and is_loading_to_call(frame, name)


_intercept_random = interception(random, {"seed": _seed, "setstate": _set_state}, _is_calling)
_intercept_os = interception(os, {"urandom": _urandom}, _is_calling)


@SharedPatch
def patch(undo: Cleanup) -> None:
    _intercept_random(undo)
    _intercept_os(undo)
    set_attribute(undo, random.Random, "seed", _instance_seed)
    set_attribute(undo, random, "_urandom", _urandom)
