"""Recording autograd's backward passes as stage 1, each op linked to its forward op."""

import weakref
from bisect import bisect_right
from collections import defaultdict
from functools import partial
from threading import get_ident
from types import FrameType
from typing import Any

import torch

from jitviz.capture.recorder import Recorder
from jitviz.dialects.torch import devices, private
from jitviz.dialects.torch.capture import memory
from jitviz.dialects.torch.capture.recomputation import (
    ForwardLines,
    Recomputation,
)
from jitviz.dialects.torch.capture.tensors import Tensors
from jitviz.ir import Node, Value
from jitviz.ir.lifetimes import Role
from jitviz.ir.log import LoggedGraph
from jitviz.traces.progress import OutputEdge, VariableFlags
from jitviz.traces.state import FunctionTracingState

_THREADED = (
    "The code switched autograd's threads back on, so ops on a device may have the wrong stage, "
    "scope or line. While tracing, leave out torch.autograd.set_multithreading_enabled(True) and "
    "torch.inference_mode(False), which both do that."
)


class Numbering:
    """One thread's autograd functions, which it numbers just before each op reaches the mode."""

    # The speedups read these directly.
    __slots__ = ("__dict__", "next")

    def __init__(self, graph: LoggedGraph, first: int) -> None:
        self._graph = graph
        self.next = first
        self._numbers: list[int] = []  # ascending: the first that each op in `_makers` may own
        self._makers: list[int] = []
        self._last_wrote = False
        self._functions: dict[int, FunctionTracingState] = {}

    @property
    def is_empty(self) -> bool:
        return not self._makers

    def add(self, maker: int, wrote: bool, next_number: int) -> None:
        # After a write to a view, functions before the last were made for that write. Else they
        # are custom functions that begin with this op, as in a checkpoint.
        self._numbers.append(next_number - 1 if self._last_wrote else self.next)
        self._makers.append(maker)
        self.next, self._last_wrote = next_number, wrote

    def function(self, number: int) -> FunctionTracingState:
        if number not in self._functions:
            index = bisect_right(self._numbers, number) - 1
            maker = self._graph.peek(self._makers[index]) if index >= 0 else None
            self._functions[number] = FunctionTracingState(maker)
        return self._functions[number]


