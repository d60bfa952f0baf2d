"""`nonfinite="raise"`: recording each step, and finding the moments at which to check it."""

import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, wraps
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from jitviz.capture.frames import outwards
from jitviz.capture.locator import Locator
from jitviz.capture.patches import Cleanup
from jitviz.dialects.torch import private
from jitviz.dialects.torch.ops import facts_of
from jitviz.errors import NonFiniteError
from jitviz.ir.log import LoggedGraph
from jitviz.trie.watch.stepper import Stepper
from jitviz.trie.watch.torch.buffers import overwritten_in
from jitviz.trie.watch.torch.checks import Checks, Update, is_pytorchs
from jitviz.trie.watch.torch.names import Names
from jitviz.trie.watch.torch.rounds import Rounds, weights_of
from jitviz.trie.watch.torch.step import Step
from jitviz.trie.watch.training import NewestStep, TrainingLog

Args = tuple[Any, ...]
Kwargs = Mapping[str, Any]

# The most nodes that are kept: of ops without gradients, as in an evaluation; of any ops; and once
# gradients await an optimiser.
MOST_IDLE_NODES, MOST_NODES, MOST_PENDING_NODES = 10_000, 100_000, 500_000
MOST_IDLE_BYTES, MOST_BYTES = 64 * 2**20, 2**30  # of the batches that the log keeps alive
_OPS_BETWEEN_LOOKS = 64
# A scale has collapsed if a step fails even unscaled. Some loops start that low, hence the count.
_COLLAPSED_SCALE, _FEWEST_SKIPS = 1.0, 4

_SEED = "aten.ones_like.default"
_ZEROING = ("aten.zero_.default", "aten._foreach_zero_.default")
_UNSCALE = "aten._amp_foreach_non_finite_check_and_unscale_.default"
_UPDATE_SCALE = "aten._amp_update_scale_.default"


