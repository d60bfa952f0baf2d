"""Keeping count of a watched loop's steps."""

from array import array
from collections.abc import Hashable
from dataclasses import dataclass
from time import perf_counter_ns
from types import FrameType

from jitviz.capture.interface import Retrace
from jitviz.capture.locator import Locator
from jitviz.ir import Frame, Stack, leaves_in
from jitviz.ir.log import LoggedGraph
from jitviz.trie.cache import TrieCache, TrieNode
from jitviz.trie.op import Key, ScalarInput, TrieOp
from jitviz.trie.walker import Walker, stack_from
from jitviz.trie.watch.branches import Read
from jitviz.trie.watch.compile_log import CompileEvent, CompileLog
from jitviz.trie.watch.differences import argument_named, named_arguments, short_name
from jitviz.trie.watch.divergence import Divergence, explain, name_and_line
from jitviz.trie.watch.training import TrainingLog

_MOST_FLOAT_SITES = 200


class StepLog:
    """A column for each fact, since a loop may run millions of steps. `ends` grows last."""

    def __init__(self) -> None:
        self.hits, self.misses, self.time_ns = array("q"), array("q"), array("q")
        self.new = array("b")
        self.ends = array("q")  # the id of each step's last node

    def __len__(self) -> int:
        return len(self.ends)

    def append(self, *row: int) -> None:
        count = len(self.ends)
        columns = (self.hits, self.misses, self.time_ns, self.new, self.ends)
        for column, item in zip(columns, row, strict=True):
            del column[count:]  # what an interrupt left
            column.append(item)


@dataclass(slots=True)
class ChangingFloat:
    op: str
    argument: str
    stack: Stack | None
    was: float
    now: float
    first_step: int
    last_step: int
    steps: int = 1


class Stepper(Walker):
    """Walks a watch's cache. The ops' scopes are looked up on a miss only."""

    def __init__(self, cache: TrieCache, floats_are_data: bool) -> None:
        super().__init__(cache)
        self.floats_are_data = floats_are_data
        self.log = StepLog()
        self.divergences: list[Divergence] = []
        self.compiles = CompileLog()
        self.training: TrainingLog | None = None  # with `nonfinite="raise"`
        self.changing: dict[Hashable, ChangingFloat] = {}
        self.has_started = self.running = False  # of the watch's block
        self.paused = False  # whether PyTorch's ops pass by, as a loader's do
        self.marked = False  # whether anything ever ended a step
        self.root: FrameType | None = None  # the frame that opened the watch
        self._locator: Locator | None = None
        self.begin_step()

    @property
    def ops(self) -> int:
        """Of the step that is running."""
        return self.hits + self.misses

    def totals(self) -> tuple[int, int]:
        """The hits and misses of all steps, the running one too. Clearing the trie leaves them."""
        return sum(self.log.hits) + self.hits, sum(self.log.misses) + self.misses

    def begin_step(self) -> None:
        self.hits = self.misses = 0
        self.compiles.begin_step()
        self._read: Read | None = None
        self._close_locator()
        self._started = perf_counter_ns()

    def mark(self) -> None:
        """`jv.mark_step`. The first may follow an update that has ended the same step."""
        if self.training and not self.training.has_marks and self.log:
            self.abandon_step()
        else:
            self.end_step()
        self.note_mark()

    def note_mark(self) -> None:
        """Call once the loop itself has ended or opened a step."""
        if training := self.training:
            training.has_marks = True
            if len(self.log).bit_count() == 1:  # asking costs a pass over a library's arrays
                training.warn_of_blind_spots()
            if training.listener:
                training.listener.note_mark()

    def note_retrace(self, retrace: Retrace) -> None:
        log, (function, cause, reason, site, caller) = self.compiles, retrace
        if not self.paused:
            event = CompileEvent(len(self.log), function, reason, site, caller, cause=cause)
            (log.recompiles if cause else log.first_compiles).append(event)
            log.is_step_busy = True

    def end_step(self) -> None:
        time_ns, cache, number = perf_counter_ns() - self._started, self.cache, len(self.log)
        self.marked = True
        end = cache._current
        new = self.misses > 0 or not end._ended
        try:
            if new and number:
                self.divergences.append(explain(number, cache, self._read, self.compiles))
            self.log.append(self.hits, self.misses, time_ns, new, end.unique_id)
        finally:
            end._ended = cache._clock  # the root too, where a step has no ops
            cache.reset_current()
            self.begin_step()

    def abandon_step(self) -> None:
        """What ran since the last step ended was no step."""
        self.cache._abandon()
        self.compiles.abandon_step(len(self.log))
        self.begin_step()

    def close(self) -> None:
        self._close_locator()
        self.root = None
        self.compiles.past_limit = {}

    def make_room(self) -> None:
        if self.cache._is_full():
            self._close_locator()
            super().make_room()

    def find(self, key: Key, floats: list[float]) -> TrieNode | None:
        node = self.cache._current._children.get(key)
        if node is not None:
            self.cache._hit(node)
            self.hits += 1
            if floats and floats != node._op.floats:
                self._note_floats(node._op, floats)
        return node

    def add(self, op: TrieOp, frame: FrameType | None) -> None:
        if self._locator is None and self.root is not None:
            # One for each step, since a locator keeps a scope for every call that it has seen.
            self._locator = Locator(LoggedGraph(), self.root, [])
        if self._locator is not None:
            op.scope, op.stack = self._locator.locate(frame)
            # Code that `torch.compile` generated has no line that the user could look at.
            while op.stack and op.stack.site and is_generated(op.stack.site):
                op.stack = op.stack.caller
        self.cache.insert(op)
        self.misses += 1

    def note_read(self, frame: FrameType | None) -> None:
        if not self.misses:
            self._read = Read(self.cache._current._depth, "read of a lazy array", stack_from(frame))

    def _close_locator(self) -> None:
        locator, self._locator = self._locator, None
        if locator is not None:
            locator.close()

    def _note_floats(self, op: TrieOp, floats: list[float]) -> None:
        before, op.floats, step = op.floats, floats, len(self.log)
        for position, (was, now) in enumerate(zip(before, floats, strict=True)):
            if was == now or (was != was and now != now):
                continue
            # An optimiser passes one rate for each parameter, from one line.
            key = (name_and_line(op), position if len(floats) < 4 else 0)
            if found := self.changing.get(key):
                found.steps += found.last_step != step
                found.was, found.now, found.last_step = was, now, step
            elif len(self.changing) < _MOST_FLOAT_SITES:
                given = named_arguments(op)
                leaves = ((name, leaf) for name, item in given for leaf in leaves_in(item))
                names = [name for name, leaf in leaves if type(leaf) is ScalarInput]
                argument = f"{argument_named(names[position])} of {short_name(op.op)}"
                self.changing[key] = ChangingFloat(op.op, argument, op.stack, was, now, step, step)


def is_generated(frame: Frame) -> bool:
    is_inductors = any(line.startswith("# AOT ID:") for line in frame.source.lines[:1])
    return is_inductors or frame.file.startswith("<eval_with_key>")
