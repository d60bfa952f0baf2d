"""Noticing how generators are seeded during a trace: by a number, or by the operating system."""

import os
import random
import sys
from functools import cache, wraps
from types import FrameType
from typing import Any

import numpy as np

from jitviz.capture.bytecode import is_users_frame, running_step
from jitviz.capture.frames import outwards
from jitviz.capture.operands import UNKNOWN, being_called, resolve, variables_in
from jitviz.capture.patches import (
    Cleanup,
    SharedPatch,
    intercepting_class,
    set_attribute,
    set_class,
)
from jitviz.capture.recorder import THREAD, Recorder
from jitviz.ir import Origin
from jitviz.ir.files import origin_of

_SEED, _SET_STATE = random.seed, random.setstate
_INSTANCE_SEED, _URANDOM = random.Random.seed, vars(random)["_urandom"]


def _recorders() -> list[Recorder]:
    return [recorder for recorder in THREAD.recorders if recorder.recording]


@wraps(_SEED)
def _seed(a: Any = None, version: int = 2) -> None:
    """What is drawn after `random.seed(0)` is the same in every call."""
    for recorder in _recorders():
        stream = recorder.streams["python"]
        if not stream.is_seeded:
            stream.settle()
        stream.is_seeded = True
    _SEED(a, version)
    if a is None:
        _note_entropy(sys._getframe(1))


@wraps(_SET_STATE)
def _set_state(state: Any) -> None:
    _SET_STATE(state)
    for recorder in _recorders():
        recorder.streams["python"].is_seeded = False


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
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    if not _recorders() or origin_of(frame.f_code.co_filename) is Origin.FRAMEWORK:
        return None
    if package in sys.stdlib_module_names and not is_users_frame(frame):
        return None
    outer = _recorders()[-1].locator.is_outer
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
    for recorder in _recorders():
        recorder.obstruct(
            f"{place} drew random numbers from an unseeded generator that is not recorded: "
            "give it a seed, or draw from np.random.default_rng() in your own code"
        )


@cache
def _random_class() -> type:
    return intercepting_class(random, {"seed": _seed, "setstate": _set_state}, _is_calling)


def _is_calling(frame: FrameType, name: str, real: Any) -> bool:
    step = running_step(frame) if THREAD.recorders else None
    return step is not None and step.argument == name and step.is_only_called


@cache
def _os_class() -> type:
    return intercepting_class(os, {"urandom": _urandom}, _is_calling)


def _patch(undo: Cleanup) -> None:
    set_class(undo, random, _random_class())
    set_class(undo, os, _os_class())
    set_attribute(undo, random.Random, "seed", _instance_seed)
    undo.callback(setattr, random, "_urandom", _URANDOM)
    vars(random)["_urandom"] = _urandom


PATCH = SharedPatch(_patch)
