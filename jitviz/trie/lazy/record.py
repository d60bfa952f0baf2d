"""Recording a NumPy call on lazy arrays: its key, its node in the trie, its place in the queue."""

import sys
from collections.abc import Sequence
from contextvars import copy_context
from types import FrameType
from typing import Any
from weakref import ref

import numpy as np

from jitviz.analysis.arguments import Word
from jitviz.dialects.numpy import effects
from jitviz.dialects.numpy.dialect import DIALECT
from jitviz.dialects.numpy.duck import Arguments, Keywords
from jitviz.dialects.numpy.ops import Function
from jitviz.ir import NO_KWARGS, Array, ArrayType, Value
from jitviz.ir.files import OWN_FOLDER
from jitviz.trie.cache import THREAD
from jitviz.trie.lazy import rules
from jitviz.trie.lazy.base import CLASSES, LAZY_TYPES, Lazy, LazyOp, is_numeric, wrap
from jitviz.trie.lazy.eager import run_now, run_unrecorded
from jitviz.trie.lazy.queue import LOCK, MOST_PENDING, QUEUE, force
from jitviz.trie.lazy.shared_memory import BORROWERS, is_lent
from jitviz.trie.op import STEP_INPUT, Key, ScalarInput, literal_key
from jitviz.trie.walker import Walker, current_walker

ABSENT: Any = object()
# Running an op at once costs less than copying a larger plain operand.
_COPIED_BYTES = 65_536
_LONGEST_LIST = 256
_FLOATS = frozenset({float, complex, np.float16, np.float32, np.float64})
_MARKERS = (type(None), type(Ellipsis), type(vars(np)["_NoValue"]))
_LITERALS = (*_MARKERS, int, float, complex, str, range, type, np.dtype, np.number, np.bool_)
_BOUNDS = frozenset({type, int, type(None)})
_SAME_AS_FIRST = ("same", 0)
_new = object.__new__


def record_simple(op: str, function: Function, first: Array, second: Array = ABSENT) -> Any:
    """`record`, made quick for a hit on one or two lazy arrays and numbers. Same keys."""
    with LOCK:
        cache = THREAD.cache
        stamp = cache._stamp
        if QUEUE.quick is stamp or QUEUE.open(cache):
            operands: tuple[Array, ...]
            if type(first) in LAZY_TYPES:
                part = first._value if first._stamp is stamp else _input_part(first)
                operands = (first._data,)
            else:
                part, operands = _plain_part(first)
            if second is ABSENT:
                key: Key = (op, part)
            elif type(second) in LAZY_TYPES:
                other = second._value if second._stamp is stamp else _input_part(second, first)
                key, operands = (op, part, other), (*operands, second._data)
            else:
                other, number = _plain_part(second)
                key, operands = (op, part, other), operands + number
            if BORROWERS and any(map(is_lent, operands)):
                key = ABSENT
            parent = cache._current
            node = parent._children.get(key)
            entries = QUEUE.entries
            if node is not None and node.ir_node.result_class and len(entries) < MOST_PENDING:
                known = node.ir_node
                if parent._newest is not node:
                    parent._promote(node)
                node.hit_counter += 1
                known.reuses[0] += 1
                cache._current = node
                if known.admitted:
                    is_operand = len(operands) > 1 or type(first) in LAZY_TYPES
                    _admit(known, (first, second) if is_operand else (second,), stamp)
                result = _new(known.result_class)
                result._data = None
                result._value = known.outputs[0]
                result._stamp = stamp
                frame = sys._getframe(2)
                context = copy_context()
                entry = (known, operands, (ref(result),), context, frame.f_code, frame.f_lasti)
                entries.append(entry)
                return result
    return record(op, function, (first,) if second is ABSENT else (first, second))


def _input_part(array: Lazy, earlier: Any = None) -> Any:
    """`ABSENT` is in no key, so it sends the call the long way."""
    if array._data is None:
        return ABSENT
    return _SAME_AS_FIRST if array is earlier else array._value.type


def _plain_part(item: Any) -> tuple[Any, tuple[Array, ...]]:
    """The part of the key, and the operand if it is one."""
    return (type(item), (item,)) if type(item) in _FLOATS else (_index_part(item), ())


