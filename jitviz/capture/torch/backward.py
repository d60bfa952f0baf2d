"""Recording autograd's backward passes as stage 1, each op linked to its forward op."""

import sys
import weakref
from bisect import bisect_right
from collections import defaultdict
from threading import get_ident
from typing import Any

import torch

from jitviz.capture.recorder import Recorder
from jitviz.capture.state import FunctionTracingState, OutputEdge, VariableFlags
from jitviz.capture.torch.recomputation import ForwardLines, Recomputation
from jitviz.capture.torch.tensors import Tensors
from jitviz.dialects.torch import private
from jitviz.ir import NO_KWARGS, Node, Value


class Numbering:
    """One thread's autograd functions, which it numbers just before each op reaches the mode."""

    def __init__(self, first: int) -> None:
        self.next = first
        self._numbers: list[int] = []  # ascending: the first that each op in `_makers` may own
        self._makers: list[Node] = []
        self._functions: dict[int, FunctionTracingState] = {}

    def add(self, maker: Node, next_number: int) -> None:
        # After a write to a view, functions before the last were made for that write. Else they
        # are custom functions that begin with this op, as in a checkpoint.
        wrote = self._makers and self._makers[-1].writes
        self._numbers.append(next_number - 1 if wrote else self.next)
        self._makers.append(maker)
        self.next = next_number

    def function(self, number: int) -> FunctionTracingState:
        if number not in self._functions:
            index = bisect_right(self._numbers, number) - 1
            maker = self._makers[index] if index >= 0 else None
            self._functions[number] = FunctionTracingState(maker)
        return self._functions[number]


class Backward:
    """A device's backward pass runs on a thread of its own, so nothing here is thread-local."""

    def __init__(self, recorder: Recorder, tensors: Tensors) -> None:
        self._recorder = recorder
        self._tensors = tensors
        self._forward_numbering = Numbering(private.next_sequence_number())
        self._numberings = defaultdict(lambda: Numbering(0), {get_ident(): self._forward_numbering})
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

    def note_op(self, node: Node) -> None:
        number, numbering = private.next_sequence_number(), self._numberings[get_ident()]
        if number > numbering.next:
            if self._repeat is not None and node.forward is not None:
                node = self._recorder.graph.nodes[node.forward]
            numbering.add(node, number)

    def enter(self, autograd_node: Any, op: str, args: tuple[Any, ...]) -> Node | None:
        """Note that an op is running for `autograd_node`, and return its forward op."""
        state = self._recorder.state
        pass_id = private.current_backward_id()
        if pass_id not in self._passes:
            # A reentrant checkpoint starts a pass through the ops that it has just repeated.
            here = self._numberings[get_ident()]
            self._passes[pass_id] = here if self._repeat else self._forward_numbering
            state._begin_backward()
            seeds = [item for item in args if isinstance(item, torch.Tensor)][:1]
            state.var_flags[1][0].extend(map(VariableFlags.of, seeds))
            private.after_backward(self._end_pass)
        if hasattr(autograd_node, "variable"):
            return self._accumulate(autograd_node.variable, args)
        function = self._passes[pass_id].function(private.sequence_number(autograd_node))
        if not function.in_eval_subgraph:
            function.in_eval_subgraph = True
            leaves = (getattr(edge, "variable", None) for edge, _ in autograd_node.next_functions)
            self.note_outputs([value for leaf in leaves if (value := self._tensors.known(leaf))])
        return self._repeated(function, op) or function.forward

    def _repeated(self, function: FunctionTracingState, op: str) -> Node | None:
        """The op that this one repeats, if the function runs forward code again with gradients."""
        frame = sys._getframe(2).f_back  # the code that called the op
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

    def _accumulate(self, leaf: torch.Tensor, args: tuple[Any, ...]) -> Node | None:
        nodes = self._recorder.graph.nodes
        known = [value for item in args if (value := self._tensors.known(item))]
        forward_id = nodes[known[-1].node].forward if known else None
        forward = None if forward_id is None else nodes[forward_id]
        grad = private.grad_of(leaf)
        if grad is None:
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

    def store(self, op: str, leaf: torch.Tensor, grad: torch.Tensor | None) -> None:
        holder = self._tensors.value_of(leaf)
        if grad is None:
            self._recorder.record(op, (holder, None), NO_KWARGS, (holder,), ())
            return
        operands = (holder, self._tensors.value_of(grad))
        outputs = [(grad, operands[1].type, operands[1].buffer)]
        name = self._recorder.graph.nodes[holder.buffer.node].label
        node = self._recorder.record(
            op, operands, NO_KWARGS, operands, outputs, label=name and f"{name}.grad"
        )
        self._tensors.bind(grad, node.outputs[0])
        self._recorder.graph.side_results[node.label or f"grad {holder}"] = node.outputs[0]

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
            leaf = ref()
            if leaf is not None and private.grad_of(leaf) is None:
                self.store("torch.set_grad", leaf, None)
