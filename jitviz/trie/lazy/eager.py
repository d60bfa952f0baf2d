"""Calls that cannot wait."""

from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any

import numpy as np

from jitviz.ir import Value, map_leaves
from jitviz.runtime.objects import new_tuple
from jitviz.trie.lazy.base import Lazy, is_numeric, wrap
from jitviz.trie.lazy.errors import failure_of
from jitviz.trie.lazy.loans import lend
from jitviz.trie.lazy.queue import QUEUE, force
from jitviz.trie.walker import current_walker, stack_from


def run_now(
    op: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    frame: FrameType,
    outputs: Sequence[Value] = (),
) -> Any:
    """Make a call of NumPy's on the real arrays. `outputs` are its results' places, if known."""
    QUEUE.flush()
    own: dict[int, Any] = {}
    plain: list[np.ndarray] = []

    def unwrap(leaf: Any) -> Any:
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
        raise failure_of(op, error, stack_from(frame)) from error
    places = iter(outputs)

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


def run_on_loans(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    """Call code that we don't know, which may keep what it is given. Its results stay plain."""
    lent: dict[int, tuple[Any, Any]] = {}

    def hand_over(leaf: Any) -> Any:
        if isinstance(leaf, tuple):  # a named one
            return new_tuple(type(leaf), dict(enumerate(map(hand_over, leaf))))
        if not isinstance(leaf, Lazy):
            return leaf
        if id(leaf) not in lent:
            lent[id(leaf)] = leaf, lend(force(leaf))
        return lent[id(leaf)][1]

    passed, keywords = map_leaves((args, dict(kwargs)), hand_over)
    result = function(*passed, **keywords)
    return next((leaf for leaf, array in lent.values() if array is result), result)
