"""Checkpointing runs a part of the forward pass again during the backward. Which op is which?"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from types import FrameType

from jitviz.capture.frames import outwards
from jitviz.capture.recorder import Recorder
from jitviz.ir import Kind, Node, Stack

_Line = tuple[str, int]

# How many of the next ops from the same line are compared by their callers.
_LOOK_AHEAD = 16


class Recomputation:
    """Follows one repeat through the forward ops, by their lines and in their order.

    The ops themselves may differ, since a reentrant checkpoint first ran without gradients.
    """

    def __init__(
        self, recorder: Recorder, lines: "ForwardLines", first: int, function_id: int | None
    ) -> None:
        self.function_id = function_id
        self._recorder = recorder
        self._lines = lines
        self._next = first
        self.last: Node | None = None

    def original_of(self, op: str, frame: FrameType) -> Node | None:
        code_of = self._recorder.locator.code_of
        shown = (f for f in outwards(frame) if not (code_of(f).hidden or code_of(f).calls_module))
        lines = [(frame.f_code.co_filename, frame.f_lineno) for frame in shown]
        candidates = self._lines.ops_from(lines[0], self._next) if lines else []
        last = self.last
        depth = max((_shared(node.stack, lines) for node in candidates), default=0)
        depth_of_last = _shared(last.stack, lines) if last else 0
        if depth >= depth_of_last and candidates:
            best = [node for node in candidates if _shared(node.stack, lines) == depth]
            same_call = (n for n in best if n.scope is best[0].scope and n.stack is best[0].stack)
            if twin := next((node for node in same_call if node.op == op), None):
                self.last, self._next = twin, twin.id + 1
            elif depth > depth_of_last:
                self.last, self._next = best[0], best[0].id
        return self.last if depth or depth_of_last else None


class ForwardLines:
    """The forward ops by their innermost line. They are listed only once a repeat asks."""

    def __init__(self, recorder: Recorder) -> None:
        self._nodes = recorder.graph.nodes
        self._checkpoints = recorder.locator.checkpoints
        self._ids: defaultdict[_Line, list[int]] = defaultdict(list)
        self._listed = 0

    def ops_from(self, line: _Line, first: int) -> list[Node]:
        for node in self._nodes[self._listed :]:
            if node.stack and not node.stage and node.kind is Kind.OP:
                self._ids[node.stack.frame.file, node.stack.frame.line].append(node.id)
            self._listed += 1
        start = bisect_left(self._ids[line], first)
        return [self._nodes[index] for index in self._ids[line][start : start + _LOOK_AHEAD]]

    def start_of_checkpoint(self, node: Node, function_id: int | None) -> int:
        """The first id in a call of `checkpoint` around `node`, or else its own.

        The call is the one that ran the function with this id, or else the innermost.
        """
        callers, stack = set(), node.stack
        while stack is not None:
            stack = stack.caller
            callers.add(stack)
        count = bisect_right(self._checkpoints, node.id, key=lambda call: call.first_node)
        around = [call for call in self._checkpoints[:count] if call.site in callers]
        around = [call for call in around if call.function_id == function_id] or around
        return around[-1].first_node if around else node.id


def _shared(stack: Stack | None, lines: list[_Line]) -> int:
    """How many of the innermost frames are at the same lines."""
    count = 0
    for frame, line in zip(stack or (), lines, strict=False):
        if (frame.file, frame.line) != line:
            break
        count += 1
    return count