def _index_part(item: Any) -> Any:
    """For integers, None, `...`, and slices and tuples of those. Else `ABSENT`."""
    kind = type(item)
    if kind is int or item is None or item is Ellipsis:
        return item
    if kind is slice:
        part = (slice, item.start, item.stop, item.step)
        return part if _BOUNDS.issuperset(map(type, part)) else ABSENT
    if kind is tuple:
        parts = (tuple, *map(_index_part, item))
        return ABSENT if ABSENT in parts else parts
    return ABSENT


def _admit(op: LazyOp, operands: Sequence[Array], stamp: object) -> None:
    for position, value in op.admitted:
        array = operands[position]
        if isinstance(array, Lazy):
            array._value = value
            array._stamp = stamp


class _UnknownArgument(Exception):
    """An argument is of a kind that no key can hold."""


class _Arguments:
    """One call's arguments, taken apart into a key, a node's arguments and the operands."""

    def __init__(self, walker: Walker, op: str, args: Arguments, kwargs: Keywords) -> None:
        self.floats_are_data = walker.floats_are_data
        self.stamp = walker.cache._stamp
        self.operands: list[Array] = []
        self.sources: list[Value | ScalarInput] = []
        self.floats: list[float] = []
        self.admitted: dict[int, tuple[int, Value]] = {}  # by the array's id
        self.opaque = False  # whether a list was too long to keep, and matches by its length
        rule = rules.rule_of(op)
        data = rule.data if rule else len(args)
        pairs = [self.split(item, position < data) for position, item in enumerate(args)]
        named = {name: self.split(item, False) for name, item in kwargs.items()}
        self.key = (op, *(part for part, _ in pairs), *((name, named[name][0]) for name in named))
        self.args = tuple(held for _, held in pairs)
        self.kwargs = {name: held for name, (_, held) in named.items()} or NO_KWARGS

    def split(self, item: Any, is_data: bool) -> tuple[Any, Any]:
        """An argument's part of the key, and what a node holds in its place."""
        kind = type(item)
        if kind in LAZY_TYPES:
            if item._stamp is self.stamp:
                return item._value, self._operand(item, item._value)
            if item._data is None:
                force(item)
            return self._input(item, item._value.type)
        if kind in _FLOATS and is_data and self.floats_are_data:
            self.floats.append(item)
            return kind, self._operand(item, ScalarInput(kind))
        if (part := _index_part(item)) is not ABSENT:
            return part, item
        if kind is tuple or kind is list:
            if len(item) > _LONGEST_LIST and not _holds_array(item):
                self.opaque = True
                return (Word, len(item)), Word(f"<{len(item)} items>")
            pairs = [self.split(part, is_data) for part in item]
            return (kind, *(pair[0] for pair in pairs)), kind(pair[1] for pair in pairs)
        if kind is slice:
            key, bounds = self.split((item.start, item.stop, item.step), False)
            return (slice, key), slice(*bounds)
        if kind is np.ndarray and is_numeric(item):
            return self._input(item, DIALECT.type_of(item))
        if issubclass(kind, _LITERALS):
            return literal_key(item), item
        raise _UnknownArgument

    def _input(self, array: Any, array_type: ArrayType) -> tuple[Any, Value]:
        if id(array) in self.admitted:
            position, value = self.admitted[id(array)]
            return ("same", position), self._operand(array, value)
        value = Value(STEP_INPUT, len(self.admitted), array_type)
        self.admitted[id(array)] = len(self.operands), value
        return array_type, self._operand(array, value)

    def _operand(self, operand: Any, source: Any) -> Any:
        self.operands.append(operand)
        self.sources.append(source)
        return source


def _holds_array(item: Any) -> bool:
    if type(item) in (tuple, list):
        return any(map(_holds_array, item))
    return not issubclass(type(item), _LITERALS)


