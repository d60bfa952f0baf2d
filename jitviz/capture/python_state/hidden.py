"""State in objects that the survey cannot look into: at most, a change shows."""

import array
import gc
import random
from collections import deque
from collections.abc import Iterator
from io import IOBase
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from jitviz.dialects import dialect_of, per_class
from jitviz.dialects.numpy import DIALECT, is_array
from jitviz.runtime.objects import content_digest

# Hashing a data set twice would cost more than the trace.
MAX_HASHED_BYTES = 16 * 2**20
MAX_COMPARED_ITEMS = 100_000
# How many objects inside an opaque one are searched for generators.
_MAX_SEARCHED = 300

CONTAINERS = (set, bytearray, array.array, list, dict, deque)


def is_generator(obj: Any) -> bool:
    return _is_generator_class(type(obj))


@per_class
def _is_generator_class(cls: type) -> bool:
    kinds = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)
    if issubclass(cls, np.random.SeedSequence):  # it counts what it has spawned
        return True
    is_torchs = any((base.__module__, base.__name__) == _TORCHS for base in cls.__mro__)
    return is_torchs or issubclass(cls, kinds)


_TORCHS = ("torch._C", "Generator")


def is_global_generator(obj: Any) -> bool:
    """Draws from these are followed as they happen."""
    return obj is vars(random)["_inst"] or obj is vars(np.random.mtrand)["_rand"]


@per_class
def may_hide_state(cls: type) -> bool:
    stateful = issubclass(cls, (np.ndarray, Iterator, *CONTAINERS)) or _is_generator_class(cls)
    return stateful and not issubclass(cls, IOBase)


def state_of(obj: Any) -> object:
    """Something that `same_state` tells from its earlier self if `obj` has changed."""
    if isinstance(obj, np.ndarray):
        return is_array(obj) and obj.nbytes <= MAX_HASHED_BYTES and DIALECT.digest(obj)
    if isinstance(obj, Iterator):
        return object()  # it has no state to read, and any use moves it on
    if is_generator(obj):
        dialect = dialect_of(obj)
        return dialect.digest(obj) if dialect else content_digest(obj)
    if len(obj) > MAX_COMPARED_ITEMS:
        return len(obj)
    if isinstance(obj, dict):
        return tuple(dict.keys(obj)), tuple(dict.values(obj))
    return frozenset(obj) if isinstance(obj, set) else tuple(obj)


def generators_in(obj: Any) -> list[Any]:
    """Those near the surface of a library's object, such as a frozen distribution's."""
    found, pending, seen = [], [obj], {id(obj)}
    for item in pending:
        if is_generator(item):
            found.append(item)
        elif len(pending) < _MAX_SEARCHED and not _is_dead_end(item):
            fresh = [part for part in gc.get_referents(item) if id(part) not in seen]
            seen.update(map(id, fresh))
            pending += filter(gc.is_tracked, fresh)
    return [generator for generator in found if not is_global_generator(generator)]


def _is_dead_end(obj: Any) -> bool:
    kind = type(obj)
    if issubclass(kind, (type, ModuleType, FunctionType)):
        return True
    return kind in (list, tuple, dict, set) and len(obj) > _MAX_SEARCHED
