"""Calls that cannot wait."""

from types import FrameType
from typing import Any

import numpy as np

from jitviz.capture.stand_ins import call_on_real
from jitviz.dialects.numpy.duck import Arguments, Keywords
from jitviz.dialects.numpy.ops import Function
from jitviz.ir import map_leaves
from jitviz.runtime.state.objects import new_tuple
from jitviz.trie.lazy.base import Lazy, LazyOp, is_numeric, wrap
from jitviz.trie.lazy.queue import QUEUE, failure_of, force
from jitviz.trie.lazy.shared_memory import lend
from jitviz.trie.walker import current_walker, stack_from


def run_now(
    op: LazyOp, function: Function, args: Arguments, kwargs: Keywords, frame: FrameType
) -> Any:
    """Make a call of NumPy's on the real arrays. The op's outputs, if any, place its results."""
    QUEUE.flush()
    own: dict[int, Lazy] = {}
    plain: list[np.ndarray] = []

    def unwrap(leaf: object) -> object:
        if isinstance(leaf, Lazy):
            own[id(force(leaf))] = leaf
            return leaf._data
        if type(leaf) is np.ndarray:
            plain.append(leaf)
        return leaf

    passed, keywords = map_leaves((args, dict(kwargs)), unwrap)
    try:
        result = function(*passed, **keywords)
    except Exception as error:
        raise failure_of(op.op, error, stack_from(frame)) from error
    places = iter(op.outputs)

    def rewrap(item: Any) -> Any:
        if isinstance(item, tuple | list):
            items = [rewrap(part) for part in item]
            return items if type(item) is list else new_tuple(type(item), dict(enumerate(items)))
        value = next(places, None)
        if type(item) is np.ndarray:
            if any(item is array or np.may_share_memory(item, array) for array in plain):
                return item
            if id(item) in own:
                return own[id(item)]
        if is_numeric(item):
            return wrap(item, value, QUEUE.stamp if value else None)
        if item is not None:
            current_walker().note_read(frame)
        return lend(item)

    return rewrap(result)


def run_unrecorded(op: str, function: Function, args: Arguments, kwargs: Keywords) -> Any:
    """Call code that we don't know, which may keep what it is given. Its results stay plain."""
    result, own = call_on_real(function, args, kwargs, Lazy, lambda lazy: lend(force(lazy)))
    return result if own is None else own