class Backward:
    """Passes run on the calling thread, but autograd hands deeply nested ones to others."""

    # The speedups read these directly.
    __slots__ = ("__dict__", "_numberings", "_repeat")

    def __init__(self, recorder: Recorder, tensors: Tensors) -> None:
        self._recorder = recorder
        self._tensors = tensors
        self._forward_numbering = Numbering(recorder.graph, private.next_sequence_number())
        self._numberings = defaultdict[int, Numbering](partial(Numbering, recorder.graph, 0))
        self._numberings[get_ident()] = self._forward_numbering
        self._lines = ForwardLines(recorder)
        # The running autograd function, if it has begun to repeat forward ops.
        self._repeat: tuple[FunctionTracingState, Recomputation] | None = None
        self._passes: dict[int, Numbering] = {}  # that of the functions which each pass runs
        self._leaves: set[Value] = set()
        # Leaves that had no gradient when this pass reached them, with the op that fed them.
        self._receivers: dict[int, tuple[torch.Tensor, Node | None]] = {}
        # Leaves whose `.grad` the program found, or made, empty. A replay starts them afresh.
        self._emptied: dict[int, weakref.ref[torch.Tensor]] = {}
        self._cleared: dict[int, weakref.ref[torch.Tensor]] = {}
        self._function_start = 0  # the id of the running autograd function's first node
        self._last_pass_end = 0

    def note_op(self, node_id: int, wrote: bool) -> None:
        number, numbering = private.next_sequence_number(), self._numberings[get_ident()]
        if number > numbering.next:
            peek = self._recorder.graph.peek
            if self._repeat is not None and (forward := peek(node_id).forward) is not None:
                node_id, wrote = forward, bool(peek(forward).writes)
            numbering.add(node_id, wrote, number)

    def enter(
        self, autograd_node: Any, op: str, args: tuple[object, ...], frame: FrameType | None
    ) -> Node | None:
        """Note that `frame` has called an op for `autograd_node`, and return its forward op."""
        state = self._recorder.state
        pass_id = private.current_backward_id()
        if pass_id not in self._passes:
            # A reentrant checkpoint starts a pass through the ops that it has just repeated.
            here = self._numberings[get_ident()]
            self._passes[pass_id] = here if self._repeat else self._forward_numbering
            state.begin_backward()
            if torch.autograd.is_multithreading_enabled() and devices.started_devices():
                self._recorder.notice(_THREADED)
            seeds = [item for item in args if isinstance(item, torch.Tensor)][:1]
            state.var_flags[1][0].extend(map(VariableFlags.of, seeds))
            private.after_backward(self._end_pass)
            self._mark_seed()
        if hasattr(autograd_node, "variable"):
            self._recorder.ledger.note_repeating(False)
            return self._accumulate(autograd_node.variable, args)
        function = self._passes[pass_id].function(private.sequence_number(autograd_node))
        if not function.in_eval_subgraph:
            function.in_eval_subgraph = True
            self._function_start = len(self._recorder.graph)
            self._note_leaves(autograd_node)
        may_repeat = self._repeat or not private.is_backward_engine(frame)
        repeated = self._repeated(function, op, frame) if may_repeat else None
        self._recorder.ledger.note_repeating(repeated is not None)
        return repeated or function.forward

    def _mark_seed(self) -> None:
        """`backward()` makes its first gradient just before the pass."""
        graph, ledger = self._recorder.graph, self._recorder.ledger
        owner = ledger.entries[-1]() if ledger.entries else None
        if owner is not None and graph.peek(len(graph) - 1).op == "aten.ones_like.default":
            ledger.mark(owner, Role.GRADIENT)

    def note_reuse(
        self,
        autograd_node: Any,
        op: str,
        args: tuple[Any, ...],
        result: Any,
        frame: FrameType | None,
    ) -> None:
        """Call after each op of a backward pass. Without a mode, some would work in place."""
        if op != memory.SUMS_GRADIENTS and op not in memory.SCATTERS_GRADIENT:
            return
        first, made = self._tensors.known(args[0]), self._tensors.known(result)
        if not (first and made) or (frame and not private.is_backward_engine(frame)):
            return
        if op == memory.SUMS_GRADIENTS:
            # The first is an earlier function's, or else this is a sum within a formula.
            edges = [edge for edge in autograd_node.next_functions if edge[0] is not None]
            is_engines = first.buffer.node < self._function_start or len(set(edges)) < len(edges)
            if not is_engines or torch.is_grad_enabled() or not private.may_sum_in_place(args[0]):
                return
        elif "zeros" not in self._recorder.graph.peek(first.node).op:
            return
        self._recorder.ledger.reuses.append((made.node, first.buffer.node))

    def mark_saved(self, *, has_failed: bool) -> None:
        """Mark what autograd still holds. What a pass has used up shows in the graph."""
        if not self._forward_numbering.is_empty:
            tensors = self._tensors.made_since(0 if has_failed else self._last_pass_end)
            with private.hidden_from_modes():
                memory.mark_saved(self._recorder.ledger, tensors)

    def _note_leaves(self, autograd_node: Any) -> None:
        leaves = (getattr(edge, "variable", None) for edge, _ in autograd_node.next_functions)
        self.note_outputs([value for leaf in leaves if (value := self._tensors.known(leaf))])

    def _repeated(
        self, function: FunctionTracingState, op: str, frame: FrameType | None
    ) -> Node | None:
        """The op that this one repeats, if the function runs forward code again with gradients."""
        if self._repeat and self._repeat[0] is not function:
            self._repeat = None
        if frame is None or private.is_backward_engine(frame) or function.forward is None:
            return None
        has_gradients = torch.is_grad_enabled()
        # To repeat a checkpoint inside another, PyTorch first repeats the outer one for its inputs.
        function_id = private.recomputed_function_id(frame)
        if self._repeat and function_id in (None, self._repeat[1].function_id):
            repeat = self._repeat[1]
        else:
            numbered = private.next_sequence_number() > self._numberings[get_ident()].next
            if not (has_gradients or numbered):
                return None  # a custom function's own backward
            first = self._lines.start_of_checkpoint(function.forward, function_id)
            repeat = Recomputation(self._recorder, self._lines, first, function_id)
            self._repeat = function, repeat
        # Without gradients, code that the forward pass did not run is the function's own again.
        return repeat.original_of(op, frame) or (repeat.last if has_gradients else None)

    def note_outputs(self, leaves: list[Value]) -> None:
        """Say that the backward stage gives the gradients of these inputs and parameters."""
        state = self._recorder.state
        for value in leaves:
            if value.buffer not in self._leaves:
                self._leaves.add(value.buffer)
                state.output_edges[1].append(OutputEdge(value.buffer.node))
                state.var_flags[1][1].append(VariableFlags(True, False))

    def _feeder_of(self, args: tuple[object, ...]) -> Node | None:
        """The forward op of whatever made the gradient among these arguments."""
        peek = self._recorder.graph.peek
        known = [value for item in args if (value := self._tensors.known(item))]
        forward_id = peek(known[-1].node).forward if known else None
        return None if forward_id is None else peek(forward_id)

    def _accumulate(self, leaf: torch.Tensor, args: tuple[object, ...]) -> Node | None:
        forward = self._feeder_of(args)
        if (grad := private.grad_of(leaf)) is None:
            self._receivers[id(leaf)] = (leaf, forward)
        else:
            self.note_read(leaf, grad)
        return forward

    def _end_pass(self) -> None:
        """Storing a first gradient is no op, so record one that does."""
        receivers, self._receivers, self._repeat = self._receivers, {}, None
        for leaf, forward in receivers.values():
            grad = private.grad_of(leaf)
            if grad is not None and self._recorder.recording:
                self._cleared.pop(id(leaf), None)
                afresh = self._emptied.pop(id(leaf), None) is not None
                with self._recorder.backward_of(forward):
                    self.store("torch.set_grad" if afresh else "torch.accumulate_grad", leaf, grad)
        self._last_pass_end = len(self._recorder.graph)

    def store(self, op: str, leaf: torch.Tensor, grad: torch.Tensor | None) -> None:
        holder = self._tensors.value_of(leaf)
        if grad is None:
            self._recorder.record(op, (holder, None))
            return
        operands = (holder, self._tensors.value_of(grad))
        outputs = [(grad, operands[1].type, operands[1].buffer)]
        name = self._recorder.graph.peek(holder.buffer.node).label
        label = name and f"{name}.grad"
        (made,) = self._recorder.record(op, operands, outputs, label=label)
        self._tensors.bind(grad, made)
        memory.mark(self._recorder.ledger, [grad], Role.GRADIENT)
        self._recorder.graph.side_results[label or f"grad {holder}"] = made

    def note_read(self, leaf: torch.Tensor, grad: torch.Tensor | None) -> None:
        if grad is None:
            self._emptied[id(leaf)] = weakref.ref(leaf)
        elif self._tensors.known(grad) is None:
            self._tensors.grad_owners[id(grad)] = weakref.ref(leaf)

    def note_cleared(self, leaf: torch.Tensor) -> None:
        self._emptied[id(leaf)] = self._cleared[id(leaf)] = weakref.ref(leaf)

    def finish(self) -> None:
        """Record the `zero_grad` that no later backward pass has undone."""
        for ref in self._cleared.values():
            if (leaf := ref()) is not None and private.grad_of(leaf) is None:
                self.store("torch.set_grad", leaf, None)