def record(op: str, function: Function, args: Arguments, kwargs: Keywords = NO_KWARGS) -> Any:
    """Put the call `function(*args, **kwargs)` in the trie, and queue it or else run it now."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(OWN_FOLDER) and frame.f_back:
        frame = frame.f_back
    with LOCK:
        if (result := _record_hit(op, args, kwargs, frame)) is not ABSENT:
            return result
        walker = current_walker()
        walker.make_room()
        QUEUE.open(walker.cache)
        if len(QUEUE.entries) >= MOST_PENDING:
            QUEUE.flush()
        try:
            call = _Arguments(walker, op, args, kwargs)
        except _UnknownArgument:
            pass
        else:
            if node := walker.find(call.key, call.floats):
                known = node.ir_node
            else:
                position = walker.cache._current._depth
                known = LazyOp(position, op, call.args, call.kwargs, function=function)
                _complete(known, call, effects.written_by(op, args, kwargs))
                walker.add(known, frame)
            _admit(known, call.operands, call.stamp)
            if (operands := _operands_for_later(known, call)) is None:
                return run_now(known, function, args, kwargs, frame)
            result = _enqueue(known, call.operands, operands, frame)
            QUEUE.hold(0)
            return result
    return run_unrecorded(op, function, args, kwargs)


def _record_hit(op: str, args: Arguments, kwargs: Keywords, frame: FrameType) -> Any:
    """The result of a known call on lazy arrays, numbers and indices; or else `ABSENT`."""
    cache = THREAD.cache
    stamp = cache._stamp
    if not (QUEUE.quick is stamp or QUEUE.open(cache)) or len(QUEUE.entries) >= MOST_PENDING:
        return ABSENT
    given: list[Array] = []
    key: list[object] = [op]
    for item in args:
        key.append(_hit_part(item, given, stamp))
    for name in kwargs:
        key.append((name, _hit_part(kwargs[name], given, stamp)))
    node = cache._current._children.get(tuple(key))
    if node is None or not (node.ir_node.outputs or node.ir_node.writes):
        return ABSENT
    operands = [item._data if type(item) in LAZY_TYPES else item for item in given]
    if BORROWERS and any(map(is_lent, operands)):
        return ABSENT
    cache._hit(node)
    _admit(node.ir_node, given, stamp)
    return _enqueue(node.ir_node, given, operands, frame)


def _hit_part(item: Any, given: list[Array], stamp: object) -> Any:
    """An argument's part of the key as `_Arguments.split` gives it, or one that no key has."""
    kind = type(item)
    if kind in LAZY_TYPES:
        given.append(item)
        if item._stamp is stamp:
            return item._value
        position = 0
        while given[position] is not item:
            position += 1
        return _input_part(item) if position == len(given) - 1 else ("same", position)
    if kind in _FLOATS:
        given.append(item)
        return kind
    if kind is tuple:
        return (tuple, *[_hit_part(part, given, stamp) for part in item])
    return literal_key(item) if kind is bool or kind is str else _index_part(item)


def _complete(op: LazyOp, call: _Arguments, written: list[Array]) -> None:
    """Fill in what a new node knows of its operands and results."""
    rule = rules.rule_of(op.op)
    op.key, op.floats, op.fresh = call.key, call.floats, bool(rule and rule.fresh)
    op.sources, op.admitted = tuple(call.sources), tuple(call.admitted.values())
    if call.opaque:
        return
    results = rules.infer(op.op, op.function, op.args, op.kwargs, bool(written))
    if results is None:
        return
    positions = {id(operand): position for position, operand in enumerate(call.operands)}
    op.written = tuple(positions[id(target)] for target in written)
    op.writes = tuple(op.sources[position] for position in op.written)
    op.outputs = tuple(Value(op.id, index, kind) for index, kind in enumerate(results.types))
    op.container = results.container
    if op.outputs and not op.container:
        op.result_class = CLASSES[op.outputs[0].type.form]


def _operands_for_later(op: LazyOp, call: _Arguments) -> list[Array] | None:
    """The operands, with a copy of each that plain code could change; or None to run now."""
    if not op.outputs and not op.writes:
        return None
    operands, copied, is_first = [], 0, True
    for position, operand in enumerate(call.operands):
        is_lazy = type(operand) in LAZY_TYPES
        data = operand._data if is_lazy else operand
        if is_lent(data) if is_lazy else type(data) is np.ndarray:
            aliased = (is_first and not op.fresh) or position in op.written
            # A copy of scattered memory would be summed in another order.
            if aliased or data.nbytes > _COPIED_BYTES or not data.flags.forc:
                return None
            data = data.copy(order="K")
            copied += data.nbytes
        is_first = is_first and type(operand) in _FLOATS
        operands.append(data)
    QUEUE.held_bytes += copied
    return operands


def _enqueue(op: LazyOp, given: list[Array], operands: list[Array], frame: FrameType) -> Any:
    """Returns what the call does. `operands` has the data of what was `given`."""
    results = [wrap(None, value, QUEUE.stamp) for value in op.outputs]
    references = tuple(map(ref, results))
    QUEUE.entries.append((op, operands, references, copy_context(), frame.f_code, frame.f_lasti))
    if op.writes:
        return None if op.op == "numpy.setitem" else given[op.written[0]]
    return op.container(results) if op.container else results[0]