class Guard:
    """The watch's mode passes each op to `run`, and is off while an optimiser steps.

    `end_step` ends a step of a loop that marks none.
    """

    def __init__(
        self, stepper: Stepper, training: TrainingLog, mode: object, end_step: Callable[[], None]
    ) -> None:
        self._stepper, self._training, self._mode = stepper, training, mode
        self._end_step = end_step
        self._thread, self._process = threading.get_ident(), os.getpid()
        self._names = Names()
        self._checks = Checks(training, self._names)
        self._rounds = Rounds()
        graph = LoggedGraph()
        assert stepper.root is not None
        self._locator = Locator(graph, stepper.root, [], self._names)
        self._step = Step(graph, self._locator, self._names, 0)
        self._plain: set[int] = set()  # the ids of the ops that only need recording
        self._countdown = _OPS_BETWEEN_LOOKS
        self._update: Update | None = None  # the optimiser's step that is running
        self._depth = 0  # of the optimisers' steps inside that one
        self._undo_suspend: Callable[[], None] | None = None
        self._by_hand: Update | None = None
        self._unwritten: set[int] = set()  # the ids of the weights that it has yet to write
        # Since a gradient scaler's last update: its flags of overflow, and the updates applied.
        self._flags: set[int] = set()
        self._applied = self._skips_in_a_row = 0
        self._is_scaled = False

    def start(self, cleanup: Cleanup) -> None:
        cleanup.callback(self._stop)
        self._training.listener = self
        cleanup.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        cleanup.callback(register_optimizer_step_post_hook(self._after_step).remove)

    def _stop(self) -> None:
        self._thread, self._training.listener = 0, None
        self._update = self._by_hand = self._undo_suspend = None
        self._step.recording.end()
        self._locator.close()

    def run(self, op: Any, args: Args, kwargs: Kwargs, frame: FrameType | None) -> Any:
        """Run an op that the code in `frame` has called."""
        self._countdown -= 1
        if not self._countdown:
            self._limit_memory()
        if private.INDUCTOR in sys.modules and private.is_in_inductors_code(frame):
            return op(*args, **kwargs)  # most of its work is out of sight, so this would mislead
        if id(op) in self._plain:
            return self._step.recording.dispatch(op, (), args, kwargs, frame)
        if not isinstance(op, private.OpOverload):
            return op(*args, **kwargs)
        facts = facts_of(op)
        if facts.name == _SEED:
            if private.is_seeding_backward(frame):
                self._step.note_loss(args[0])
        elif not facts.has_effects:
            self._plain.add(id(op))
        elif written := facts.written_by(args, kwargs):
            return self._run_writing(op, args, kwargs, frame, written)
        return self._step.recording.dispatch(op, (), args, kwargs, frame)

    def note_mark(self) -> None:
        if self._is_updating(sys._getframe()):
            return
        if self._by_hand:
            self._finish_by_hand(sys._getframe())
        elif self._step.is_pending:  # gradients accumulate, and any of the steps may be to blame
            self._step.starts.append((len(self._step.graph), len(self._stepper.log)))
        else:
            self._restart()

    def note_end(self) -> None:
        """The block has ended without an error."""
        if self._by_hand:
            self._finish_by_hand(sys._getframe())
        with self._checking():
            self._checks.settle()

    def forget(self, *tensors: Tensor) -> None:
        """Drop each weak reference to these."""
        self._step.recording.give_up(tensors)
        for tensor in tensors:
            self._names.forget(tensor)

    def _restart(self) -> None:
        self._step.recording.end()
        self._by_hand = None
        graph = LoggedGraph()
        self._locator.move_to(graph)
        self._step = Step(graph, self._locator, self._names, len(self._stepper.log))

    def _limit_memory(self) -> None:
        step, self._countdown = self._step, _OPS_BETWEEN_LOOKS
        if os.getpid() != self._process:  # a loader's worker
            self._stepper.paused = True
        elif private.current_autograd_node() is None and self._is_too_large(step):
            self._restart()
            self._step.was_cut = step.recording.has_history

    def _is_too_large(self, step: Step) -> bool:
        nodes, held = len(step.graph), step.recording.recorder.held_bytes
        functions = private.next_sequence_number()
        if functions != step.idle_since[0]:
            step.idle_since = functions, nodes, held
        _, nodes_before, held_before = step.idle_since
        if nodes - nodes_before > MOST_IDLE_NODES or held - held_before > MOST_IDLE_BYTES:
            return True
        if self._rounds.optimisers and step.recording.leaves:
            return nodes > MOST_PENDING_NODES
        return nodes > MOST_NODES or held > MOST_BYTES

    def _run_writing(
        self, op: Any, args: Args, kwargs: Kwargs, frame: FrameType | None, written: list[Tensor]
    ) -> Any:
        name, is_backward = facts_of(op).name, private.current_autograd_node() is not None
        if name == _UNSCALE:
            self._flags.add(id(args[1]))
            self._is_scaled = True
        elif name == _UPDATE_SCALE:
            self._end_scaled_step(args[0], args[2], frame)
        elif self._step.recording.accumulations > self._step.applied and not is_backward:
            self._before_write(written, frame, is_zeroing=name in _ZEROING)
        recording = self._step.recording
        if name in _ZEROING:
            recording.expect_zeroing(written, frame)
        result = recording.dispatch(op, (), args, kwargs, frame)
        recording.settle(written)
        if not is_backward:
            self._step.note_write(written)
        if self._by_hand and not self._unwritten:
            self._finish_by_hand(frame)
        return result

    def _before_write(
        self, written: list[Tensor], frame: FrameType | None, is_zeroing: bool
    ) -> None:
        """Between a backward pass and the update, the loop may clip, or write weights itself."""
        step = self._step
        targets = step.written_leaves(written)
        if targets.has_gradient and is_zeroing:
            step.losses.clear()
        elif targets.has_gradient and not step.unclipped:
            step.measure_unclipped()
        if not targets.weights or self._is_scaled:
            return
        if step.checked < step.recording.accumulations:
            if self._by_hand and not self._training.has_marks:  # it left some weights out
                self._end_step()
            update = Update(None, step.trained(), len(self._stepper.log), frame)
            with self._checking():
                if not self._training.checked:
                    self._checks.meet(update.weights)
                self._checks.before(step, update, [])
            if not self._rounds.optimisers:
                self._training.checked += 1
                self._by_hand, self._unwritten = update, set(map(id, update.weights))
                update.frame = None
        self._unwritten -= targets.weights

    def _finish_by_hand(self, frame: FrameType | None) -> None:
        update, self._by_hand = self._by_hand, None
        assert update is not None
        update.frame = frame
        with self._checking():
            self._checks.after(self._step, update)
        self._rounds.count += 1
        self._end_round(update.number)

    def _end_scaled_step(self, scale: Tensor, found_inf: Tensor, frame: FrameType | None) -> None:
        """Call before a gradient scaler updates its scale."""
        may_have_skipped = len(self._flags) > self._applied
        self._flags.clear()
        self._applied = 0
        if not may_have_skipped or not found_inf.item():
            self._skips_in_a_row = 0
            return
        self._training.skipped += 1
        self._skips_in_a_row += 1
        step, number = self._step, len(self._stepper.log)
        if self._training.skipped >= _FEWEST_SKIPS and scale.item() <= _COLLAPSED_SCALE:
            weights = [*step.trained(), *self._known_weights()]
            unique = {id(item): item for item in weights if private.grad_of(item) is not None}
            update = Update(None, list(unique.values()), number, frame)
            with self._checking():
                self._checks.fail_scale(step, update, scale.item(), self._skips_in_a_row)
        with self._checking():
            self._checks.check_buffers(step, Update(None, [], number, frame), overwritten_in(step))
        if step.recording.leaves:
            self._rounds.restart()
            self._end_round(number)

    def _known_weights(self) -> list[Tensor]:
        return [weight for known in self._rounds.optimisers for weight in weights_of(known)]

    def _end_round(self, number: int) -> None:
        step = self._step
        self._training.newest = NewestStep(number, partial(step.trace, number))
        self._close_step(number)

    def _close_step(self, number: int) -> None:
        if not self._training.has_marks:
            if number < len(self._stepper.log):
                self._stepper.abandon_step()
            else:
                self._end_step()
        self._restart()

    @contextmanager
    def _checking(self) -> Iterator[None]:
        """No mode sees the block's ops. After a failure the loop may go on with a new step."""
        try:
            with private.modes_disabled():
                yield
        except NonFiniteError:
            self._update = None
            self._resume()
            self._rounds.restart()
            self._close_step(self._training.stopped_in)
            raise

    def _suspend(self) -> None:
        """An optimiser runs many small ops, and at full speed only without a mode."""
        stepper = self._stepper
        if private.active_modes()[-1:] == [self._mode]:
            self._undo_suspend = partial(private.push_mode, self._mode)
            private.remove_mode(self._mode)
        else:
            self._undo_suspend = partial(setattr, stepper, "paused", stepper.paused)
            stepper.paused = True

    def _resume(self) -> None:
        undo, self._undo_suspend = self._undo_suspend, None
        if undo:
            undo()

    def _is_updating(self, frame: FrameType | None) -> bool:
        """Whether an optimiser's step is running around `frame`. One that raised calls no hook."""
        if self._update and all(outer is not self._update.frame for outer in outwards(frame)):
            self._update = None
            self._resume()
        return self._update is not None

    def _is_watched(self) -> bool:
        is_own_thread = threading.get_ident() == self._thread
        return is_own_thread or (bool(self._thread) and self._mode in private.active_modes())

    @private.never_compile
    def _before_step(self, optimiser: Optimizer, args: Args, kwargs: Kwargs) -> Any:
        if torch.compiler.is_compiling():
            private.break_graph()  # so that this hook really runs
        if not self._is_watched():
            return None
        frame = sys._getframe(1)
        if self._is_updating(frame.f_back):
            self._depth += 1
            return None
        is_late = self._rounds.is_late(optimiser) and not self._training.has_marks
        update = Update(optimiser, weights_of(optimiser), len(self._stepper.log) - is_late, frame)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        self._by_hand = None
        with self._checking():
            if optimiser not in self._rounds.optimisers:
                self._checks.meet(update.weights)
            if not callable(closure):
                self._checks.before(self._step, update, self._other_weights())
            elif self._step.is_pending and not is_pytorchs(optimiser):
                # Such as SAM, which applies the gradients that it finds before it evaluates.
                self._checks.before(self._step, update, [])
                update.evaluations = 1
        self._update, self._depth = update, 0
        self._suspend()
        if not callable(closure):
            return None
        checked = self._checked(closure, update)
        if len(args) > 1:
            return (args[0], checked, *args[2:]), kwargs
        return args, {**kwargs, "closure": checked}

    def _other_weights(self) -> list[Tensor]:
        """Those that a later optimiser of the round may update, by when this one would have."""
        rounds = self._rounds
        if self._is_scaled or (len(rounds.optimisers) == 1 and rounds.count > 1):
            return []
        known = set(map(id, self._known_weights()))
        return [item for item in self._step.trained() if id(item) in known or not known]

    def _checked(self, closure: Callable[..., Any], update: Update) -> Callable[..., Any]:
        @wraps(closure)
        def evaluate(*args: Any, **kwargs: Any) -> Any:
            self._resume()
            if update.evaluations:  # the optimiser has moved the weights since
                self._step.recording.give_up(update.weights)
                with self._checking():
                    self._checks.after(self._step, update, waits=True)
                self._restart()
            update.evaluations += 1
            loss = closure(*args, **kwargs)
            self._check_closure(update)
            return loss

        return evaluate

    @private.never_compile
    def _check_closure(self, update: Update) -> None:
        if torch.compiler.is_compiling():
            private.break_graph()
        with self._checking():
            self._checks.before(self._step, update, [])
        self._suspend()

    @private.never_compile
    def _after_step(self, optimiser: Optimizer, args: Args, kwargs: Kwargs) -> None:
        if torch.compiler.is_compiling():
            private.break_graph()
        update = self._update
        if update is None or not (self._is_watched() or update.optimiser is optimiser):
            return
        if self._depth:
            self._depth -= 1
            return
        self._update, step = None, self._step
        self._resume()
        if update.is_skipped:
            return
        step.applied = step.recording.accumulations
        step.recording.give_up(update.weights)
        with self._checking():
            self._checks.after(step, update)
        update.frame = None
        self._training.checked += 1
        self._applied += 1
        if self._rounds.ends_with(optimiser):
            self._end_round(update.number)
        else:  # the ops that wrote these cannot run again, now that their weights have changed
            step.recording.enter_afresh(self._names.buffers())
