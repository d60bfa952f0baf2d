"""The ops that are pending, and running them.

There is one queue for the process. It holds one thread's ops at a time, so that ops on arrays
that threads share run in the order in which they were recorded.
"""

import threading
from collections.abc import Sequence
from contextvars import Context
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import starmap
from operator import itemgetter
from types import CodeType
from typing import NamedTuple
from weakref import ref

from jitviz.errors import JitvizError
from jitviz.ir import Array, Stack
from jitviz.trie import counters
from jitviz.trie.cache import THREAD, TrieCache
from jitviz.trie.lazy.base import Lazy, LazyOp
from jitviz.trie.lazy.offload import Backend, Offload
from jitviz.trie.lazy.plan import GIVEN, Nested, Plan, compile_plan
from jitviz.trie.walker import frame_at

# Past either of these, what is pending runs without being asked for.
MOST_PENDING = 4096
MOST_HELD_BYTES = 1 << 28
_PLANS_PER_OP = 8

# The op; each operand, or None if it is pending; weak references to the results; the context,
# which holds `np.errstate`; and the code and instruction that recorded it.
PendingOp = tuple[LazyOp, Sequence[Array], tuple[ref[Lazy], ...], Context, CodeType, int]

LOCK = threading.RLock()


class LazyError(JitvizError):
    """An op failed. The error is also of the class that NumPy raised."""

    __init__ = Exception.__init__
    __str__ = Exception.__str__

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return LazyError, self.args


@cache
def _also(kind: type) -> type[LazyError]:
    return type(kind.__name__, (LazyError, kind), {"__module__": "jitviz.lazy"})


def failure_of(op: str, error: Exception, stack: Stack | None) -> Exception:
    """The error to raise, which names the line that recorded the op."""
    if isinstance(error, JitvizError):
        return error
    kind: type = type(error)
    failure = _also(kind)(f"{error}\n{op} was recorded at\n{stack or '  an unknown line'}")
    failure.__cause__ = error
    return failure


class Failed(NamedTuple):
    """In the slot of an op that raised, and of each that needed its result."""

    error: Exception


class Flush:
    """Pending ops being run. After an interrupt, `finish` goes on from where it was."""

    def __init__(self, entries: list[PendingOp], backend: Backend | None) -> None:
        self.entries = entries
        self.slots: list[Array] = []
        self.errors: list[Exception] = []
        alive = [reference() for entry in entries for reference in entry[2]]
        self.held: list[Lazy] = [array for array in alive if array is not None]
        ops = tuple(map(itemgetter(0), entries))
        self.plan = _plan_for(ops, tuple([array is None for array in alive]), backend)

    def finish(self) -> None:
        if self.plan.offload and not self.slots:
            started = self.plan.offload.run([entry[1] for entry in self.entries])
            self.plan, self.slots = started or (self.plan, [])
        self._execute()
        for array, slot in zip(self.held, self.plan.results, strict=True):
            result = self.slots[slot]
            if type(result) is Failed:
                array._failure, array._stamp = result.error, None
            else:
                array._data = result

    def _execute(self) -> None:
        slots, entries, errors = self.slots, self.entries, self.errors
        for instruction in self.plan.instructions[len(slots) :]:
            for slot in instruction.frees:
                slots[slot] = None
            entry = entries[instruction.entry]
            call, given = instruction.call[:], entry[1]
            for at, slot, index in instruction.feeds:
                call[at] = given[index] if slot == GIVEN else slots[slot]
            if errors and (failed := [item for item in call if type(item) is Failed]):
                slots.append(failed[0])
                continue
            if instruction.must_write:
                call[0] = partial(call[0], out=call.pop())
            elif instruction.ufunc:
                # NumPy would give the result another layout unless this one is C's.
                if call[instruction.out].flags.c_contiguous:
                    call[0] = partial(instruction.ufunc, out=call[instruction.out])
            elif type(call[0]) is Nested:
                call = [call[0].bind(call[1:])]
            try:
                # Signals are handled between bytecodes, so none can part this call from the
                # storing of its result, and no write is ever repeated.
                slots.extend(starmap(entry[3].run, (call,)))
            except Exception as error:
                errors.append(failure_of(entry[0].op, error, _recorded_at(entry)))
                slots.append(Failed(errors[-1]))


def _plan_for(ops: tuple[LazyOp, ...], dropped: tuple[bool, ...], backend: Backend | None) -> Plan:
    plans = ops[-1].plans = ops[-1].plans or {}
    key = (ops[:-1], dropped, backend)
    if (plan := plans.get(key)) is not None:
        counters.CACHED_COMPILE[0] += 1
        return plan
    outputs = [value for op in ops for value in op.outputs]
    held = [value for value, gone in zip(outputs, dropped, strict=True) if not gone]
    plan = compile_plan(ops, held)
    plan.offload = Offload(backend, ops, held) if backend and plan.instructions else None
    if len(plans) >= _PLANS_PER_OP:
        del plans[next(iter(plans))]
    plans[key] = plan
    counters.UNCACHED_COMPILE[0] += 1
    return plan


def _recorded_at(entry: PendingOp) -> Stack | None:
    """The line of this recording, which need not be the line that first made the node."""
    op, *_, code, instruction = entry
    line = next((line for start, end, line in code.co_lines() if start <= instruction < end), 0)
    frame = frame_at(code, line or 0)
    return op.stack if op.stack and op.stack.frame[1:] == frame[1:] else Stack(frame)


@dataclass(slots=True, eq=False, repr=False)
class Queue:
    """All its ops were recorded under `stamp`. Hold `LOCK` to add one."""

    entries: list[PendingOp] = field(default_factory=list)
    stamp: object = None
    quick: object = None  # the stamp, while ops may take the short way in
    thread: TrieCache | None = None  # the own cache of the thread that recorded them
    backend: Backend | None = None
    held_bytes: int = 0
    flushing: Flush | None = None

    def open(self, cache: TrieCache) -> bool:
        """Get ready for ops of this cache's step. Returns whether they may take the short way."""
        if self.stamp is not cache._stamp or self.flushing is not None:
            self.flush()
            self.thread, self.stamp = THREAD.own, cache._stamp
        self.quick = self.stamp if cache is self.thread else None
        return self.quick is not None

    def hold(self, size: int) -> None:
        """Count an array that pending ops may keep alive."""
        if self.entries:
            self.held_bytes += size
            if self.held_bytes > MOST_HELD_BYTES:
                self.flush()

    def flush(self) -> None:
        """Run what is pending. The first error is raised if it belongs to this thread."""
        with LOCK:
            if self.flushing is None and not self.entries:
                return
            self.quick = None
            flush = self.flushing = self.flushing or Flush(self.entries, self.backend)
            flush.finish()
            self.entries, self.held_bytes = [], 0
            self.flushing = None
            errors = flush.errors if self.thread is THREAD.own else []
        if errors:
            raise errors[0]


QUEUE = Queue()


def force(array: Lazy) -> Array:
    """The real array, once everything pending has run: any of that may write to it."""
    QUEUE.flush()
    if array._data is None:
        raise array._failure
    return array._data


def mark_step() -> None:
    """End a step: run pending lazy work, and return the cursor to the trie's root.

    >>> y = jv.lazy.array([1.0, 2.0]) * 2
    >>> jv.mark_step()  # computes y
    """
    try:
        QUEUE.flush()
    finally:
        THREAD.own.reset_current()
        for stepper in THREAD.steppers:
            stepper.mark()
